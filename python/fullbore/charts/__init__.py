"""Keeps a run's TensorBoard files and loss plot up to date. Both only restate metrics.jsonl."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fullbore.charts.events import EventFile
from fullbore.charts.plot import Curve, draw

_SECONDS_BETWEEN_WRITES = 5.0
_LARGEST_FP32 = 3.4e38
_SCALARS = ("loss", "val_loss", "grad_norm", "lr")
_CURVES = {"loss": "training", "val_loss": "validation"}

Line = dict[str, Any]


class Charts:
    """Replaces those of an earlier run, starting from the lines of metrics.jsonl up to `resumed_from`.

    A file that cannot be written is no reason to end a run. It gets one warning, and the charts stop there.
    """

    def __init__(self, out: Path, resumed_from: int, warn: Callable[[str], None]) -> None:
        self._plot = out / "loss.svg"
        self._warn = warn
        self._curves = {key: Curve(label) for key, label in _CURVES.items()}
        self._events: EventFile | None = None
        self._written_at = -math.inf
        with self._or_give_up():
            self._plot.unlink(missing_ok=True)
            self._events = EventFile(out / "tensorboard")
            if resumed_from > 0:
                self._replay(out / "metrics.jsonl", resumed_from)
                self._write()

    def add(self, line: Line) -> None:
        with self._or_give_up():
            self._take(line, time.time())
            if time.monotonic() >= self._written_at + _SECONDS_BETWEEN_WRITES:
                self._write()

    def close(self) -> None:
        with self._or_give_up():
            self._write()
        self._stop()

    def _replay(self, metrics: Path, last_step: int) -> None:
        # Lines have no time of day, so the steps are laid end to end up to now.
        clock = time.time() - sum(line.get("seconds") or 0 for line in _read(metrics, last_step))
        for line in _read(metrics, last_step):
            clock += line.get("seconds") or 0
            self._take(line, clock)

    def _take(self, line: Line, clock: float) -> None:
        if self._events is None:
            return
        scalars = _scalars_of(line)
        self._events.add(line["step"], clock, scalars)
        for key in self._curves.keys() & scalars.keys():
            self._curves[key].add(line["step"], scalars[key])

    def _write(self) -> None:
        if self._events is None:
            return
        self._events.flush()
        if curves := [curve for curve in self._curves.values() if curve.spans]:
            partial = self._plot.with_name(f".{self._plot.name}.partial")
            partial.write_text(draw(curves, "Loss by step"), encoding="utf-8")
            partial.replace(self._plot)
            self._written_at = time.monotonic()

    @contextlib.contextmanager
    def _or_give_up(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._stop()
            self._warn(f"The charts in {self._plot.parent} are no longer kept up to date: {error}.")

    def _stop(self) -> None:
        events, self._events = self._events, None
        if events is not None:
            with contextlib.suppress(OSError):  # It tries once more to write what it could not before.
                events.close()


def _scalars_of(line: Line) -> dict[str, float]:
    scalars = {key: line.get(key) for key in _SCALARS}
    if line.get("seconds") and "tokens" in line:
        scalars["tokens_per_second"] = line["tokens"] / line["seconds"]
    scalars["peak_memory_bytes"] = max(line.get("peak_memory_bytes", ()), default=None)
    return {key: value for key, value in scalars.items() if value is not None and math.isfinite(value)}


def _read(metrics: Path, last_step: int) -> Iterator[Line]:
    """The file may be gone, a kill may have cut its last line short, and a user may have edited it."""
    with contextlib.suppress(FileNotFoundError), metrics.open("rb") as file:
        for text in file:
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                continue
            if isinstance(line, dict) and type(line.get("step")) is int and 0 <= line["step"] <= last_step:
                yield {key: value for key, value in line.items() if _is_figure(key, value)}


def _is_figure(key: str, value: Any) -> bool:
    numbers = value if key == "peak_memory_bytes" else [value]
    return isinstance(numbers, list) and all(
        type(number) in (int, float) and abs(number) <= _LARGEST_FP32 for number in numbers
    )
