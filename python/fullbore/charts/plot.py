"""Draws curves as SVG. Neither its memory nor the picture grows with the length of a run."""

import html
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_MAX_SPANS = 400
_MAX_DOTTED_SPANS = 40
_WIDTH, _HEIGHT = 720, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 680, 44, 344  # Of the area within the axes.
_OUT_OF_SIGHT = 1.2  # As a share of an axis.
_COLOURS = ("#2f81f7", "#e8590c")  # Readable on both backgrounds.
_STYLE = """<style>
polyline { stroke-width: 1.5; stroke-linejoin: round } .caption { text-anchor: middle }
.paper { fill: #fff } .grid { stroke: #d8dee4 } text { fill: #424a53 }
@media (prefers-color-scheme: dark) {
  .paper { fill: #0d1117 } .grid { stroke: #30363d } text { fill: #c9d1d9 }
}
</style>"""


@dataclass(frozen=True)
class Span:
    """Some neighbouring points of a curve."""

    count: int
    step: float  # Their mean, as is the value.
    value: float
    low: float
    high: float

    def __add__(self, other: "Span") -> "Span":
        count = self.count + other.count
        step = self.step + (other.step - self.step) * (other.count / count)
        value = self.value + (other.value - self.value) * (other.count / count)
        return Span(count, step, value, min(self.low, other.low), max(self.high, other.high))


class Curve:
    """Takes finite values in the order of their steps. When the spans get too many, it joins pairs."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.spans: list[Span] = []
        self._width = 1  # The points in a full span.

    def add(self, step: int, value: float) -> None:
        point = Span(1, step, value, value, value)
        if self.spans and self.spans[-1].count < self._width:
            self.spans[-1] += point
            return
        if len(self.spans) == _MAX_SPANS:
            self.spans = [a + b for a, b in zip(self.spans[::2], self.spans[1::2], strict=True)]
            self._width *= 2
        self.spans.append(point)


class _Axis:
    """Has round ticks from `low` or below to `high` or above, between two places in the picture."""

    def __init__(self, low: float, high: float, places: tuple[int, int], least_gap: float) -> None:
        rough = max((high - low) / 8, least_gap)
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough)
        first = math.floor(low / gap)
        self.ticks = [index * gap for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]
        self._places = places

    def place(self, value: float) -> str:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        start, end = self._places
        return f"{start + (end - start) * min(share, _OUT_OF_SIGHT):.1f}"


def draw(curves: Sequence[Curve], caption: str) -> str:
    """A line of each curve's means, in a band of its extremes. Curves of one label share a colour."""
    x, y = _axes(curves)
    colours = dict(zip(dict.fromkeys(curve.label for curve in curves), _COLOURS, strict=False))
    frame = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {frame} font-family="sans-serif" font-size="13">',
        _STYLE,
        '<rect class="paper" width="100%" height="100%"/>',
        f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 12}" class="caption">{html.escape(caption)}</text>',
        *_grid(x, y),
        *(part for curve in curves for part in _curve(curve.spans, colours[curve.label], x, y)),
        f'<text x="{_LEFT - 16}" y="26" font-weight="bold">',
        *(f'<tspan dx="16" fill="{c}">{html.escape(label)}</tspan>' for label, c in colours.items()),
        "</text>",
    ]
    return "\n".join([*parts, "</svg>\n"])


def _axes(curves: Sequence[Curve]) -> tuple[_Axis, _Axis]:
    spans = [span for curve in curves for span in curve.spans]
    low = min(span.low for span in spans)
    # One spike must not flatten all the rest, so it runs out of the picture.
    ends = max(max(curve.spans[0].high, curve.spans[-1].value) for curve in curves)
    high = min(max(span.high for span in spans), ends + abs(ends) / 2)
    return (
        _Axis(0, max(span.step for span in spans), (_LEFT, _RIGHT), least_gap=1),
        _Axis(low, high, (_BOTTOM, _TOP), least_gap=max(abs(high) * 1e-4, 1e-9)),
    )


def _grid(x: _Axis, y: _Axis) -> Iterator[str]:
    for value in y.ticks:
        yield f'<path class="grid" d="M{_LEFT} {y.place(value)}H{_RIGHT}"/>'
        yield f'<text x="{_LEFT - 8}" y="{y.place(value)}" dy="4" text-anchor="end">{value:g}</text>'
    for step in x.ticks:
        yield f'<text x="{x.place(step)}" y="{_BOTTOM + 20}" text-anchor="middle">{step:,.0f}</text>'


def _curve(spans: Sequence[Span], colour: str, x: _Axis, y: _Axis) -> Iterator[str]:
    def points(pairs: Sequence[tuple[float, float]]) -> str:
        return " ".join(f"{x.place(step)},{y.place(value)}" for step, value in pairs)

    if spans[0].count > 1:
        outline = [(span.step, span.high) for span in spans] + [(span.step, span.low) for span in spans[::-1]]
        yield f'<polygon points="{points(outline)}" fill="{colour}" opacity="0.25"/>'
    means = points([(span.step, span.value) for span in spans])
    yield f'<polyline points="{means}" fill="none" stroke="{colour}"/>'
    if len(spans) <= _MAX_DOTTED_SPANS:
        for span in spans:
            yield f'<circle cx="{x.place(span.step)}" cy="{y.place(span.value)}" r="3" fill="{colour}"/>'
