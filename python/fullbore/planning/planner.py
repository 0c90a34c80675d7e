"""The native planner in Python's types, and what it is told of this host."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fullbore import _native
from fullbore.devices import choose_device
from fullbore.options import OPTIONS, USUAL_BATCH
from fullbore.place import Place
from fullbore.planning import host

GIB = 2**30
Settings = dict[str, Any]  # The engine's.
Hardware = dict[str, Any]  # See engine/planner/hardware.h.

# What the planner chooses, and what has a meaning only beside one of its choices.
_CHOICES = (
    *("pp", "dp", "tp", "sp", "ep", "zero", "shard_group", "accumulate", "micro_batch_size"),
    *("schedule", "chunks", "schedule_memory", "post_validation", "recompute", "offload", "offload_dir"),
)
# Each saves memory at a price in precision, so the planner proposes them and never takes them.
_COMPROMISES: tuple[Settings, ...] = ({}, {"dtype": "bf16"}, {"dtype": "bf16", "moments": "8bit"})


class Plan(NamedTuple):
    flags: Settings
    seconds: float  # A step.
    tokens_per_second: float
    memory: float  # Of the fullest GPU, or of the fullest host without any.
    tier_memory: float  # What the fullest host offloads.
    memory_by_rank: list[float]  # Of a pipeline.


class Planner:
    """See engine/planner/planner.h."""

    def __init__(self, settings: Settings, hardware: Hardware, *, thorough: bool = False) -> None:
        self._settings = settings
        self._hardware = hardware
        self._native = _native.Planner(json.dumps(settings), json.dumps(hardware), thorough)

    def describe(self) -> dict[str, Any]:
        return dict(json.loads(self._native.describe()))

    def predict(self) -> Plan:
        return Plan(**json.loads(self._native.predict()))

    def fastest(self, count: int) -> list[Plan]:
        return [Plan(**plan) for plan in json.loads(self._native.fastest(count))]

    def leanest(self) -> Plan:
        return Plan(**json.loads(self._native.leanest()))

    def choose(self) -> Plan | None:
        plan = json.loads(self._native.choose())
        return Plan(**plan) if plan else None

    def advise(self, failed: Plan) -> str:
        """What would fit in place of a plan that does not, in a sentence or two."""
        free = {key: value for key, value in self._settings.items() if key not in _CHOICES}
        free["batch_size"] = failed.flags["batch_size"]
        given = [OPTIONS[key].flag for key in _CHOICES if key in self._settings]
        instead = f" in place of {', '.join(given)}" if given else ""
        is_wide = self.describe()["dtype"] == "fp32"
        for compromise in _COMPROMISES:
            changes = {key: value for key, value in compromise.items() if is_wide or key != "dtype"}
            planner = Planner(free | changes, self._hardware)
            if plans := planner.fastest(1):
                return f"It would fit with {spell(plans[0].flags | changes, self._settings)}{instead}."
        leanest = planner.leanest()
        return (
            f"Even with {spell(leanest.flags | changes, self._settings)} it would need "
            f"{gibibytes(leanest.memory)}, so lower --seq-len or use more devices."
        )


def find_hardware(asked: str | None, cores: int, folder: Path, *, free: bool = False) -> tuple[str, Hardware]:
    """The first rank's device, and this host with all its memory or with what is free. It times nothing."""
    gpus = 0 if asked == "cpu" else torch.cuda.device_count()
    device = choose_device(asked, Place(), gpus)
    if device == "cpu":
        devices, memory, tier = cores, host.memory(), host.disk(folder)
    else:
        total = torch.cuda.get_device_properties(device).total_memory
        # To ask what is free makes a context, which a process that only starts the ranks should not hold.
        memory = host.Room(total, torch.cuda.mem_get_info(device)[0] if free else total)
        devices, tier = 1 if asked == device else gpus, host.memory()
    return device, {
        "gpus": device != "cpu",
        "devices": devices,
        "memory": memory.free if free else memory.total,
        "tier_memory": tier.free if free else tier.total,
    }


def measure_speeds(settings: Settings, hardware: Hardware, folder: Path) -> Hardware:
    """Takes a few seconds. On cores it also finds what a rank takes before it has any tensor."""
    own, _ = host.resident_memory()
    measured: Hardware = json.loads(
        _native.measure_speeds(json.dumps(settings), json.dumps(hardware), str(folder))
    )
    _, code = host.resident_memory()  # The kernels are paged in only now.
    return measured if measured["gpus"] else measured | {"idle_memory": own + code, "code_memory": code}


def offload_folder(settings: Settings) -> Path:
    return host.nearest_folder(settings.get("offload_dir") or settings["out"])


def describe_shortage(plan: Plan, hardware: Hardware, having: str = "has") -> str:
    place = "GPU" if hardware["gpus"] else "host"
    return (
        f"about {gibibytes(plan.memory)} of memory on a {place} that {having} {gibibytes(hardware['memory'])}"
    )


def spell(flags: Settings, given: Settings) -> str:
    """As a command line, without what goes without saying beside the given settings."""
    unsaid = {"dp": 1, "tp": 1, "zero": 0, "batch_size": given.get("batch_size", USUAL_BATCH)}
    unsaid |= {"schedule": "1f1b"} if flags["pp"] == 1 else {}
    unsaid |= {"pp": 1} if flags["dp"] * flags["tp"] > 1 else {}
    words = []
    for key in OPTIONS:
        if key in flags and (value := flags[key]) != unsaid.get(key):
            text = ",".join(value) if isinstance(value, list) else str(value)
            words += [OPTIONS[key].flag] if value is True else [OPTIONS[key].flag, text]
    return " ".join(words)


def gibibytes(size: float) -> str:
    return f"{size / GIB:,.{1 if size >= 10 * GIB else 2}f} GiB"
