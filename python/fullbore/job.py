"""What a rank is told, and what it tells in return."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from fullbore.output import Output
from fullbore.place import usable_cores

AXES = ("pp", "dp", "tp")


@dataclass(frozen=True)
class Resources:
    """What a whole job may use, which a rank that is pinned to its share can no longer see."""

    cores: int = field(default_factory=usable_cores)  # Of a host.
    hosts: int = 1
    ranks: int | None = None  # Where a launcher has started them.
    gpus: int | None = None  # That those take on a host, where each may see only its own.


@dataclass(frozen=True)
class Job:
    settings: dict[str, Any]  # The engine's, less the device and threads, which each rank works out.
    origins: dict[str, str]  # What each cached token file was made from.
    output: Output | None  # None for an evaluation.
    companions: dict[str, bytes]  # Files that the export holds beside config and weights.
    device: str | None
    threads: int | None
    transport: str
    timeout: float
    device_memory: float | None = None  # In GiB.
    resources: Resources = field(default_factory=Resources)

    @property
    def has_layout(self) -> bool:
        return not self.settings.keys().isdisjoint(AXES)

    def with_settings(self, added: dict[str, Any]) -> "Job":
        return replace(self, settings=self.settings | added)

    def with_users_names(self, message: str) -> str:
        """The engine knows text only by its cached tokens."""
        for cached, origin in self.origins.items():
            message = message.replace(cached, origin)
        return message


@dataclass
class Controls:
    """What other threads know of a rank's work, and how they stop it. The work fills it in as it goes."""

    activity: Callable[[], str] | None = None  # None during start-up.
    request_stop: Callable[[], None] | None = None  # None until training begins.
    signal: int | None = None  # The one that asked for a stop.
    on_new_phase: Callable[[], None] = lambda: None

    def begin_phase(self, activity: Callable[[], str]) -> None:
        self.activity = activity
        self.on_new_phase()


# `started` comes with the engine's description of the run, `stepped` with a line of metrics, and `evaluated`
# with an evaluation's totals so far. Any may come with `warnings`.
Event = Literal["connecting", "started", "stepped", "evaluated", "warned"]
Report = Callable[[Event, dict[str, Any]], None]
