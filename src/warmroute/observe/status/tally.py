"""Counts of requests. Each counts once, in one state, under one model, one team and one server."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from warmroute.core.lifecycle.result import Grade, Verdict

_Key = TypeVar("_Key")


class Ended(NamedTuple):
    """A kind of request that has ended. Its first three are empty where there is none."""

    model: str
    team: str
    # The id of the last that was sent to answer it.
    server: str
    grade: Grade
    verdict: Verdict | None
    error: str
    # Its client left after a long wait, although it was not late by any target.
    was_given_up: bool = False


class Open(NamedTuple):
    """A kind of request that has not."""

    model: str
    team: str
    # Empty while it waits in the router.
    server: str
    # False if waiting is what it is meant to do: background work, or a turn that is paused.
    is_urgent: bool = True
    is_stuck: bool = False
    has_missed: bool = False
    is_late_on_server: bool = False


@dataclass
class Tally:
    ended: int = 0
    met: int = 0
    # Stuck requests that have a target are among these.
    missed: int = 0
    # These three and `rejections` are among the ended. The rest of those were answered.
    failed: int = 0
    abandoned: int = 0
    cancelled: int = 0
    # Among the cancelled.
    given_up: int = 0
    # Together, these two are the open requests.
    running: int = 0
    waiting: int = 0
    # Among the open.
    urgent: int = 0
    urgent_waiting: int = 0
    stuck: int = 0
    late_on_server: int = 0
    # By error code. The first has the abandoned too.
    failures: Counter[str] = field(default_factory=Counter)
    rejections: Counter[str] = field(default_factory=Counter)

    @property
    def attainment(self) -> float | None:
        return self.met / (self.met + self.missed) if self.met or self.missed else None

    @property
    def open(self) -> int:
        return self.running + self.waiting

    @property
    def accepted(self) -> int:
        """Those that have ended and were not rejected, by which a model is judged."""
        return self.ended - self.rejections.total()

    def add_ended(self, kind: Ended, count: int) -> None:
        self.ended += count
        self.met += count * (kind.verdict == "met")
        self.missed += count * (kind.verdict == "missed")
        self.failed += count * (kind.grade == "failed")
        self.abandoned += count * (kind.grade == "abandoned")
        self.cancelled += count * (kind.grade == "cancelled")
        self.given_up += count * kind.was_given_up
        if kind.grade in ("failed", "abandoned"):
            self.failures[kind.error] += count
        elif kind.grade == "rejected":
            self.rejections[kind.error] += count

    def add_open(self, kind: Open, count: int) -> None:
        if kind.server:
            self.running += count
        else:
            self.waiting += count
            self.urgent_waiting += count * kind.is_urgent
        self.urgent += count * kind.is_urgent
        self.stuck += count * kind.is_stuck
        self.missed += count * kind.has_missed
        self.late_on_server += count * kind.is_late_on_server

    def columns(self) -> dict[str, float | None]:
        """As a table shows them. `requests` is the sum of the six that follow it."""
        left = self.abandoned + self.cancelled
        return {
            "requests": self.open + self.ended,
            "running": self.running,
            "waiting": self.waiting,
            "answered": self.accepted - self.failed - left,
            "failed": self.failed,
            "abandoned": left,
            "rejected": self.rejections.total(),
            "open": self.open,
            "ended": self.ended,
            "stuck": self.stuck,
            "missed": self.missed,
            "attainment": self.attainment,
        }


def tally_by(
    key: Callable[[Ended | Open], _Key], ended: Mapping[Ended, int], opened: Mapping[Open, int]
) -> defaultdict[_Key, Tally]:
    """Every table is made here from the same counts, which is why they add up alike."""
    tallies = defaultdict[_Key, Tally](Tally)
    for kind, count in ended.items():
        tallies[key(kind)].add_ended(kind, count)
    for each, count in opened.items():
        tallies[key(each)].add_open(each, count)
    return tallies


def tally_all(ended: Mapping[Ended, int], opened: Mapping[Open, int]) -> Tally:
    return tally_by(lambda _: None, ended, opened)[None]
