"""Reads text as people save it: UTF-8, or UTF-16 or UTF-32 with a byte-order mark; any line ending."""

import codecs
import io
import re
from collections.abc import Iterator

from fullbore.errors import UserError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# No text has a NUL, and the decoder turns what it cannot read into surrogates.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def read_blocks(path: str, characters: int = 1 << 16) -> Iterator[str]:
    """The file's text a block at a time, without a byte-order mark and with every line ending as \\n."""
    try:
        with open(path, "rb") as file:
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
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None


def _explain(block: str, encoding: str) -> str:
    if "\0" in block:
        return "this is binary data, or UTF-16 without a byte-order mark. Save text as UTF-8."
    return f"this is not valid {encoding.removesuffix('-sig').upper()}. Save the file as UTF-8."
