"""Where the ranks meet while they start: a store that rank 0 serves, and that lasts for one job."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fullbore.errors import RunError
from fullbore.place import LOOPBACK, Place, name_ranks

_START_UP_SECONDS = 600  # Tokenizing and loading weights may take longer than a short --timeout.


@dataclass(frozen=True)
class Meeting:
    store: dist.Store
    place: Place
    own_address: str = LOOPBACK  # Of the interface by which this rank reaches rank 0.
    leaders_address: str = LOOPBACK  # Of rank 0, as seen from here.

    @staticmethod
    def alone() -> "Meeting":
        return Meeting(dist.HashStore(), Place())

    @staticmethod
    def open(
        place: Place,
        timeout: float,
        port: int,
        listener: int | None,
        own_address: str = LOOPBACK,
        leaders_address: str = LOOPBACK,
    ) -> "Meeting":
        """Rank 0 brings a socket that listens. Left to itself, the store would do so on every interface."""
        try:
            store = dist.TCPStore(
                leaders_address,
                port,
                is_master=place.rank == 0,
                timeout=timedelta(seconds=max(timeout, _START_UP_SECONDS)),
                wait_for_workers=False,
                master_listen_fd=listener,
            )
        except RuntimeError as error:
            raise RunError(f"cannot reach rank 0 at {leaders_address}, port {port}: {_gist(error)}") from None
        return Meeting(store, place, own_address, leaders_address)

    def exchange(self, point: str, value: Any = None, ranks: Sequence[int] | None = None) -> list[Any]:
        """Waits until `ranks`, or else all, have come to the named point. Returns what each brought."""
        self._bring(point, value)
        return self._collect(point, range(self.place.size) if ranks is None else ranks)

    def gather(self, point: str, value: Any) -> list[Any]:
        """As `exchange` on rank 0. The others do not wait, and get nothing."""
        self._bring(point, value)
        return self._collect(point, range(self.place.size)) if self.place.rank == 0 else []

    def _bring(self, point: str, value: Any) -> None:
        try:
            self.store.set(f"{point}/{self.place.rank}", json.dumps(value))
        except RuntimeError as error:
            raise RunError(f"lost touch with rank 0 before `{point}`: {_gist(error)}") from None

    def _collect(self, point: str, ranks: Sequence[int]) -> list[Any]:
        try:
            return [
                json.loads(value) for value in self.store.multi_get([f"{point}/{rank}" for rank in ranks])
            ]
        except dist.DistStoreError:
            absent = [rank for rank in ranks if not self.store.check([f"{point}/{rank}"])]
            raise RunError(
                f"{name_ranks(absent or ranks)} did not get to `{point}` in time. "
                "If start-up is only slow, raise --timeout."
            ) from None
        except RuntimeError as error:
            raise RunError(f"lost touch with rank 0 at `{point}`: {_gist(error)}") from None


def _gist(error: RuntimeError) -> str:
    return str(error).partition("\n")[0]
