"""Times training steps of Fullbore and of PyTorch, in turns, on the same cores and the same batch.

Fullbore runs one sequence a microbatch. In the first round, PyTorch also tries larger microbatches, and keeps
the fastest size.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from fullbore.place import Place, take_cores, usable_cores
from shapes import SEQUENCE, SHAPES

Process = subprocess.Popen[bytes]

FULLBORE_FLAGS = {
    "zb-v": ["--pp=2", "--schedule=zb-v"],
    "1f1b": ["--pp=2", "--schedule=1f1b"],
    "dp": ["--dp=2"],
    "1": [],
}
# glibc would hand PyTorch's large tensors back to the kernel, and fault them in again at every step.
PEER_ENVIRONMENT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


@dataclass(frozen=True)
class Contestant:
    system: str
    layout: str
    dtype: str = "fp32"
    compiled: bool = False

    @property
    def ranks(self) -> int:
        return 1 if self.layout == "1" else 2

    @property
    def name(self) -> str:
        layout = {"1": "eager", "dp": "ddp"}.get(self.layout, self.layout) if self.is_peer else self.layout
        name = f"{self.system}-{layout}{'-compile' * self.compiled}{'-bf16' * (self.dtype == 'bf16')}"
        return name.replace("eager-compile", "compile")

    @property
    def is_peer(self) -> bool:
        return self.system == "torch"


@dataclass
class Timing:
    micro_batch: int
    seconds: list[float] = field(default_factory=list)
    peak_memory: int = 0  # Summed over the ranks.

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


CONTESTANTS = {
    contestant.name: contestant
    for contestant in [
        *(Contestant("fullbore", layout, dtype) for dtype in ("fp32", "bf16") for layout in FULLBORE_FLAGS),
        # PyTorch cannot compile a split backward, so ZB-V has no compiled twin.
        *(Contestant("torch", layout, compiled=c) for layout in ("1", "dp", "1f1b") for c in (False, True)),
        Contestant("torch", "zb-v"),
        *(Contestant("torch", layout, "bf16", compiled=c) for layout in ("1", "dp") for c in (False, True)),
    ]
}


def default_contestants(device: str) -> list[Contestant]:
    if device == "cuda":
        return [contestant for contestant in CONTESTANTS.values() if contestant.ranks == 1]
    # On a CPU without bf16 products, one step of PyTorch in bf16 takes minutes.
    return [c for c in CONTESTANTS.values() if c.dtype == "fp32" or c.name == "fullbore-zb-v-bf16"]


class Arena:
    """The inputs that all contestants share, and the ways to run them."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args = args
        self.shape = SHAPES[args.model]
        self.steps = args.warmup + args.steps
        self.folder = folder
        (folder / "config.json").write_text(json.dumps(self.shape.config()))
        count = self.steps * self.shape.batch * SEQUENCE + 1
        np.save(folder / "tokens.npy", np.random.default_rng(0).integers(self.shape.vocabulary, size=count))

    def micro_batches(self, contestant: Contestant) -> list[int]:
        """The sizes worth trying."""
        if self.args.micro_batch or not contestant.is_peer:
            return [self.args.micro_batch or 1]
        if contestant.layout in ("1", "dp"):
            return sorted({1, self.shape.batch // contestant.ranks})
        return [size for size in (1, 2) if self.shape.batch // size >= contestant.ranks]

    def run(self, contestant: Contestant, timing: Timing) -> Timing:
        """Adds the steps of one more run to `timing`."""
        with tempfile.TemporaryDirectory(dir=self.folder) as out:
            flags = [f"--data={self.folder}/tokens.npy", f"--out={out}", f"--steps={self.steps}"]
            flags += [f"--dtype={contestant.dtype}", f"--device={self.args.device}"]
            start = self._start_peer if contestant.is_peer else self._start_fullbore
            wait_for(contestant, start(contestant, timing.micro_batch, flags))
            metrics = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
        seconds = [step["seconds"] for step in metrics[self.args.warmup :]]
        print(f"  {contestant.name:<24} microbatch {timing.micro_batch}:", *(f"{s:.3f} s" for s in seconds))
        timing.seconds += seconds
        timing.peak_memory = max(timing.peak_memory, sum(metrics[-1]["peak_memory_bytes"]))
        return timing

    def _start_fullbore(self, who: Contestant, micro_batch: int, flags: list[str]) -> list[Process]:
        command = [sys.executable, "-m", "fullbore", "train", *flags, *FULLBORE_FLAGS[who.layout]]
        command += [f"--model={self.folder}", f"--seq-len={SEQUENCE}", f"--batch-size={self.shape.batch}"]
        command += [f"--micro-batch-size={micro_batch}", "--lr=1e-4", "--no-shuffle"]
        return [subprocess.Popen(command, stdout=subprocess.DEVNULL)]

    def _start_peer(self, who: Contestant, micro_batch: int, flags: list[str]) -> list[Process]:
        command = [sys.executable, str(Path(__file__).with_name("torch_peer.py")), *flags]
        command += [f"--model={self.args.model}", f"--layout={who.layout}", f"--ranks={who.ranks}"]
        command += [f"--micro-batch={micro_batch}", *["--compile"] * who.compiled]
        threads = max(1, usable_cores() // who.ranks)
        return [
            subprocess.Popen(
                [*command, f"--rank={rank}"],
                env=os.environ | PEER_ENVIRONMENT | {"OMP_NUM_THREADS": str(threads)},
                preexec_fn=functools.partial(take_cores, Place(rank, who.ranks, rank, who.ranks), threads),
            )
            for rank in range(who.ranks)
        ]


def wait_for(contestant: Contestant, processes: list[Process]) -> None:
    try:
        while (codes := {process.poll() for process in processes}) != {0}:
            if codes - {0, None}:
                sys.exit(f"{contestant.name} failed")
            time.sleep(0.2)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def first_round(arena: Arena, contestants: list[Contestant]) -> dict[Contestant, Timing]:
    timings: dict[Contestant, Timing] = {}
    for contestant in contestants:
        # Compiling for every size would take longer than all the rest.
        eager = timings.get(Contestant(contestant.system, contestant.layout, contestant.dtype))
        sizes = [eager.micro_batch] if eager else arena.micro_batches(contestant)
        trials = [arena.run(contestant, Timing(size)) for size in sizes]
        timings[contestant] = min(trials, key=lambda timing: timing.median)
    return timings


def print_table(arena: Arena, timings: dict[Contestant, Timing]) -> None:
    fastest_peer = min((timing.median for who, timing in timings.items() if who.is_peer), default=None)
    tokens = arena.shape.batch * SEQUENCE
    table = Table(f"{arena.args.model} on {arena.args.device}", box=box.MARKDOWN)
    for heading in ("microbatch", "tokens/s", "range", "GFLOP/s", "peak GiB", "x fastest peer"):
        table.add_column(heading, justify="right")
    for contestant, timing in timings.items():
        table.add_row(
            contestant.name,
            str(timing.micro_batch),
            f"{tokens / timing.median:.0f}",
            f"{tokens / max(timing.seconds):.0f}-{tokens / min(timing.seconds):.0f}",
            f"{tokens * arena.shape.flop / timing.median / 1e9:.0f}",
            f"{timing.peak_memory / 2**30:.2f}",
            f"{fastest_peer / timing.median:.2f}" if fastest_peer else "",
        )
    Console(width=120).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="small")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", metavar="NAME,...", help=f"from {', '.join(CONTESTANTS)}")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3, help="timed steps a run")
    parser.add_argument("--warmup", type=int, default=1, help="steps before those")
    parser.add_argument("--micro-batch", type=int, help="sequences a microbatch, for all contestants")
    args = parser.parse_args()
    names = args.only.split(",") if args.only else []
    if unknown := [name for name in names if name not in CONTESTANTS]:
        parser.error(f"unknown contestant {unknown[0]}")
    contestants = [CONTESTANTS[name] for name in names] or default_contestants(args.device)

    with tempfile.TemporaryDirectory() as folder:
        arena = Arena(args, Path(folder))
        print(f"Round 1 of {args.rounds}")
        timings = first_round(arena, contestants)
        for number in range(2, args.rounds + 1):
            print(f"Round {number} of {args.rounds}")
            for contestant, timing in timings.items():
                arena.run(contestant, timing)
        print_table(arena, timings)


if __name__ == "__main__":
    main()
