"""Which ranks share a host, and so how a group of them talks."""

import ipaddress
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fullbore.errors import UserError
from fullbore.place import name_ranks


class Peer(NamedTuple):
    host: str
    gpu: str | None  # Its UUID.
    leaders_address: str  # Of rank 0, as this rank reaches it.


def this_machine() -> str:
    """Names the running kernel. Host names do not: containers have their own, and clones have the same."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def this_host() -> str:
    """The same for processes that can open each other's memory through /proc, and meet on loopback."""
    namespaces = [Path("/proc/self/ns", kind) for kind in ("user", "pid", "net")]
    return " ".join([this_machine(), str(os.geteuid()), *map(os.readlink, filter(Path.exists, namespaces))])


def choose_transport(asked: str, peers: Sequence[Peer], ranks: Sequence[int]) -> str:
    """For the group of `ranks`, in a job of `peers`."""
    gpu_each = len({peer.gpu for peer in peers} - {None}) == len(peers)
    elsewhere = [rank for rank in ranks if peers[rank].host != peers[ranks[0]].host]
    if asked == "nccl" and not gpu_each:
        raise UserError("--transport nccl needs a GPU of its own for each rank. Use shm or gloo.")
    if asked == "shm" and elsewhere:
        raise UserError(
            f"--transport shm needs all ranks on one host, but rank {ranks[0]} does not share its host, "
            f"container or user with {name_ranks(elsewhere)}. Use auto."
        )
    if asked != "auto":
        return asked
    if gpu_each:
        return "nccl"
    return "gloo" if elsewhere else "shm"


def reachable_address(own_address: str, peers: Sequence[Peer]) -> str:
    """Where other hosts reach a rank that reaches rank 0 from `own_address`.

    On rank 0's host that may be loopback, since Debian resolves a host's own name so. The others know better.
    """
    candidates = [own_address, *(peer.leaders_address for peer in peers)]
    return next((found for found in candidates if not ipaddress.ip_address(found).is_loopback), own_address)
