"""Makes the engine's process groups. They are built directly on a store, and torch.distributed keeps none."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fullbore._native import Group
from fullbore.errors import RunError
from fullbore.place import Place


@dataclass(frozen=True)
class Groups:
    store: dist.Store
    place: Place
    transport: str
    device: str
    timeout: float
    _nccl_backends: list[Any] = field(default_factory=list)

    def connect(self, name: str, ranks: list[int]) -> Group:
        # Ranks start unevenly, and the store has more patience than a group with a short timeout.
        self.meet(f"connect {name}", ranks)
        store = dist.PrefixStore(f"group {name}", self.store)
        rank, size = ranks.index(self.place.rank), len(ranks)
        try:
            if self.transport == "shm":
                return Group.shared_memory(store, rank, size, self.timeout, name=name, ranks=ranks)
            if self.transport == "nccl":
                return Group.from_backend(self._nccl(store, rank, name, ranks), self.device, name, ranks)
            return Group.from_backend(self._gloo(store, rank, size), "cpu", name, ranks)
        except RuntimeError as error:
            raise RunError(f"cannot connect ranks {ranks} over {self.transport}: {error}") from None

    def meet(self, name: str, ranks: Iterable[int], *, wait: bool = True) -> None:
        """Tells `ranks` that this rank has come to the named point, and waits until they all have."""
        try:
            self.store.set(f"{name}/{self.place.rank}", "")
            if wait:
                self.store.wait([f"{name}/{rank}" for rank in ranks])
        except RuntimeError as error:
            raise RunError(f"the other ranks did not come to `{name}`: {error}") from None

    def close(self) -> None:
        """After a run that went well. NCCL must finish what it has queued before the process exits."""
        for backend in self._nccl_backends:
            backend.shutdown()

    def _gloo(self, store: dist.Store, rank: int, size: int) -> Any:
        gloo: Any = dist.ProcessGroupGloo  # torch's stubs lack the constructor that takes options.
        timeout = timedelta(seconds=self.timeout)
        if not self.place.on_one_host:
            return gloo(store, rank, size, timeout)  # This one obeys GLOO_SOCKET_IFNAME.
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = timeout
        return gloo(store, rank, size, options)

    def _nccl(self, store: dist.Store, rank: int, name: str, ranks: list[int]) -> Any:
        options: Any = dist.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=self.timeout)
        options.group_name = name
        options.global_ranks_in_group = ranks
        self._nccl_backends.append(dist.ProcessGroupNCCL(store, rank, len(ranks), options))
        return self._nccl_backends[-1]
