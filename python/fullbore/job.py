"""What a rank is told, and what it tells in return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from fullbore.output import Output


@dataclass(frozen=True)
class Job:
    """The same on every rank."""

    settings: dict[str, Any]  # The engine's, less the device and threads, which each rank works out.
    output: Output
    companions: dict[str, bytes]  # Files that the export holds beside config and weights.
    device: str | None
    threads: int | None
    transport: str
    timeout: float


# `started` comes with the engine's description of the run, and `stepped` with a line of metrics.
Event = Literal["connecting", "started", "stepped"]
Report = Callable[[Event, dict[str, Any]], None]
