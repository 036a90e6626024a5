"""What routing keeps track of: a server, an attempt to place a request, and its stay on a server.

The three point at each other, so they share a file.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from random import Random
from typing import Any, NamedTuple, Protocol

from warmroute.core.api.faults import Fault
from warmroute.core.api.health_state import HealthState
from warmroute.core.api.hold import Hold
from warmroute.core.api.kv_state import KvState
from warmroute.core.api.request import Request

NOT_CHECKED = "not checked yet"


@dataclass(slots=True)
class Metrics:
    """One scrape. None means not reported, which is not the same as 0."""

    waiting: float | None = None
    running: float | None = None
    kv_usage: float | None = None
    running_adapters: frozenset[str] = frozenset()
    waiting_adapters: frozenset[str] = frozenset()
    # Adapters that fit in one batch; 0 when the server reports none.
    max_adapters: int = 0
    block_tokens: int = 0
    cache_tokens: int = 0
    engine: str = ""
    # A new start time, or a counter that fell, gives a restart away.
    started_at: float | None = None
    work_done: float | None = None
    # A counter. While it rises, the engine is alive.
    generated_tokens: float | None = None
    # A sleeping or paused engine queues requests without running them. It may have dropped its
    # KV cache too.
    asleep: bool = False
    cache_discarded: bool = False
    # Whether its prefix cache is switched on.
    caches_prefixes: bool | None = None
    # The size of its CPU tier; 0 unless it lists one. The tier holds copies of the GPU's blocks.
    host_cache_tokens: int = 0
    # Counters of what came back from that tier, and of how long the copying took.
    restored_tokens: float | None = None
    restore_seconds: float | None = None

    def shows_work_since(self, old: Metrics) -> bool:
        """A long prefill moves no counter, but it fills the KV cache."""
        if self.generated_tokens is None or old.generated_tokens is None:
            return False
        filling = old.kv_usage is not None and (self.kv_usage or 0) > old.kv_usage
        return filling or self.generated_tokens != old.generated_tokens

    def without_load(self) -> Metrics:
        """What stays true when a scrape has grown old: sizes do, load does not."""
        return Metrics(
            max_adapters=self.max_adapters,
            block_tokens=self.block_tokens,
            cache_tokens=self.cache_tokens,
            engine=self.engine,
            started_at=self.started_at,
            work_done=self.work_done,
            generated_tokens=self.generated_tokens,
            asleep=self.asleep,
            cache_discarded=self.cache_discarded,
            caches_prefixes=self.caches_prefixes,
            host_cache_tokens=self.host_cache_tokens,
            restored_tokens=self.restored_tokens,
            restore_seconds=self.restore_seconds,
        )


class Pool(Protocol):
    """A `ModelPool`, as one of its servers sees it."""

    @property
    def name(self) -> str:
        """Its base model, or "" for servers that list none."""


class _NoPool:
    name = ""


@dataclass(slots=True, eq=False)
class Endpoint:
    """What a request is routed to: a server, or one of its data-parallel ranks.

    Compared by identity: a server that leaves and rejoins under one name is a new endpoint.
    """

    name: str
    url: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    namespace: str = "default"
    healthy: bool = False
    ready_at: float = 0.0
    # Why it is out of service.
    trouble: str = NOT_CHECKED
    metrics: Metrics = field(default_factory=Metrics)
    kv: KvState = field(default_factory=KvState, init=False, repr=False)
    scraped_at: float | None = None
    # When the next scrape should have come. Idle servers are scraped less often.
    scrape_due_at: float = math.inf
    # Entries of its /v1/models by name; None until that has been read.
    models: Mapping[str, Mapping[str, Any]] | None = None
    # The ledger's open legs, oldest first, and how many they are.
    legs: dict[Leg, None] = field(default_factory=dict, repr=False)
    in_flight: int = 0
    # For plugins, keyed by plugin. Emptied when the server leaves or restarts.
    state: dict[object, Any] = field(default_factory=dict, repr=False)
    resets: int = 0
    failures_in_a_row: int = 0
    ejections_in_a_row: int = 0
    banned_until: float = 0.0
    health: HealthState = field(default_factory=HealthState, repr=False)
    # Whether it has turned the router away from /v1/models. None until it has answered there.
    needs_key: bool | None = None
    # The fleet sets these two from `models`: the names that are not adapters, in the server's
    # order, and the servers that it is counted with.
    base_models: tuple[str, ...] = ()
    pool: Pool = field(default_factory=_NoPool, repr=False)
    # Its data-parallel rank. None if it stands for all the ranks behind its URL.
    rank: int | None = None
    server: Server = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.server = Server([self])

    def anew(self) -> Endpoint:
        """A copy of which nothing is known yet."""
        return Endpoint(self.name, self.url, self.labels, self.namespace, rank=self.rank)

    @property
    def id(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def first_rank(self) -> Endpoint:
        """The endpoint under which what holds for its whole server is kept. Mostly itself."""
        return self.server.endpoints[0]

    @property
    def rank_index(self) -> int | None:
        """Its place among its server's ranks, or None if there are no others.

        Engines choose by this. It differs from `rank` where a port has only its node's ranks.
        """
        ranks = self.server.endpoints
        return ranks.index(self) if len(ranks) > 1 else None

    @property
    def host(self) -> str:
        """Ready to take a port, so an IPv6 address keeps its brackets."""
        return self.address.rpartition(":")[0]

    @property
    def address(self) -> str:
        """host:port"""
        return self.url.partition("://")[2].partition("/")[0]


class Server:
    """The engine behind one URL. It is connected to, checked, scraped and drained as a whole.

    Its endpoints are its ranks, each with a load and a cache of its own. Most servers have one.
    """

    __slots__ = ("_name", "endpoints")

    def __init__(self, endpoints: Sequence[Endpoint], name: str = "") -> None:
        """Without a name, it goes by its first endpoint's."""
        self.endpoints, self._name = endpoints, name
        for endpoint in endpoints:
            endpoint.server = self

    def anew(self) -> Server:
        return Server([endpoint.anew() for endpoint in self.endpoints], self._name)

    @property
    def name(self) -> str:
        return self._name or self.endpoints[0].name

    @property
    def id(self) -> str:
        return f"{self.endpoints[0].namespace}/{self.name}"

    @property
    def url(self) -> str:
        return self.endpoints[0].url

    @property
    def healthy(self) -> bool:
        return any(endpoint.healthy for endpoint in self.endpoints)

    @property
    def in_flight(self) -> int:
        return sum(endpoint.in_flight for endpoint in self.endpoints)


def servers_of(endpoints: Iterable[Endpoint]) -> dict[str, Server]:
    return {endpoint.server.id: endpoint.server for endpoint in endpoints}


class Explains(Protocol):
    """A picker, as the decision record sees it."""

    def explain(self, cycle: Cycle) -> Mapping[str, Mapping[str, object]]: ...


@dataclass(slots=True, eq=False, repr=False)
class ProfileResult:
    """Keeps the lists that plugins returned anyway, so an unread record costs next to nothing."""

    picker: Explains
    filtered: list[tuple[str, Sequence[Endpoint], Sequence[Endpoint]]] = field(default_factory=list)
    survivors: Sequence[Endpoint] = ()
    scored: list[tuple[str, float, Sequence[float]]] = field(default_factory=list)
    totals: Sequence[float] = ()
    picks: Sequence[Endpoint] = ()

    def record(self, cycle: Cycle) -> dict[str, Any]:
        names = [e.name for e in self.survivors]
        return {
            "filters": [
                {"name": name, "dropped": [e.name for e in before if e not in after]}
                for name, before, after in self.filtered
            ],
            "scorers": [
                {"name": name, "weight": weight, "scores": dict(zip(names, scores, strict=True))}
                for name, weight, scores in self.scored
            ],
            "totals": dict(zip(names, self.totals, strict=False)),
            "picks": [e.name for e in self.picks],
            "reasons": self.picker.explain(cycle) if self.picks else {},
        }


@dataclass(slots=True, eq=False, repr=False)
class Cycle:
    """One attempt to place one request, and the record that it leaves."""

    request: Request
    # Every healthy endpoint that serves the model, before any filter.
    candidates: Sequence[Endpoint]
    now: float
    rng: Random
    # Scratch space, keyed by plugin.
    data: dict[object, Any] = field(default_factory=dict)
    # The `tiers` of a `CacheMatch`, for the record.
    cached_by_tier: Mapping[str, Mapping[Endpoint, int]] | None = None
    results: dict[str, ProfileResult] = field(default_factory=dict)
    primary: str = ""
    # False after a hold or a failure.
    first: bool = True
    hold: Hold | None = None
    # Servers that work on the prompt before the primary pick answers.
    prefill: Endpoint | None = None
    encoders: Sequence[Endpoint] = ()
    # False if those would be ignored: the request generates nothing, or helpers have failed.
    may_split: bool = True
    # True if a decode server cannot compute a prompt by itself.
    must_split: bool = False
    # The pick of the stage chosen before this one, for plugins that go by distance.
    peer: Endpoint | None = None
    # With sidecars: the port on the pick's host that takes requests for all its ranks.
    primary_port: int = 0
    # With sidecars: a server from which to pull the cached start of the prompt.
    kv_source: Endpoint | None = None
    # Ranks that cannot be chosen for this request. Picking one picks only its server, so nothing
    # is known of the cache that the request finds or leaves.
    blind_ranks: frozenset[Endpoint] = frozenset()

    def record(self) -> dict[str, Any]:
        """What every filter dropped and every scorer gave, fit for JSON. It has no prompt text."""
        return {
            "request": self.request.id,
            "model": self.request.model,
            "waited_ms": (self.now - self.request.arrived_at) * 1000,
            "candidates": [e.name for e in self.candidates],
            "cached_tokens_by_tier": {
                tier: {e.name: matched[e] for e in self.candidates if e in matched}
                for tier, matched in (self.cached_by_tier or {}).items()
            },
            "profiles": {name: result.record(self) for name, result in self.results.items()},
            "primary": self.primary,
            "prefill": self.prefill.name if self.prefill else None,
            "encoders": [e.name for e in self.encoders],
        }


class Outcome(Enum):
    DONE = "done"
    # The server answered with an error status, so it ran nothing.
    REJECTED = "rejected"
    # The request never reached the server.
    UNSENT = "unsent"
    # The connection broke or timed out after sending.
    BROKEN = "broken"
    CANCELLED = "cancelled"


class Usage(NamedTuple):
    """Token counts as the server reported them."""

    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None


NO_USAGE = Usage()


class Progress(Protocol):
    @property
    def events(self) -> int:
        """Stream events so far. Often one token each, but not always."""


class _NoProgress:
    events = 0


class Hooks(NamedTuple):
    """For each event, the methods of the plugins that listen to it."""

    on_send: Sequence[Callable[..., None]]
    on_response: Sequence[Callable[..., None]]
    on_first_token: Sequence[Callable[..., None]]
    on_finish: Sequence[Callable[..., None]]
    on_metrics: Sequence[Callable[..., None]]
    on_endpoint_reset: Sequence[Callable[..., None]]


class Rescuer(Protocol):
    """A flight, as those who may take it off its server see it."""

    def rescue(self, leg: Leg, now: float, last_resort: bool) -> None: ...

    def give_way(self, now: float) -> bool: ...


class Leg:
    """One request's stay on one server."""

    __slots__ = (
        "_hooks",
        "cycle",
        "endpoint",
        "estimated_tokens",
        "events_heard",
        "fault",
        "finished_at",
        "first_token_at",
        "flight",
        "heard_at",
        "on_trial",
        "outcome",
        "paused",
        "profile",
        "progress",
        "read_interval",
        "remote",
        "sent_at",
        "stage",
        "traceparent",
        "usage",
    )

    _hooks: Hooks

    def __init__(
        self, cycle: Cycle, profile: str, endpoint: Endpoint, stage: str = "decode"
    ) -> None:
        self.cycle = cycle
        # "encode", "prefill" or "decode". A decode leg prefills too, unless `cycle.prefill` is set.
        self.stage = stage
        self.profile = profile
        self.endpoint = endpoint
        # When it was reserved. A later stage leaves only after the ones before.
        self.sent_at = cycle.now
        self.first_token_at: float | None = None
        self.finished_at: float | None = None
        self.outcome: Outcome | None = None
        self.usage = NO_USAGE
        # Its output, if a plugin could work that out from the size of the server's events.
        self.estimated_tokens = 0
        # Another worker or replica placed it. Its request has no prompt and no headers.
        self.remote = False
        # Read when needed rather than reported, so that a token costs the ledger nothing.
        self.progress: Progress = _NO_PROGRESS
        # How the server failed it, if it did.
        self.fault: Fault | None = None
        # Its server is returning to service, and this is one of the requests that try it.
        self.on_trial = endpoint.health.trials_left > 0
        # Its client is not reading, so its silence is not the server's.
        self.paused = False
        # Seconds between the reads of its stream, if the router lets tokens gather.
        self.read_interval = 0.0
        # For the watch for hung servers: when it last moved, how far, and whom to tell.
        self.heard_at, self.events_heard = cycle.now, 0
        self.flight: Rescuer | None = None
        # The header that names its span, if the router sends spans.
        self.traceparent = ""

    @property
    def output_tokens(self) -> int:
        """The best count that there is."""
        return self.usage.output_tokens or self.estimated_tokens or self.progress.events

    @property
    def is_blind(self) -> bool:
        """Whether its server may run it on another rank than `endpoint`."""
        return self.endpoint in self.cycle.blind_ranks

    @property
    def rank_index(self) -> int | None:
        """What to ask its server for, if there is a choice."""
        return None if self.is_blind else self.endpoint.rank_index

    @property
    def prefills(self) -> bool:
        """Whether this is the leg that computes the prompt."""
        return self.stage == ("prefill" if self.cycle.prefill else "decode")


_NO_PROGRESS = _NoProgress()
