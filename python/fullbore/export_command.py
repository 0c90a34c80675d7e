"""`fullbore export`: make a Hugging Face folder of a checkpoint."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from fullbore.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source", metavar="RUN|CHECKPOINT", help="a run's --out, for its newest checkpoint, or one checkpoint"
    )
    add("--out", required=True, type=Path, metavar="FOLDER", help="a new or empty folder for the model")
    add("--dtype", choices=("fp32", "bf16", "fp16"), help="type of the weights (default: as trained)")


def run(args: argparse.Namespace) -> None:
    if os.path.lexists(args.out) and (not args.out.is_dir() or any(args.out.iterdir())):
        raise UserError(f"--out {args.out} exists, and is not an empty folder. Choose another.")

    import torch  # noqa: F401  It loads the libraries that the next module needs, and takes seconds.

    from fullbore._native import export_checkpoint

    with _undone_on_failure(args.out):
        step, warnings = export_checkpoint(args.source, str(args.out), args.dtype)
    for warning in warnings:
        print(f"fullbore: warning: {warning}", file=sys.stderr)
    print(f"Saved the model of step {step} in {args.out}")


@contextlib.contextmanager
def _undone_on_failure(folder: Path) -> Iterator[None]:
    """For a folder that is empty or absent. Half a model would be taken for one with random weights."""
    existed = folder.exists()
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            for path in folder.iterdir():
                path.unlink()
            if not existed:
                folder.rmdir()
        raise
