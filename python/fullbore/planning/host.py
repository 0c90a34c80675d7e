"""How much memory and disk this host has. `total` is the same on a rerun, and `free` is not."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_IN_MEMORY = ("tmpfs", "ramfs")
# By the controllers that /proc/self/cgroup names, which in version 2 are none: the limit, the use, and what
# memory.stat calls the files' pages, which the kernel would give up.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


class Room(NamedTuple):
    """In bytes."""

    total: int
    free: int


def memory(root: Path = Path("/")) -> Room:
    """The machine's, or less where a cgroup limits this process."""
    machine = _figures(root / "proc/meminfo")
    rooms = [Room(machine["MemTotal"] * 1024, machine["MemAvailable"] * 1024), *_cgroup_rooms(root)]
    return Room(min(room.total for room in rooms), min(room.free for room in rooms))


def resident_memory() -> tuple[int, int]:
    """Of this process: the bytes of its own, and those of the files that it has mapped."""
    status = _figures(Path("/proc/self/status"))
    return status.get("RssAnon", status["VmRSS"]) * 1024, status.get("RssFile", 0) * 1024


def nearest_folder(path: str) -> Path:
    """The folder itself, or else the one in which it would be made."""
    whole = Path(os.path.realpath(path))
    return next(folder for folder in (whole, *whole.parents) if os.path.isdir(folder))


def disk(folder: Path) -> Room:
    """None where offloading to the folder would fail, or would save no memory."""
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text(errors="replace").splitlines()]
    kinds = {Path(mount[1]): mount[2] for mount in mounts}
    kind = next((kinds[place] for place in (folder, *folder.parents) if place in kinds), None)
    if kind in _IN_MEMORY or not os.access(folder, os.W_OK):
        return Room(0, 0)
    usage = shutil.disk_usage(folder)
    return Room(usage.total, usage.free)


def _cgroup_rooms(root: Path) -> Iterator[Room]:
    """Each group above this process's own limits it too. A container sees its own as the topmost."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="replace").splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if controllers not in _CGROUP_FILES:
            continue
        limit_file, use_file, cache_keys = _CGROUP_FILES[controllers]
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with contextlib.suppress(OSError, ValueError):  # No such group in sight, or a limit of "max".
                limit, use = (int((folder / file).read_text()) for file in (limit_file, use_file))
                statistics = _figures(folder / "memory.stat")
                yield Room(limit, max(0, limit - use + sum(statistics.get(key, 0) for key in cache_keys)))


def _figures(path: Path) -> dict[str, int]:
    """Of lines such as `MemTotal: 1024 kB`."""
    lines = (line.split() for line in path.read_text(errors="replace").splitlines())
    return {words[0].rstrip(":"): int(words[1]) for words in lines if words[1:] and words[1].isdecimal()}
