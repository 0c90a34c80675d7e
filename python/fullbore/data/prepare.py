"""Tokenizes data files into one token file, and shows how far it is."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from fullbore.data import datatrove, documents
from fullbore.data.datatrove import Counts, Tokens
from fullbore.data.documents import Conversation, Pair, Text
from fullbore.data.encoder import Encoder
from fullbore.data.sources import name_some
from fullbore.errors import UserError
from fullbore.text_files import OnRead
from fullbore.tokenizer import TokenizerFiles


def prepare(
    names: list[str], tokenizer: TokenizerFiles, field: str | None, out: Path, drafts: Path
) -> Counts:
    """Writes `out` as `datatrove.write` does."""
    encoder = Encoder(tokenizer)
    with (
        _progress_bar(sum(map(os.path.getsize, names))) as show,
        contextlib.closing(encoder.encode(_documents(names, field, show))) as batches,
    ):
        return datatrove.write(out, _not_empty(batches, names), tokenizer.origin, encoder.width, drafts)


def _documents(names: list[str], field: str | None, show: OnRead) -> Iterator[Text | Pair | Conversation]:
    before = 0

    def on_read(count: int) -> None:
        show(before + count)

    for name in names:
        yield from documents.read(name, field, on_read)
        before += os.path.getsize(name)


def _not_empty(batches: Iterable[Tokens], names: list[str]) -> Iterator[Tokens]:
    tokens = 0
    for batch in batches:
        tokens += len(batch.ids)
        yield batch
    if tokens == 0:
        raise UserError(f"{name_some(names)} {'holds' if len(names) == 1 else 'hold'} no text.")


@contextlib.contextmanager
def _progress_bar(total_bytes: int) -> Iterator[OnRead]:
    console = Console()
    if not (sys.stdout.isatty() and console.is_interactive):
        yield lambda _: None
        return
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("", total=total_bytes)
        console.show_cursor()  # A killed process could not bring it back.
        yield lambda done: bar.update(task, completed=done)
