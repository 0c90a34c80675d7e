"""Starts the ranks of a job, or joins those that a launcher has started, and ends them together.

Each rank is a *member* of the job, and has a *line* to the *referee*, which decides how the job ends. The
referee runs in the command's own process if that started the ranks, and else on a thread of rank 0. It
does not depend on torch's store, whose calls block for as long as its host is frozen.
"""
