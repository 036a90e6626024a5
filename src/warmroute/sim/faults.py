"""The ways in which a simulated server can fail, for `fleet` over HTTP and for the simulator."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import pairwise
from random import Random

# How long a slow /health takes. SGLang's waits for a token, for up to 20 s.
SLOW_HEALTH_SECONDS = 19.0


class Kind(StrEnum):
    TOO_MANY = "429"
    # On every route but /health, like another program on the server's port.
    NOT_FOUND = "404"
    INTERNAL = "500"
    FULL = "503"
    # A stream's 200 goes out first, so the failure comes as an event.
    ERROR_EVENT = "error-event"
    # vLLM as it drains: a 200 with no text. Only a whole reply has a finish reason.
    ABORT = "abort"
    EMPTY = "empty"
    KEEP_ALIVE = "keep-alive"
    HANG = "hang"
    # /health passes, and requests wait until it wakes.
    ASLEEP = "asleep"
    STALL = "stall"
    CUT = "cut"
    CUT_EVENT = "cut-event"
    LATE_ERROR = "late-error"
    LATE_ABORT = "late-abort"
    SLOW_HEALTH = "slow-health"
    DEATH = "death"


# These come after part of the answer has been generated.
MIDWAY = frozenset({Kind.STALL, Kind.CUT, Kind.CUT_EVENT, Kind.LATE_ERROR, Kind.LATE_ABORT})
# These are states of the server, and cannot strike a share of its requests.
WHOLE_SERVER = frozenset({Kind.ASLEEP, Kind.SLOW_HEALTH, Kind.DEATH})


@dataclass(frozen=True)
class InjectedFault:
    kind: Kind
    # Counted from 0.
    server: int = 0
    # Of the requests that arrive while it lasts.
    share: float = 1.0
    # In seconds from the start.
    starts_at: float = 0.0
    ends_at: float = math.inf
    # For a fault that comes midway: after how many tokens. 0 leaves that to the kind.
    after_tokens: int = 0
    # For FULL: how many open requests the server holds before it refuses more.
    places: int = 0

    def __str__(self) -> str:
        """As `parse` reads it."""
        plain = InjectedFault(self.kind)
        values = ((name, getattr(self, f), getattr(plain, f)) for name, (f, _) in _SETTINGS.items())
        given = (f"{name}={value:g}" for name, value, default in values if value != default)
        return ",".join([self.kind, *given])

    def strikes(self, rng: Random, open_requests: int) -> bool:
        """Whether a request that arrives now suffers it."""
        if self.kind is Kind.SLOW_HEALTH or open_requests < self.places:
            return False
        return self.share == 1 or rng.random() < self.share

    def tokens_made(self, output_tokens: int) -> int:
        """How much of an answer comes before the fault."""
        if self.kind not in MIDWAY:
            return 0
        usual = 1 if self.kind is Kind.STALL else max(output_tokens // 2, 1)
        return min(self.after_tokens or usual, output_tokens)

    def stretched(self, factor: float) -> "InjectedFault":
        ends_at = self.ends_at * factor if self.ends_at < math.inf else math.inf
        return replace(self, starts_at=self.starts_at * factor, ends_at=ends_at)


_SETTINGS = {
    "server": ("server", int),
    "share": ("share", float),
    "from": ("starts_at", float),
    "until": ("ends_at", float),
    "after": ("after_tokens", int),
    "places": ("places", int),
}


def parse(text: str) -> InjectedFault:
    """From the likes of `500,server=1,share=0.5,from=10,until=20`. Raises ValueError."""
    kind, *settings = (part.strip() for part in text.split(","))
    if kind not in list(Kind):
        raise ValueError(f"it must start with a kind of fault: {', '.join(Kind)}")
    given = {}
    for setting in settings:
        name, _, value = setting.partition("=")
        if name not in _SETTINGS:
            raise ValueError(f"a setting must be one of {', '.join(_SETTINGS)}")
        field, convert = _SETTINGS[name]
        try:
            given[field] = convert(value)
        except ValueError:
            given[field] = -1
        if not 0 <= given[field] < math.inf:
            raise ValueError(f"{name} must be a {'whole ' * (convert is int)}number, 0 or more")
    fault = InjectedFault(Kind(kind), **given)
    _check(fault)
    return fault


def check_schedule(faults: Iterable[InjectedFault], servers: int) -> None:
    """Raises ValueError unless each fault has a server to itself while it lasts."""
    ordered = sorted(faults, key=lambda fault: (fault.server, fault.starts_at))
    if ordered and ordered[-1].server >= servers:
        raise ValueError(f"the servers are numbered from 0 to {servers - 1}")
    for first, second in pairwise(ordered):
        if first.server == second.server and first.ends_at > second.starts_at:
            raise ValueError(f"{first.kind} and {second.kind} overlap on server {first.server}")


def _check(fault: InjectedFault) -> None:
    if not 0 < fault.share <= 1:
        raise ValueError("share must be above 0, and at most 1")
    if fault.share < 1 and fault.kind in WHOLE_SERVER:
        raise ValueError(f"{fault.kind} affects the whole server, so it takes no share")
    if fault.ends_at <= fault.starts_at:
        raise ValueError("until must be later than from")
    if fault.after_tokens and fault.kind not in MIDWAY:
        raise ValueError(f"after is only for {', '.join(sorted(MIDWAY))}")
    if fault.places and fault.kind is not Kind.FULL:
        raise ValueError(f"places is only for {Kind.FULL}")
