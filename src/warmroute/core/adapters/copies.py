"""Which server has which version: runs the commands, and follows the servers' model lists."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable

from warmroute.core.adapters.bases import SeenBases, repository
from warmroute.core.adapters.catalog import Catalog, Entry, Version
from warmroute.core.adapters.servers import Action, Command, Result, Server
from warmroute.core.adapters.status import Counters
from warmroute.core.api.records import Endpoint
from warmroute.core.fleet.fleet import Fleet
from warmroute.core.fleet.models import parent_of, unversioned_name

log = logging.getLogger(__name__)

# A model list that arrives this soon after a command may have been made before it.
LIST_LAG_SECONDS = 3.0
# A guess, long enough for gigabytes from a network disk.
COMMAND_TIMEOUT_SECONDS = 120.0
# How long a server gets no commands. Its settings change only with a restart, which ends the rest.
REST_SECONDS = {Result.UNREACHABLE: 2.0, Result.UNSUPPORTED: 60.0}
MAX_ERROR_CHARACTERS = 500


class Copies:
    def __init__(
        self, fleet: Fleet, catalog: Catalog, counters: Counters, send: Callable[[Command], None]
    ) -> None:
        # By its first rank, as are a version's copies: a load reaches all ranks at once.
        self.servers: dict[Endpoint, Server] = {}
        # For each name and root of a base model in the fleet, its served name.
        self.bases: dict[str, str] = {}
        self._seen = SeenBases()
        self._fleet, self._catalog, self._counters, self._send = fleet, catalog, counters, send

    def follow_fleet(self, now: float) -> bool:
        """True if the base models have changed. Cheap while servers and their lists stay."""
        servers, endpoints, changed = self.servers, self._fleet.first_ranks, False
        for endpoint in endpoints.values():
            if (server := servers.get(endpoint)) is None:
                server = servers[endpoint] = Server(endpoint, endpoint.resets)
            if server.resets != endpoint.resets:
                self._empty(server)
                # The list at hand may be from before the restart, so wait for the next.
                server.resets, server.models = endpoint.resets, endpoint.models
                server.read_bases()
                changed = True
            elif server.models is not endpoint.models:
                self._read_list(server, now)
                changed = True
        if len(servers) > len(endpoints):
            for endpoint in [e for e in servers if endpoints.get(e.id) is not e]:
                self._empty(servers.pop(endpoint))
            changed = True
        if not changed:
            return False
        self.bases = {key: name for s in servers.values() for key, name in s.bases.items()}
        return self._seen.update(base for s in servers.values() for base in s.listed)

    def base_of(self, version: Version) -> str:
        """Empty if the entry names none, and the fleet has not had exactly one."""
        entry = version.entry
        if entry.base_model:
            return self.bases.get(entry.base_model, entry.base_model)
        trained_on = entry.trained_on
        return self._seen.matching(trained_on) or self.guessed_base(entry) or trained_on

    def guessed_base(self, entry: Entry) -> str:
        """The only base model, for an adapter of which nothing tells whether it is for that one."""
        name = entry.trained_on
        is_told = entry.base_model or repository(name) or self._seen.matching(name)
        return "" if is_told else self._seen.only

    def is_base_model(self, name: str) -> bool:
        return name in self.bases and self._fleet.servers_list(name)

    def is_gone(self, version: Version, now: float) -> bool:
        """Whether an old version is on no server, and on its way to none."""
        if version.copies or version.loading or not version.is_done_with(now):
            return False
        return not any(s.running and s.running.version is version for s in self.servers.values())

    def find_new_versions(self, now: float) -> None:
        """After a change of the catalog: a peer or an earlier run may have loaded them."""
        for server in self.servers.values():
            self._gain_listed(server, now)

    def load(self, version: Version, endpoint: Endpoint, now: float) -> Command:
        """Queues it, unless it is queued already. `run_next` sends it."""
        loads = self.servers[endpoint].loads
        if version not in loads:
            loads[version] = Command(Action.LOAD, endpoint, version, now)
            version.loading[endpoint] = None
        return loads[version]

    def run_next(self, server: Server, now: float) -> None:
        while not server.running and (command := self._take_next(server, now)):
            server.running, command.at = command, now
            if command.action is Action.LOAD:
                self._fleet.health.began_load(server.endpoint, now)
            self._send(command)

    def finished(self, command: Command, result: Result, now: float, error: str) -> None:
        server, version = self.servers.get(command.endpoint), command.version
        if server is None or server.running is not command:
            return  # It was given up. If it took effect, the server's next list will say so.
        server.running = None
        is_load = command.action is Action.LOAD
        has_read = is_load and result in (Result.DONE, Result.BAD_ADAPTER)
        self._fleet.health.ended_load(server.endpoint, now if has_read else -math.inf)
        error = error[:MAX_ERROR_CHARACTERS] or result.value.replace("_", " ")
        (self._counters.loads if is_load else self._counters.unloads)[result.value] += 1
        if is_load:
            self._end_load(server, command)
        if result is Result.DONE:
            server.learned_at[version], server.trouble = now, ""
            if is_load:
                self._counters.load_seconds += now - command.at
                self._gain(server, version, now)
        elif is_load and result is Result.BAD_ADAPTER:
            log.warning("%s cannot load %r: %r", server.endpoint.name, command.name, error)
            version.failed(server.endpoint, error, now)
        else:
            if not is_load:
                server.gained(version, now)
            self._rest(server, result, error, now)
        self.run_next(server, now)

    def missing(self, version: Version, endpoint: Endpoint, now: float) -> None:
        if server := self.servers.get(endpoint.first_rank):
            server.lost(version)
            server.learned_at[version] = now

    def give_up_stuck(self, now: float) -> None:
        for server in self.servers.values():
            if (command := server.running) and now - command.at >= COMMAND_TIMEOUT_SECONDS:
                self.finished(command, Result.UNREACHABLE, now, "it did not answer in time")
            elif command and not server.answers:
                self.finished(command, Result.UNREACHABLE, now, "it went down")
            if server.learned_at:
                recent = server.learned_at.items()
                server.learned_at = {v: at for v, at in recent if now - at < LIST_LAG_SECONDS}

    def _take_next(self, server: Server, now: float) -> Command | None:
        for command in list(server.loads.values()):
            version, adapter = command.version, self._catalog.adapters[command.name]
            is_needed = version.open_requests or adapter.is_current(version)
            is_missing = version not in server.versions
            is_allowed = not server.contradicts(version.entry)
            if (
                is_needed
                and is_missing
                and is_allowed
                and version.may_load_on(server.endpoint, now)
            ):
                return command
            self._end_load(server, command)
        while server.unloads:
            command = server.unloads.popleft()
            if self._is_still_unused(command, now):
                server.lost(command.version)
                return command
        return None

    def _is_still_unused(self, unload: Command, now: float) -> bool:
        version, endpoint = unload.version, unload.endpoint
        if version.copies.get(endpoint, math.inf) >= unload.at:
            return False
        legs = (leg for rank in endpoint.server.endpoints for leg in rank.legs)
        if any(leg.cycle.request.adapter == version.engine_name for leg in legs):
            return False
        return self._catalog.adapters[unload.name].is_current(version) or version.is_done_with(now)

    def _end_load(self, server: Server, command: Command) -> None:
        del server.loads[command.version], command.version.loading[server.endpoint]
        for hold in command.waiters:
            hold.wake()

    def _drop_commands(self, server: Server) -> None:
        server.running = None
        self._fleet.health.ended_load(server.endpoint)
        server.unloads.clear()
        for command in list(server.loads.values()):
            self._end_load(server, command)

    def _rest(self, server: Server, result: Result, error: str, now: float) -> None:
        if error != server.trouble:
            log.warning("%s takes no adapter commands: %r", server.endpoint.name, error)
        seconds = REST_SECONDS.get(result, REST_SECONDS[Result.UNREACHABLE])
        server.resting_until, server.trouble = now + seconds, error
        self._drop_commands(server)

    def _empty(self, server: Server) -> None:
        self._drop_commands(server)
        for version in list(server.versions):
            server.lost(version)
        for version in self._catalog.versions.values():
            version.failed_on.pop(server.endpoint, None)
        server.learned_at.clear()
        server.resting_until, server.trouble = -math.inf, ""

    def _gain(self, server: Server, version: Version, now: float) -> None:
        server.gained(version, now)
        self._catalog.adapters[version.entry.name].promote(now)

    def _read_list(self, server: Server, now: float) -> None:
        server.models = models = server.endpoint.models
        if models is None:
            return
        server.read_bases()
        for version in [v for v in server.versions if v.engine_name not in models]:
            if not _knows_better(server, version, now):
                server.lost(version)
        self._gain_listed(server, now)

    def _gain_listed(self, server: Server, now: float) -> None:
        catalog = self._catalog
        for name, entry in (server.models or {}).items():
            version = catalog.versions.get(name)
            if version is None and (adapter := catalog.adapters.get(unversioned_name(name))):
                path, base = str(entry.get("root") or ""), parent_of(entry)
                version = catalog.adopt(Entry(adapter.name, path, base or None), name, now)
            if version and version not in server.versions:  # noqa: SIM102
                if not _knows_better(server, version, now):
                    self._gain(server, version, now)


def _knows_better(server: Server, version: Version, now: float) -> bool:
    """Whether what we have seen ourselves outranks the server's list."""
    if server.running and server.running.version is version:
        return True
    return now - server.learned_at.get(version, -math.inf) < LIST_LAG_SECONDS
