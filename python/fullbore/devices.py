"""Chooses a rank's device."""

import os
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


def load_kernels_eagerly(transport: str, place: Place) -> None:
    """Loading one on first use can wait for a posted receive, which in turn waits for this rank.

    The driver reads the variable once, so this must come before anything asks about a GPU.
    """
    if place.size > 1 and transport in ("auto", "nccl"):
        os.environ.setdefault("CUDA_MODULE_LOADING", "EAGER")


def take_device(asked: str | None, transport: str, place: Place) -> str:
    import torch  # Slow to import.

    if asked != "cpu":
        load_kernels_eagerly(transport, place)
    device = choose_device(asked, place, 0 if asked == "cpu" else torch.cuda.device_count())
    if device != "cpu":
        torch.cuda.set_device(device)
    elif transport == "nccl":
        raise UserError("--transport nccl needs a GPU for each rank. Use shm or gloo.")
    return device
