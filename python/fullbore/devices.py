"""Chooses a rank's device."""

import re

from fullbore.errors import UserError
from fullbore.place import Place


def choose_device(asked: str | None, place: Place, gpus: int) -> str:
    """Returns cpu or cuda:N, on a host that has this many GPUs."""
    if asked == "cpu" or (asked is None and gpus == 0):
        return "cpu"
    match = re.fullmatch(r"cuda(?::([0-9]+))?", asked or "cuda")
    if match is None:
        raise UserError(f"--device must be cpu, cuda or cuda:N, not {asked}.")
    if gpus == 0:
        raise UserError(
            f"--device {asked}: torch sees no GPU. Check the driver, and that torch is a CUDA build."
        )
    index = place.local_rank % gpus if match[1] is None else int(match[1])
    if index >= gpus:
        raise UserError(f"--device {asked}: the last GPU that torch sees is cuda:{gpus - 1}.")
    return f"cuda:{index}"
