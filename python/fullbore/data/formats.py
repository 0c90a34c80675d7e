"""What a data file holds, by its ending."""

import enum
import os
import stat
from pathlib import Path

from fullbore.errors import UserError
from fullbore.text_files import cannot_read


class Format(enum.Enum):
    TEXT = (".txt",)
    JSON = (".json", ".jsonl", ".ndjson")
    PARQUET = (".parquet",)
    TOKENS = (".npy", ".bin", ".ds")


# Files that describe a token file, and the ending of that file.
_COMPANIONS = {".idx": ".bin", ".ds.index": ".ds", ".ds.loss": ".ds", ".ds.metadata": ".ds"}
_GZIP_ENDINGS = (".gz", ".gzip")
# Taken for text, these would train on their syntax, or fail with a message that misses the point.
_UNREAD = {
    "tabular": (".csv", ".tsv", ".arrow", ".xlsx"),
    "compressed or archived": (".tgz", ".bz2", ".xz", ".zst", ".zip", ".tar"),
    "word-processor or PDF": (".doc", ".docx", ".odt", ".rtf", ".pdf"),
    "index": (".idx",),
    "tensor": (".npz", ".pt", ".pth", ".pkl", ".safetensors"),
}


def of(name: str) -> Format:
    """A file with an ending that says nothing is text."""
    return announced(name) or Format.TEXT


def announced(name: str) -> Format | None:
    return next((known for known in Format if _ending(name) in known.value), None)


def described_by(name: str) -> str | None:
    """The token file that an index, a mask or metadata belongs to."""
    for ending, owner in _COMPANIONS.items():
        if name.endswith(ending) and os.path.isfile(tokens := name.removesuffix(ending) + owner):
            return tokens
    return None


def check(name: str) -> None:
    """What can be known of a file at a glance, before a model is downloaded."""
    for kind, endings in _UNREAD.items():
        if _ending(name) in endings:
            raise UserError(
                f"{name}: Fullbore does not read {kind} files ({_ending(name)}). "
                "Give text, JSON, JSON Lines or Parquet, gzipped or not, or tokens as .npy, .bin or .ds."
            )
    try:
        status = os.stat(name)
    except OSError as error:
        raise cannot_read(name, error) from None
    if not stat.S_ISREG(status.st_mode):
        raise UserError(f"{name} is a pipe or a device. Save the data to a file.")
    if status.st_size == 0:
        raise UserError(f"{name} is empty.")
    if of(name) is Format.TOKENS and name.lower().endswith(_GZIP_ENDINGS):
        raise UserError(f"{name}: token files are read in place. Unpack it with gunzip.")


def _ending(name: str) -> str:
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in _GZIP_ENDINGS else path.suffix
