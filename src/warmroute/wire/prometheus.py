"""Picks the few wanted lines from a Prometheus page.

A full parse of vLLM's 73 KB page takes milliseconds, so the page is searched instead.
"""

import math
import re
from typing import NamedTuple

_ESCAPE = re.compile(r"\\(.)")

Series = list[tuple[bytes, float]]


class Name(NamedTuple):
    """A metric, narrowed to the series whose labels contain `having`."""

    name: bytes
    having: bytes = b""


def find_series(page: bytes, wanted: Name | None) -> Series:
    """Labels and value of each sane series. The format keeps one metric's lines together."""
    if wanted is None:
        return []
    name, having = wanted
    needle, found = b"\n" + name, []
    # Each of a histogram's sums follows its own buckets.
    together = not name.endswith(b"_sum")
    # `at` is the newline before a line; -1 stands for the one before the page.
    if page.startswith(name):
        at = -1
    elif (at := page.find(needle)) < 0:
        return []
    while True:
        start = at + len(needle)
        end = page.find(b"\n", start)
        if end < 0:
            end = len(page)
        ours = page[start : start + 1] in (b"{", b" ")
        if ours:
            labels, _, rest = page[start:end].rpartition(b"}")
            try:
                value = float(rest.split()[0])
            except (ValueError, IndexError):
                value = math.nan
            if 0 <= value < 1e15 and having in labels:
                found.append((labels, value))
        if page.startswith(needle, end):
            at = end
        elif (ours and together) or (at := page.find(needle, end)) < 0:
            return found


def _label(labels: bytes, name: bytes) -> bytes:
    found = re.search(rb'[{,] ?%b="((?:[^"\\]|\\.)*)"' % name, labels)
    return found[1] if found else b""


def whole_label(labels: bytes, name: bytes) -> int:
    value = _label(labels, name)
    return int(value) if value.isdigit() and len(value) < 12 else 0


def decimal_label(labels: bytes, name: bytes) -> float:
    value = _label(labels, name)
    return float(value) if re.fullmatch(rb"\d{1,11}(\.\d*)?", value) else 0.0


def listed_label(labels: bytes, name: bytes) -> frozenset[str]:
    text = _ESCAPE.sub(r"\1", _label(labels, name).decode("utf-8", "replace"))
    return frozenset(filter(None, map(str.strip, text.split(","))))
