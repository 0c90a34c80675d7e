"""Draws groups of bars as SVG, each group on a scale of its own."""

import html

_WIDTH, _LEFT, _LONGEST = 720, 250, 390
_ROW, _GAP = 22, 14
_STYLE = """<style>
.paper { fill: #fff } text { fill: #424a53 } .first { fill: #2f81f7 } .other { fill: #8c959f }
@media (prefers-color-scheme: dark) { .paper { fill: #0d1117 } text { fill: #c9d1d9 } }
</style>"""


def draw(groups: dict[str, dict[str, float]]) -> str:
    """From the values by title and label. A group's first bar stands out."""
    parts = []
    y = 0
    for title, bars in groups.items():
        y += _GAP + _ROW
        parts.append(f'<text x="16" y="{y - 6}" font-weight="bold">{html.escape(title)}</text>')
        for index, (label, value) in enumerate(bars.items()):
            length = round(_LONGEST * value / max(bars.values()))
            kind = "first" if index == 0 else "other"
            parts += [
                f'<text x="{_LEFT - 8}" y="{y + 14}" text-anchor="end">{html.escape(label)}</text>',
                f'<rect class="{kind}" x="{_LEFT}" y="{y + 1}" width="{length}" height="{_ROW - 4}"/>',
                f'<text x="{_LEFT + length + 8}" y="{y + 14}">{value:,.0f}</text>',
            ]
            y += _ROW
    frame = f'width="{_WIDTH}" height="{y + _GAP}" viewBox="0 0 {_WIDTH} {y + _GAP}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {frame} font-family="sans-serif" font-size="13">'
    return "\n".join([head, _STYLE, '<rect class="paper" width="100%" height="100%"/>', *parts, "</svg>\n"])
