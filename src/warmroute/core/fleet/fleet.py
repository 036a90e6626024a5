"""Which servers exist, and which may serve a model. `health.py` says which are in service."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from warmroute.core.api.health_state import State
from warmroute.core.api.records import Endpoint, Metrics
from warmroute.core.api.request import Refusal, Request, model_unavailable
from warmroute.core.fleet.context_limits import ContextLimits, listed_limits
from warmroute.core.fleet.health import Health
from warmroute.core.fleet.ledger import Ledger
from warmroute.core.fleet.models import ModelNames, unversioned_name
from warmroute.core.fleet.pools import ModelPools

log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.endpoints: dict[str, Endpoint] = {}
        # Of those, one for each server.
        self.first_ranks: dict[str, Endpoint] = {}
        self.healthy: list[Endpoint] = []
        # Only names that some server lists get an entry, so clients cannot grow this.
        self._serving: dict[str, list[Endpoint]] = {}
        self._listed: set[str] = set()
        self._names = ModelNames()
        # Whether the list of some healthy server has not been read.
        self.has_unread_lists = False
        # `wire.weights.honours`, where requests go to real engines.
        self.honours: Callable[[Endpoint, Request, bool], bool] | None = None
        # `wire.ranks.can_choose`, likewise.
        self.can_choose_rank: Callable[[Endpoint, str], bool] = lambda endpoint, route: True
        # By route, of which there are few.
        self._blind_ranks: dict[str | None, frozenset[Endpoint]] = {}
        self.context_limits = ContextLimits()
        # The base model of each adapter in the catalog. None without a catalog.
        self._catalog: Mapping[str, str] | None = None
        self._leaving: list[Endpoint] = []
        self.pools = ModelPools()
        self.health = Health(self.endpoints, self._reindex)

    def add(self, endpoint: Endpoint) -> None:
        if endpoint.id in self.endpoints:
            self.remove(self.endpoints[endpoint.id])
        self.endpoints[endpoint.id] = endpoint
        self.health.added(endpoint)
        self._names.read_list(endpoint)
        self._relist()

    def remove(self, endpoint: Endpoint) -> None:
        """Its open legs run to their end and are released on the departed object."""
        del self.endpoints[endpoint.id]
        self._leaving = [*self.leaving, endpoint]
        self.health.removed(endpoint)
        self.ledger.endpoint_reset(endpoint)
        self._names.note_leaving(endpoint, endpoint.models or ())
        self._relist()

    def resolve(self, request: Request) -> None:
        """Sets the request's `base_model` and `adapter`."""
        names, model = self._names, request.model
        request.base_model, request.adapter = names.meanings.get(model) or names.guess(model)

    def join_adapter_field(self, request: Request) -> None:
        """Makes `model` say it all. As in SGLang, an adapter after a colon there comes first."""
        self.resolve(request)
        if request.adapter and request.adapter != request.model:
            request.adapter_field = ""
        elif not request.model and request.adapter_field in self._names.catalog:
            request.model = request.adapter_field
        else:
            request.model = f"{request.base_model or request.model}:{request.adapter_field}"

    def candidates(self, model: str) -> Sequence[Endpoint]:
        """The healthy servers for a model, never empty."""
        if found := self._serving.get(model):
            return found
        if not self.healthy:
            raise Refusal(
                503, "no_endpoints", "No model server is healthy.", "rejected-no-endpoints"
            )
        if meaning := self._names.catalog.get(model):  # Any server of its base model can load it.
            base = meaning[0]
            is_served = base in self._listed and base not in self._names.catalog
            return self.candidates(base) if is_served else self.healthy
        # SGLang selects an adapter as base:adapter but lists the two apart.
        base, adapter = self._names.split(model)
        name = model if model in self._listed else adapter if adapter in self._listed else base
        if lost := self._lost_base(model):
            name = lost
        elif name not in self._listed:
            return self.healthy  # It may be a new adapter, for an engine that checks names to find.
        found = [e for e in self.healthy if e.models is None or name in e.models]
        if not found and (spares := self._ejected_with(name)):
            return spares
        if not found:
            raise model_unavailable(name)
        self._serving[name] = found
        if name == adapter and self._names.is_base(base):  # Other models may have its namesake.
            return [e for e in found if base in (e.models or ())] or self.candidates(base)
        return found

    def blind_ranks(self, request: Request) -> frozenset[Endpoint]:
        """See `Cycle.blind_ranks`."""
        route = request.route if request.may_name_rank else None
        if (found := self._blind_ranks.get(route)) is None:
            found = self._blind_ranks[route] = frozenset(
                endpoint
                for endpoint in self.endpoints.values()
                if endpoint.rank_index is not None
                and (route is None or not self.can_choose_rank(endpoint, route))
            )
        return found

    def has_left(self, model: str) -> bool:
        """Whether a server listed it, and the last that did has gone."""
        return model in self._names.departed or bool(self._lost_base(model))

    @property
    def has_lists(self) -> bool:
        """Whether any server has listed a model, even one that has left since."""
        return bool(self._listed or self._names.departed)

    def _lost_base(self, model: str) -> str:
        """The base model that this name needs, if its last server has left."""
        departed = self._names.departed
        if not departed or model in self._listed:
            return ""
        base, _ = departed.get(model) or self._names.split(model)
        return base if base in departed else ""

    def lists(self, model: str) -> bool:
        """Whether a server or the catalog has this name, so that no client made it up."""
        return model in self._listed or model in self._names.catalog

    def servers_list(self, model: str) -> bool:
        return model in self._listed

    def may_serve(self, model: str) -> bool:
        """False if the servers list their models, and this is not among them."""
        return self.lists(model) or not self._listed

    def models(self) -> list[Mapping[str, Any]]:
        """The union of the healthy servers' lists, with the catalog in place of its copies."""
        union = {name: entry for e in self.healthy for name, entry in (e.models or {}).items()}
        if self._catalog is not None:
            union = {name: entry for name, entry in union.items() if not unversioned_name(name)}
            union |= {name: _model_entry(name, base) for name, base in self._catalog.items()}
        return list(union.values())

    def set_catalog(self, adapters: Mapping[str, str], versions: Mapping[str, str]) -> None:
        """Both give base models: by the names that clients use, and by those that engines use."""
        self._catalog = adapters
        self._names.catalog = {
            name: (base, name) for name, base in {**versions, **adapters}.items()
        }
        self._relist()

    def set_models(self, endpoint: Endpoint, models: Mapping[str, Mapping[str, Any]]) -> None:
        changed = endpoint.models is None or models.keys() != endpoint.models.keys()
        dropped = (endpoint.models or {}).keys() - models.keys() if changed else ()
        # An adapter that was unloaded is gone on purpose. One that went with its base model is not.
        if any(self._names.is_base(name) for name in dropped):
            self._names.note_leaving(endpoint, dropped)
        limits, endpoint.models = listed_limits(endpoint), models
        if self._names.read_list(endpoint) or changed or limits != listed_limits(endpoint):
            self._relist()

    def set_needs_key(self, endpoint: Endpoint, needs_key: bool) -> None:
        endpoint.needs_key = needs_key

    def set_labels(self, endpoint: Endpoint, labels: Mapping[str, str]) -> None:
        if labels != endpoint.labels:
            endpoint.labels = labels
            self._reindex()

    def observe(
        self, endpoint: Endpoint, metrics: Metrics, now: float, due_at: float = math.inf
    ) -> None:
        """`due_at` is when the next scrape should come."""
        old = endpoint.metrics
        if _restarted(old, metrics):
            log.info("%s restarted", endpoint.name)
            self.health.died(endpoint, now)
            self.ledger.endpoint_reset(endpoint)
        elif metrics.cache_discarded and not old.cache_discarded:
            self.ledger.endpoint_reset(endpoint)
        if metrics.engine != old.engine:
            self._blind_ranks = {}
        endpoint.metrics, endpoint.scraped_at, endpoint.scrape_due_at = metrics, now, due_at
        self.health.scraped(endpoint, old, now)
        if not self._names.meanings.keys() >= metrics.running_adapters:
            self._names.rebuild(self.endpoints.values(), self._listed)
        self.ledger.scraped(endpoint)

    def expire_metrics(self, before: float) -> None:
        """Old load figures become unknown, so that a silent server does not look idle."""
        for endpoint in self.endpoints.values():
            if endpoint.scraped_at is not None and endpoint.scraped_at < before:
                endpoint.metrics, endpoint.scraped_at = endpoint.metrics.without_load(), None

    def passed_check(self, endpoint: Endpoint, now: float) -> None:
        self.health.passed_check(endpoint, now)

    def eject(self, endpoint: Endpoint, trouble: str, cache_lost: bool = False) -> None:
        """Take it out of service until it passes a health check."""
        if cache_lost and self._has(endpoint):
            # Or its return would count as a second restart, and wipe what was learned since.
            endpoint.metrics.started_at = endpoint.metrics.work_done = None
            self.ledger.endpoint_reset(endpoint)
        self.health.failed_check(endpoint, trouble, gone=cache_lost)

    def drain(self, endpoint: Endpoint, on: bool = True) -> None:
        """Give it no new requests. Its open ones run to their end."""
        self.health.drain(endpoint, on)

    @property
    def leaving(self) -> list[Endpoint]:
        """Removed servers that still have requests."""
        self._leaving = [endpoint for endpoint in self._leaving if endpoint.legs]
        return self._leaving

    @property
    def known(self) -> list[Endpoint]:
        """The listed endpoints, and then those that are leaving."""
        return [*self.endpoints.values(), *self.leaving]

    def tick(self, now: float) -> None:
        """Call it every `health.TICK_SECONDS`."""
        self.health.tick(now, self.leaving)

    def _ejected_with(self, model: str) -> list[Endpoint]:
        """For an adapter that only ejected servers have, they are better than none."""
        ejected = (e for e in self.endpoints.values() if e.health.state is State.EJECTED)
        return [endpoint for endpoint in ejected if model in (endpoint.models or ())]

    def _has(self, endpoint: Endpoint) -> bool:
        return self.endpoints.get(endpoint.id) is endpoint

    def _relist(self) -> None:
        self.first_ranks = {key: e for key, e in self.endpoints.items() if e is e.first_rank}
        self._listed = set().union(*(e.models or () for e in self.endpoints.values()))
        self._names.rebuild(self.endpoints.values(), self._listed)
        self.context_limits.rebuild(self.endpoints.values())
        self.pools.regroup(self._names.adapters)
        self._reindex()

    def _reindex(self) -> None:
        # New lists, because decision records still point at the old ones.
        self.healthy = [e for e in self.endpoints.values() if e.healthy]
        self._serving, self._blind_ranks = {}, {}
        self.has_unread_lists = any(endpoint.models is None for endpoint in self.healthy)
        self.pools.set_healthy(self.healthy)


def _model_entry(name: str, base: str) -> dict[str, Any]:
    entry = {"id": name, "object": "model", "created": 0, "owned_by": "warmroute"}
    return {**entry, "root": name, "parent": base or None}


def _restarted(old: Metrics, new: Metrics) -> bool:
    if old.started_at is not None and new.started_at is not None:
        # Derived from boot time, so it wobbles when the host's clock is adjusted.
        return abs(new.started_at - old.started_at) > 2.0 or _fell(old, new)
    return _fell(old, new)


def _fell(old: Metrics, new: Metrics) -> bool:
    return old.work_done is not None and new.work_done is not None and new.work_done < old.work_done
