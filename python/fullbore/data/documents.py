"""What there is to learn in a data file: text, a prompt and its completion, or a conversation."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from fullbore import json_text, text_files
from fullbore.data import formats, json_records
from fullbore.data.formats import Format
from fullbore.data.json_records import Record
from fullbore.errors import UserError

MAX_EXAMPLE = 1 << 22  # Characters. An example is tokenized in one piece.
MAX_MESSAGES = 2000
_LAYOUTS = (("messages",), ("prompt", "completion"), ("text",))
_FIELDS = [field for layout in _LAYOUTS for field in layout]
_BLOCK = 1 << 16
_SURROGATE = re.compile("[\ud800-\udfff]")

Message = dict[str, Any]


@dataclass(frozen=True)
class Text:
    place: str
    blocks: Iterable[str]
    ends_with_eos: bool


@dataclass(frozen=True)
class Pair:
    place: str
    prompt: str
    completion: str


@dataclass(frozen=True)
class Conversation:
    place: str
    messages: list[Message]
    tools: list[Any] | None
    prompt_messages: int  # Nothing in these is learnt, not even the assistant's turns.
    characters: int


def read(path: str, field: str | None, on_read: text_files.OnRead) -> Iterator[Text | Pair | Conversation]:
    """`field` names the one field of a record to learn. Without it, a record's fields say what it is."""
    if formats.of(path) is Format.TEXT:
        yield Text(path, text_files.read_blocks(path, _BLOCK, on_read), ends_with_eos=False)
        return
    if formats.of(path) is Format.JSON:
        records = json_records.read(path, on_read)
    else:
        from fullbore.data import parquet_records  # pyarrow is slow to import.

        records = parquet_records.read(path, [*([field] if field else _FIELDS), "tools"], on_read)
    for record in records:
        yield _of_field(record, field) if field else _of_record(record)


def _of_record(record: Record) -> Text | Pair | Conversation:
    layout = _layout(record.fields)
    if "messages" in layout:
        return _conversation(record, [], _messages(record, "messages"))
    if "text" in layout:
        return _of_field(record, "text")
    if isinstance(record.fields["prompt"], list):
        return _conversation(record, _messages(record, "prompt"), _messages(record, "completion"))
    pair = Pair(record.place, _string(record, "prompt"), _string(record, "completion"))
    _check_length(record, len(pair.prompt) + len(pair.completion))
    return pair


def _layout(fields: dict[str, Any]) -> tuple[str, ...]:
    """A table gives every row every field, so a layout with a null in it is taken only to name that null."""
    present = [layout for layout in _LAYOUTS if all(field in fields for field in layout)]
    return min(present, key=lambda layout: any(fields[field] is None for field in layout), default=("text",))


def _of_field(record: Record, field: str) -> Text | Conversation:
    if field not in record.fields:
        others = ", ".join(json.dumps(name[:40]) for name in list(record.fields)[:10]) or "no fields"
        raise UserError(
            f'{record.place}: the record has no "{field}"; it has {others}. Name its text with --field, '
            'or give it "messages", or "prompt" and "completion".'
        )
    if isinstance(record.fields[field], list):
        return _conversation(record, [], _messages(record, field))
    text = _string(record, field)
    blocks = [text[start : start + _BLOCK] for start in range(0, len(text), _BLOCK)]
    return Text(record.place, blocks, ends_with_eos=bool(text))


def _string(record: Record, field: str) -> str:
    value = record.fields[field]
    if not isinstance(value, str):
        raise UserError(f'{record.place}: "{field}" must be a string, not {_kind(value)}.')
    _check_characters(record, value)
    return value


def _messages(record: Record, field: str) -> list[Message]:
    messages = record.fields[field]
    if not isinstance(messages, list):
        raise UserError(f'{record.place}: "{field}" must be a list of messages, not {_kind(messages)}.')
    for number, message in enumerate(messages, 1):
        if not _is_message(message):
            raise UserError(
                f'{record.place}: message {number} of "{field}" must be an object with a "role" and a '
                '"content" string, such as {"role": "user", "content": "Hello"}.'
            )
    # Parquet gives every message every key, and a template would take a null for a value.
    return [{key: value for key, value in message.items() if value is not None} for message in messages]


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    return isinstance(content, str | list) or (content is None and bool(message.get("tool_calls")))


def _conversation(record: Record, prompt: list[Message], rest: list[Message]) -> Conversation:
    messages, tools = prompt + rest, _tools(record)
    if len(messages) > MAX_MESSAGES:
        raise UserError(f"{record.place}: the conversation has more than {MAX_MESSAGES:,} messages.")
    if all(message["role"] != "assistant" for message in rest):
        raise UserError(f'{record.place}: there is nothing to learn, as no answer has the role "assistant".')
    try:
        written = json.dumps([messages, tools], ensure_ascii=False)
    except TypeError:
        raise UserError(f"{record.place}: a message holds something other than text and numbers.") from None
    _check_length(record, len(written))
    _check_characters(record, written)
    return Conversation(record.place, messages, tools, len(prompt), len(written))


def _tools(record: Record) -> list[Any] | None:
    """A table may hold them as JSON text, since their schemas differ."""
    tools = record.fields.get("tools")
    try:
        tools = json_text.parse(tools or "null") if isinstance(tools, str) else tools
    except ValueError as error:
        raise UserError(f'{record.place}: "tools" is a string, but not valid JSON: {error}.') from None
    if tools is not None and not isinstance(tools, list):
        raise UserError(f'{record.place}: "tools" must be a list, not {_kind(tools)}.')
    return tools


def _check_length(record: Record, characters: int) -> None:
    if characters > MAX_EXAMPLE:
        raise UserError(f"{record.place}: the example is longer than {MAX_EXAMPLE:,} characters.")


def _check_characters(record: Record, text: str) -> None:
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise UserError(f"{record.place}: \\u{ord(half[0]):04x} is only half of a character.")


def _kind(value: Any) -> str:
    kinds = {type(None): "null", str: "a string", list: "a list", dict: "an object", bool: "true or false"}
    return "a number" if type(value) in (int, float) else kinds.get(type(value), type(value).__name__)
