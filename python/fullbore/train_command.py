"""`fullbore train`: gathers the files that the engine needs, then runs it on one rank or many."""

import contextlib
import math
from pathlib import Path
from typing import Any

from fullbore import data, hub, signals, tokenizer
from fullbore.ending import Ending
from fullbore.errors import UserError
from fullbore.job import Controls, Job
from fullbore.launch import cluster, launchers, local
from fullbore.output import Output
from fullbore.place import Place, take_cores
from fullbore.progress import Display

_DEFAULT_TIMEOUT = 600.0
_AXES = ("pp", "dp", "tp")
_NOT_FOR_THE_ENGINE = (
    "tokenizer",
    "field",
    "overwrite",
    "transport",
    "timeout",
    "device",
    "threads",
    "no_shuffle",
)


def run(given: dict[str, Any]) -> None:
    """Trains with the options that `options.gather` returns."""
    launcher = launchers.find()
    if launcher and given.keys().isdisjoint(_AXES):
        given = given | {"dp": launcher.place.size}
    size = math.prod(given.get(axis, 1) for axis in _AXES)
    if launcher and launcher.place.size != size:
        raise UserError(
            f"--pp x --dp x --tp is {size}, but the launcher started {launcher.place.size} ranks."
        )
    output = Output(Path(given["out"]), given.get("overwrite", False), given.get("resume", False))
    timeout = given.get("timeout", _DEFAULT_TIMEOUT)

    with contextlib.closing(Display(quiet=launcher is not None and launcher.place.rank > 0)) as display:
        if launcher:
            cluster.join(launcher, given, timeout, lambda: _prepare(given, output, timeout, display), display)
        else:
            job = _prepare(given, output, timeout, display)
            ending = local.launch(job, size, display) if size > 1 else _train_alone(job, display)
            if ending.code != 0:
                raise ending
        display.say(f"Saved the model in {output.model}")


def _prepare(given: dict[str, Any], output: Output, timeout: float, display: Display) -> Job:
    """The quick checks come first, then downloading and tokenizing."""
    sources = data.find(given["data"], display.say)
    output.check([*(name for source in sources for name in source.files), given["model"]])

    chosen = tokenizer.named(given["tokenizer"]) if "tokenizer" in given else None
    model = hub.find_model(given["model"])
    files = chosen or tokenizer.of_model(given["model"], model)

    settings = {key: value for key, value in given.items() if key not in _NOT_FOR_THE_ENGINE}
    settings["model"] = str(model)
    tokens = data.for_engine(sources, files, given.get("field"), display.say)
    settings["data"] = tokens.setting
    settings["shuffle"] = not given.get("no_shuffle", False)
    return Job(
        settings,
        tokens.origins,
        output,
        companions=files.contents | hub.read_files(model, [hub.GENERATION_CONFIG]),
        device=given.get("device"),
        threads=given.get("threads"),
        transport=given.get("transport", "auto"),
        timeout=timeout,
    )


def _train_alone(job: Job, display: Display) -> Ending:
    controls = Controls()
    with signals.handled(controls, display.stopping, display.exit_now):
        threads = take_cores(Place(), job.threads)
        from fullbore import rank  # Imports torch, which takes seconds.
        from fullbore.meeting import Meeting

        return rank.train(job, Meeting.alone(), threads, controls, display.report)
