"""Finds the team behind a model's trouble. It reads no clock and does no I/O.

Requests also pile up when servers turn slow, which is no team's doing. So a flood takes a rise in
what a team sends, and not only in what it has open.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from warmroute.observe.status.tally import Tally

# These are guesses. Any engine batches fewer requests than this with ease.
FEWEST_REQUESTS = 16
# A rise is to this many times the usual and a few more, which chance rarely gives.
RISE, RISE_MARGIN = 2.0, 4
# What a team does for about this long, while the model copes, becomes usual.
MEMORY_SECONDS = 60.0
# A pair with less than this open and sent each second is forgotten.
_IDLE = 0.01


class Flood(NamedTuple):
    model: str
    team: str
    # Open requests, without those that are meant to wait: the team's, and all of the model's.
    requests: int
    of_all: int
    usual: float
    since: float


@dataclass
class _Load:
    """One team's, on one model."""

    usual_open: float = 0.0
    usual_per_second: float = 0.0
    open: int = 0
    # While far more are open than usual: since when, and how many have arrived meanwhile.
    rose_at: float | None = None
    arrivals: int = 0
    sends_more: bool = False

    def follow(self, step: Tally, seconds: float, now: float, is_strained: bool) -> None:
        arrivals, self.open = max(step.accepted + step.urgent - self.open, 0), step.urgent
        if self.open > RISE * self.usual_open + RISE_MARGIN:
            self.rose_at = now - seconds if self.rose_at is None else self.rose_at
            self.arrivals += arrivals
            expected = self.usual_per_second * (now - self.rose_at)
            self.sends_more |= self.arrivals >= RISE * expected + FEWEST_REQUESTS
        else:
            self.rose_at, self.arrivals, self.sends_more = None, 0, False
        if self.rose_at is None or not is_strained:
            weight = min(seconds / MEMORY_SECONDS, 1.0)
            self.usual_open += weight * (self.open - self.usual_open)
            self.usual_per_second += weight * (arrivals / seconds - self.usual_per_second)


class Floods:
    def __init__(self) -> None:
        self.found: list[Flood] = []
        self._loads: dict[tuple[str, str], _Load] = {}

    def follow(
        self,
        step: Mapping[tuple[str, str], Tally],
        strained: Collection[str],
        seconds: float,
        now: float,
    ) -> None:
        """`step` is by model and team. `strained` are the models that are late or have a queue."""
        self.found = []
        for model, team in step.keys() | self._loads.keys():
            load = self._loads.setdefault((model, team), _Load())
            load.follow(step.get((model, team), Tally()), seconds, now, model in strained)
            if not load.open and load.usual_open + load.usual_per_second < _IDLE:
                del self._loads[model, team]
            if team and load.sends_more and load.rose_at is not None and model in strained:
                of_all = sum(tally.urgent for (name, _), tally in step.items() if name == model)
                # With a third, two teams that flood together are both named.
                if load.open >= max(FEWEST_REQUESTS, of_all / 3):
                    flood = Flood(model, team, load.open, of_all, load.usual_open, load.rose_at)
                    self.found.append(flood)
