"""Reshapes a workload for planning: a trace's peak held for ever, and a scale model's traffic."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple, TypeVar

from warmroute.workload.catalog import Workload
from warmroute.workload.item import Item

T = TypeVar("T")

# Generated chats are watched in this many windows of this many requests. They have grown to full
# length in the first window whose prompts reach this share of those in the last quarter.
GROWTH_WINDOWS, GROWTH_WINDOW_REQUESTS, GROWN_SHARE = 16, 1000, 0.95


class Levelled(NamedTuple):
    workload: Workload
    # The rate of the busiest window over the mean rate.
    peak_factor: float


def levelled(workload: Workload, window_seconds: float) -> Levelled:
    """Gives each window of a trace the same rate, and keeps the bursts within it.

    Replaying the trace as it is, at its peak rate, would count the peak twice.
    """
    if not (trace := workload.trace):
        return Levelled(workload, 1.0)
    windows = min(max(int(trace[-1].at // window_seconds), 1), len(trace))
    places = [min(item.at / trace[-1].at, 1 - 1e-12) * windows for item in trace]
    counts = Counter(map(int, places))
    starts = [0, *accumulate(counts[window] for window in range(windows))]
    level = [
        item._replace(at=starts[int(place)] + place % 1 * counts[int(place)])
        for item, place in zip(trace, places, strict=True)
    ]
    return Levelled(replace(workload, trace=level), max(counts.values()) * windows / len(trace))


def growing_requests(workload: Workload) -> int:
    """Generated chats all begin at their first turn, so this many requests are too easy."""
    if workload.trace or not workload.has_conversations():
        return 0
    size = GROWTH_WINDOW_REQUESTS
    # The seed is fixed, so that the length of a run does not depend on it.
    prompts = [item.prompt_tokens for item in workload.items(GROWTH_WINDOWS * size, seed=1)]
    grown = GROWN_SHARE * fmean(prompts[-len(prompts) // 4 :])
    return next(at for at in range(0, len(prompts), size) if fmean(prompts[at:][:size]) >= grown)


def shared_openings(items: Sequence[Item]) -> list[int]:
    """The first segments that several prompts have, most popular first."""
    counts = Counter(item.segments[0][0] for item in items if item.segments)
    return [name for name, count in counts.most_common() if count > 1]


@dataclass(frozen=True)
class _Merged(Workload):
    share: float = 1.0

    def items(self, count: int, seed: int, skip: int = 0) -> list[Item]:
        items = super().items(count, seed, skip)
        by_use = Counter(item.adapter for item in items if item.adapter).most_common()
        adapters = _merged([name for name, _ in by_use], self.share)
        openings = _merged(shared_openings(items), self.share)

        def scaled(item: Item) -> Item:
            first = [(openings.get(name, name), size) for name, size in item.segments[:1]]
            segments = [*first, *item.segments[1:]]
            return item._replace(adapter=adapters.get(item.adapter, ""), segments=segments)

        return list(map(scaled, items))


def _merged(ranked: Sequence[T], share: float) -> dict[T, T]:
    return {name: ranked[int(rank * share)] for rank, name in enumerate(ranked)}


def scaled_down(workload: Workload, share: float) -> Workload:
    """Merges neighbours in popularity, so that each server of a model has as many adapters and
    shared prefixes to hold as one of its fleet."""
    if share >= 1:
        return workload
    values = {field.name: getattr(workload, field.name) for field in fields(Workload)}
    return _Merged(**values, share=share)
