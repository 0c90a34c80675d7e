"""The keyword arguments of `Engine`, which are the flags of `fullbore train`."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy
import torch
from torch import nn

from fullbore.errors import UserError
from fullbore.modules import blocks
from fullbore.options import OPTIONS
from fullbore.spelling import did_you_mean
from fullbore.values import Integer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Keywords(TypedDict, total=False):
    lr: float
    steps: int
    lr_schedule: Literal["constant", "cosine", "linear", "wsd"]
    warmup_steps: int
    betas: Sequence[float]
    eps: float
    weight_decay: float
    clip: float
    dtype: Literal["fp32", "bf16", "fp16"] | torch.dtype
    master: Literal["shared", "separate"]
    moments: Literal["fp32", "bf16", "8bit"]
    loss_scale: float
    pp: int
    dp: int
    zero: int
    shard_group: int
    accumulate: Literal["shard", "full"]
    schedule: str | os.PathLike[str]
    chunks: int
    schedule_memory: float
    recompute: bool
    offload: str | Sequence[str]
    offload_dir: str | os.PathLike[str]
    out: str | os.PathLike[str]
    save_every: int
    keep_checkpoints: int
    resume: bool
    overwrite: bool
    seed: int
    device: str | torch.device
    threads: int
    transport: Literal["auto", "shm", "gloo", "nccl"]
    reproducible: bool
    timeout: float


_KINDS = {"microbatches": Integer()} | {key: OPTIONS[key].kind for key in Keywords.__annotations__}
# Any other flag is refused too, so that a new one is never accepted and ignored.
_REASONS = {
    ("tp", "sp", "ep"): "only the built-in models can be divided so",
    ("batch_size", "micro_batch_size"): "step takes the whole batch, and microbatches says how to cut it",
    ("post_validation",): "a step does not know the next batch",
    ("dropout", "balance_loss"): "set it in the model",
    ("trace",): "it writes no files but checkpoints",
}
_OTHER_REASON = "your own loop reads the data, and calls step and evaluate"


def check(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """As the flags would give them. None counts as absent."""
    given = {}
    for key, value in keywords.items():
        if key not in _KINDS:
            reason = next((text for keys, text in _REASONS.items() if key in keys), _OTHER_REASON)
            ending = f": {reason}." if key in OPTIONS else f".{did_you_mean(key, _KINDS)}"
            raise UserError(f"Engine takes no {key}{ending}")
        try:
            if value is not None:
                given[key] = _KINDS[key].from_value(_spelt(value))
        except ValueError as error:
            raise UserError(f"{key} {error}") from None
    if given.get("lr_schedule", "constant") != "constant" and "steps" not in given:
        raise UserError(f"lr_schedule {given['lr_schedule']} needs steps, to know when to end.")
    _check_output(given)
    return given


def _spelt(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return next((name for name, dtype in DTYPES.items() if dtype == value), str(value))
    if isinstance(value, os.PathLike | torch.device):
        return str(value)
    if isinstance(value, numpy.generic):
        return value.item()
    return [*map(_spelt, value)] if isinstance(value, tuple | list) else value


def _check_output(given: Mapping[str, Any]) -> None:
    if "out" not in given:
        if needy := [
            key for key in ("save_every", "keep_checkpoints", "resume", "overwrite") if given.get(key)
        ]:
            raise UserError(f"{needy[0]} needs out, the folder for checkpoints.")
    elif given.get("resume") and given.get("overwrite"):
        raise UserError("resume continues a run and overwrite replaces it. Give one of the two.")


def with_defaults(given: Mapping[str, Any], model: nn.Module, ranks: int) -> dict[str, Any]:
    """Adds those that differ from the defaults of `train`."""
    placed = [rank for module in model.modules() if (rank := blocks.rank_of(module)) is not None]
    natural_pp = ranks // given["dp"] if "dp" in given else min(max(placed, default=0) + 1, ranks)
    pp = given.get("pp", max(natural_pp, 1))
    dp = given.get("dp", max(ranks // pp, 1))
    if pp * dp != ranks:
        raise UserError(
            f"pp={pp} and dp={dp} need {pp * dp} ranks, but the job has {ranks}. "
            f"Start the script with `torchrun --nproc-per-node {pp * dp}`."
        )
    if pp > 1 and placed and max(placed) >= pp:
        raise UserError(f"a block is placed on rank {max(placed)}, but pp is {pp}.")
    defaults = {"pp": pp, "dp": dp, "microbatches": 2 * pp if pp > 1 else 1}
    constant = {} if "steps" in given else {"lr_schedule": "constant"}
    return defaults | constant | dict(given) | {"dtype": given.get("dtype") or _dtype_of(model)}


def _dtype_of(model: nn.Module) -> str:
    """That of its largest parameter. PEFT keeps small adapters in fp32 beside 16-bit weights."""
    dtype = max(model.parameters(), key=torch.numel).dtype
    if dtype not in DTYPES.values():
        raise UserError(f"the model is in {dtype}. Give dtype, which is one of {', '.join(DTYPES)}.")
    return str(_spelt(dtype))


def for_native(settings: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """In terms of `train`, with a sequence standing for each microbatch."""
    batch = {"batch_size": settings["microbatches"] * settings["dp"], "micro_batch_size": 1}
    return {"out": ".", **settings, **batch, "device": str(device), "post_validation": "off"}


def without_dashes(message: str) -> str:
    """Turns the flags in one of the engine's messages into keywords."""
    keys = {option.flag: key for key, option in OPTIONS.items()}
    message = message.replace("--batch-size, --micro-batch-size and --dp make", "microbatches is")
    return re.sub(r"(?<![^\s])--[a-z-]+", lambda flag: keys.get(flag[0], flag[0]), message)
