"""`fullbore export`: make a Hugging Face folder of a checkpoint."""

import argparse
import contextlib
import os
from pathlib import Path

from fullbore import options, signals
from fullbore.ending import Ending, tell
from fullbore.errors import UserError
from fullbore.job import Controls
from fullbore.options import OPTIONS
from fullbore.values import Name

_SOURCE = Name("RUN|CHECKPOINT")
_OPTIONS = [
    OPTIONS["out"]._replace(help="a new or empty folder for the model"),
    OPTIONS["dtype"]._replace(help="of the weights", default="as trained"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Writes a checkpoint's model as a Hugging Face folder, one tensor at a time."
    parser.add_argument(
        "source", metavar=_SOURCE.metavar, help="a run's --out, for its newest checkpoint, or one checkpoint"
    )
    options.add_flags(parser, _OPTIONS, required=("out",))


def run(args: argparse.Namespace) -> None:
    given = options.read_flags(args, _OPTIONS)
    try:
        source = _SOURCE.from_text(args.source)
    except ValueError as error:
        raise UserError(f"{_SOURCE.metavar} {error}") from None
    out = Path(given["out"])
    existed = os.path.lexists(out)
    if existed and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"--out {out} exists, and is not an empty folder. Choose another.")

    def undo() -> None:
        with contextlib.suppress(OSError):
            for path in out.iterdir():
                path.unlink()
            if not existed:
                out.rmdir()

    def exit_now(ending: Ending) -> None:
        undo()
        ending.announce()
        ending.exit_now()

    with signals.handled(Controls(), lambda number: None, exit_now):
        import torch  # noqa: F401  It loads the libraries that the next module needs, and takes seconds.

        from fullbore._native import export_checkpoint

        try:
            step, warnings = export_checkpoint(source, str(out), given.get("dtype"))
        except Exception:
            undo()
            raise
    for warning in warnings:
        tell(f"warning: {warning}")
    print(f"Saved the model of step {step} in {out}")
