"""`fullbore train`: gathers the files that the engine needs, then runs it on one rank or many."""

import contextlib
import math
from pathlib import Path
from typing import Any

from fullbore import data, hub, launch, tokenizer, torchrun
from fullbore.errors import UserError
from fullbore.job import Job, Report
from fullbore.output import Output
from fullbore.place import Place, take_cores
from fullbore.progress import Display

_DEFAULT_TIMEOUT = 600.0
_AXES = ("pp", "dp", "tp")
_NOT_FOR_THE_ENGINE = ("tokenizer", "overwrite", "transport", "timeout", "device", "threads", "no_shuffle")


def run(given: dict[str, Any]) -> None:
    """Trains with the options that `options.gather` returns."""
    joined = torchrun.find_place()
    if joined is not None and given.keys().isdisjoint(_AXES):
        given = given | {"dp": joined.size}
    size = math.prod(given.get(axis, 1) for axis in _AXES)
    if joined is not None and joined.size != size:
        raise UserError(f"--pp x --dp x --tp is {size}, but the launcher started {joined.size} ranks.")

    with contextlib.closing(Display(quiet=joined is not None and joined.rank > 0)) as display:
        job = _prepare(given, display)
        try:
            if joined is None and size > 1:
                launch.launch(job, size, display.report)
            else:
                _train_here(job, joined or Place(), display.report)
        except UserError as error:
            raise UserError(_with_users_names(str(error), job.settings["data"], given["data"])) from None
        display.say(f"Saved the model in {job.output.model}")


def _prepare(given: dict[str, Any], display: Display) -> Job:
    """The quick checks come first, then downloading and tokenizing."""
    output = Output(Path(given["out"]), given.get("overwrite", False))
    output.check([*given["data"], given["model"]])
    for name in given["data"]:
        data.check(name)

    chosen = tokenizer.named(given["tokenizer"]) if "tokenizer" in given else None
    model = hub.find_model(given["model"])
    files = chosen or tokenizer.of_model(given["model"], model)

    settings = {key: value for key, value in given.items() if key not in _NOT_FOR_THE_ENGINE}
    settings["model"] = str(model)
    settings["data"] = [data.token_file(name, files, display.say) for name in given["data"]]
    settings["shuffle"] = not given.get("no_shuffle", False)
    return Job(
        settings,
        output,
        companions=files.contents | hub.read_files(model, [hub.GENERATION_CONFIG]),
        device=given.get("device"),
        threads=given.get("threads"),
        transport=given.get("transport", "auto"),
        timeout=given.get("timeout", _DEFAULT_TIMEOUT),
    )


def _train_here(job: Job, place: Place, report: Report) -> None:
    threads = take_cores(place, job.threads)
    from fullbore import rank  # Imports torch, which takes seconds.

    rank.train(job, place, threads, torchrun.open_store, report)


def _with_users_names(message: str, token_files: list[str], names: list[str]) -> str:
    """The engine knows a text file only by its cached tokens."""
    for token_file, name in zip(token_files, names, strict=True):
        message = message.replace(token_file, name)
    return message
