"""Reads text as people save it: UTF-8, or UTF-16 or UTF-32 with a byte-order mark; any line ending; gzip."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from fullbore.errors import UserError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

OnRead = Callable[[int], None]  # Told how many bytes of the file have been read.

# Text packs to a quarter of its size, and gzip at best to a thousandth.
MAX_EXPANSION = 250
_ALWAYS_UNPACKED = 1 << 22
_GZIP_MAGIC = b"\x1f\x8b"
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# No text has a NUL, and the decoder turns what it cannot read into surrogates.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def read_blocks(path: str, characters: int = 1 << 16, on_read: OnRead = lambda _: None) -> Iterator[str]:
    """The file's text a block at a time, without a byte-order mark and with every line ending as \\n."""
    try:
        with open_unpacked(path, on_read) as file:
            start = file.peek(4)
            encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
            errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
            with io.TextIOWrapper(file, encoding, errors) as text:
                line = 1
                while block := text.read(characters):
                    if bad := _NOT_TEXT.search(block):
                        line += block.count("\n", 0, bad.start())
                        raise UserError(f"{path}, line {line}: {_explain(block, encoding)}")
                    line += block.count("\n")
                    yield block
    except UnicodeError:
        raise UserError(f"{path} starts as {encoding.upper()} text, but is cut short or damaged.") from None


def read_short(path: str, most_characters: int) -> str:
    """All the text of a file that has no reason to be long."""
    text = next(read_blocks(path, most_characters + 1), "")
    if len(text) > most_characters:
        raise UserError(f"{path} is longer than {most_characters:,} characters.")
    return text


@contextlib.contextmanager
def open_unpacked(path: str, on_read: OnRead = lambda _: None) -> Iterator[io.BufferedReader]:
    """The file's bytes, unpacked if they are gzip, whatever its name says. It cannot seek."""
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise cannot_read(path, error) from None
        yield stack.enter_context(io.BufferedReader(_Unpacker(path, file, on_read), 1 << 16))


def expands_too_much(packed: int, unpacked: int) -> bool:
    return unpacked > max(_ALWAYS_UNPACKED, MAX_EXPANSION * packed)


def cannot_read(path: str, error: OSError) -> UserError:
    return UserError(f"cannot read {path}: {error.strerror}.")


class _Unpacker(io.RawIOBase):
    def __init__(self, path: str, file: io.BufferedReader, on_read: OnRead) -> None:
        self._path, self._file, self._on_read = path, file, on_read
        self._source: io.BufferedIOBase = file
        self._unpacked = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        try:
            if self._unpacked == 0 and self._file.seekable() and self._file.peek(2).startswith(_GZIP_MAGIC):
                self._source = gzip.GzipFile(fileobj=self._file)
            count = self._source.readinto(buffer)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(f"{self._path} is gzip, but is cut short or damaged: {error}.") from None
        except OSError as error:
            raise cannot_read(self._path, error) from None
        self._unpacked += count
        packed = self._unpacked if self._source is self._file else self._file.tell()
        if expands_too_much(packed, self._unpacked):
            raise UserError(
                f"{self._path} unpacks to more than {MAX_EXPANSION} times its size. "
                "If it really is data, unpack it with gunzip."
            )
        self._on_read(packed)
        return count


def _explain(block: str, encoding: str) -> str:
    if "\0" in block:
        return "this is binary data, or UTF-16 without a byte-order mark. Save text as UTF-8."
    return f"this is not valid {encoding.removesuffix('-sig').upper()}. Save the file as UTF-8."
