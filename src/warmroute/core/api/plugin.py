"""The kinds of plugin. Every method decides at once: no I/O, no clock, no global randomness."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, Protocol, Self, TypeVar

from warmroute.core.api.parameters import Parameters
from warmroute.core.api.records import Cycle, Endpoint, Leg
from warmroute.core.api.request import Request

P = TypeVar("P", bound="Plugin")
T = TypeVar("T")

TYPES: dict[str, type[Plugin]] = {}


@dataclass(frozen=True)
class PluginMetric:
    """One metric for the /metrics page. The router adds the label `plugin_name`."""

    name: str
    kind: Literal["counter", "gauge"]
    meaning: str
    # Each key has one value for each of `labels`, so it is () if there are none.
    values: Mapping[tuple[str, ...], float]
    labels: Sequence[str] = ()
    # If so, every worker reports it, under a `worker` label. Otherwise the first speaks for all.
    differs_by_worker: bool = True


class Wiring(Protocol):
    """What a plugin may ask of the config that it was declared in."""

    @property
    def profiles(self) -> Sequence[str]: ...

    @property
    def plugins(self) -> Mapping[str, Plugin]:
        """Plugins by name. It is complete only once every `setup` has run."""

    def plugin(self, kind: type[P], name: str = "") -> P:
        """The plugin of that name, by default `kind.type`.

        A producer that is asked for by its type's name is added if it was not declared.
        """

    def warn(self, message: str) -> None: ...


class Plugin:
    """Subclass with `type="name-in-yaml"`. Hooks run for every declared plugin that has them."""

    type: ClassVar[str] = ""
    kind: ClassVar[str] = "hook"
    # Set it if the plugin reads load from `Endpoint.metrics`: servers are then scraped often.
    reads_metrics: ClassVar[bool] = False
    # Set it if the plugin reads a request's latency targets.
    reads_targets: ClassVar[bool] = False
    # Set it if its hooks are also to see the legs of other workers and replicas.
    sees_peers: ClassVar[bool] = False
    # Set it too if `skim` and `follow` can stand in for those hooks, which costs less.
    skims_peers: ClassVar[bool] = False

    class Params(Parameters):
        pass

    params: Any

    def __init_subclass__(cls, type: str = "", **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not type:
            return
        if (taken := TYPES.get(type)) and taken.__module__ != cls.__module__:
            raise TypeError(f'plugin type "{type}" is already defined in {taken.__module__}')
        cls.type = type
        TYPES[type] = cls

    def __init__(self, name: str, params: Parameters) -> None:
        self.name = name
        self.params = params

    def setup(self, wiring: Wiring) -> None:
        """Find other plugins and make state. Raise ValueError to refuse the config."""

    def inherit(self, old: Self) -> None:
        """On a reload, after `setup`, with the plugin of the same name and type.

        Share its state without changing it: the new config may yet be refused, and open legs
        still end in the old plugin's hooks.
        """

    def on_arrival(self, request: Request) -> None:
        """Before flow control. The request's `tenant` and `priority` can still be changed."""

    def on_admit(self, cycle: Cycle) -> None:
        """Before a request's first placement. Raise `Refusal` to turn it away."""

    def on_picked(self, cycle: Cycle) -> None:
        """All profiles have run. The plan in `cycle` can still be changed."""

    def on_send(self, leg: Leg) -> None:
        """The pick is reserved and about to be sent."""

    def on_response(self, leg: Leg, headers: dict[str, str]) -> None:
        """The reply is about to be relayed. Entries added to `headers` go to the client."""

    def on_first_token(self, leg: Leg) -> None:
        """A streamed reply has produced text."""

    def on_finish(self, leg: Leg) -> None:
        """Called exactly once for each `on_send`; `leg.outcome` says how it ended."""

    def on_metrics(self, endpoint: Endpoint) -> None:
        """`endpoint.metrics` has just been scraped."""

    def on_endpoint_reset(self, endpoint: Endpoint) -> None:
        """The server left or restarted, so nothing is warm there any more."""

    def share(self, leg: Leg) -> object:
        """Plain data for its peers' `adopt`, after `on_send`. Never a prompt's text."""
        return None

    def adopt(self, leg: Leg, data: Any) -> None:
        """Before `on_send` of a remote leg, with what the same plugin shared there."""

    def follow(self, leg: Leg, data: Any) -> None:
        """In place of `adopt` and `on_send`, for most plain requests of a busy peer.

        A plain one is not split and has no adapter. No producer can be asked about its prompt.
        """

    def skim(self, endpoint: Endpoint, data: Any) -> None:
        """In place of `adopt` and all hooks, for a plain request that has been answered already."""

    def snapshot(self, endpoint: Endpoint) -> object:
        """Plain data about what is warm there, for a new peer's `restore`."""
        return None

    def restore(self, endpoint: Endpoint, data: Any) -> None:
        pass

    def metrics(self, endpoints: Sequence[Endpoint]) -> Iterable[PluginMetric]:
        """What to add to /metrics. `endpoints` are all the servers, healthy or not."""
        return ()

    def describe(self, endpoint: Endpoint) -> Mapping[str, object]:
        """Facts about a server for /debug/endpoints, fit for JSON.

        A mapping under "adapters", from each loaded adapter to its requests in flight, also
        replaces the list that was scraped.
        """
        return {}


class Producer(Plugin, Generic[T]):
    """Works out something that several plugins need: at most once a cycle, and only if asked."""

    kind = "producer"
    # Set it if `cached_tokens` knows the caches, rather than estimating them.
    precise: ClassVar[bool] = False

    def produce(self, cycle: Cycle) -> T:
        raise NotImplementedError

    def of(self, cycle: Cycle) -> T:
        data: dict[object, T] = cycle.data
        if self not in data:
            data[self] = self.produce(cycle)
        return data[self]

    def cached_tokens(self, cycle: Cycle) -> Mapping[Endpoint, int] | None:
        """For the decision record, if this is a prefix index: the prompt tokens on each server."""
        return None


class Screener(Plugin):
    kind = "screener"

    def screen(self, cycle: Cycle) -> Sequence[Endpoint]:
        """The candidates for all of the cycle's profiles. Raise `Refusal` rather than give none."""
        raise NotImplementedError


class Filter(Plugin):
    kind = "filter"

    def filter(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """Those that may serve the request. `endpoints` is not empty and must not be changed."""
        raise NotImplementedError


class Scorer(Plugin):
    kind = "scorer"

    def score(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> list[float]:
        """One score for each endpoint, from 0 (worst) to 1 (best); others are clamped."""
        raise NotImplementedError


class Picker(Plugin):
    kind = "picker"

    def pick(
        self, cycle: Cycle, endpoints: Sequence[Endpoint], totals: Sequence[float]
    ) -> Sequence[Endpoint]:
        """The endpoint to use, then any to fall back on."""
        raise NotImplementedError

    def explain(self, cycle: Cycle) -> Mapping[str, Mapping[str, object]]:
        """For the decision record: by endpoint name, what besides the totals decided."""
        return {}

    def has_dropped(self, endpoint: Endpoint, adapter: str) -> bool:
        """Whether the server ran the adapter, but would now have to read it from disk again.

        If every server with a copy has, a catalog offers the others too: a load costs no more.
        """
        return False


class ProfileHandler(Plugin):
    kind = "handler"

    def next_profiles(self, cycle: Cycle) -> Sequence[str]:
        """The profiles to run in this round, given `cycle.results`; none to end the cycle."""
        raise NotImplementedError

    def primary(self, cycle: Cycle) -> str:
        """The profile whose pick answers the client."""
        raise NotImplementedError
