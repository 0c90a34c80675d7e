"""Reads Parquet a few rows at a time."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from fullbore import text_files
from fullbore.data.json_records import MAX_CHARACTERS, Record
from fullbore.errors import UserError

_MAGIC = b"PAR1"
_ROWS_AT_ONCE = 32


def read(path: str, wanted: Collection[str], on_read: text_files.OnRead = lambda _: None) -> Iterator[Record]:
    """The columns that are not wanted are never read, and have the value None."""
    with _seekable(path) as source:
        try:
            yield from _rows(
                path, pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False), wanted, on_read
            )
        except (pa.ArrowException, OSError, UnicodeError) as error:
            cause = "".join(filter(str.isprintable, str(error).partition("\n")[0]))
            raise UserError(f"{path} is not Parquet, or is cut short or damaged: {cause}") from None


def _rows(
    path: str, file: pq.ParquetFile, wanted: Collection[str], on_read: text_files.OnRead
) -> Iterator[Record]:
    blank = dict.fromkeys(file.schema_arrow.names)
    columns = [name for name in blank if name in wanted]
    _check_expansion(path, file.metadata)
    size, total, done = os.path.getsize(path), max(file.metadata.num_rows, 1), 0
    for batch in file.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False):
        batch.validate()
        for index in range(batch.num_rows):
            place, row = f"{path}, row {done + index + 1}", batch.slice(index, 1)
            if row.nbytes > MAX_CHARACTERS:
                raise UserError(f"{place}: the record is longer than {MAX_CHARACTERS:,} bytes.")
            try:
                fields = row.to_pylist()[0] if columns else {}
            except UnicodeError:
                raise UserError(f"{place}: this is not valid UTF-8.") from None
            yield Record(place, blank | fields)
        done += batch.num_rows
        on_read(size * done // total)


def _check_expansion(path: str, metadata: pq.FileMetaData) -> None:
    unpacked = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
    if text_files.expands_too_much(os.path.getsize(path), unpacked):
        raise UserError(
            f"{path} unpacks to more than {text_files.MAX_EXPANSION} times its size. "
            "If it really is data, save it without compression."
        )


@contextlib.contextmanager
def _seekable(path: str) -> Iterator[IO[bytes]]:
    """Parquet is read from its end, so a gzipped file is unpacked first."""
    with contextlib.ExitStack() as stack:
        unpacked = stack.enter_context(text_files.open_unpacked(path))
        if not unpacked.peek(4).startswith(_MAGIC):
            raise UserError(f"{path} is not Parquet: it does not start with PAR1.")
        file: IO[bytes] = stack.enter_context(open(path, "rb"))
        if file.read(4) != _MAGIC:
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(unpacked, file)
        yield file
