"""Training runs that stand still between their turns, so that several can share the cores step by step."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fullbore.place import Place, take_cores, usable_cores
from shapes import SHAPES

STEPS = 1000  # No race is longer. Up to this many, Fullbore prints a line for each.
FULLBORE_LAYOUTS = {
    "zb-v": ["--pp=2", "--schedule=zb-v"],
    "1f1b": ["--pp=2", "--schedule=1f1b"],
    "interleaved": ["--pp=2", "--schedule=interleaved"],
    "dp": ["--dp=2"],
    "1": ["--dp=1"],
    "zero-3": ["--dp=2", "--zero=3"],
    "reproducible": ["--dp=2", "--zero=3", "--reproducible"],
    "tp": ["--tp=2"],
    "sp": ["--tp=2", "--sp"],
}
# glibc would hand PyTorch's large tensors back to the kernel, and fault them in again at every step.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True)
class Contestant:
    system: str
    layout: str
    dtype: str = "fp32"
    compiled: bool = False
    micro_batch: int = 1
    lean: bool = False  # Without KEEP_FREED_MEMORY, which raises the peak.
    flags: tuple[str, ...] = ()  # Of `fullbore train`, which win over all others.

    @property
    def ranks(self) -> int:
        return 1 if self.layout == "1" else 2

    @property
    def replicas(self) -> int:
        """Among which a step's batch is divided."""
        return 2 if self.layout in ("dp", "zero-3", "reproducible", "fsdp2") else 1

    @property
    def name(self) -> str:
        layout = {"1": "eager", "dp": "ddp"}.get(self.layout, self.layout) if self.is_peer else self.layout
        name = f"{self.system}-{layout}{'-compile' * self.compiled}{'-bf16' * (self.dtype == 'bf16')}"
        return name.replace("eager-compile", "compile") + "-lean" * self.lean

    @property
    def is_peer(self) -> bool:
        return self.system == "torch"


CONTESTANTS = {
    contestant.name: contestant
    for contestant in [
        *(Contestant("fullbore", layout, dtype) for dtype in ("fp32", "bf16") for layout in FULLBORE_LAYOUTS),
        *(
            Contestant("torch", layout, compiled=c)
            for layout in ("1", "dp", "1f1b", "fsdp2", "tp", "sp")
            for c in (False, True)
        ),
        Contestant("torch", "fsdp2", lean=True),
        # PyTorch cannot compile a split backward, so ZB-V has no compiled twin.
        Contestant("torch", "zb-v"),
        # On a CPU without bf16 products, one step of these takes minutes.
        *(Contestant("torch", layout, "bf16", compiled=c) for layout in ("1", "dp") for c in (False, True)),
    ]
}


class Runner:
    """One contestant's processes. `inputs` holds the config.json of `model`, and tokens.npy."""

    def __init__(self, contestant: Contestant, model: str, device: str, inputs: Path, out: Path) -> None:
        self.contestant = contestant
        self._out = out
        self._processes: list[subprocess.Popen[str]] = []
        flags = [f"--data={inputs}/tokens.npy", f"--out={out}", f"--steps={STEPS}"]
        flags += [f"--dtype={contestant.dtype}", f"--device={device}"]
        if contestant.is_peer:
            self._start_peer(model, flags)
        else:
            self._start_fullbore(model, inputs, flags)

    def turn(self, steps: int) -> float:
        """The seconds a step. A turn runs from the end of one step to the end of another."""
        lines: Iterable[str] = self._processes[0].stdout or []
        step_ends = (line for line in lines if line.startswith("step "))
        start = time.perf_counter()
        self._signal(signal.SIGCONT)
        for _ in range(steps):
            if next(step_ends, None) is None:
                sys.exit(f"{self.contestant.name} has failed, or has run out of its {STEPS} steps")
        self._signal(signal.SIGSTOP)
        return (time.perf_counter() - start) / steps

    def peak_memory(self) -> list[int]:
        """By rank."""
        last = (self._out / "metrics.jsonl").read_text().splitlines()[-1]
        return list(json.loads(last)["peak_memory_bytes"])

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        for process in self._processes:
            process.communicate()

    def _signal(self, number: int) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def _start_fullbore(self, model: str, inputs: Path, flags: list[str]) -> None:
        who, shape = self.contestant, SHAPES[model]
        command = [sys.executable, "-m", "fullbore", "train", *flags, *FULLBORE_LAYOUTS[who.layout]]
        command += [f"--model={inputs}", f"--seq-len={shape.sequence}", f"--batch-size={shape.batch}"]
        command += [f"--micro-batch-size={who.micro_batch}", "--lr=1e-4", "--no-shuffle", "--timeout=3600"]
        command += who.flags
        self._processes.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
        )

    def _start_peer(self, model: str, flags: list[str]) -> None:
        who = self.contestant
        command = [sys.executable, str(Path(__file__).with_name("torch_peer.py")), *flags]
        command += [f"--model={model}", f"--layout={who.layout}", f"--ranks={who.ranks}"]
        command += [f"--micro-batch={who.micro_batch}", *["--compile"] * who.compiled]
        threads = max(1, usable_cores() // who.ranks)
        self._processes += [
            subprocess.Popen(
                [*command, f"--rank={rank}"],
                env=os.environ
                | LOOPBACK
                | ({} if who.lean else KEEP_FREED_MEMORY)
                | {"OMP_NUM_THREADS": str(threads)},
                preexec_fn=functools.partial(take_cores, Place(rank, who.ranks, rank, who.ranks), threads),
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
            for rank in range(who.ranks)
        ]
