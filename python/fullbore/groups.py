"""Makes the engine's process groups. They are built directly on a store, and torch.distributed keeps none."""

import functools
import os
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fullbore import hosts
from fullbore._native import Group
from fullbore.errors import RunError
from fullbore.meeting import Meeting
from fullbore.place import LOOPBACK, name_ranks


@dataclass
class Groups:
    meeting: Meeting
    transport: str  # As asked for.
    device: str
    timeout: float
    transports_used: set[str] = field(default_factory=set)
    _nccl_backends: list[Any] = field(default_factory=list)

    def connect(self, name: str, ranks: list[int]) -> Group:
        transport = hosts.choose_transport(self.transport, self._peers, ranks)
        self.transports_used.add(transport)
        # Ranks start unevenly, and the meeting has more patience than a group with a short timeout.
        self.meeting.exchange(f"connect {name}", ranks=ranks)
        store = dist.PrefixStore(f"group {name}", self.meeting.store)
        rank, size = ranks.index(self.meeting.place.rank), len(ranks)
        try:
            if transport == "shm":
                return Group.shared_memory(store, rank, size, self.timeout, name=name, ranks=ranks)
            if transport == "nccl":
                return Group.from_backend(self._nccl(store, rank, name, ranks), self.device, name, ranks)
            return Group.from_backend(self._gloo(store, rank, size), "cpu", name, ranks)
        except RuntimeError as error:
            raise RunError(f"cannot connect {name_ranks(ranks)} over {transport}: {error}") from None

    def close(self) -> None:
        """After a run that went well. NCCL must finish what it has queued before the process exits."""
        for backend in self._nccl_backends:
            backend.shutdown()

    @functools.cached_property
    def _peers(self) -> list[hosts.Peer]:
        """Not asked before the first group, which has all ranks: some are started only then."""
        gpu = None if self.device == "cpu" else str(torch.cuda.get_device_properties(self.device).uuid)
        own = hosts.Peer(hosts.this_host(), gpu, self.meeting.leaders_address)
        return [hosts.Peer(*fields) for fields in self.meeting.exchange("hosts", own)]

    def _gloo(self, store: dist.Store, rank: int, size: int) -> Any:
        gloo: Any = dist.ProcessGroupGloo  # torch's stubs lack the constructor that takes options.
        timeout = timedelta(seconds=self.timeout)
        on_one_host = len({peer.host for peer in self._peers}) == 1
        if not on_one_host and os.environ.get("GLOO_SOCKET_IFNAME"):
            return gloo(store, rank, size, timeout)  # This constructor obeys it.
        address = LOOPBACK if on_one_host else hosts.reachable_address(self.meeting.own_address, self._peers)
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=address)]
        options._timeout = timeout
        return gloo(store, rank, size, options)

    def _nccl(self, store: dist.Store, rank: int, name: str, ranks: list[int]) -> Any:
        options: Any = dist.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=self.timeout)
        options.group_name = name
        options.global_ranks_in_group = ranks
        self._nccl_backends.append(dist.ProcessGroupNCCL(store, rank, len(ranks), options))
        return self._nccl_backends[-1]
