"""One HTML file that needs nothing else: tables, and line charts as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape

# Paul Tol's "muted" scheme after a strong first colour; it suits colour-blind readers.
COLOURS = (
    "#d1410c", "#332288", "#117733", "#88ccee", "#aa4499",
    "#999933", "#44aa99", "#cc6677", "#882255", "#777777",
)  # fmt: skip
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; max-width: 68rem; margin: 2rem auto;
  padding: 0 1rem }
h2 { font-size: 1.1rem; margin: 2rem 0 .3rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left; overflow-wrap: anywhere }
svg { width: 100%; max-width: 52rem; font-size: 12px; display: block }
.key { margin-right: 1rem; display: inline-block }
.key i { display: inline-block; width: .8em; height: .8em; margin-right: .3em }
"""
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 760, 340, 64, 20, 12, 44

Line = Sequence[tuple[float, float]]


def page(title: str, *parts: str) -> str:
    """`parts` are HTML already."""
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>"
        f"<h1>{escape(title)}</h1>{''.join(parts)}</html>\n"
    )


def chart(
    title: str, x_label: str, y_label: str, lines: Mapping[str, Line], mark: float | None = None
) -> str:
    """`mark` draws a dashed level, such as a target."""
    points = [point for line in lines.values() for point in line]
    if not points:
        return ""
    xs = _ticks(max(x for x, _ in points))
    ys = _ticks(max(*(y for _, y in points), mark or 0))

    def place(x: float, y: float) -> tuple[float, float]:
        across = _LEFT + x / xs[-1] * (_WIDTH - _LEFT - _RIGHT)
        return round(across, 1), round(
            _HEIGHT - _BOTTOM - y / ys[-1] * (_HEIGHT - _TOP - _BOTTOM), 1
        )

    def level(y: float, style: str) -> str:
        at = place(0, y)[1]
        return f'<path d="M{_LEFT} {at}H{_WIDTH - _RIGHT}" {style}/>'

    def text(x: float, y: float, words: str, anchor: str = "middle", more: str = "") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" {more}>{escape(words)}</text>'

    shapes = [level(y, 'stroke="#e4e4e4"') for y in ys]
    shapes += [text(_LEFT - 6, place(0, y)[1] + 4, f"{y:g}", "end") for y in ys]
    shapes += [text(place(x, 0)[0], _HEIGHT - _BOTTOM + 16, f"{x:g}") for x in xs]
    shapes.append(text(_WIDTH / 2, _HEIGHT - 6, x_label))
    shapes.append(text(-_HEIGHT / 2, 14, y_label, more='transform="rotate(-90)"'))
    if mark is not None:
        shapes.append(level(mark, 'stroke="#555" stroke-dasharray="5 4"'))
    keys = []
    for index, (name, line) in enumerate(lines.items()):
        colour, placed = COLOURS[index % len(COLOURS)], [place(*point) for point in line]
        path = " ".join(f"{x},{y}" for x, y in placed)
        dots = "".join(
            f'<circle cx="{x}" cy="{y}" r="2.5"/>' for x, y in placed[:: len(placed) // 40 + 1]
        )
        shapes.append(
            f'<g fill="{colour}"><title>{escape(name)}</title>{dots}'
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/></g>'
        )
        keys.append(f'<span class="key"><i style="background:{colour}"></i>{escape(name)}</span>')
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(shapes)}</svg>'
    return f"<h2>{escape(title)}</h2>{svg}<div>{''.join(keys)}</div>"


def _ticks(top: float) -> list[float]:
    """Round numbers from 0 that cover `top`."""
    top = top or 1.0
    power = 10.0 ** math.floor(math.log10(top / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if top / (power * factor) <= 6)
    return [round(step * n, 12) for n in range(math.ceil(top / step - 1e-9) + 1)]
