"""Turns the user's data into token files for the engine: first `find`, and then `for_engine`."""

import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fullbore.data import formats
from fullbore.data.formats import Format
from fullbore.data.sources import Source, find, name_some
from fullbore.errors import UserError
from fullbore.tokenizer import TokenizerFiles

__all__ = ["EngineData", "Source", "check_field", "find", "for_engine"]

# Small files share a token file, since a process can map only so many, and each costs a wait for the disk.
_BYTES_A_TOKEN_FILE = 1 << 26


@dataclass(frozen=True)
class EngineData:
    setting: list[dict[str, Any]]  # The engine's `data`.
    origins: dict[str, str]  # What each cached token file was made from.


def for_engine(
    sources: list[Source],
    tokenizer: TokenizerFiles,
    field: str | None = None,
    announce: Callable[[str], None] = lambda _: None,
) -> EngineData:
    """Tokenizes whatever text is not cached yet."""
    data = EngineData([], {})
    for source in sources:
        files = []
        for names in _groups(source.files):
            files.append(_token_file(names, tokenizer, field, announce))
            if files[-1] != names[0]:
                data.origins[files[-1]] = name_some(names)
        data.setting.append({"files": files, "weight": source.weight})
    return data


def check_field(sources: list[Source], field: str | None) -> None:
    found = {formats.of(name) for source in sources for name in source.files}
    if field is not None and not found & {Format.JSON, Format.PARQUET}:
        raise UserError("--field names a field of JSON or Parquet records, and the data has no such file.")


def _token_file(
    names: list[str], tokenizer: TokenizerFiles, field: str | None, announce: Callable[[str], None]
) -> str:
    """The file itself if it holds tokens, or else the cached tokens of the files' text."""
    if formats.of(names[0]) is Format.TOKENS:
        return names[0]
    from fullbore.data import cache  # A sandbox imports this package too, and has no use for NumPy or rich.

    return cache.tokens_of(names, tokenizer, field, announce)


def _groups(names: list[str]) -> Iterator[list[str]]:
    """Each token file by itself, and runs of the others."""
    for holds_tokens, run in itertools.groupby(names, lambda name: formats.of(name) is Format.TOKENS):
        group: list[str] = []
        size = 0
        for name in run:
            size += os.path.getsize(name)
            if group and (holds_tokens or size > _BYTES_A_TOKEN_FILE):
                yield group
                group, size = [], os.path.getsize(name)
            group.append(name)
        yield group
