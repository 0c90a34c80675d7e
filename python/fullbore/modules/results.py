"""What `Engine` returns. Each is the same on every rank. A release may add fields, so read them by name."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """What `Engine.step` returns."""

    step: int
    """Counted from 1."""
    loss: float
    """The mean over the whole batch."""
    grad_norm: float
    """Before clipping."""
    lr: float
    skipped: bool
    """The weights stayed as they were: the gradient was not finite, or no target counted."""


@dataclass(frozen=True, kw_only=True)
class EvalResult:
    """What `Engine.evaluate` returns."""

    loss: float
    """The mean over the whole batch, or 0 if it has no terms."""
    count: float
    """The terms of that mean, which is its weight in a mean over several batches."""
