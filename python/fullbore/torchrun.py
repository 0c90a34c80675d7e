"""Joins the job that torchrun, or anything that sets its variables, has started."""

import contextlib
import os
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

from fullbore.errors import UserError
from fullbore.place import Place

if TYPE_CHECKING:
    from torch.distributed import Store


def find_place() -> Place | None:
    """None outside such a job. A job of one counts as none: cluster schedulers set that for any process."""
    if "RANK" not in os.environ or (size := _number("WORLD_SIZE", 1)) == 1:
        return None
    if (rank := _number("RANK", 0)) >= size:
        raise UserError(f"the environment has RANK={rank}, which is not below WORLD_SIZE={size}.")
    if not os.environ.get("MASTER_ADDR") or not 0 < _number("MASTER_PORT", 0) < 2**16:
        raise UserError(
            "the environment has RANK and WORLD_SIZE, but no valid MASTER_ADDR and MASTER_PORT. "
            "Set all four, as torchrun does, or unset RANK to let Fullbore start the ranks."
        )
    # All ranks must come to the same transport, so where nothing says who shares a host, none do.
    return Place(rank, size, _number("LOCAL_RANK", 0), max(1, _number("LOCAL_WORLD_SIZE", 1)))


def open_store(place: Place, timeout: timedelta) -> "Store":
    from torch.distributed import PrefixStore, TCPStore

    store = TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=place.rank == 0 and not _agent_hosts_store(),
        timeout=timeout,
        wait_for_workers=False,
    )
    # The agent's store keeps the keys of attempts that failed.
    return PrefixStore(f"fullbore/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)


@contextlib.contextmanager
def turn_to_report(*, may_be_a_consequence: bool) -> Iterator[bool]:
    """Lets only the first rank of a host report its failure. Outside torchrun, each process reports."""
    if not _agent_hosts_store():
        yield True
        return
    key = f"failure/{os.environ.get('GROUP_RANK', '0')}"
    try:
        store = open_store(Place(), timedelta(seconds=5))
        if may_be_a_consequence:
            time.sleep(1)  # Lets a rank that knows the cause go first.
        first = store.add(key, 1) == 1
        if not first:
            store.wait([f"{key}/reported"])  # torchrun ends all ranks as soon as one exits.
    except RuntimeError:
        yield True
        return
    yield first
    with contextlib.suppress(RuntimeError):
        store.set(f"{key}/reported", "")


def _agent_hosts_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, str(default))
    if not text.isdecimal():
        raise UserError(f"the environment has {variable}={text}, which is not a whole number.")
    return int(text)
