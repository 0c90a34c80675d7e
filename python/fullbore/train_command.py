"""`fullbore train`: gathers the files that the engine needs, then runs it on one rank or many."""

import contextlib
import math
from pathlib import Path
from typing import Any

from fullbore import data, hub, launch, tokenizer, torchrun
from fullbore.errors import UserError
from fullbore.job import Event, Job, Report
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
    joined = torchrun.find_place()
    if joined is not None and given.keys().isdisjoint(_AXES):
        given = given | {"dp": joined.size}
    size = math.prod(given.get(axis, 1) for axis in _AXES)
    if joined is not None and joined.size != size:
        raise UserError(f"--pp x --dp x --tp is {size}, but the launcher started {joined.size} ranks.")

    with contextlib.closing(Display(quiet=joined is not None and joined.rank > 0)) as display:
        job, tokens = _prepare(given, display)

        def report(event: Event, facts: dict[str, Any]) -> None:
            warnings = [tokens.with_users_names(warning) for warning in facts.get("warnings", [])]
            display.report(event, facts | {"warnings": warnings})

        try:
            if joined is None and size > 1:
                launch.launch(job, size, report)
            else:
                _train_here(job, joined or Place(), report)
        except UserError as error:
            raise UserError(tokens.with_users_names(str(error))) from None
        display.say(f"Saved the model in {job.output.model}")


def _prepare(given: dict[str, Any], display: Display) -> tuple[Job, data.EngineData]:
    """The quick checks come first, then downloading and tokenizing."""
    output = Output(Path(given["out"]), given.get("overwrite", False))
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
    job = Job(
        settings,
        output,
        companions=files.contents | hub.read_files(model, [hub.GENERATION_CONFIG]),
        device=given.get("device"),
        threads=given.get("threads"),
        transport=given.get("transport", "auto"),
        timeout=given.get("timeout", _DEFAULT_TIMEOUT),
    )
    return job, tokens


def _train_here(job: Job, place: Place, report: Report) -> None:
    threads = take_cores(place, job.threads)
    from fullbore import rank  # Imports torch, which takes seconds.

    rank.train(job, place, threads, torchrun.open_store, report)
