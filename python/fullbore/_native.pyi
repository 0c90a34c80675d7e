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

    def all_gather(self, own: torch.Tensor, /) -> torch.Tensor: ...
    def send(self, tensor: torch.Tensor, to: int, /) -> None: ...
    def receive(self, tensor: torch.Tensor, source: int, /) -> None: ...
    def abort(self) -> None: ...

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

class Evaluator:
    """One rank of `fullbore eval`. See engine/evaluator.h."""

    def __init__(
        self, settings: str, rank: int, world_size: int, connect: Callable[[str, list[int]], Group]
    ) -> None: ...
    def describe(self) -> str: ...
    def run(self, on_batch: Callable[[str], None]) -> None: ...
    def activity(self) -> str: ...

class Generator:
    """Continues one text. See engine/generator.h."""

    def __init__(self, settings: str) -> None: ...
    def room(self) -> int: ...
    def extend(self, tokens: Sequence[int]) -> torch.Tensor: ...

class Planner:
    """Settings, hardware and answers are JSON. See engine/planner/planner.h."""

    def __init__(self, settings: str, hardware: str, thorough: bool) -> None: ...
    def describe(self) -> str: ...
    def predict(self) -> str: ...
    def fastest(self, count: int) -> str: ...
    def leanest(self) -> str: ...
    def choose(self) -> str: ...

def measure_speeds(settings: str, hardware: str, folder: str) -> str:
    """See engine/planner/measure.h."""

class Kept:
    """What an operation keeps for its backward. See nn/foreign.h."""

    def get(self) -> torch.Tensor: ...

class Pass:
    """One forward of one block, for as long as it lasts. Parameters go by their places in the block."""

    block: int
    microbatch: int
    seed: int

    def stand_in(self, parameter: int, /) -> torch.Tensor: ...
    def keep(self, tensor: torch.Tensor, /) -> Kept: ...
    def linear(self, x: torch.Tensor, weight: int, bias: int | None, /) -> torch.Tensor: ...
    def transposed_linear(self, x: torch.Tensor, weight: int, bias: int | None, /) -> torch.Tensor: ...
    def embed(self, ids: torch.Tensor, table: int, padding_row: int, /) -> torch.Tensor: ...
    def loss_term(self, term: torch.Tensor, /) -> torch.Tensor: ...

class BlockEngine:
    """One rank of an engine whose blocks call Python. Every rank makes the same calls."""

    def __init__(
        self, settings: str, rank: int, size: int, connect: Callable[[str, list[int]], Group], /
    ) -> None: ...
    def rate(self, step: int, /) -> float: ...
    def newest_files(self) -> dict[str, bytes]:
        """Of the checkpoint that there is to resume, if any."""

    def build(self, plan: str, parameters: str, placement: list[int], /) -> list[int]:
        """Returns each block's pipeline rank. Then comes `resume`, or `write` for all that it `holds`."""

    def holds(self, name: str, /) -> bool: ...
    def write(self, name: str, values: torch.Tensor, /) -> None: ...
    def resume(self) -> tuple[int, dict[str, bytes], list[str]]:
        """Returns the checkpoint's step and files, and warnings."""

    def step(
        self,
        step: int,
        lr: float,
        microbatches: list[int],
        has_targets: bool,
        forward: Callable[[Pass, list[torch.Tensor]], list[torch.Tensor]],
        /,
    ) -> str:
        """Returns a line of metrics."""

    def evaluate(
        self,
        step: int,
        microbatches: list[int],
        forward: Callable[[Pass, list[torch.Tensor]], list[torch.Tensor]],
        /,
    ) -> float: ...
    def activity(self) -> str: ...
    def gather(self, name: str, /) -> torch.Tensor:
        """None on all ranks but 0."""

    def save(self, step: int, files: dict[str, bytes], /) -> None: ...
    def close(self) -> None:
        """After a step that failed, this ends the other ranks' waits."""
