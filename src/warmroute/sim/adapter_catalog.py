"""Simulated servers that start with no adapters, and the router's real controller to load them."""

from collections.abc import Iterable
from functools import partial

from warmroute.core import Endpoint
from warmroute.core.adapters import Action, Command, Controller, Entry, Result
from warmroute.sim.faults import Kind
from warmroute.sim.world import BASE_MODEL, World

# How often the router reads each server's list of models.
LIST_SECONDS = 1.0


class AdapterCatalog:
    def __init__(self, world: World, names: Iterable[str]) -> None:
        self._world, dispatcher = world, world.dispatcher
        # Servers whose list has changed since the router read it.
        self._changed: dict[Endpoint, None] = {}
        self._listed_at = 0.0
        self._registered = {e.first_rank: dict[str, str]() for e in world.engines}
        world.registered = self._registered
        for endpoint in world.engines:
            endpoint.models = {BASE_MODEL: {}}
        self.controller = Controller(dispatcher.fleet, dispatcher.admission, self._send)
        dispatcher.adapters = self.controller
        self.controller.set_catalog([Entry(name, f"/adapters/{name}") for name in names], world.now)

    def tick(self) -> None:
        world = self._world
        if world.now >= self._listed_at + LIST_SECONDS:
            self._listed_at = world.now
            for endpoint in [e for e in self._changed if not self._is_dead(e)]:
                del self._changed[endpoint]
                paths = self._registered[endpoint].items()
                adapters = {name: {"parent": BASE_MODEL, "root": path} for name, path in paths}
                for rank in endpoint.server.endpoints:
                    world.dispatcher.fleet.set_models(rank, {BASE_MODEL: {}, **adapters})
        self.controller.tick(world.now)

    def died(self, endpoint: Endpoint) -> None:
        self._registered[endpoint.first_rank].clear()
        self._changed[endpoint.first_rank] = None

    def _send(self, command: Command) -> None:
        latency = self._world.engines[command.endpoint].spec.latency_seconds
        self._world.later(latency, partial(self._begin, command))

    def _begin(self, command: Command) -> None:
        world, endpoint, name = self._world, command.endpoint, command.engine_name
        is_new = command.action is Action.LOAD and name not in self._registered[endpoint]
        if is_new and not self._is_dead(endpoint):
            answer = partial(self._end, command)
            engine = world.engines[endpoint]
            engine.register_adapter(name, world.now, lambda seconds: world.later(seconds, answer))
            for other in endpoint.server.endpoints[1:]:  # They all stop to load it.
                world.engines[other].register_adapter(name, world.now, lambda _: None)
        else:
            self._end(command)

    def _end(self, command: Command) -> None:
        endpoint, now = command.endpoint, self._world.now
        if self._is_dead(endpoint):
            self.controller.finished(command, Result.UNREACHABLE, now)
            return
        if command.action is Action.LOAD:
            self._registered[endpoint][command.engine_name] = command.path
        else:
            self._registered[endpoint].pop(command.engine_name, None)
        self._changed[endpoint] = None
        self.controller.finished(command, Result.DONE, now)

    def _is_dead(self, endpoint: Endpoint) -> bool:
        return endpoint.health.removed or self._world.has(endpoint, Kind.DEATH)
