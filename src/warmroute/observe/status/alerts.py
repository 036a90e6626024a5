"""What is wrong, in words, and since when. It reads no clock and does no I/O."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from warmroute.core.api.health_state import State
from warmroute.core.fleet.pools import BOTH
from warmroute.observe import words
from warmroute.observe.metrics.servers import SLOW_BELOW
from warmroute.observe.status.snapshot import Model, Server, Sessions, Snapshot
from warmroute.observe.status.window import Tally

# "critical" reaches clients now, "warning" needs a look, and "notice" is only good to know.
Severity = Literal["critical", "warning", "notice"]
Subject = Literal["server", "model", "adapter", "team", "router"]
_ORDER = ("critical", "warning", "notice")

_SHED = ("saturated", "ttl_expired")

# These are guesses at what is worth waking for. One or two bad requests never are.
FEWEST_BAD_REQUESTS = 3
FAILING_SHARE = 0.05
WARNING_ATTAINMENT, CRITICAL_ATTAINMENT = 0.95, 0.8
# With room for all, a turn loses its cache only after a long pause: one or two in ten do.
COLD_TURNS_SHARE = 1 / 3
# These hold for a moment whenever a router or a worker starts, or a fleet is resized.
PATIENCE_SECONDS = {
    "unchecked": 10.0,
    "short": 10.0,
    "sessions": 10.0,
    "empty": 2.0,
    "store": 4.0,
    "workers": 4.0,
}
# An alert that is back within this time never ended. It is longer than the longest ejection.
RETURN_SECONDS = 40.0
ENDED_KEPT, ENDED_SECONDS = 50, 3600.0
# More alerts of one kind than this are told as one.
MOST_TOLD_APART = 3


@dataclass(frozen=True)
class Alert:
    severity: Severity
    subject: Subject
    kind: str
    names: tuple[str, ...]
    title: str
    detail: str
    # What follows "5 servers" in the title of several such alerts. Empty if they stay apart.
    plural: str = ""
    # In seconds since 1970.
    since: float | None = None
    until: float | None = None


def find(snapshot: Snapshot, now: float) -> list[Alert]:
    """`now` is in seconds since 1970. Only a server's state comes with its `since`."""
    window = f"in the last {snapshot.window_seconds:g} s"
    found = [alert for each in snapshot.servers for alert in _of_server(each, window, now)]
    found += [alert for each in snapshot.models for alert in _of_model(each, window)]
    found += [t for name, each in snapshot.teams.items() for t in _of_team(name, each, window)]
    for name, why in snapshot.adapter_troubles.items():
        title, detail = f"Adapter {name} cannot be loaded", words.sentence(why)
        found.append(
            Alert("warning", "adapter", "unloadable", (name,), title, detail, "cannot be loaded")
        )
    return [*found, *_of_router(snapshot)]


def told(alerts: Iterable[Alert]) -> list[Alert]:
    """The gravest and then the oldest first, with many of one kind as one."""
    alike = defaultdict(list)
    for alert in alerts:
        alike[alert.severity, alert.subject, alert.plural].append(alert)
    found = []
    for (_, _, plural), same in alike.items():
        found += [_as_one(same)] if plural and len(same) > MOST_TOLD_APART else same
    return sorted(found, key=lambda each: (_ORDER.index(each.severity), each.since or 0.0))


class Onsets:
    """Remembers when each alert began, and the ones that have ended."""

    def __init__(self) -> None:
        # Each as it was last seen, which is its `until`.
        self._seen: dict[tuple[str, str, tuple[str, ...]], Alert] = {}
        self._ended: deque[Alert] = deque(maxlen=ENDED_KEPT)
        self._updated_at = 0.0

    def update(self, alerts: Sequence[Alert], now: float) -> list[Alert]:
        """Gives those that have lasted long enough to be told, each with its `since`."""
        for key, old in list(self._seen.items()):
            is_absent = old.until != self._updated_at
            if is_absent and not _has_lasted(old):
                del self._seen[key]
            elif is_absent and now - (old.until or now) > RETURN_SECONDS:
                self._ended.append(self._seen.pop(key))
        current = []
        for alert in alerts:
            key = alert.subject, alert.kind, alert.names
            since = self._seen.get(key, alert).since or now
            self._seen[key] = seen = replace(alert, since=since, until=now)
            if _has_lasted(seen):
                current.append(replace(seen, until=None))
        self._updated_at = now
        return current

    def ended(self) -> list[Alert]:
        """Those of the last hour that were more than a notice, the latest first."""
        now = self._updated_at
        over = [each for each in self._seen.values() if each.until != now and _has_lasted(each)]
        recent = [
            each
            for each in (*self._ended, *over)
            if each.severity != "notice" and now - (each.until or now) < ENDED_SECONDS
        ]
        return sorted(recent, key=lambda each: -(each.until or now))[:ENDED_KEPT]


def _has_lasted(alert: Alert) -> bool:
    seconds = (alert.until or 0.0) - (alert.since or 0.0)
    return alert.kind not in PATIENCE_SECONDS or seconds >= PATIENCE_SECONDS[alert.kind]


def _as_one(same: Sequence[Alert]) -> Alert:
    first = min(same, key=lambda each: each.since or 0.0)
    names = tuple(sorted((each.names[0] for each in same), key=words.natural))
    title = f"{words.count(len(names), first.subject)} {first.plural}"
    detail = f"{words.listing(names)}. The first was {first.names[0]}: {first.detail}"
    return replace(first, names=names, title=title, detail=detail)


def _of_server(server: Server, window: str, now: float) -> Iterator[Alert]:
    def alert(severity: Severity, kind: str, what: str, detail: str) -> Alert:
        title = f"Server {server.name} is {what}"
        return Alert(severity, "server", kind, (server.name,), title, detail, f"are {what}")

    reason, left = words.sentence(server.reason), words.count(server.in_flight, "request")
    by_state: dict[State, tuple[Severity, str, str, str]] = {
        State.DOWN: ("warning", "out", "down", reason),
        State.EJECTED: ("warning", "out", "ejected", reason),
        State.ON_TRIAL: ("notice", "trial", "on trial", "It takes one request at a time."),
        State.ASLEEP: ("notice", "asleep", "asleep", "It gets no requests until it wakes."),
        State.UNCHECKED: ("notice", "unchecked", "not checked yet", "It gets no requests."),
        State.DRAINING: ("notice", "draining", "draining", f"It has {left} left."),
        State.REMOVED: ("notice", "removed", "leaving", f"It was removed, and has {left} left."),
    }
    if server.state in by_state:
        since = None if server.state_seconds is None else now - server.state_seconds
        yield replace(alert(*by_state[server.state]), since=since)
    if server.state not in (State.IN_SERVICE, State.ON_TRIAL):
        return
    requests = server.answers + server.failures
    if _is_failing(server.failures, requests):
        detail = f"It failed {server.failures:,} of {words.count(requests, 'request')} {window}."
        yield alert("warning", "failing", "failing requests", detail)
    if server.speed is not None and server.speed < SLOW_BELOW:
        detail = f"It takes {1 / server.speed:,.1f} times as long for each token as its peers."
        if server.share is not None:
            detail += f" It got {words.percent(server.share)} of the requests {window}."
        yield alert("warning", "slow", "slow", detail)
    if server.stuck >= FEWEST_BAD_REQUESTS:
        detail = f"{words.count(server.stuck, 'open request')} on it are already late."
        yield alert("warning", "stuck", "keeping requests waiting", detail)


def _of_model(model: Model, window: str) -> Iterator[Alert]:
    def alert(severity: Severity, kind: str, what: str, detail: str) -> Alert:
        title = f"Model {model.name} {what}" if model.name else f"The fleet {what}"
        return Alert(severity, "model", kind, (model.name,), title, detail)

    tally, attainment = model.tally, model.tally.attainment
    present = sum(pool.present for pool in model.pools)
    is_wanted = present or tally.failed or any(pool.desired for pool in model.pools)
    if model.name and model.pools and is_wanted and not any(pool.ready for pool in model.pools):
        detail = f"0 of {words.count(present, 'server')} in service. {_losses(tally, window)}"
        yield alert("critical", "no_server", "has no server", detail.strip())
        return
    is_missing = tally.missed >= FEWEST_BAD_REQUESTS and (attainment or 0) < WARNING_ATTAINMENT
    if _is_failing(tally.failed, tally.ended):
        yield alert("critical", "failing", "is failing requests", _losses(tally, window))
    elif is_missing:
        is_critical = (attainment or 0) < CRITICAL_ATTAINMENT
        detail = f"{words.percent(attainment or 0)} of its requests were on target {window}. "
        detail = (detail + _losses(tally, window)).strip()
        yield alert("critical" if is_critical else "warning", "late", "is missing targets", detail)
    elif tally.stuck - model.sessions.paused >= FEWEST_BAD_REQUESTS:
        yield alert("warning", "late", "has stuck requests", _losses(tally, window))
    if detail := _crowding(model.sessions, window):
        yield alert("warning", "sessions", "has more sessions than its caches hold", detail)
    if detail := _needless_misses(model.sessions, window):
        yield alert("warning", "misses", "has sessions that keep missing their cache", detail)
    short = [pool for pool in model.pools if (pool.desired or 0) > pool.ready]
    if short:
        needs = [
            f"{p.desired}{f' {p.role}' * (p.role != BOTH)} and has {p.ready} in service"
            for p in short
        ]
        detail = f"The demand needs {'; '.join(needs)}."
        yield alert("warning" if is_missing else "notice", "short", "is short of servers", detail)
    if tally.ended and model.policy_mode in ("mixed", "simple"):
        some = "some" if model.policy_mode == "mixed" else "all"
        detail = f"They have been wrong, so it routes {some} requests by prefix and load alone."
        title = f"The policy distrusts its predictions for {model.name or 'the fleet'}"
        yield Alert("notice", "model", "distrust", (model.name,), title, detail)


def _crowding(sessions: Sessions, window: str) -> str:
    """Empty if the sessions fit."""
    cold, turns = sessions.cold_turns, words.count(sessions.turns, "turn")
    loses_caches = cold >= FEWEST_BAD_REQUESTS and cold > COLD_TURNS_SHARE * sessions.turns
    if not (sessions.paused or loses_caches):
        return ""
    said = f"{sessions.warm:,} warm and {sessions.paused:,} paused."
    if cold:
        tokens = f"{sessions.recomputed_tokens:,} tokens were computed again"
        said += f" {cold:,} of {turns} lost their cache {window}, and {tokens}."
    return said


def _needless_misses(sessions: Sessions, window: str) -> str:
    """Each of these turns came after a miss of its session, so even one is no accident."""
    if not (causes := Counter(sessions.missed_turns)):
        return ""
    missed = f"{causes.total():,} of {words.count(sessions.turns, 'turn')} missed it {window}"
    return f"{missed}, although there was room. {words.miss_cause(causes.most_common(1)[0][0])}"


def _of_team(name: str, tally: Tally, window: str) -> Iterator[Alert]:
    """A status from a server is about one request's contents, so only refusals count."""
    codes = Counter({code: n for code, n in tally.rejections.items() if not code.isdigit()})
    codes.update({code: n for code, n in tally.failures.items() if code in _SHED})
    if _is_failing(refused := codes.total(), tally.ended):
        title = f"Team {name} is being refused"
        detail = f"{refused:,} of {words.count(tally.ended, 'request')} {window}{_mostly(codes)}."
        yield Alert("warning", "team", "refused", (name,), title, detail, "are being refused")


def _of_router(snapshot: Snapshot) -> Iterator[Alert]:
    serving = (State.IN_SERVICE, State.ON_TRIAL, State.UNCHECKED)
    if not any(server.state in serving for server in snapshot.servers):
        present = words.count(len(snapshot.servers), "server")
        title, detail = "No server is in service", f"The router knows of {present}."
        kind = "no_server" if snapshot.servers else "empty"
        yield Alert("critical", "router", kind, (), title, detail)
    for path, (what, why) in snapshot.refused_files.items():
        title = f"The {what} file was not reloaded"
        detail = f"The last good version is still in force. {why}"
        yield Alert("warning", "router", "file", (path,), title, detail)
    if snapshot.store_lost:
        detail = "This replica routes, and holds teams to their limits, on its own knowledge."
        yield Alert("warning", "router", "store", (), "The store is unreachable", detail)
    if silent := snapshot.silent_workers:
        title = f"{words.count(silent, 'worker')} did not answer"
        yield Alert("warning", "router", "workers", (), title, "The figures here are too low.")


def _is_failing(bad: int, requests: int) -> bool:
    return bad >= FEWEST_BAD_REQUESTS and bad >= FAILING_SHARE * requests


def _losses(tally: Tally, window: str) -> str:
    said = []
    if tally.failed:
        requests = words.count(tally.ended, "request")
        said.append(f"{tally.failed:,} of {requests} failed {window}{_mostly(tally.failures)}.")
    if tally.stuck:
        verb = "is" if tally.stuck == 1 else "are"
        said.append(f"{words.count(tally.stuck, 'open request')} {verb} already late.")
    return " ".join(said)


def _mostly(codes: Counter[str]) -> str:
    mostly = "mostly " * (len(codes) > 1)
    return f" ({mostly}{words.error(codes.most_common(1)[0][0])})" if codes else ""
