"""The front door of the planner. All but `host` import torch."""
