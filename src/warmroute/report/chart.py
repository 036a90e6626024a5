"""Line and bar charts. Places are percentages, so labels keep their size on any screen."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from html import escape
from itertools import cycle

from warmroute.report import words
from warmroute.report.page import heading, prose

# The dashboard's blue, then Paul Tol's colours, which suit colour-blind readers.
COLOURS = (
    "#3056d3", "#ee7733", "#117733", "#aa4499", "#33bbee",
    "#999933", "#882255", "#777777", "#44aa99", "#cc6677",
)  # fmt: skip

# In pixels. A dot that others will cover is larger by a ring for each, so that all show.
# The rings narrow if there are many.
DOT_RADIUS, RING_WIDTH, ALL_RINGS_WIDTH = 3, 3, 6

Line = Sequence[tuple[float, float]]


def lines(
    title: str,
    x_label: str,
    y_label: str,
    named: Mapping[str, Line],
    mark: float | None = None,
    caption: str = "",
) -> str:
    """`mark` draws a dashed level, such as a target, which `caption` should explain."""
    points = [point for line in named.values() for point in line]
    if not points:
        return ""
    xs = _ticks(max(x for x, _ in points))
    ys = _ticks(max(*(y for _, y in points), mark or 0))

    def place(x: float, y: float) -> tuple[float, float]:
        return round(100 * x / xs[-1], 2), round(100 - 100 * y / ys[-1], 2)

    def level(y: float, style: str) -> str:
        at = place(0, y)[1]
        return f'<line x2="100%" y1="{at}%" y2="{at}%" {style}/>'

    shapes = [level(y, 'stroke="#e4e7ec"') for y in ys]
    shapes += [_text(words.number(y), place(0, y), -8, 4, "end") for y in ys]
    shapes += [_text(words.number(x), place(x, 0), 0, 18) for x in xs]
    shapes += [_text(x_label, (50, 100), 0, 36), _text(y_label, (0, 0), -48, -14, "start")]
    if mark is not None:
        shapes.append(level(mark, 'stroke="#161b26" stroke-dasharray="5 4"'))
    keys, undrawn = [], Counter(at for line in named.values() for at in {place(*p) for p in line})
    ring = min(RING_WIDTH, ALL_RINGS_WIDTH / max(max(undrawn.values()) - 1, 1))
    for (name, line), colour in zip(named.items(), cycle(COLOURS)):
        if not line:
            continue
        placed = [place(*point) for point in line]
        undrawn.subtract(set(placed))
        radii = [DOT_RADIUS + ring * undrawn[at] for at in placed]
        shapes.append(_line(name, placed, radii, colour))
        keys.append(f'<span class="key"><i style="background:{colour}"></i>{prose(name)}</span>')
    return (
        f'<figure>{heading(title, caption)}<div class="plot">'
        f'<svg role="img" aria-label="{escape(title)}">{"".join(shapes)}</svg></div>'
        f'<div class="keys">{"".join(keys)}</div></figure>'
    )


def bars(
    title: str,
    unit: str,
    named: Mapping[str, float | None],
    mark: float | None = None,
    caption: str = "",
    mark_name: str = "target",
) -> str:
    """A name with no value keeps its row, and so its colour in the page's other charts."""
    if not any(value is not None for value in named.values()):
        return ""
    highest = max(*(value or 0 for value in named.values()), mark or 0)
    top = 100 if unit == "%" else _ticks(highest)[-1]
    dashes = f'<s style="left:{100 * mark / top:.1f}%"></s>' if mark else ""
    rows = (
        f'<div class="bar"><span>{prose(name)}</span>'
        f"<span>{'-' if value is None else words.number(value) + escape(unit)}</span>"
        f'<div class="track"><i style="width:{100 * (value or 0) / top:.1f}%;'
        f'background:{colour}"></i>{dashes}</div></div>'
        for (name, value), colour in zip(named.items(), cycle(COLOURS))
    )
    label = _under(mark / top, f"{mark_name} {words.number(mark)}{unit}") if mark else ""
    return f"<figure>{heading(title, caption)}{''.join(rows)}{label}</figure>"


def _under(place: float, text: str) -> str:
    """The label of a bar chart's dashed line, on the side of it that has more room."""
    side, share = ("right", 1 - place) if place > 0.5 else ("left", place)
    style = f"text-align:{side};margin-{side}:{100 * share:.1f}%"
    return f'<p class="mark" style="{style}">{escape(text)}</p>'


def _text(text: str, at: tuple[float, float], dx: int, dy: int, anchor: str = "middle") -> str:
    place = f'x="{at[0]}%" y="{at[1]}%" dx="{dx}" dy="{dy}"'
    return f'<text {place} text-anchor="{anchor}">{escape(text)}</text>'


def _line(name: str, placed: Line, radii: Sequence[float], colour: str) -> str:
    dots = [
        f'<circle cx="{x}%" cy="{y}%" r="{radius:.3g}"/>'
        for (x, y), radius in zip(placed, radii, strict=True)
    ][:: len(placed) // 40 + 1]
    # A polyline takes no percentages, so it gets a stretched canvas of its own.
    return (
        f'<g fill="{colour}"><title>{escape(name)}</title>{"".join(dots)}'
        '<svg viewBox="0 0 100 100" preserveAspectRatio="none">'
        f'<polyline points="{" ".join(f"{x},{y}" for x, y in placed)}" fill="none"'
        f' stroke="{colour}" stroke-width="2" vector-effect="non-scaling-stroke"/></svg></g>'
    )


def _ticks(top: float) -> list[float]:
    """Round numbers from 0 that cover `top`."""
    top = top or 1.0
    power = 10.0 ** math.floor(math.log10(top / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if top / (power * factor) <= 5)
    return [round(step * n, 12) for n in range(math.ceil(top / step - 1e-9) + 1)]
