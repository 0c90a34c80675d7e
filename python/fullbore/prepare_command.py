"""`fullbore prepare`: tokenizes text ahead of training, into a file that can be kept and copied."""

import argparse
import os
import tempfile
from pathlib import Path

from fullbore.errors import RunError, UserError
from fullbore.values import Files, Name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Tokenizes text, JSON or Parquet into one token file, in datatrove's format."
    parser.add_argument(
        "--data", required=True, action="extend", nargs="+", metavar="FILE", help="files, folders or patterns"
    )
    parser.add_argument(
        "--tokenizer",
        "--model",
        required=True,
        metavar="NAME|FOLDER|bytes",
        help="the model whose tokenizer and chat template are used",
    )
    parser.add_argument(
        "--out", required=True, metavar="FILE.ds", help="its .index, .loss and .metadata go beside it"
    )
    parser.add_argument(
        "--field",
        metavar="NAME",
        help="the field of a record to learn (default: messages, or prompt and completion, or text)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a file of that name")


def run(args: argparse.Namespace) -> None:
    from fullbore import tokenizer  # These imports would slow down --help.
    from fullbore.data import prepare, sources

    _check_values(args)
    out = _output(args.out, overwrite=args.overwrite)
    names = _inputs(args.data, args.field)
    files = tokenizer.named(args.tokenizer)
    print(f"Tokenizing {sources.name_some(names)}", flush=True)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", out.parent) as drafts:
            counts = prepare.prepare(names, files, args.field, out, Path(drafts))
    except OSError as error:
        raise RunError(f"cannot write {out}: {error.strerror}.") from None

    answers = f", {counts.tokens - counts.masked:,} of them to be learnt" if counts.instructions else ""
    print(f"Documents  {counts.documents:,}; the longest has {counts.longest:,} tokens")
    print(f"Tokens     {counts.tokens:,}{answers}")
    print(f"Saved them in {out}")


def _check_values(args: argparse.Namespace) -> None:
    for key, kind in {"data": Files(), "tokenizer": Name(""), "out": Name(""), "field": Name("")}.items():
        try:
            if (value := getattr(args, key)) is not None:
                setattr(args, key, kind.from_value(value))
        except ValueError as error:
            raise UserError(f"--{key} {error}") from None


def _output(name: str, *, overwrite: bool) -> Path:
    from fullbore.data import datatrove

    out = Path(name)
    if out.suffix != ".ds" or out.is_dir():
        raise UserError(f"--out {name} must name a file that ends in .ds, such as {out / 'tokens.ds'}.")
    nearest = next(folder for folder in out.parents if os.path.lexists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"--out {name}: {nearest} is not a folder that can be written to.")
    for path in reversed(datatrove.files_of(out)):
        if os.path.lexists(path) and not overwrite:
            raise UserError(f"{path} exists. Choose another --out, or add --overwrite.")
    return out


def _inputs(entries: list[str], field: str | None) -> list[str]:
    from fullbore import data
    from fullbore.data import formats

    sources = data.find(entries, print)
    if sources[0].weight is not None:
        raise UserError("weights are for training. Prepare each source by itself, and give them to train.")
    for name in sources[0].files:
        if formats.of(name) is formats.Format.TOKENS:
            raise UserError(f"{name} holds tokens already, and train reads it as it is.")
    data.check_field(sources, field)
    return sources[0].files
