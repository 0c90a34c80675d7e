"""Writes tokens in datatrove's format: NAME.ds, with NAME.ds.index, .loss and .metadata beside it."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

# The tokens come last: until they have their name, there is no dataset that could be half new.
_ENDINGS = (".index", ".loss", ".metadata", "")
_INSTRUCTIONS = "fullbore: instructions"  # A line of the metadata, by which the engine packs examples whole.


class Tokens(NamedTuple):
    ids: NDArray[np.unsignedinteger]
    ends: NDArray[np.int64]  # Of the documents that end among these ids.
    mask: NDArray[np.bool_] | None  # Which are learnt. Only instruction data has one.


@dataclass
class Counts:
    tokens: int = 0
    documents: int = 0
    longest: int = 0
    masked: int = 0
    instructions: bool = False


def files_of(path: Path) -> list[Path]:
    return [Path(f"{path}{ending}") for ending in _ENDINGS]


def write(path: Path, batches: Iterable[Tokens], tokenizer: str, width: int, drafts: Path) -> Counts:
    """Nothing changes at `path` until all is on disk in `drafts`, a folder beside it that is then removed."""
    drafts.mkdir(exist_ok=True)
    try:
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(draft.open("wb")) for draft in files_of(drafts / path.name)]
            index, loss, metadata, tokens = files
            counts = _write_batches(batches, tokens, index, loss)
            metadata.write(_metadata(counts, tokenizer, width).encode(errors="replace"))
            for file in files:
                file.flush()
                os.fsync(file.fileno())
        path.unlink(missing_ok=True)
        for file_path in files_of(path):
            if file_path.suffix == ".loss" and not counts.instructions:
                file_path.unlink(missing_ok=True)
            else:
                (drafts / file_path.name).replace(file_path)
    finally:
        shutil.rmtree(drafts, ignore_errors=True)
    return counts


def is_whole(path: Path) -> bool:
    """For what `write` has written, and something else may have pruned."""
    index, loss, metadata, tokens = files_of(path)
    try:
        first, count, _, *marks = metadata.read_text("utf-8").split("\n")
        ends = np.memmap(index, "<u8", mode="r")
        return (
            tokens.stat().st_size == int(first[-1]) * int(count)
            and int(ends[-1]) == int(count)
            and (loss.stat().st_size == int(count) if _INSTRUCTIONS in marks else not loss.exists())
        )
    except (OSError, ValueError, IndexError):
        return False


def _write_batches(batches: Iterable[Tokens], tokens: BinaryIO, index: BinaryIO, loss: BinaryIO) -> Counts:
    counts = Counts()
    last_end = 0
    for batch in batches:
        tokens.write(batch.ids.tobytes())
        ends = counts.tokens + batch.ends
        index.write(ends.astype("<u8").tobytes())
        if batch.mask is not None:
            _learn_up_to(loss, counts.tokens)
            loss.write(batch.mask.tobytes())
            counts.masked += int(np.count_nonzero(~batch.mask))
            counts.instructions = True
        counts.tokens += len(batch.ids)
        counts.documents += len(ends)
        counts.longest = int(np.diff(ends, prepend=last_end).max(initial=counts.longest))
        last_end = int(ends.max(initial=last_end))
    if counts.instructions:
        _learn_up_to(loss, counts.tokens)
    return counts


def _learn_up_to(loss: BinaryIO, end: int) -> None:
    """Plain text gets a mask only once it turns out to share its file with examples."""
    while missing := end - loss.tell():
        loss.write(b"\1" * min(missing, 1 << 20))


def _metadata(counts: Counts, tokenizer: str, width: int) -> str:
    name = re.sub(r"[|\r\n]", " ", tokenizer)
    lines = [f"{name}|{width}", str(counts.tokens), f"{counts.tokens:,} T"]
    return "\n".join([*lines, _INSTRUCTIONS] if counts.instructions else lines)
