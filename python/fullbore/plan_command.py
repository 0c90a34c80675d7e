"""`fullbore plan`: ranks the ways to run a job, here or on a cluster that is described."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fullbore import options
from fullbore.errors import UserError
from fullbore.options import Option
from fullbore.values import Integer, Name, Positive

if TYPE_CHECKING:
    from fullbore.planning.planner import Hardware, Plan, Settings

_HARDWARE = [
    Option("hosts", Integer(most=1 << 14), "hosts, all alike", "1"),
    Option("gpus", Integer(most=64), "GPUs of a host", "this host's"),
    Option("cores", Integer(most=1024), "cores of a host, to train without GPUs", "this host's"),
    Option(
        "tflops",
        Positive(),
        "TFLOP/s of one GPU or core in matrix products; if it is given, nothing is measured",
        "measured",
    ),
    Option("memory_bandwidth", Positive("GB/S"), "of one GPU or core", "measured, or typical"),
    Option("link_bandwidth", Positive("GB/S"), "of a rank within its host, each way", "measured, or typical"),
    Option("network_bandwidth", Positive("GB/S"), "of a host, each way", "25 with GPUs, else 1"),
    Option("offload_bandwidth", Positive("GB/S"), "from a rank to where it offloads", "measured, or typical"),
    Option("offload_space", Positive("GIB"), "what a host has for offloaded data", "what is free here"),
]
_OUTPUT = [
    Option("top", Integer(most=1000), "how many plans to show", "10"),
    Option("toml", Name("FILE"), "write the first plan and all other flags of `train` there"),
]
# Each flag's name and unit in the planner.
_FIGURES = {
    "hosts": ("hosts", 1),
    "gpus": ("devices", 1),
    "cores": ("devices", 1),
    "device_memory": ("memory", 2**30),
    "offload_space": ("tier_memory", 2**30),
    "tflops": ("flops", 1e12),
    "memory_bandwidth": ("memory_bandwidth", 1e9),
    "link_bandwidth": ("link_bandwidth", 1e9),
    "network_bandwidth": ("network_bandwidth", 1e9),
    "offload_bandwidth": ("tier_bandwidth", 1e9),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [RUN.toml] --model NAME|FOLDER [flags]"
    parser.description = (
        "Ranks the layouts of a job by their predicted speed. It takes the flags of `train`, "
        "holds those that are given, and chooses the rest."
    )
    options.add_flags(parser.add_argument_group("hardware"), _HARDWARE)
    options.add_flags(parser.add_argument_group("output"), _OUTPUT)
    options.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    given = options.gather(args, "plan", required=["model"])
    own = options.read_flags(args, _HARDWARE + _OUTPUT)
    from fullbore import hub  # These imports would slow down --help.
    from fullbore.planning.planner import Planner, describe_shortage, gibibytes

    settings = {"out": "."} | given | {"model": str(hub.find_config(given["model"]))}
    settings["device"], hardware = _hardware(settings, given | own)
    planner = Planner(settings, hardware, thorough=True)
    plans = planner.fastest(own.get("top", 10))
    if not plans:
        leanest = planner.leanest()
        needs = describe_shortage(leanest, hardware)
        if leanest.tier_memory > 0:
            needs += f", and {gibibytes(leanest.tier_memory)} of --offload-space"
        raise UserError(f"no plan fits. The leanest needs {needs}. {planner.advise(leanest)}")

    description = planner.describe()
    print(_summary(description, plans[0], measured="tflops" not in own), _table(plans, given), sep="\n\n")
    if "toml" in own:
        # Their defaults depend on the machine, and the plan rests on them.
        assumed = {key: description[key] for key in ("seq_len", "dtype")}
        assumed["device"] = "cuda" if hardware["gpus"] else "cpu"
        _write_toml(Path(own["toml"]), assumed | given | plans[0].flags)
        print(f"\nWrote the first plan to {own['toml']}")


def _hardware(settings: Settings, flags: dict[str, Any]) -> tuple[str, Hardware]:
    """This host, with what the flags say in place of what it has. Also a rank's device."""
    import torch

    from fullbore.place import usable_cores
    from fullbore.planning.planner import Planner, find_hardware, measure_speeds, offload_folder

    asked = flags.get("device", "cuda" if "gpus" in flags else "cpu" if "cores" in flags else None)
    if (wrong := "gpus" if asked == "cpu" else "cores") in flags:
        other = f"--device {asked}" if "device" in flags else "--gpus"
        raise UserError(f"--{wrong} does not go with {other}.")
    figures = {name: flags[key] * unit for key, (name, unit) in _FIGURES.items() if key in flags}

    if asked is not None and asked.startswith("cuda") and torch.cuda.device_count() == 0:
        if missing := [key for key in ("gpus", "device_memory", "tflops") if key not in flags]:
            named = " and ".join(f"--{key.replace('_', '-')}" for key in missing)
            raise UserError(f"there is no GPU here to measure, so the plan needs {named}.")
        return asked, {"gpus": True, "tier_memory": 0} | figures

    folder = offload_folder(settings)
    device, hardware = find_hardware(asked, usable_cores(), folder, free=True)
    if "tflops" not in flags:
        Planner(settings | {"device": device}, hardware)  # A mistake should not wait for the measurement.
        hardware = measure_speeds(settings | {"device": device}, hardware, folder)
    return device, hardware | figures


def _summary(description: dict[str, Any], plan: Plan, *, measured: bool) -> str:
    from fullbore.planning.planner import gibibytes

    hardware = description["hardware"]
    device = "GPU" if hardware["gpus"] else "core"
    rates = {key: f"{value / 1e9:,.{0 if value >= 1e11 else 1}f}" for key, value in hardware.items()}
    network = f", network {rates['network_bandwidth']} GB/s" * (hardware["hosts"] > 1)
    return (
        f"Model     {description['parameters']:,} parameters in {description['dtype']}; "
        f"{plan.flags['batch_size']:,} x {description['seq_len']:,} tokens a step\n"
        f"Hardware  {_count(hardware['hosts'], 'host')} with {_count(hardware['devices'], device)} and "
        f"{gibibytes(hardware['memory'])} a {'GPU' if hardware['gpus'] else 'host'}\n"
        f"{'Measured' if measured else 'Assumed':<10}{rates['flops']} GFLOP/s and "
        f"{rates['memory_bandwidth']} GB/s a {device}; links {rates['link_bandwidth']} GB/s{network}"
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _table(plans: list[Plan], given: Settings) -> str:
    from fullbore.planning.planner import GIB, spell

    rows = [("tokens/s", "GiB a rank", "flags")]
    rows += [
        (f"{plan.tokens_per_second:,.0f}", f"{max(plan.memory_by_rank) / GIB:.2f}", spell(plan.flags, given))
        for plan in plans
    ]
    width = max(len(speed) for speed, _, _ in rows)
    return "\n".join(f"{speed:>{width}}  {memory:>10}  {flags}" for speed, memory, flags in rows)


def _write_toml(path: Path, settings: Settings) -> None:
    """These values look the same in JSON, but for one character that only TOML must escape."""
    lines = [
        f"{key.replace('_', '-')} = {json.dumps(settings[key], ensure_ascii=False)}\n"
        for key in options.OPTIONS
        if key in settings
    ]
    try:
        path.write_text("".join(lines).replace("\x7f", "\\u007f"), encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}.") from None
