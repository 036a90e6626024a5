"""Two routers with one catalog, while anything happens to the servers, catalog and requests."""

from functools import partial
from random import Random

import pytest

from tests.core.adapters.adapter_fleet import Engine, Managed, entry
from warmroute.core.adapters import Action, Result
from warmroute.core.api.faults import Fault
from warmroute.core.sync.state_sync import StateSync
from warmroute.testing import endpoint

NAMES, SERVERS = ("sql", "chat"), "abc"
ACTIONS = ["ask", "run", "answer", "wait"] * 3 + [
    *("update", "overwrite", "spoil", "retire", "restart", "replace", "down", "up"),
    *("refuse", "cancel", "cut", "sleep"),
]


class World:
    def __init__(self):
        self.engines = {name: Engine() for name in SERVERS}
        self.engines["a"].paths["theirs"] = "/theirs"
        self.catalog = {name: entry(name, min_copies=i) for i, name in enumerate(NAMES)}
        # The fingerprint of the files at each path.
        self.disk = {each.path: each.fingerprint for each in self.catalog.values()}
        self.routers = [Managed(self.engines, self.catalog.values()) for _ in range(2)]
        self.links = [
            StateSync(str(i), r.dispatcher, lambda: 0) for i, r in enumerate(self.routers)
        ]
        self.calls, self.versions, self.updates = [], {}, 0
        for router in self.routers:
            router.check = partial(self.check_command, router)

    def step(self, action, number):
        router, name = self.routers[number % 2], NAMES[number // 2 % 2]
        server = SERVERS[number % 3]
        open_calls = [(r, c) for r, c in self.calls if not c.flight.over]
        sent = [(r, c) for r, c in open_calls if c.legs and c.legs[-1].outcome is None]
        if action == "ask":
            self.calls.append((router, call := router.ask(name)))
            assert name in self.catalog or call.refusal.status == 404
        elif action == "run" and router.pending:
            router.run_command(number % len(router.pending))
        elif action in ("wait", "sleep"):
            self.wait(1 if action == "wait" else 150)
        elif action in ("update", "overwrite", "spoil", "retire"):
            self.change_catalog(action, name)
        elif action == "cancel" and open_calls:
            open_calls[number % len(open_calls)][1].flight.cancel(router.now)
        elif action in ("answer", "cut") and sent:
            self.reply(*sent[number % len(sent)], cut=action == "cut")
        else:
            self.change_server(action, server, number)
        self.exchange()

    def exchange(self):
        for link, other in (self.links, self.links[::-1]):
            other.receive(link.take(), self.routers[0].now)

    def wait(self, seconds):
        for router in self.routers:
            router.advance(seconds)
        for router in self.routers:
            self.exchange()
            router.poll()
            router.adapters.tick(router.now)
            router.advance(0)

    def change_catalog(self, action, name):
        old, self.updates = self.catalog.pop(name, None), self.updates + 1
        if action != "retire":
            version = f"{'bad' if action == 'spoil' else 'u'}{self.updates}"
            path = old.path if old and action == "overwrite" else f"/{name}/{version}"
            self.catalog[name] = entry(name, version, path=path, min_copies=self.updates % 3)
            self.disk[path] = version
        for router in self.routers:
            router.set_catalog(*self.catalog.values())

    def change_server(self, action, name, number):
        if action in ("restart", "replace") and name != "a":
            self.engines[name].restart()
        elif action == "refuse":
            self.engines[name].result = (Result.UNSUPPORTED, Result.UNREACHABLE)[number % 2]
        for router in self.routers:
            if action == "replace":
                router.fleet.add(endpoint(name))
            elif action == "down":
                router.fleet.eject(router.server(name), "refused")
            elif action == "up":
                self.engines[name].result = Result.DONE
                router.fleet.passed_check(router.server(name), router.now)

    def reply(self, router, call, cut):
        flight, now = call.flight, router.now
        if flight.request.model not in self.engines[call.endpoint].paths:
            if flight.respond(404, now) is not None:
                flight.finish(404, now)
        elif cut:
            flight.can_resume = lambda: True
            flight.respond(200, now)
            if not flight.resume(Fault.BROKEN, now):
                flight.cancel(now)
        else:
            flight.respond(200, now)
            flight.finish(200, now)

    def check_command(self, router, command):
        if command.action is Action.LOAD:
            assert self.disk[command.path] == command.version.entry.fingerprint
        else:
            in_use = {leg.cycle.request.adapter for leg in command.endpoint.legs}
            versions = router.status(command.name).versions
            if command.engine_name in [each.engine_name for each in versions if each.role == "old"]:
                waiting = [c for r, c in self.calls if r is router and not c.flight.over]
                in_use |= {call.flight.request.adapter for call in waiting if call.legs}
            assert command.engine_name not in in_use

    def check(self):
        assert "theirs" in self.engines["a"].paths
        for _, call in self.calls:
            if call.legs:
                model = call.flight.request.model
                assert self.versions.setdefault(call, model) == model


@pytest.mark.parametrize("seed", range(40))
def test_requests_keep_their_weights_and_the_fleet_comes_to_rest(seed):
    world, rng = World(), Random(seed)
    for _ in range(150):
        world.step(rng.choice(ACTIONS), rng.randrange(36))
        world.check()

    for name in SERVERS:
        world.change_server("up", name, 0)
    for seconds in [1] * 5 + [70] * 14:
        world.wait(seconds)
        for router in world.routers:
            router.settle()
        for router, call in world.calls:
            if not call.flight.over and call.legs and call.legs[-1].outcome is None:
                world.reply(router, call, cut=False)
    world.check()
    assert all(call.flight.over for _, call in world.calls)

    for each in world.catalog.values():
        if "bad" not in each.path:
            holders = [world.routers[0].server(name) for name in world.routers[0].holders(each)]
            assert sum(server.healthy for server in holders) == each.min_copies
    for router in world.routers:
        assert router.dispatcher.admission.waiting == 0
        for status in router.adapters.status(router.now):
            assert status.safe_to_delete == (status.name not in world.catalog)
            read = {path for engine in world.engines.values() for path in engine.paths.values()}
            assert not any(v.safe_to_delete and v.path in read for v in status.versions)
