"""Recorded traffic: its order in time, its replay, and what a recording says of its fleet."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count, pairwise
from random import Random
from statistics import median

import msgspec

from warmroute.workload import reader
from warmroute.workload.item import Item
from warmroute.workload.reader import RECORDING
from warmroute.workload.rows import Text, TraceError
from warmroute.workload.setup import KIND, Setup

# Up to this size, a file is read whole where all of it matters. Recordings stop here by default.
MAX_BYTES = 256 << 20

# Finer than any clock. Rates are divided by the span.
_LEAST_SPAN_SECONDS = 1e-9
_SETUP_TAG = re.compile(rf'"kind"\s*:\s*"{KIND}"')
# A line that a crash cut short does not match.
_FLAT_OBJECT = re.compile(r"[^{}\n]{0,9}(\{[^{}\n]{0,4096}\})")
# Searching many lines at once is far quicker than looking at each.
_SCAN_CHARACTERS = 1 << 16


def parse(text: str) -> list[Item]:
    """A whole trace of any format, with no bad row, in order of time, starting at 0."""
    return in_order(reader.read(_text(text), reader.Options(whole=True, strict=True)).items)


def in_order(unsorted: Sequence[Item]) -> list[Item]:
    items = sorted(unsorted, key=lambda item: item.at)
    if len(items) < 2 or items[-1].at - items[0].at < _LEAST_SPAN_SECONDS:
        raise TraceError(0, "a trace needs at least two requests, at different times")
    times = [item.at - items[0].at for item in items]
    # Moving turns would change the pauses between them.
    if all(item.pause is None for item in items):
        times = list(_spread(times))
    return [item._replace(at=at - times[0]) for item, at in zip(items, times, strict=True)]


def setup(text: str | Text) -> Setup | None:
    """Of a recording's setup lines within MAX_BYTES, the last with the most timings behind it."""
    text = _text(text) if isinstance(text, str) else text
    line, part = text.first_piece()
    if RECORDING not in part:
        return None
    found = []
    while part and text.characters <= MAX_BYTES + _SCAN_CHARACTERS:
        for tag in _SETUP_TAG.finditer(part):
            start = part.rfind("\n", 0, tag.start()) + 1
            if match := _FLAT_OBJECT.match(part, start):
                try:
                    # Not strict, as for request lines: 2.0 and "2" are 2.
                    found.append(msgspec.json.decode(match[1], type=Setup, strict=False))
                except msgspec.DecodeError as error:
                    at = line + part.count("\n", 0, start)
                    raise TraceError(at, f"is not a valid setup line: {error}") from None
        line += part.count("\n")
        text.mark_useful()
        part = text.piece(_SCAN_CHARACTERS, to_line_end=False) + text.piece()
    return max(reversed(found), key=lambda each: each.samples, default=None)


def _text(text: str) -> Text:
    return Text.of(text.encode(errors="replace"))


def _spread(times: Sequence[float]) -> Iterator[float]:
    """Requests that share a timestamp came during one tick of a coarse clock, not at once.

    Mooncake's conversation trace ticks every 3 s. Taken literally, it would be a series of
    bursts between two scrapes, which is unfair to policies that read metrics.
    """
    rng, ticks = Random(0), Counter(times)
    stamps = list(ticks)
    gaps = [later - earlier for earlier, later in pairwise(stamps)]
    usual = median(gaps)
    for stamp, gap in zip(stamps, [*gaps, usual], strict=True):
        width = min(gap, usual) if ticks[stamp] > 1 else 0.0
        yield from sorted(stamp + rng.random() * width for _ in range(ticks[stamp]))


def replay(trace: Sequence[Item], start: int) -> Iterator[Item]:
    """At one request a second, from request `start`, over and over with fresh text each time."""
    scale = (len(trace) - 1) / trace[-1].at
    for index in count(start):
        lap, item = index // len(trace), trace[index % len(trace)]
        at = (item.at - trace[start].at) * scale + lap * len(trace)
        shift = lap << 40
        yield item._replace(
            at=at,
            segments=[(name + shift, tokens) for name, tokens in item.segments],
            answer=None if item.answer is None else item.answer + shift,
            conversation=None if item.conversation is None else item.conversation + shift,
        )
