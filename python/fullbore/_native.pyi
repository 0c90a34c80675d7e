from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

class Group:
    """Some ranks that talk to each other. Its `name` and its `ranks` in the job are for error messages."""

    @staticmethod
    def from_backend(backend: object, device: str, name: str = "", ranks: Sequence[int] = ()) -> Group:
        """Wrap a ProcessGroupGloo or ProcessGroupNCCL, which reaches tensors on `device`."""

    @staticmethod
    def shared_memory(
        store: dist.Store,
        rank: int,
        size: int,
        timeout_seconds: float,
        strict: bool = False,
        name: str = "",
        ranks: Sequence[int] = (),
    ) -> Group:
        """Connect ranks of one host. With `strict`, a send blocks until its receive is posted."""

TILE: int

def step_adamw(
    weights: torch.Tensor,
    gradient: torch.Tensor,
    planes: dict[str, torch.Tensor],
    *,
    number: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    reference_kernels: bool = False,
) -> None:
    """Updates the weights and the tensors of their state, which optimizer.py lays out."""

def check_config(path: str) -> None:
    """Refuse a config.json that describes a model which Fullbore does not implement."""

def export_checkpoint(source: str, folder: str, dtype: str | None = None) -> tuple[int, list[str]]:
    """Make a Hugging Face folder of the newest whole checkpoint. Returns step and warnings."""

class Trainer:
    """One rank of `fullbore train`. Every rank makes the same calls. See engine/trainer.h."""

    def __init__(
        self, settings: str, rank: int, world_size: int, connect: Callable[[str, list[int]], Group]
    ) -> None: ...
    def describe(self) -> str: ...
    def run(self, on_step: Callable[[str], None], companions: dict[str, bytes] = ...) -> bool: ...
    def request_stop(self) -> None: ...
    def activity(self) -> str: ...
    def export(self, folder: str) -> None: ...
    def first_gradients(self) -> dict[str, torch.Tensor]: ...
