"""What is known about one server's health. Only `core.health` and its helpers change it."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from enum import StrEnum

from warmroute.core.api.faults import Fault

# Enough to tell a failure rate of one in ten from none.
OUTCOMES_KEPT = 64
# More than an engine can have in the time for which a prompt is blamed for one.
DEATHS_KEPT = 32

# Whose requests they are: a team and an adapter. "" is none, and None is any.
Party = tuple[str | None, str | None]
ANYONE: Party = None, None
# When a request ended, whether the server failed it, and whose it was.
Ending = tuple[float, bool, Party]


class State(StrEnum):
    UNCHECKED = "unchecked"
    IN_SERVICE = "in_service"
    # It was out, and takes one request at a time until a few have succeeded.
    ON_TRIAL = "on_trial"
    # It passes its health checks, but fails requests that its peers answer.
    EJECTED = "ejected"
    # It fails its health checks.
    DOWN = "down"
    ASLEEP = "asleep"
    DRAINING = "draining"
    REMOVED = "removed"


@dataclass(slots=True)
class Streak:
    """One party's misses on a server, since that last answered anyone."""

    misses: int = 0
    began_at: float = 0.0
    missed_at: float = 0.0
    # The party's requests that will pass the server by.
    turns_to_skip: int = 0


@dataclass(slots=True, eq=False)
class HealthState:
    state: State = State.UNCHECKED
    since: float = 0.0
    faults: Counter[Fault] = field(default_factory=Counter)

    # The reasons that can keep it out of service. `state` names the weightiest.
    removed: bool = False
    draining: bool = False
    asleep: bool = False
    checked: bool = False
    down_because: str = ""
    ejected_because: str = ""
    trials_left: int = 0
    # The latest times at which it went down, left or turned out to have restarted.
    deaths: deque[float] = field(default_factory=lambda: deque(maxlen=DEATHS_KEPT))

    outcomes: deque[Ending] = field(default_factory=lambda: deque(maxlen=OUTCOMES_KEPT))
    answers: int = 0
    # Requests that it was blamed for. Like `answers`, it counts those of other routers too.
    failures: int = 0
    answered_at: float = -math.inf
    # One more failure ejects it again, until `answers` has reached this.
    probation_until: int = 0
    # Replies since its last answer that were none, whoever was at fault, and when they began.
    misses_in_a_row: int = 0
    missing_since: float = 0.0
    # The same by party, and whose the latest was.
    streaks: dict[Party, Streak] = field(default_factory=dict)
    last_missed: Party = ANYONE
    # Until then it is new, and takes little more than its share.
    new_until: float = -math.inf

    # Its last sign of work: a token after a stream's first, a whole answer, or counters that moved.
    heard_at: float = -math.inf
    # When its requests were found overdue, if they still are, and the scrapes since.
    quiet_since: float | None = None
    quiet_scrapes: int = 0
    # The latest scrape that showed work, and the latest that showed none.
    work_at: float = -math.inf
    no_work_at: float = -math.inf
    # The last three scrapes that showed work: when, and how many requests the engine held.
    counts: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=3))
    # When the router asked it to load an adapter, if it has not answered yet.
    loading_since: float = math.inf
    # The longest that its recent answers kept a client waiting, in seconds; 0 before the first.
    stream_wait: float = 0.0
    whole_wait: float = 0.0
    # The mean time for an output token; 0 before the first answer.
    token_seconds: float = 0.0
    # The same for its streams alone, and how far a stream is from that on average.
    stream_token_seconds: float = 0.0
    token_jitter_seconds: float = 0.0

    @property
    def quiet(self) -> bool:
        return self.quiet_since is not None
