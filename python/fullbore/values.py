"""The kinds of value that an option takes, from the command line and from TOML.

A kind raises ValueError with the rest of a sentence that starts with the option's name.
"""

import contextlib
import json
import math
import os
import re
from dataclasses import dataclass
from typing import Any

from fullbore.spelling import did_you_mean

_LONGEST_SHOWN = 200


class Kind:
    metavar = ""
    expected = ""

    def parse(self, text: str) -> Any:
        """The value that TOML would give for this command-line text."""
        return text

    def accepts(self, value: Any) -> bool:
        raise NotImplementedError

    def normalize(self, value: Any) -> Any:
        return value

    def hint(self, value: Any) -> str:
        """Where only quotes or notation are wrong, as in steps = "100", the value that was meant."""
        try:
            meant = self.parse(str(value))
        except ValueError:
            return ""
        return f" Did you mean {_show(meant)}?" if self.accepts(meant) else ""

    def from_text(self, text: str) -> Any:
        try:
            value = self.parse(text)
        except ValueError:
            value = text
        return self.from_value(value)

    def from_value(self, value: Any) -> Any:
        if not self.accepts(value):
            raise ValueError(f"must be {self.expected}, not {_show(value)}.{self.hint(value)}")
        return self.normalize(value)


@dataclass
class Integer(Kind):
    least: int = 1
    most: int | None = None

    def __post_init__(self) -> None:
        self.metavar = "N" if self.most is None else f"{self.least}..{self.most}"
        self.expected = f"a whole number from {self.least} {'up' if self.most is None else f'to {self.most}'}"

    def parse(self, text: str) -> int:
        return int(text)

    def accepts(self, value: Any) -> bool:
        return type(value) is int and value >= self.least and (self.most is None or value <= self.most)

    def hint(self, value: Any) -> str:
        with contextlib.suppress(ValueError):
            value = str(float(str(value))).removesuffix(".0")  # 1e3, 100.0
        return super().hint(value)

    def normalize(self, value: Any) -> Any:
        if value >= 2**63:
            raise ValueError(f"is too large: {value}.")
        return value


@dataclass
class Number(Kind):
    metavar: str = "X"
    expected = "a number"

    def parse(self, text: str) -> float:
        return float(text)

    def accepts(self, value: Any) -> bool:
        return abs(value) < 2**63 if type(value) is int else type(value) is float and math.isfinite(value)


@dataclass
class Positive(Number):
    expected = "a number from a millionth to a billion"

    def accepts(self, value: Any) -> bool:
        return super().accepts(value) and 1e-6 <= value <= 1e9


class Seconds(Kind):
    metavar = "SECONDS"
    expected = "a number of seconds above 0, up to a million"

    def parse(self, text: str) -> float:
        return float(text)

    def accepts(self, value: Any) -> bool:
        return type(value) in (int, float) and 0 < value <= 1e6


class List(Kind):
    """Commas part the items of a flag. TOML may spell it so too, or as an array."""

    def from_value(self, value: Any) -> Any:
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                value = self.parse(value)
        return super().from_value(value)


class Pair(List):
    metavar = "X,Y"
    expected = "two numbers, such as 0.9,0.95"

    def parse(self, text: str) -> list[float]:
        return [float(part) for part in text.split(",")]

    def accepts(self, value: Any) -> bool:
        return isinstance(value, list) and len(value) == 2 and all(map(Number().accepts, value))


class Choice(Kind):
    def __init__(self, *choices: str) -> None:
        self.choices = choices
        self.metavar = "|".join(choices)
        self.expected = f"{', '.join(choices[:-1])} or {choices[-1]}"

    def accepts(self, value: Any) -> bool:
        return value in self.choices

    def hint(self, value: Any) -> str:
        return did_you_mean(str(value), self.choices)


class Subset(List):
    def __init__(self, *choices: str) -> None:
        self.choices = choices
        self.metavar = ",".join(choices)
        self.expected = f"a list of some of {', '.join(choices[:-1])} and {choices[-1]}"

    def parse(self, text: str) -> list[str]:
        return [part.strip() for part in text.split(",")] if text else []

    def accepts(self, value: Any) -> bool:
        return isinstance(value, list) and all(item in self.choices for item in value)

    def normalize(self, value: Any) -> Any:
        return [choice for choice in self.choices if choice in value]

    def hint(self, value: Any) -> str:
        strangers = [item for item in value if item not in self.choices] if isinstance(value, list) else []
        return did_you_mean(str(strangers[0]), self.choices) if strangers else ""


@dataclass
class Name(Kind):
    """A name or a path. No shell expands ~ in a TOML file or after --flag=."""

    metavar: str
    expected = "a name in printable characters"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, str) and re.fullmatch("[^\\x00-\\x1f\\ud800-\\udfff]+", value) is not None

    def normalize(self, value: Any) -> Any:
        return os.path.expanduser(value)


class Text(Kind):
    metavar = "TEXT"
    expected = "text in the locale's encoding"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, str) and re.search("[\\ud800-\\udfff]", value) is None


class Files(Kind):
    metavar = "FILE"
    expected = "a file or a list of files"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, list) and value != [] and all(map(Name("").accepts, value))

    def normalize(self, value: Any) -> Any:
        return [os.path.expanduser(name) for name in value]

    def from_value(self, value: Any) -> Any:
        return super().from_value([value] if isinstance(value, str) else value)


class Switch(Kind):
    expected = "true or false"

    def parse(self, text: str) -> Any:
        return {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}.get(
            text.lower()
        )

    def accepts(self, value: Any) -> bool:
        return isinstance(value, bool)


def _show(value: Any) -> str:
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= _LONGEST_SHOWN else text[:_LONGEST_SHOWN] + "..."
