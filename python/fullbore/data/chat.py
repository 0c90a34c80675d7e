"""Renders a conversation with a chat template, as transformers does, and finds the answers in the text.

A template is a stranger's program, so only the process of `sandbox` uses this module.
"""

import bisect
import json
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from fullbore.data.documents import MAX_EXAMPLE, Message

Span = tuple[int, int]  # Of characters.

_OWN_TEXT = 1 << 16  # Characters that a template may add to any conversation, as for a system prompt.
_MOST_GROWTH = 8
_STAND_IN = "FullboreStandInForAnAnswer"
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str], added_tokens: list[str]) -> None:
        environment = _environment(self._note_generation)
        tree = environment.parse(source)
        self._has_tags = any(name.name == _GenerationTag.FUNCTION for name in tree.find_all(nodes.Name))
        self._template = environment.from_string(tree, special_tokens)
        closers = sorted((token for token in added_tokens if token.strip()), key=len, reverse=True)
        self._closer = re.compile(rf"\s*(?:{'|'.join(map(re.escape, closers))})")
        self._written = self._most = 0  # Characters.
        self._generations: list[tuple[int, str]] = []

    def apply(self, messages: list[Message], tools: Any, prompt_messages: int) -> tuple[str, list[Span]]:
        """The text, and where in it the assistant's messages after the first `prompt_messages` lie.

        If no message comes after those, the text ends with the prompt for an answer.
        """
        self._most = min(_OWN_TEXT + _MOST_GROWTH * len(_to_json([messages, tools])), 2 * MAX_EXAMPLE)
        messages = [_with_reasoning_aliases(message) for message in messages]
        if prompt_messages == len(messages):
            return self._render(messages, tools, prompting=True), []
        text = self._render(messages, tools)
        answers = [i for i in range(prompt_messages, len(messages)) if messages[i]["role"] == "assistant"]
        if not self._has_tags:
            return text, [self._find_answer(text, messages, tools, answer) for answer in answers]
        spans = [_locate(text, part, after) for after, part in self._generations]
        prompt_end = self._find_answer(text, messages, tools, answers[0])[0] if prompt_messages else 0
        return text, [(start, end) for start, end in spans if end > prompt_end]

    def _render(self, messages: list[Message], tools: Any, *, prompting: bool = False) -> str:
        self._written, self._generations = 0, []
        parts = []
        for part in self._template.generate(
            messages=messages, tools=tools, documents=None, add_generation_prompt=prompting
        ):
            parts.append(part)
            self._written += len(part)
            if self._written > self._most:
                _raise(f"it writes more than {self._most:,} characters for this conversation")
        return "".join(parts)

    def _note_generation(self, caller: Callable[[], str]) -> str:
        part = caller()
        self._generations.append((self._written, part))
        return part

    def _find_answer(self, text: str, messages: list[Message], tools: Any, answer: int) -> Span:
        """An answer starts where the prompt for it ends, and ends where a conversation up to it would.

        That fails for a template that treats the last turn specially, and then a stand-in shows the place.
        """
        start = self._end_of_opening(text, messages[:answer], tools, prompting=True)
        end = self._end_of_opening(text, messages[: answer + 1], tools, prompting=False)
        if start is not None and end is not None and start < end:
            return start, end
        first, last = self._find_by_stand_in(text, messages, tools, answer)
        return (start if start is not None and start <= first else first), max(last, end or 0)

    def _end_of_opening(
        self, text: str, opening: list[Message], tools: Any, *, prompting: bool
    ) -> int | None:
        try:
            rendered = self._render(opening, tools, prompting=prompting)
        except jinja2.TemplateError:  # It may demand a whole conversation.
            return None
        return len(rendered) if text.startswith(rendered) else None

    def _find_by_stand_in(self, text: str, messages: list[Message], tools: Any, answer: int) -> Span:
        """What changes when the answer is replaced, and the special token that closes it."""
        changed = [*messages[:answer], {"role": "assistant", "content": _STAND_IN}, *messages[answer + 1 :]]
        around = self._render(changed, tools).split(_STAND_IN)
        if len(around) != 2:
            _raise(f"message {answer + 1} is not written exactly once; mark answers with {{% generation %}}")
        start = _common_length(text, around[0])
        end = len(text) - _common_length(text[start:][::-1], around[1][::-1])
        closer = self._closer.match(text, end)
        return start, closer.end() if closer else end


class _GenerationTag(ext.Extension):
    """{% generation %} ... {% endgeneration %} encloses what the assistant writes."""

    FUNCTION = "note_generation"
    tags = {"generation"}  # noqa: RUF012  The base class does not declare it as a ClassVar.

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = nodes.Call(nodes.Name(self.FUNCTION, "load"), [], [], None, None)
        return nodes.CallBlock(call, [], [], body).set_lineno(line)


def _environment(note_generation: Callable[..., str]) -> jinja2.Environment:
    """With the settings and the functions that templates are written for."""
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    now = datetime.now()  # Taken once, or midnight could change the text between two renderings.
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _raise,
        "strftime_now": lambda format: now.strftime(format),
        _GenerationTag.FUNCTION: note_generation,
    }
    return environment


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _locate(text: str, part: str, after: int) -> Span:
    """Within a macro, a part is made before the text that leads up to it is written."""
    start = text.find(part, after)
    if start < 0:
        _raise("it changes or drops the text of a {% generation %} block")
    return start, start + len(part)


def _common_length(one: str, other: str) -> int:
    """Of the start that they share."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect.bisect(lengths, False, key=lambda length: one[:length] != other[:length])


def _with_reasoning_aliases(message: Message) -> Message:
    """Templates look for the reasoning under different keys."""
    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key]} | message | {"reasoning_content": message[key]}
    return message
