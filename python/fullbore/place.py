"""A rank's place in the job, and its share of the host's cores."""

import math
import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Place:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # Among the ranks of this host.
    local_size: int = 1

    @property
    def on_one_host(self) -> bool:
        return self.local_size == self.size


def take_cores(place: Place, threads: int | None) -> int:
    """Pins this process to its share of the cores, if that has one for each thread. Returns the thread count.

    Threads that already run keep their affinity, so this comes before torch is imported.
    """
    cores = sorted(os.sched_getaffinity(0), key=_position)
    each = len(cores) // place.local_size
    threads = threads or max(1, usable_cores() // place.local_size)
    if threads <= each:
        os.sched_setaffinity(0, cores[place.local_rank % place.local_size * each :][:each])
    return threads


def usable_cores() -> int:
    """The allowed cores, or fewer where a container has a quota of CPU time."""
    allowed = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(allowed, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # No such controller, or a quota of "max".
        return allowed


def _position(cpu: int) -> tuple[int, int, int]:
    """Sorts the hyperthreads of a core, and the cores of a socket, next to each other."""
    topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    try:
        return (
            int((topology / "physical_package_id").read_text()),
            int((topology / "core_id").read_text()),
            cpu,
        )
    except (OSError, ValueError):
        return 0, 0, cpu
