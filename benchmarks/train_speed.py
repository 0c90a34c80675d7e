"""Times training steps of Fullbore and of PyTorch, in turns, on the same cores and the same batch.

A shared machine changes its speed from one minute to the next. So the contestants run in *heats*, as many
as fit in memory, and take turns step by step. The first one, the *pacer*, runs in every heat, and each of
the others is compared with it round by round.

Fullbore runs one sequence a microbatch. PyTorch also tries a replica's whole batch at once.
"""

import argparse
import contextlib
import dataclasses
import json
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from runners import FULLBORE_LAYOUTS, Contestant, Runner
from shapes import SEQUENCE, SHAPES, Shape

BATCHES_OF_DATA = 200
PIPELINES = ("1f1b", "interleaved", "zb-v")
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
        *(Contestant("torch", layout, "bf16", compiled=c) for layout in ("1", "dp") for c in (False, True)),
    ]
}


@dataclasses.dataclass
class Result:
    seconds: list[float] = dataclasses.field(default_factory=list)  # A step, by round.
    leads: list[float] = dataclasses.field(default_factory=list)  # The pacer's speed over this one's.
    peak_memory: list[int] = dataclasses.field(default_factory=list)  # By rank.


def default_contestants(device: str) -> list[Contestant]:
    if device == "cuda":
        return [contestant for contestant in CONTESTANTS.values() if contestant.ranks == 1]
    unsharded = [c for c in CONTESTANTS.values() if c.layout in ("1", "dp", *PIPELINES)]
    # On a CPU without bf16 products, one step of PyTorch in bf16 takes minutes.
    return [c for c in unsharded if c.dtype == "fp32" or c.name == "fullbore-zb-v-bf16"]


def with_micro_batches(contestant: Contestant, shape: Shape, given: int | None) -> list[Contestant]:
    sizes = {given or 1}
    if not given and contestant.is_peer and contestant.layout not in PIPELINES:
        sizes.add(shape.batch // contestant.replicas)
    return [dataclasses.replace(contestant, micro_batch=size) for size in sorted(sizes)]


@contextlib.contextmanager
def warmed_up(contestant: Contestant, args: argparse.Namespace, inputs: Path) -> Iterator[Runner]:
    with (
        tempfile.TemporaryDirectory(dir=inputs) as out,
        contextlib.closing(Runner(contestant, args.model, args.device, inputs, Path(out))) as runner,
    ):
        runner.turn(args.warmup)
        yield runner


def race(contestants: list[Contestant], args: argparse.Namespace, inputs: Path) -> dict[Contestant, Result]:
    results = {contestant: Result() for contestant in contestants}
    with warmed_up(contestants[0], args, inputs) as pacer:
        for first in range(1, max(2, len(contestants)), args.heat):
            with contextlib.ExitStack() as stack:
                heat = [
                    stack.enter_context(warmed_up(c, args, inputs)) for c in contestants[first:][: args.heat]
                ]
                heat.insert(len(heat) // 2, pacer)  # As near in time to all others as can be.
                print(", ".join(f"{r.contestant.name}/{r.contestant.micro_batch}" for r in heat))
                for _ in range(args.rounds):
                    seconds = {runner: runner.turn(args.steps) for runner in heat}
                    print(" ", *(f"{value:.3f} s" for value in seconds.values()))
                    for runner, value in seconds.items():
                        results[runner.contestant].seconds.append(value)
                        results[runner.contestant].leads.append(value / seconds[pacer])
                for runner in heat:
                    results[runner.contestant].peak_memory = runner.peak_memory()
    return results


def print_table(results: dict[Contestant, Result], args: argparse.Namespace) -> None:
    shape = SHAPES[args.model]
    table = Table(f"{args.model} on {args.device}", box=box.MARKDOWN)
    for heading in ("microbatch", "tokens/s", "GFLOP/s", "peak GiB", "largest rank", "pacer's lead", "range"):
        table.add_column(heading, justify="right")
    for contestant, result in results.items():
        speed = shape.batch * SEQUENCE / statistics.median(result.seconds)
        table.add_row(
            contestant.name,
            str(contestant.micro_batch),
            f"{speed:.0f}",
            f"{speed * shape.flop / 1e9:.0f}",
            f"{sum(result.peak_memory) / 2**30:.2f}",
            f"{max(result.peak_memory) / 2**30:.2f}",
            f"{statistics.median(result.leads):.2f}x",
            f"{min(result.leads):.2f}-{max(result.leads):.2f}",
        )
    Console(width=120).print(table)


def parse_arguments() -> tuple[argparse.Namespace, list[Contestant]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=SHAPES, default="small")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", metavar="NAME,...", help=f"the pacer first, from {', '.join(CONTESTANTS)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=1, help="steps a turn")
    parser.add_argument("--warmup", type=int, default=3, help="steps before the first turn")
    parser.add_argument("--heat", type=int, default=4, help="contestants in memory beside the pacer")
    parser.add_argument("--micro-batch", type=int, help="sequences a microbatch, for all contestants")
    args = parser.parse_args()
    names = args.only.split(",") if args.only else []
    if unknown := [name for name in names if name not in CONTESTANTS]:
        parser.error(f"unknown contestant {unknown[0]}")
    chosen = [CONTESTANTS[name] for name in dict.fromkeys(names)] or default_contestants(args.device)
    if SHAPES[args.model].kv_heads % 2 and any(c.is_peer and c.layout in ("tp", "sp") for c in chosen):
        parser.error(
            f"PyTorch cannot split the {SHAPES[args.model].kv_heads} KV heads of {args.model} in two"
        )
    return args, [
        entry for c in chosen for entry in with_micro_batches(c, SHAPES[args.model], args.micro_batch)
    ]


def main() -> None:
    args, contestants = parse_arguments()
    shape = SHAPES[args.model]
    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder)
        (inputs / "config.json").write_text(json.dumps(shape.config()))
        count = BATCHES_OF_DATA * shape.batch * SEQUENCE + 1
        np.save(inputs / "tokens.npy", np.random.default_rng(0).integers(shape.vocabulary, size=count))
        print_table(race(contestants, args, inputs), args)


if __name__ == "__main__":
    main()
