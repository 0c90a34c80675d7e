"""Times training steps of Fullbore and of PyTorch, in turns, on the same cores and the same batch.

A shared machine changes its speed from one minute to the next. So the contestants run in *heats*, as many
as fit in memory, and take turns step by step. The first one, the *pacer*, runs in every heat, and each of
the others is compared with it round by round.

Fullbore runs one sequence a microbatch. PyTorch also tries a replica's whole batch at once.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

import bars
from runners import CONTESTANTS, Contestant, Runner
from shapes import SHAPES

BATCHES_OF_DATA = 200
PIPELINES = ("1f1b", "interleaved", "zb-v")


@dataclasses.dataclass(frozen=True)
class Race:
    model: str
    only: str  # The contestants' names.
    rounds: int = 5
    warmup: int = 3
    heat: int = 4
    steps: int = 1
    device: str = "cpu"
    micro_batch: int | None = None

    def contestants(self) -> list[Contestant]:
        named = [CONTESTANTS[name] for name in dict.fromkeys(self.only.split(","))]
        return [dataclasses.replace(c, micro_batch=size) for c in named for size in self._micro_batches(c)]

    def _micro_batches(self, contestant: Contestant) -> list[int]:
        if self.micro_batch or not contestant.is_peer or contestant.layout in PIPELINES:
            return [self.micro_batch or 1]
        return sorted({1, SHAPES[self.model].batch // contestant.replicas})


_DDP = "torch-ddp,torch-ddp-compile"
RACES = [
    Race("small", f"fullbore-zb-v,fullbore-zb-v-bf16,fullbore-dp,fullbore-1,torch-zb-v,{_DDP},torch-compile"),
    Race("135m", f"fullbore-dp,fullbore-dp-bf16,torch-zb-v,{_DDP}", rounds=3, warmup=1, heat=1),
    # With two sequences a step, a pipeline would be mostly bubble.
    Race("small-2048", f"fullbore-dp,{_DDP}", rounds=3, warmup=1),
    Race("135m-2048", f"fullbore-dp,{_DDP}", rounds=2, warmup=1, heat=1),
]


@dataclasses.dataclass
class Result:
    speeds: list[float] = dataclasses.field(default_factory=list)  # Tokens a second, by round.
    leads: list[float] = dataclasses.field(default_factory=list)  # The pacer's speed over this one's.
    shares: list[float] = dataclasses.field(default_factory=list)  # Of that round's peak.
    peak_memory: list[int] = dataclasses.field(default_factory=list)  # By rank.


def measure_peak(program: Path) -> float:
    """The FLOP/s of all allowed cores at once."""
    processes = [
        subprocess.Popen(
            program, stdout=subprocess.PIPE, preexec_fn=functools.partial(os.sched_setaffinity, 0, [core])
        )
        for core in os.sched_getaffinity(0)
    ]
    return sum(float(process.communicate()[0]) for process in processes)


@contextlib.contextmanager
def warmed_up(contestant: Contestant, race: Race, inputs: Path) -> Iterator[Runner]:
    with (
        tempfile.TemporaryDirectory(dir=inputs) as out,
        contextlib.closing(Runner(contestant, race.model, race.device, inputs, Path(out))) as runner,
    ):
        runner.turn(race.warmup)
        yield runner


def run(race: Race, inputs: Path, peak_program: Path | None) -> dict[Contestant, Result]:
    shape = SHAPES[race.model]
    (inputs / "config.json").write_text(json.dumps(shape.config()))
    count = BATCHES_OF_DATA * shape.tokens + 1
    np.save(inputs / "tokens.npy", np.random.default_rng(0).integers(shape.vocabulary, size=count))

    contestants = race.contestants()
    results = {contestant: Result() for contestant in contestants}
    with warmed_up(contestants[0], race, inputs) as pacer:
        for first in range(1, max(2, len(contestants)), race.heat):
            with contextlib.ExitStack() as stack:
                heat = [
                    stack.enter_context(warmed_up(c, race, inputs)) for c in contestants[first:][: race.heat]
                ]
                heat.insert(len(heat) // 2, pacer)  # As near in time to all others as can be.
                print(", ".join(f"{r.contestant.name}/{r.contestant.micro_batch}" for r in heat))
                for _ in range(race.rounds):
                    seconds = {runner: runner.turn(race.steps) for runner in heat}
                    peak = measure_peak(peak_program) if peak_program else None
                    print(" ", *(f"{s:.3f} s" for s in seconds.values()), f"peak {peak:.3g}" if peak else "")
                    for runner, value in seconds.items():
                        result = results[runner.contestant]
                        result.speeds.append(shape.tokens / value)
                        result.leads.append(value / seconds[pacer])
                        result.shares += [result.speeds[-1] * shape.flop / peak] if peak else []
                for runner in heat:
                    results[runner.contestant].peak_memory = runner.peak_memory()
    return results


def print_table(results: dict[Contestant, Result], race: Race) -> None:
    table = Table(f"{race.model} on {race.device}", box=box.MARKDOWN)
    headings = "microbatch, tokens/s, GFLOP/s, of the peak, peak GiB, largest rank, pacer's lead, range"
    for heading in headings.split(", "):
        table.add_column(heading, justify="right")
    for contestant, result in results.items():
        speed = statistics.median(result.speeds)
        table.add_row(
            contestant.name,
            str(contestant.micro_batch),
            f"{speed:.0f}",
            f"{speed * SHAPES[race.model].flop / 1e9:.0f}",
            f"{statistics.median(result.shares):.0%}" if result.shares else "",
            f"{sum(result.peak_memory) / 2**30:.2f}",
            f"{max(result.peak_memory) / 2**30:.2f}",
            f"{statistics.median(result.leads):.2f}x",
            f"{min(result.leads):.2f}-{max(result.leads):.2f}",
        )
    Console(width=140).print(table)


def best_speeds(results: dict[Contestant, Result]) -> dict[str, float]:
    """The pacer's, and PyTorch's as its leads imply, so that the machine's changes of speed cancel."""
    pacer = statistics.median(next(iter(results.values())).speeds)
    best = {"Fullbore": pacer}
    for contestant, result in results.items():
        if contestant.is_peer:
            label = "PyTorch's best" + ", larger microbatches" * (contestant.micro_batch > 1)
            best[label] = max(best.get(label, 0), pacer / statistics.median(result.leads))
    return best


def parse_arguments() -> tuple[argparse.Namespace, list[Race]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=SHAPES, help="default: four, or small with --only")
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--only", metavar="NAME,...", help=f"the pacer first, from {', '.join(CONTESTANTS)}")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--steps", type=int, help="steps a turn")
    parser.add_argument("--warmup", type=int, help="steps before the first turn")
    parser.add_argument("--heat", type=int, help="contestants in memory beside the pacer")
    parser.add_argument("--micro-batch", type=int, help="sequences a microbatch, for all contestants")
    parser.add_argument("--peak", type=Path, metavar="bench_peak", help="run it after each round")
    parser.add_argument("--svg", type=Path, help="where to draw the speeds")
    args = parser.parse_args()
    if args.device == "cuda" and not args.only:
        args.only = ",".join(name for name, contestant in CONTESTANTS.items() if contestant.ranks == 1)
    if unknown := [name for name in (args.only or "").split(",") if name and name not in CONTESTANTS]:
        parser.error(f"unknown contestant {unknown[0]}")

    races = [race for race in RACES if race.model == args.model] or (
        RACES[:1] if args.model or args.only else RACES
    )
    changes = {field.name: getattr(args, field.name) for field in dataclasses.fields(Race)}
    races = [dataclasses.replace(r, **{k: v for k, v in changes.items() if v is not None}) for r in races]
    for race in races:
        kv_heads = SHAPES[race.model].kv_heads
        if kv_heads % 2 and any(c.is_peer and c.layout in ("tp", "sp") for c in race.contestants()):
            parser.error(f"PyTorch cannot split the {kv_heads} KV heads of {race.model} in two")
    return args, races


def main() -> None:
    args, races = parse_arguments()
    chart = {}
    for race in races:
        with tempfile.TemporaryDirectory() as folder:
            results = run(race, Path(folder), args.peak if race.device == "cpu" else None)
        print_table(results, race)
        chart[f"{race.model}, tokens a second"] = best_speeds(results)
        if args.svg:
            args.svg.write_text(bars.draw(chart))


if __name__ == "__main__":
    main()
