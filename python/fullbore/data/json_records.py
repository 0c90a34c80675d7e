"""Reads JSON a record at a time: JSON Lines, an array of objects, or objects one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from fullbore import text_files
from fullbore.errors import UserError
from fullbore.json_text import MAX_DEPTH, TOO_DEEP, depth

MAX_CHARACTERS = 1 << 25
# Files that were joined with cat have a byte-order mark at each joint.
_SPACE = re.compile("[ \t\n\ufeff]*")
_LONGEST_WORD = len("-Infinity")
_DECODER = json.JSONDecoder()


class Record(NamedTuple):
    place: str  # As messages name it: the file, and the line or row.
    fields: dict[str, Any]


def read(path: str, on_read: text_files.OnRead = lambda _: None) -> Iterator[Record]:
    cursor = _Cursor(path, text_files.read_blocks(path, on_read=on_read))
    while cursor.peek():
        if cursor.take("["):
            yield from _elements(cursor)
        else:
            yield cursor.record()


def _elements(cursor: "_Cursor") -> Iterator[Record]:
    if cursor.take("]"):
        return
    yield cursor.record()
    while not cursor.take("]"):
        if not cursor.take(","):
            cursor.refuse("a comma or ] must follow each record of an array")
        if cursor.peek() == "]":
            cursor.refuse("a record must follow a comma")
        yield cursor.record()


class _Cursor:
    """A position in a file, of which only the current record and a little more are in memory."""

    def __init__(self, path: str, blocks: Iterator[str]) -> None:
        self._path, self._blocks = path, blocks
        self._text = ""
        self._position = 0
        self._line = 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._position)
            assert space is not None
            self._move_to(space.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def record(self) -> Record:
        if self.peek() != "{":
            self.refuse('a record must be an object, such as {"text": "..."}')
        fields, end = self._decode()
        self._check_length(end)
        # Counting is far quicker than walking, and clears nearly every record.
        brackets = self._text.count("{", self._position, end) + self._text.count("[", self._position, end)
        if brackets > MAX_DEPTH and depth(fields) > MAX_DEPTH:
            self._refuse_depth()
        record = Record(self._place, fields)
        self._move_to(end)
        return record

    def refuse(self, rule: str) -> NoReturn:
        found = self._text[self._position : self._position + 20].partition("\n")[0]
        raise UserError(f"{self._place}: {rule}, but here {f'is {found!r}' if found else 'the file ends'}.")

    @property
    def _place(self) -> str:
        return f"{self._path}, line {self._line}"

    def _decode(self) -> tuple[dict[str, Any], int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                cut_short = (
                    error.msg.startswith("Unterminated") or len(self._text) - error.pos <= _LONGEST_WORD
                )
                self._check_length(len(self._text) if cut_short else error.pos)
                if not (cut_short and self._read_more()):
                    raise self._explain(error) from None
            except RecursionError:
                self._refuse_depth()
            except ValueError:
                raise UserError(f"{self._place}: the record has a number with too many digits.") from None

    def _explain(self, error: json.JSONDecodeError) -> UserError:
        before = self._text[self._position : error.pos]
        line = self._line + before.count("\n")
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        if self._text.startswith("\n", error.pos):
            cause = "the line ends within a string"
        elif error.pos == len(self._text):
            cause = "the file ends within the record"
        column = len(before) - before.rfind("\n")
        where = f"character {column} of the record" if line == self._line else f"line {line}, column {column}"
        return UserError(f"{self._place}: this is not valid JSON: {cause[0].lower()}{cause[1:]} ({where}).")

    def _check_length(self, end: int) -> None:
        if end - self._position > MAX_CHARACTERS:
            raise UserError(
                f"{self._place}: the record is longer than {MAX_CHARACTERS:,} characters. "
                "Write one object for each document, on lines of their own or in one array."
            )

    def _refuse_depth(self) -> NoReturn:
        raise UserError(f"{self._place}: the record is {TOO_DEEP}.") from None

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles what is ahead, so that all the tries at a long record take linear time."""
        ahead = len(self._text) - self._position
        wanted = min(ahead, MAX_CHARACTERS - ahead)
        blocks = []
        for block in self._blocks:
            blocks.append(block)
            if (wanted := wanted - len(block)) < 0:
                break
        if blocks:
            self._text, self._position = "".join([self._text[self._position :], *blocks]), 0
        return bool(blocks)
