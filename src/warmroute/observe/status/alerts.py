"""What is wrong, in words. It reads no clock and does no I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from warmroute.core.api.health_state import State
from warmroute.core.fleet.pools import BOTH
from warmroute.observe import words
from warmroute.observe.metrics.servers import SLOW_BELOW
from warmroute.observe.status.floods import Flood
from warmroute.observe.status.snapshot import Model, Server, Sessions, Snapshot
from warmroute.observe.status.tally import Tally

# "critical" reaches clients now, "warning" needs a look, and "notice" is only good to know.
Severity = Literal["critical", "warning", "notice"]
Subject = Literal["server", "model", "adapter", "team", "router"]
_ORDER = ("critical", "warning", "notice")

_SHED = ("saturated", "ttl_expired")
# The router's own refusal, and a server's.
_WRONG_KEY = ("invalid_api_key", "401")

# These are guesses at what is worth waking for. One or two bad requests never are.
FEWEST_BAD_REQUESTS = 3
FAILING_SHARE = 0.05
WARNING_ATTAINMENT, CRITICAL_ATTAINMENT = 0.95, 0.8
# People stop some answers of any chat, but not this many.
GIVEN_UP_SHARE = 0.5
# With room for all, a turn loses its cache only after a long pause: one or two in ten do.
COLD_TURNS_SHARE = 1 / 3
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
    # For when it has ended.
    past_title: str = ""
    past_detail: str = ""

    @property
    def rank(self) -> int:
        """The gravest is the lowest."""
        return _ORDER.index(self.severity)


class _Tense(NamedTuple):
    is_past: bool
    window_seconds: float

    def __call__(self, present: str, past: str) -> str:
        return past if self.is_past else present

    @property
    def is_(self) -> str:
        return self("is", "was")

    @property
    def has(self) -> str:
        return self("has", "had")

    @property
    def window(self) -> str:
        return f"{self('in the last', 'within')} {self.window_seconds:g} s"


def find(snapshot: Snapshot, now: float) -> list[Alert]:
    """`now` is in seconds since 1970. An alert has a `since` only if its start is known."""
    present, past = (
        _find(snapshot, _Tense(is_past, snapshot.window_seconds), now) for is_past in (False, True)
    )
    return [
        replace(alert, past_title=then.title, past_detail=then.detail)
        for alert, then in zip(present, past, strict=True)
    ]


def told(alerts: Iterable[Alert]) -> list[Alert]:
    """The gravest and then the oldest first, with many of one kind as one."""
    alike = defaultdict(list)
    for alert in alerts:
        alike[alert.severity, alert.subject, alert.plural].append(alert)
    found = []
    for (_, _, plural), same in alike.items():
        found += [_as_one(same)] if plural and len(same) > MOST_TOLD_APART else same
    return sorted(found, key=lambda each: (each.rank, each.since or 0.0))


def is_strained(model: Model) -> bool:
    """Whether it has more work than it copes with."""
    tally = model.tally
    shed = sum(tally.failures[code] for code in _SHED)
    signs = tally.stuck - model.sessions.paused, tally.urgent_waiting + model.queued, shed
    return max(signs) >= FEWEST_BAD_REQUESTS or _is_missing(tally) or _is_given_up(tally)


def _find(snapshot: Snapshot, tense: _Tense, now: float) -> Iterator[Alert]:
    for server in snapshot.servers:
        yield from _of_server(server, tense, now)
    for model in snapshot.models:
        yield from _of_model(model, tense)
    for name, tally in snapshot.teams.items():
        yield from _of_team(name, tally, tense)
    # A team has one such alert, about the model that it floods the most.
    floods = {flood.team: flood for flood in sorted(snapshot.floods, key=lambda f: f.requests)}
    yield from (_of_flood(flood, tense) for flood in floods.values())
    for name, why in snapshot.adapter_troubles.items():
        title = f"Adapter {name} {tense('cannot', 'could not')} be loaded"
        detail = words.sentence(why)
        yield Alert("warning", "adapter", "unloadable", (name,), title, detail, "cannot be loaded")
    yield from _of_clients(snapshot, tense)
    yield from _of_router(snapshot, tense)


def _as_one(same: Sequence[Alert]) -> Alert:
    first = min(same, key=lambda each: each.since or 0.0)
    names = tuple(sorted((each.names[0] for each in same), key=words.natural))
    title = f"{words.count(len(names), first.subject)} {first.plural}"
    detail = f"{words.listing(names)}. The first was {first.names[0]}: {first.detail}"
    return replace(first, names=names, title=title, detail=detail)


def _of_server(server: Server, tense: _Tense, now: float) -> Iterator[Alert]:
    def alert(
        severity: Severity, kind: str, what: str, detail: str, seconds: float | None = None
    ) -> Alert:
        title = f"Server {server.name} {tense.is_} {what}"
        since = None if seconds is None else now - seconds
        return Alert(severity, "server", kind, (server.name,), title, detail, f"are {what}", since)

    reason, left = words.sentence(server.reason), words.count(server.in_flight, "request")
    # A notice is not listed once it has ended, so it needs no past tense.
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
        yield alert(*by_state[server.state], server.state_seconds)
    if server.state not in (State.IN_SERVICE, State.ON_TRIAL):
        return
    requests, window = server.answers + server.failures, tense.window
    if _is_failing(server.failures, requests):
        detail = f"It failed {server.failures:,} of {words.count(requests, 'request')} {window}."
        yield alert("warning", "failing", "failing requests", detail)
    if server.speed is not None and server.speed < SLOW_BELOW:
        times = f"{1 / server.speed:,.1f} times as long"
        detail = f"It {tense('takes', 'took')} {times} for each token as its peers."
        if server.share is not None:
            detail += f" It got {words.percent(server.share)} of the requests {window}."
        yield alert("warning", "slow", "slow", detail, server.slow_seconds)
    elif _is_given_up(server.tally):
        yield alert("warning", "abandoned", "losing clients", _given_up(server.tally, tense))
    if server.stuck >= FEWEST_BAD_REQUESTS:
        late = f"{tense('are', 'were')} already late"
        detail = f"{words.count(server.stuck, 'open request')} on it {late}."
        yield alert("warning", "stuck", "keeping requests waiting", detail)


def _of_model(model: Model, tense: _Tense) -> Iterator[Alert]:
    def alert(severity: Severity, kind: str, what: str, detail: str) -> Alert:
        title = f"Model {model.name} {what}" if model.name else f"The fleet {what}"
        return Alert(severity, "model", kind, (model.name,), title, detail)

    tally, attainment, is_, has = model.tally, model.tally.attainment or 0, tense.is_, tense.has
    present, losses = sum(pool.present for pool in model.pools), _losses(tally, tense)
    is_wanted = present or tally.failed or tally.open or any(pool.desired for pool in model.pools)
    if model.name and model.pools and is_wanted and not any(pool.ready for pool in model.pools):
        detail = f"0 of {words.count(present, 'server')} in service. {losses}"
        yield alert("critical", "no_server", f"{has} no server", detail.strip())
        return
    if _is_failing(tally.failed + tally.abandoned, tally.accepted):
        yield alert("critical", "failing", f"{is_} failing requests", losses)
    elif _is_missing(tally):
        severity: Severity = "critical" if attainment < CRITICAL_ATTAINMENT else "warning"
        detail = f"{words.percent(attainment)} of its requests were on target {tense.window}. "
        yield alert(severity, "late", f"{is_} missing targets", (detail + losses).strip())
    elif tally.stuck - model.sessions.paused >= FEWEST_BAD_REQUESTS:
        yield alert("warning", "late", f"{has} stuck requests", losses)
    elif _is_given_up(tally):
        yield alert("warning", "abandoned", f"{is_} losing clients", _given_up(tally, tense))
    if detail := _crowding(model.sessions, tense.window):
        what = f"{has} more sessions than its caches {tense('hold', 'held')}"
        yield alert("warning", "sessions", what, detail)
    if detail := _needless_misses(model.sessions, tense.window):
        what = f"{has} sessions that {tense('keep', 'kept')} missing their cache"
        yield alert("warning", "misses", what, detail)
    short = [pool for pool in model.pools if (pool.desired or 0) > pool.ready]
    if short:
        needs = [
            f"{p.desired}{f' {p.role}' * (p.role != BOTH)} and {has} {p.ready} in service"
            for p in short
        ]
        detail = f"The demand {tense('needs', 'needed')} {'; '.join(needs)}."
        severity = "warning" if _is_missing(tally) else "notice"
        yield alert(severity, "short", f"{is_} short of servers", detail)
    if tally.accepted and model.policy_mode in ("mixed", "simple"):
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
    said = f"About {sessions.warm:,} warm, and {sessions.paused:,} paused."
    if cold:
        tokens = f"about {sessions.recomputed_tokens:,} tokens were computed again"
        said += f" {cold:,} of {turns} lost their cache {window}, and {tokens}."
    return said


def _needless_misses(sessions: Sessions, window: str) -> str:
    """Each of these turns came after a miss of its session, so even one is no accident."""
    if not (causes := Counter(sessions.missed_turns)):
        return ""
    missed = f"{causes.total():,} of {words.count(sessions.turns, 'turn')} missed it {window}"
    return f"{missed}, although there was room. {words.miss_cause(causes.most_common(1)[0][0])}"


def _of_team(name: str, tally: Tally, tense: _Tense) -> Iterator[Alert]:
    """A status from a server is about one request's contents, so only refusals count."""
    codes = Counter({code: n for code, n in tally.rejections.items() if not code.isdigit()})
    codes.update({code: n for code, n in tally.failures.items() if code in _SHED})
    if name and _is_failing(refused := codes.total(), tally.ended):
        title = f"Team {name} {tense.is_} being refused"
        detail = f"{_of_ended(refused, tally)} {tense.window}{_mostly(codes)}."
        yield Alert("warning", "team", "refused", (name,), title, detail, "are being refused")


def _of_flood(flood: Flood, tense: _Tense) -> Alert:
    model = f"model {flood.model}" if flood.model else "the fleet"
    title = f"Team {flood.team} {tense.is_} flooding {model}"
    detail = (
        f"It {tense.has} {flood.requests:,} of the {words.count(flood.of_all, 'open request')}."
        f" Before, it had about {flood.usual:,.0f}."
    )
    return Alert("warning", "team", "flood", (flood.team,), title, detail, since=flood.since)


def _of_clients(snapshot: Snapshot, tense: _Tense) -> Iterator[Alert]:
    """No model is blamed for a client's mistake, but it is an outage if all clients make it."""
    tally = snapshot.total
    wrong_keys = sum(tally.rejections[code] for code in _WRONG_KEY)
    is_everyone = tally.ended >= FEWEST_BAD_REQUESTS and not (tally.accepted or tally.open)
    if _is_failing(wrong_keys, tally.ended + tally.open):
        is_all = is_everyone and wrong_keys == tally.ended
        who = f"Every request {tense.has}" if is_all else f"Requests {tense('have', 'had')}"
        by = "Servers" if 2 * tally.rejections["401"] > wrong_keys else "The router"
        detail = f"{by} refused {_of_ended(wrong_keys, tally)} for it {tense.window}."
        severity: Severity = "critical" if is_everyone else "warning"
        yield Alert(severity, "router", "keys", (), f"{who} a wrong key", detail)
    elif is_everyone:
        detail = f"{_of_ended(tally.ended, tally)} {tense.window}{_mostly(tally.rejections)}."
        title = f"Every request {tense.is_} being refused"
        yield Alert("warning", "router", "refused", (), title, detail)


def _of_router(snapshot: Snapshot, tense: _Tense) -> Iterator[Alert]:
    if snapshot.is_draining:
        left = words.count(snapshot.total.open, "open request")
        detail = f"It was told to stop, and {tense.has} {left} left."
        yield Alert("warning", "router", "draining", (), f"The router {tense.is_} draining", detail)
    serving = (State.IN_SERVICE, State.ON_TRIAL, State.UNCHECKED)
    if not any(server.state in serving for server in snapshot.servers):
        present = words.count(len(snapshot.servers), "server")
        title = f"No server {tense.is_} in service"
        detail = f"The router {tense('knows', 'knew')} of {present}."
        kind = "no_server" if snapshot.servers else "empty"
        yield Alert("critical", "router", kind, (), title, detail)
    for path, (what, why) in snapshot.refused_files.items():
        title = f"The {what} file was not reloaded"
        detail = f"The last good version {tense('is still', 'stayed')} in force. {why}"
        yield Alert("warning", "router", "file", (path,), title, detail)
    if snapshot.store_lost:
        does = tense("routes, and holds", "routed, and held")
        detail = f"This replica {does} teams to their limits, on its own knowledge."
        yield Alert("warning", "router", "store", (), f"The store {tense.is_} unreachable", detail)
    if silent := snapshot.silent_workers:
        title = f"{words.count(silent, 'worker')} did not answer"
        detail = f"The figures here {tense('are', 'were')} too low."
        yield Alert("warning", "router", "workers", (), title, detail)


def _is_failing(bad: int, requests: int) -> bool:
    return bad >= FEWEST_BAD_REQUESTS and bad >= FAILING_SHARE * requests


def _is_missing(tally: Tally) -> bool:
    return tally.missed >= FEWEST_BAD_REQUESTS and (tally.attainment or 0) < WARNING_ATTAINMENT


def _is_given_up(tally: Tally) -> bool:
    """Without targets, and without peers to be slower than, only the clients show slowness."""
    return tally.given_up >= max(FEWEST_BAD_REQUESTS, GIVEN_UP_SHARE * tally.accepted)


def _given_up(tally: Tally, tense: _Tense) -> str:
    return f"Clients gave up on {_of_ended(tally.given_up, tally)} {tense.window}."


def _of_ended(some: int, tally: Tally) -> str:
    """The tables count open requests too, so with any of those it says which it means."""
    return f"{some:,} of {words.count(tally.ended, 'ended request' if tally.open else 'request')}"


def _losses(tally: Tally, tense: _Tense) -> str:
    said = []
    if lost := tally.failed + tally.abandoned:
        ways = {"failed": tally.failed, "were abandoned": tally.abandoned}
        how = " or ".join(way for way, count in ways.items() if count)
        said.append(f"{_of_ended(lost, tally)} {how} {tense.window}{_mostly(tally.failures)}.")
    if tally.stuck:
        verb = tense.is_ if tally.stuck == 1 else tense("are", "were")
        said.append(f"{words.count(tally.stuck, 'open request')} {verb} already late.")
    return " ".join(said)


def _mostly(codes: Counter[str]) -> str:
    mostly = "mostly " * (len(codes) > 1)
    return f" ({mostly}{words.error(codes.most_common(1)[0][0])})" if codes else ""
