"""How the servers, models and teams stand, as plain data. `alerts.py` judges it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean, median

from warmroute.core import Endpoint, Request
from warmroute.core.api import records
from warmroute.core.api.health_state import State
from warmroute.core.fleet.pools import BOTH, role_of
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.core.prediction.session_census import warm_sessions
from warmroute.core.prediction.speeds import learned_speeds
from warmroute.observe.metrics.servers import ServerMetrics
from warmroute.observe.status.floods import Flood
from warmroute.observe.status.tally import Tally, tally_all, tally_by
from warmroute.observe.status.window import WINDOW_STEPS, Period, Window


@dataclass
class Server:
    """Counts are of the window."""

    name: str
    model: str = ""
    role: str = BOTH
    state: State = State.IN_SERVICE
    # Why it is in that state, and for how long it has been.
    reason: str = ""
    state_seconds: float | None = None
    answers: int = 0
    failures: int = 0
    # Of the requests of its model and role.
    share: float | None = None
    # As a multiple of the median server's: 0.1 is ten times slower.
    speed: float | None = None
    ttft_ms: float | None = None
    in_flight: int = 0
    stuck: int = 0
    queued: float | None = None
    kv_usage: float | None = None
    hit_rate: float | None = None
    # For how long it has been slow.
    slow_seconds: float | None = None
    address: str = ""
    # This router's requests that it was the last to be sent.
    tally: Tally = field(default_factory=Tally)


@dataclass
class Pool:
    """The servers of one model and role."""

    role: str = BOTH
    desired: int | None = None
    ready: int = 0
    present: int = 0


@dataclass
class Sessions:
    """The first two are as of now, and the rest of the window."""

    warm: int = 0
    paused: int = 0
    # Those that continued a session, and those of them that had lost its cache.
    turns: int = 0
    cold_turns: int = 0
    recomputed_tokens: int = 0
    # By likely cause: those that missed a cache that had room. They are not `cold_turns`.
    missed_turns: dict[str, int] = field(default_factory=dict)


@dataclass
class Model:
    # Empty for servers that list none, and for requests that name none that is known.
    name: str
    pools: list[Pool] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    # The default policy's, if that is in use.
    policy_mode: str | None = None
    sessions: Sessions = field(default_factory=Sessions)
    # In its servers' own queues.
    queued: float = 0.0


@dataclass
class Snapshot:
    window_seconds: float = 60.0
    servers: list[Server] = field(default_factory=list)
    models: list[Model] = field(default_factory=list)
    # "" has the requests without a team.
    teams: dict[str, Tally] = field(default_factory=dict)
    # All requests, and those on none of `servers`.
    total: Tally = field(default_factory=Tally)
    serverless: Tally = field(default_factory=Tally)
    # The latest step alone, by model and team.
    step: Mapping[tuple[str, str], Tally] = field(default_factory=dict)
    floods: Sequence[Flood] = ()
    # By adapter: why it cannot be loaded.
    adapter_troubles: dict[str, str] = field(default_factory=dict)
    # By path: what the file holds, and why it was not reloaded.
    refused_files: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    store_lost: bool = False
    silent_workers: int = 0
    is_draining: bool = False


def survey(dispatcher: Dispatcher, window: Window, metrics: ServerMetrics, now: float) -> Snapshot:
    """Its caller adds `floods`, `refused_files`, `silent_workers` and `is_draining`."""
    period, fleet = window.last(WINDOW_STEPS, now), dispatcher.fleet
    whole_of = {endpoint.id: endpoint.server for endpoint in fleet.known}
    by_server = tally_by(lambda kind: whole_of.get(kind.server), period.ended, window.open)
    servers = _servers(fleet.known, window, period, by_server, metrics, now)
    desired = dispatcher.demand.desired()
    named = {server.model for server in servers} | {name for name, _ in desired} | {""}

    @cache
    def shown_as(name: str) -> str:
        """Servers may list one model under several names, and it is shown under its pool's."""
        pool = fleet.pools.of(Request(base_model=name))
        return name if name in named else fleet.pools.counted_as(pool.name)

    by_model = tally_by(lambda kind: shown_as(kind.model), period.ended, window.open)
    models = _models(servers, desired, by_model)
    learned = learned_speeds(dispatcher.scheduler.plugins)
    warm = warm_sessions(dispatcher.scheduler.plugins, now)
    for model in models:
        model.policy_mode = learned[model.name].mode.value if model.name in learned else None
        model.queued = sum(each.queued or 0 for each in servers if each.model == model.name)
        model.sessions = Sessions(
            warm.get(model.name, 0),
            sum(report.paused[model.name] for report in window.reports),
            period.turns[model.name],
            period.cold_turns[model.name],
            period.recomputed_tokens[model.name],
            {cause: n for (pool, cause), n in period.missed_turns.items() if pool == model.name},
        )
    reports, step = window.reports, window.last(1, now)
    return Snapshot(
        WINDOW_STEPS * window.step_seconds,
        servers,
        models,
        dict(tally_by(lambda kind: kind.team, period.ended, window.open)),
        total=tally_all(period.ended, window.open),
        serverless=by_server[None],
        step=tally_by(lambda kind: (shown_as(kind.model), kind.team), step.ended, window.open),
        adapter_troubles={
            name: why for report in reports for name, why in report.adapter_troubles.items()
        },
        store_lost=any(report.store_connected is False for report in reports),
    )


def _servers(
    endpoints: Sequence[Endpoint],
    window: Window,
    period: Period,
    tallies: Mapping[records.Server | None, Tally],
    metrics: ServerMetrics,
    now: float,
) -> list[Server]:
    ttfts = defaultdict(list)
    for timing in period.timings:
        if timing.ttft_ms is not None:
            ttfts[timing.server].append(timing.ttft_ms - timing.paused_ms)
    pools = defaultdict(list)
    for whole in dict.fromkeys(endpoint.server for endpoint in endpoints):
        ranks = whole.endpoints
        # A server is in service while any of its ranks is, and says why another is not.
        endpoint = next((rank for rank in ranks if rank.healthy), ranks[0])
        troubles = (f"rank {rank.rank}: {rank.trouble}" for rank in ranks if rank.trouble)
        health, times = endpoint.health, [ms for rank in ranks for ms in ttfts[rank.id]]
        tally = tallies.get(whole) or Tally()
        slow_since = _of_known(min, map(metrics.slow_since.get, ranks))
        server = Server(
            whole.name,
            endpoint.pool.name,
            role_of(endpoint),
            health.state,
            endpoint.trouble or next(troubles, ""),
            now - health.since if health.since > 0 else None,
            sum(period.answers[rank.id] for rank in ranks),
            sum(period.failures[rank.id] for rank in ranks),
            speed=_of_known(min, map(metrics.speeds.get, ranks)),
            ttft_ms=_of_known(median, times),
            in_flight=whole.in_flight,
            stuck=min(tally.late_on_server, whole.in_flight),
            queued=_of_known(sum, (rank.metrics.waiting for rank in ranks)),
            kv_usage=_of_known(max, (rank.metrics.kv_usage for rank in ranks)),
            hit_rate=_of_known(fmean, (window.hit_rate(r) for r in ranks if period.answers[r.id])),
            slow_seconds=None if slow_since is None else now - slow_since,
            address=endpoint.address,
            tally=tally,
        )
        pools[server.model, server.role].append(server)
    for pool in pools.values():
        _compare(pool)
    return [server for pool in pools.values() for server in pool]


def _of_known(how: Callable[[list[float]], float], values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return how(known) if known else None


def _compare(pool: Sequence[Server]) -> None:
    """Sets each server's share. Once the traffic has stopped, no speed is current."""
    total = sum(server.answers + server.failures for server in pool)
    has_traffic = total or any(server.in_flight or server.tally.ended for server in pool)
    for server in pool:
        server.share = (server.answers + server.failures) / total if total else None
        server.speed = server.speed if has_traffic else None


def _models(
    servers: Sequence[Server], desired: Mapping[tuple[str, str], int], tallies: Mapping[str, Tally]
) -> list[Model]:
    pools = {(name, role): Pool(role, count) for (name, role), count in desired.items() if role}
    for server in servers:
        if server.state is not State.REMOVED:
            pool = pools.setdefault((server.model, server.role), Pool(server.role))
            pool.present += 1
            pool.ready += server.state in (State.IN_SERVICE, State.ON_TRIAL)
    models = {name: Model(name, tally=tally) for name, tally in tallies.items()}
    for (name, _), pool in sorted(pools.items()):
        models.setdefault(name, Model(name)).pools.append(pool)
    return list(models.values())
