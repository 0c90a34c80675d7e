"""What `train` and `eval` share: gathering the engine's files, and running it on one rank or many."""

import math
import os
from typing import Any

from fullbore import data, hub, signals, tokenizer
from fullbore.ending import Ending
from fullbore.errors import UserError
from fullbore.job import AXES, Controls, Job
from fullbore.launch import cluster, local
from fullbore.launch.launchers import Launcher
from fullbore.options import DEFAULT_TIMEOUT
from fullbore.output import Output
from fullbore.place import Place, take_cores
from fullbore.progress import Display

_DATA = ("data", "val_data")
_NOT_FOR_THE_ENGINE = (
    "tokenizer",
    "field",
    "overwrite",
    "transport",
    "timeout",
    "device",
    "device_memory",
    "threads",
    "no_shuffle",
)


def run(given: dict[str, Any], output: Output | None, launcher: Launcher | None, display: Display) -> None:
    """Returns if the job succeeds. `given` is what `options.gather` returns."""
    if output is None and given.keys().isdisjoint(AXES):  # The planner knows only training.
        given = given | {"dp": launcher.place.size if launcher else 1}
    if launcher and not given.keys().isdisjoint(AXES) and launcher.place.size != _ranks(given):
        raise UserError(
            f"--pp x --dp x --tp is {_ranks(given)}, but the launcher started {launcher.place.size} ranks."
        )
    timeout = given.get("timeout", DEFAULT_TIMEOUT)

    if launcher:
        cluster.join(launcher, given, timeout, lambda: _prepare(given, output, timeout, display), display)
        return
    job = _prepare(given, output, timeout, display)
    if not job.has_layout:
        job = _with_layout(job, display)
    size = _ranks(job.settings)
    ending = local.launch(job, size, display) if size > 1 else _work_alone(job, display)
    if ending.code != 0:
        raise ending


def _ranks(settings: dict[str, Any]) -> int:
    return int(math.prod(settings.get(axis, 1) for axis in AXES))


def _with_layout(job: Job, display: Display) -> Job:
    cores = os.sched_getaffinity(0)
    with signals.handled(Controls(), display.stopping, display.exit_now):
        from fullbore.planning import for_training  # Imports torch, as a job of one rank would anyway.

        layout = for_training.choose_layout(job, display.say)
    os.sched_setaffinity(0, cores)  # OpenMP may have bound this thread, and the ranks would inherit that.
    return job.with_settings(layout)


def _prepare(given: dict[str, Any], output: Output | None, timeout: float, display: Display) -> Job:
    """The quick checks come first, then downloading and tokenizing."""
    sources = {key: data.find(given[key], display.say) for key in _DATA if key in given}
    all_sources = [source for found in sources.values() for source in found]
    data.check_field(all_sources, given.get("field"))
    if output is not None:
        output.check([*(name for source in all_sources for name in source.files), given["model"]])
    once = "val_data" if output is not None else "data"
    if any(source.weight is not None for source in sources.get(once, [])):
        raise UserError(f"--{once.replace('_', '-')} takes no weights: each sample is evaluated once.")

    model, files = tokenizer.find_with_model(given["model"], given.get("tokenizer"))
    settings = {key: value for key, value in given.items() if key not in _NOT_FOR_THE_ENGINE}
    settings["model"] = str(model)
    settings["shuffle"] = not given.get("no_shuffle", False)
    origins: dict[str, str] = {}
    for key, found in sources.items():
        tokens = data.for_engine(found, files, given.get("field"), display.say)
        settings[key] = tokens.setting
        origins |= tokens.origins
    return Job(
        settings,
        origins,
        output,
        companions=files.contents | hub.read_files(model, [hub.GENERATION_CONFIG]),
        device=given.get("device"),
        threads=given.get("threads"),
        transport=given.get("transport", "auto"),
        timeout=timeout,
        device_memory=given.get("device_memory"),
    )


def _work_alone(job: Job, display: Display) -> Ending:
    controls = Controls()
    with signals.handled(controls, display.stopping, display.exit_now):
        threads = take_cores(Place(), job.threads)
        from fullbore import rank  # Imports torch, which takes seconds.
        from fullbore.meeting import Meeting

        return rank.work(job, Meeting.alone(), threads, controls, display.report)
