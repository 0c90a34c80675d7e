"""Finds the files that the entries of --data stand for.

An entry is the first that it can be of: a file or folder, a Megatron prefix, a pattern.
It may end in @WEIGHT.
"""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, NoReturn

from fullbore.data import formats
from fullbore.data.formats import Format
from fullbore.errors import UserError
from fullbore.text_files import cannot_read

_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"


class Source(NamedTuple):
    """Files that form one stream, and that stream's share of the samples."""

    files: list[str]
    weight: float | None = None


def find(entries: Iterable[str], announce: Callable[[str], None] = lambda _: None) -> list[Source]:
    """A source for each entry if they have weights, and else one for all. It opens no file."""
    weighted = [_split_weight(entry) for entry in entries]
    bare = [name for name, weight in weighted if weight is None]
    if 0 < len(bare) < len(weighted):
        raise UserError(f"{bare[0]} has no weight. Give one to every entry, as in {bare[0]}@1, or to none.")
    if bare:
        return [Source(_files(bare, announce))]
    return [Source(_files([name], announce), weight) for name, weight in weighted]


def _split_weight(entry: str) -> tuple[str, float | None]:
    if os.path.lexists(entry) or _is_prefix(entry):
        return entry, None
    if re.fullmatch(_NUMBER, entry):
        raise UserError(f"there is no file {entry}. A weight follows its file, as in books.txt@{entry}.")
    if not (parts := re.fullmatch(f"(.+)@({_NUMBER})", entry)):
        return entry, None
    if not 0 < float(parts[2]) <= 1e18:
        raise UserError(f"{entry}: a weight must be above 0 and at most 1e18.")
    return parts[1], float(parts[2])


def _is_prefix(name: str) -> bool:
    return os.path.isfile(name + ".bin") and os.path.isfile(name + ".idx")


def _files(names: list[str], announce: Callable[[str], None]) -> list[str]:
    files = _without_companions([file for name in names for file in _expand(name, announce)])
    for file in files:
        formats.check(file)
    return files


def _without_companions(files: list[str]) -> list[str]:
    """An index stands for its token file, unless that is named too, as it is by `data/*`."""
    named = set(files)
    kept = []
    for file in files:
        owner = formats.described_by(file)
        if owner is None or owner not in named:
            kept.append(owner or file)
            named.add(kept[-1])
    return kept


def _expand(name: str, announce: Callable[[str], None]) -> list[str]:
    if os.path.isdir(name):
        return _in_folder(name, announce)
    if os.path.lexists(name):
        return [name]
    if _is_prefix(name):
        return [name + ".bin"]
    if glob.escape(name) == name:
        return [name]  # Checking it says what is wrong.
    matches = sorted(glob.glob(name, recursive=True))
    if not matches:
        raise UserError(f"nothing matches {name}.")
    if name.endswith(("**", "**/*")):  # The files in its folders match too.
        matches = [match for match in matches if not os.path.isdir(match)] or matches
    return list(dict.fromkeys(file for match in matches for file in _expand(match, announce)))


def _in_folder(folder: str, announce: Callable[[str], None]) -> list[str]:
    found = sorted(_walk(folder))
    files = [file for file in found if formats.announced(file)]
    others = [file for file in found if not formats.announced(file) and not formats.described_by(file)]
    if not files:
        endings = ", ".join(ending for known in Format for ending in known.value)
        raise UserError(f"{folder} has no file that ends in {endings}. A pattern takes any text file.")
    by_kind = {formats.of(file) is Format.TOKENS: file for file in reversed(files)}
    if len(by_kind) > 1:  # The one is most likely made from the other.
        raise UserError(
            f"{folder} holds both text ({by_kind[False]}) and tokens ({by_kind[True]}). "
            "Name the files that you want, or give a pattern."
        )
    if others:
        announce(f"Leaving out {name_some(others)}: a folder gives only files with the endings of data")
    return files


def _walk(folder: str) -> Iterator[str]:
    """What is not hidden. A link to a folder is listed and not entered, since it may lead in a circle."""

    def refuse(error: OSError) -> NoReturn:
        raise cannot_read(error.filename, error)

    for parent, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        yield from (os.path.join(parent, name) for name in files + links if not name.startswith("."))


def name_some(files: list[str]) -> str:
    return files[0] if len(files) == 1 else f"{files[0]} and {len(files) - 1:,} more"
