"""Joins the job, and carries what the ranks tell each other outside the engine's steps."""

import dataclasses
import functools
import itertools
import json
import os
import socket
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fullbore._native import Group
from fullbore.ending import Ending
from fullbore.errors import RunError
from fullbore.groups import Groups
from fullbore.launch import launchers, rendezvous
from fullbore.launch.line import allowed_silence
from fullbore.launch.member import Member
from fullbore.meeting import Meeting
from fullbore.place import Place


class _Job:
    """The one that this process belongs to. All its ranks make their engines in the same order."""

    def __init__(self) -> None:
        self.meeting: Meeting | None = None
        self.engines = itertools.count()


_JOB = _Job()


def join(timeout: float) -> Meeting:
    """A meeting for one engine."""
    if _JOB.meeting is None or _JOB.meeting.place.size == 1:
        _JOB.meeting = _join_torch() if dist.is_initialized() else _join_launcher(timeout)
    store = dist.PrefixStore(f"fullbore engine {next(_JOB.engines)}", _JOB.meeting.store)
    return dataclasses.replace(_JOB.meeting, store=store)


def _join_torch() -> Meeting:
    """The user's own process group may have taken the port at which the ranks would meet."""
    rank = dist.get_rank()
    place = Place(rank, dist.get_world_size(), int(os.environ.get("LOCAL_RANK", rank)))
    return Meeting(dist.distributed_c10d._get_default_store(), place, *_addresses())


def _addresses() -> tuple[str, ...]:
    """This rank's, and that of rank 0. Connecting a datagram socket only looks up the route."""
    if (host := os.environ.get("MASTER_ADDR")) is None:
        return ()
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0], probe.getpeername()[0]


def _join_launcher(timeout: float) -> Meeting:
    """The referee sees the ranks together, and then leaves: the rest of the process is the user's."""
    if (launcher := launchers.find()) is None:
        return Meeting.alone()
    arrival = rendezvous.arrive(launcher, timeout, allowed_silence(timeout, starting=True))
    addresses = arrival.own_address, arrival.leaders_address
    meeting = Meeting.open(launcher.place, timeout, arrival.store_port, arrival.store_listener, *addresses)
    failures: list[Ending] = []
    Member(arrival.line, launcher.place, timeout, lambda ending, _: failures.append(ending)).run(Ending)
    if failures:
        raise RunError(failures[0].message)
    return meeting


class Team:
    """All ranks of one engine. Each makes the same calls."""

    def __init__(self, groups: Groups) -> None:
        self.rank = groups.meeting.place.rank
        self.size = groups.meeting.place.size
        self.groups = groups
        self._group = groups.connect("modules", list(range(self.size))) if self.size > 1 else Group()
        self._builds: Iterator[int] = itertools.count()

    def connector(self) -> "functools.partial[Group]":
        """For a native engine, whose groups must not have the names of an earlier one's."""
        return functools.partial(_connect, self.groups, next(self._builds))

    def all_gather(self, own: Tensor) -> Tensor:
        return self._group.all_gather(own)

    def pass_on(self, tensor: Tensor, ranks: Sequence[int]) -> None:
        """Copies the tensor of the first of the ranks into those of the others, along a binomial tree."""
        if self.rank not in ranks or tensor.numel() == 0:
            return
        place = ranks.index(self.rank)
        reach = 1 << place.bit_length()
        if place > 0:
            self._group.receive(tensor, ranks[place - reach // 2])
        while place + reach < len(ranks):
            self._group.send(tensor, ranks[place + reach])
            reach *= 2

    def from_leader(self, value: Any) -> Any:
        """Rank 0's value, by way of JSON."""
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        text = text.clone().resize_(int(self.all_gather(torch.tensor([len(text)]))[0]))
        self.pass_on(text, range(self.size))
        return json.loads(text.numpy().tobytes())

    def abort(self) -> None:
        self._group.abort()


def _connect(groups: Groups, build: int, name: str, ranks: list[int]) -> Group:
    return groups.connect(f"{name} ({build})" if build else name, ranks)
