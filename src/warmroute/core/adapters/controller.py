"""Serves a catalog of LoRA adapters: loads them where they are needed, and unloads the rest.

It does no I/O. Whoever runs it, a live router or the simulator, does this:

    dispatcher.adapters = adapters = Controller(dispatcher.fleet, dispatcher.admission, send)
    adapters.set_catalog(entries, now)     the whole catalog, at the start and after each change
    adapters.tick(now)                     every `health.TICK_SECONDS`
    adapters.finished(command, result, now, error)      once for each command given to `send`

`send(command)` starts a load or unload of `command.engine_name`, from `command.path`, on
`command.endpoint`. Each server gets one command at a time. Every worker and replica runs a
controller of its own. `status` and `counters` are plain data, and `fleet.models()` lists the
catalog's names and hides the engine-side ones.

A lifecycle does the rest. It binds its request to one version, which sets `request.model` to the
engine-side name, `request.catalog_name` to the catalog's, and `request.client_model` to what the
client wrote. The version can change until the first leg is sent, so a front end puts
`request.model` into the body when it is told to send. While it waits for a load, its legs are in
the ledger but none is sent. That can follow a retry or a cut stream, whose `send` then comes late.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from warmroute.core.adapters import placement, report
from warmroute.core.adapters.catalog import MAX_RETIRED, Adapter, Catalog, Entry, Version
from warmroute.core.adapters.copies import COMMAND_TIMEOUT_SECONDS, Copies
from warmroute.core.adapters.servers import Action, Command, Result, Server
from warmroute.core.adapters.status import AdapterStatus, Counters
from warmroute.core.admission.admission import MAX_HELD, Admission
from warmroute.core.api.hold import ADAPTER_LOAD, Hold
from warmroute.core.api.records import Endpoint
from warmroute.core.api.request import Refusal, Request, model_not_found
from warmroute.core.fleet.fleet import Fleet
from warmroute.core.fleet.models import unversioned_name

# Each server starts at most one load ahead of need in this time.
PLAN_SECONDS = 1.0
# Demand is taken up at once, and forgotten over about this long.
DEMAND_SECONDS = 10.0
# A request that could use a copy elsewhere waits only this long for a nearer one.
SPREAD_WAIT_SECONDS = 2.0
# Paths are remembered so that the user can see that they are safe to delete.
MAX_OLD_VERSIONS = 8


class Controller:
    def __init__(self, fleet: Fleet, admission: Admission, send: Callable[[Command], None]) -> None:
        self.counters = Counters()
        self._fleet, self._admission = fleet, admission
        self._catalog = Catalog()
        self._copies = Copies(fleet, self._catalog, self.counters, send)
        self._in_demand: dict[Version, None] = {}
        self._ticked_at = self._planned_at = -math.inf
        self._publish()

    # For whoever runs it

    def set_catalog(self, entries: Iterable[Entry], now: float) -> None:
        """An adapter that is left out is retired, and a changed path or fingerprint updates it."""
        self._follow_fleet(now)
        self._catalog.replace(entries, now)
        self._copies.find_new_versions(now)
        self._publish()

    def finished(self, command: Command, result: Result, now: float, error: str = "") -> None:
        """`error` is the engine's own explanation. It may be called from within `send`."""
        self._follow_fleet(now)
        self._copies.finished(command, result, now, error)

    def tick(self, now: float) -> None:
        self._follow_fleet(now)
        self._copies.give_up_stuck(now)
        self._measure_demand(now)
        if now - self._planned_at >= PLAN_SECONDS:
            self._planned_at = now
            self._plan(now)

    def has(self, endpoint: Endpoint, request: Request) -> bool:
        """Whether the server can take the request with no load, as a gateway's fallback must."""
        return not request.catalog_name or endpoint.first_rank in self._version_of(request).copies

    def guessed_base(self, entry: Entry) -> str:
        """Its base model, if that is taken only because the fleet has no other."""
        return self._copies.guessed_base(entry)

    def status(self, now: float) -> list[AdapterStatus]:
        self._follow_fleet(now)
        return report.describe(self._catalog, self._copies, now)

    def troubles(self) -> dict[str, str]:
        """Each adapter's `last_error`, if it has one. Far cheaper than `status`."""
        latest = ((name, each.latest) for name, each in self._catalog.adapters.items())
        found = {name: report.trouble(each, self._copies) for name, each in latest if each}
        return {name: trouble for name, trouble in found.items() if trouble}

    # For flights

    def entry_of(self, engine_name: str) -> Entry | None:
        """None for a version that this router's catalog never had."""
        version = self._catalog.versions.get(engine_name)
        return version.entry if version and not version.adopted else None

    def bind(self, request: Request, now: float) -> None:
        """Ties a request for a catalog adapter to the version now served, until `release`.

        Call it again to move a request that no server has seen to a newer one. Raises Refusal.
        """
        self._follow_fleet(now)
        for name in request.adapter_field_names:
            self._refuse_version(name)
        adapter = self._look_up(request.catalog_name or request.model)
        if adapter is None:
            return
        adapter.promote(now)
        version = adapter.serving
        if version is None:
            raise model_not_found(adapter.name)
        if not request.catalog_name:
            if request.model != adapter.name:
                self._refuse_other_base(request.model, version)
            adapter.requests += 1
        elif request.model == version.engine_name:
            return
        self.release(request)
        version.open_requests += 1
        request.catalog_name = adapter.name
        request.client_model = request.client_model or request.model
        request.model = request.adapter = version.engine_name
        request.base_model = self._copies.base_of(version)
        request.derived.clear()  # Prefix hashes start from the model's name.

    def release(self, request: Request) -> None:
        if request.catalog_name:
            self._version_of(request).open_requests -= 1

    def eligible(self, request: Request, healthy: Sequence[Endpoint], now: float) -> list[Endpoint]:
        """Those that have the request's version or may load it, never empty. Raises Refusal."""
        self._follow_fleet(now)
        version, servers = self._version_of(request), self._copies.servers
        base, can_wait = self._copies.base_of(version), self._admission.has_room(request)
        found = [
            endpoint
            for endpoint in healthy
            if endpoint.first_rank in version.copies
            or (can_wait and _may_load(servers[endpoint.first_rank], version, base, now))
        ]
        if version.entry.trained_on:
            found = [e for e in found if not servers[e.first_rank].contradicts(version.entry)]
        if not found:
            raise self._unavailable(version, can_wait)
        return found

    def offer(
        self,
        request: Request,
        eligible: Sequence[Endpoint],
        may_spread: bool,
        has_dropped: placement.HasDropped,
    ) -> list[Endpoint]:
        """Those among which the policy should pick, if its filters allow."""
        version, servers = self._version_of(request), self._copies.servers
        ranks: dict[Server, list[Endpoint]] = {}
        for endpoint in eligible:
            ranks.setdefault(servers[endpoint.first_rank], []).append(endpoint)
        return [
            endpoint
            for group in placement.by_role(ranks)
            for server in placement.offer(version, group, may_spread, has_dropped)
            for endpoint in ranks[server]
        ]

    def wait_for(self, request: Request, picks: Sequence[Endpoint], now: float) -> Hold | None:
        """None if the request can leave for all its picks. If not, a load's end wakes the hold."""
        version, copies = self._version_of(request), self._copies
        picks = [endpoint.first_rank for endpoint in picks]
        missing = [endpoint for endpoint in picks if endpoint not in version.copies]
        if not missing:
            version.needed_at = now
            version.copies.update(dict.fromkeys(picks, now))
            servers = (copies.servers[endpoint] for endpoint in picks)
            self.counters.slot_waits += any(placement.lacks_slot(s, version) for s in servers)
            return None
        seconds = SPREAD_WAIT_SECONDS if version.copies else COMMAND_TIMEOUT_SECONDS
        hold = Hold(now + seconds, ADAPTER_LOAD)
        self.counters.load_waits += 1
        # The loads run side by side. If the first ends early, the request comes back for the rest.
        commands = [copies.load(version, endpoint, now) for endpoint in missing]
        waiters = commands[0].waiters
        if len(waiters) % MAX_HELD == 0:  # Clears out those that have stopped waiting.
            waiters[:] = [each for each in waiters if each.waiting]
        waiters.append(hold)
        for endpoint in missing:
            copies.run_next(copies.servers[endpoint], now)
        return hold

    def missing(self, request: Request, endpoint: Endpoint, now: float) -> None:
        """The server did not know the request's version: it has restarted, or a peer unloaded."""
        self._copies.missing(self._version_of(request), endpoint, now)

    # Names

    def _version_of(self, request: Request) -> Version:
        return self._catalog.versions[request.model]

    def _refuse_version(self, name: str) -> None:
        """A version's own name is not for clients: it could be unloaded under their request."""
        if unversioned_name(name) and name not in self._catalog.adapters:
            raise model_not_found(name.encode("utf-8", "replace").decode())

    def _refuse_other_base(self, model: str, version: Version) -> None:
        """For base:adapter. Names that the same servers list are one model."""
        named, own = model.partition(":")[0], self._copies.base_of(version)
        group_of = self._fleet.pools.of
        if own and group_of(Request(base_model=named)) is not group_of(Request(base_model=own)):
            raise model_not_found(model)

    def _look_up(self, model: str) -> Adapter | None:
        self._refuse_version(model)
        adapters = self._catalog.adapters
        base, _, name = model.partition(":")  # As SGLang's clients write it.
        adapter = adapters.get(model) or (
            adapters.get(name) if base in self._copies.bases else None
        )
        if adapter is None or self._copies.is_base_model(model):
            return None
        # Once ours is retired, an adapter that someone else loaded under that name shows again.
        is_anothers = not adapter.serving and self._fleet.servers_list(adapter.name)
        return None if is_anothers else adapter

    def _follow_fleet(self, now: float) -> None:
        if self._copies.follow_fleet(now):
            self._publish()

    def _publish(self) -> None:
        catalog = self._catalog
        names = {
            name: self._copies.base_of(adapter.latest)
            for name, adapter in catalog.adapters.items()
            if adapter.latest and not self._copies.is_base_model(name)
        }
        self._fleet.set_catalog(
            names, {n: self._copies.base_of(v) for n, v in catalog.versions.items()}
        )

    # Placement

    def _measure_demand(self, now: float) -> None:
        """From the ledger's open legs, because those include the requests of peers."""
        versions, seen = self._catalog.versions, Counter[Version]()
        for endpoint in self._fleet.known:
            for leg in endpoint.legs:
                if version := versions.get(leg.cycle.request.adapter):
                    seen[version] += leg.stage == "decode"
                    version.needed_at = now
                    if endpoint.first_rank in version.copies:
                        version.copies[endpoint.first_rank] = now
        kept, self._ticked_at = math.exp((self._ticked_at - now) / DEMAND_SECONDS), now
        self._in_demand.update(dict.fromkeys(seen))
        for version in list(self._in_demand):
            version.in_flight = seen[version]
            version.demand = max(version.in_flight, version.demand * kept)
            if version.demand < 1:
                version.demand = 0.0
                del self._in_demand[version]

    def _plan(self, now: float) -> None:
        servers = list(self._copies.servers.values())
        healthy = [server for server in servers if server.endpoint.server.healthy]
        per_copy = placement.requests_a_copy(healthy)
        groups: dict[str, list[list[Server]]] = {}
        for server in servers:
            server.unloads.clear()
        for adapter in self._catalog.adapters.values():
            adapter.promote(now)
            for version in adapter.versions.values():
                if not adapter.is_current(version):
                    if not adapter.is_updating:
                        self._unload_old(version, now)
                    continue
                wanted = placement.copies_wanted(version, per_copy)
                wanted = wanted if version is adapter.serving else 1
                oldest = min(version.copies.values(), default=now)
                if not wanted and now - oldest < placement.SPARE_IDLE_SECONDS:
                    continue
                if (base := self._copies.base_of(version)) not in groups:
                    groups[base] = list(placement.by_role(s for s in healthy if s.serves(base)))
                for group in groups[base]:
                    self._keep_copies(version, group, wanted, now)
        self._forget_old(now)
        for server in servers:
            self._copies.run_next(server, now)

    def _keep_copies(self, version: Version, group: list[Server], wanted: int, now: float) -> None:
        home = placement.next_home(version, group, wanted, now) if wanted else None
        if home and not home.loads:
            self._copies.load(version, home.endpoint, now)
        # One that cannot be loaded again keeps its copies for as long as it serves.
        if version.is_loadable:
            for server in placement.spare_copies(version, group, wanted, now):
                _unload(server, version, now)

    def _unload_old(self, version: Version, now: float) -> None:
        """Not one copy goes while a request is open, since a cut stream may need any of them."""
        if version.copies and version.is_done_with(now):
            for endpoint in version.copies:
                _unload(self._copies.servers[endpoint], version, now)

    def _forget_old(self, now: float) -> None:
        adapters = self._catalog.adapters.values()
        retired = [adapter for adapter in adapters if not adapter.latest]
        surplus = [(a, v) for a in retired[:-MAX_RETIRED] for v in a.versions.values()]
        for adapter in [a for a in adapters if len(a.versions) > MAX_OLD_VERSIONS]:
            old = [v for v in adapter.versions.values() if not adapter.is_current(v)]
            surplus += [(adapter, version) for version in old[:-MAX_OLD_VERSIONS]]
        for adapter, version in dict.fromkeys(surplus):
            if self._copies.is_gone(version, now):
                self._catalog.forget(adapter, version)

    # What users are told

    def _unavailable(self, version: Version, can_wait: bool) -> Refusal:
        name = version.entry.name
        if self._admission.timers.closed:
            return Refusal(503, "shutting_down", "The router is shutting down.")
        if not can_wait:
            message = f'The adapter "{name}" is not loaded, and the queue of the router is full.'
            return Refusal(429, "saturated", message, "rejected-saturated")
        # An engine's error quotes what we sent it, which is not for clients.
        why = report.trouble(version, self._copies).replace(version.engine_name, name)
        why = why.replace(version.entry.path, "its folder") if version.entry.path else why
        why = why or "no healthy server can take it"
        return Refusal(503, "adapter_unavailable", f'The adapter "{name}" cannot be loaded: {why}')


def _may_load(server: Server, version: Version, base: str, now: float) -> bool:
    is_able = now >= server.resting_until and server.serves(base)
    return is_able and version.may_load_on(server.endpoint, now)


def _unload(server: Server, version: Version, now: float) -> None:
    if server.answers and now >= server.resting_until:
        server.unloads.append(Command(Action.UNLOAD, server.endpoint, version, now))
