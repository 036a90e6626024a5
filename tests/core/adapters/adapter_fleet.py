"""Routers with adapter controllers, in front of servers that keep names as vLLM does."""

from warmroute.core import Metrics
from warmroute.core.adapters import Action, Controller, Entry, Result
from warmroute.core.fleet.health import TICK_SECONDS
from warmroute.testing import Router, endpoint, request

LEAST_BUSY = [{"type": "active-request-scorer"}]


def entry(name="sql", version="v1", **fields):
    return Entry(name, fields.pop("path", f"/lora/{name}/{version}"), None, version, **fields)


class Engine:
    def __init__(self, base="base", **labels):
        self.base, self.labels = base, labels
        self.paths = {}
        self.root = f"org/{base}"
        self.result = Result.DONE
        self.restarts = 0

    def run(self, command):
        if self.result is not Result.DONE:
            return self.result, "no such route"
        if command.action is Action.UNLOAD:
            self.paths.pop(command.engine_name, None)
        elif "bad" in command.path:
            return Result.BAD_ADAPTER, f"{command.engine_name} at {command.path} is corrupt"
        else:
            self.paths.setdefault(command.engine_name, command.path)
        return Result.DONE, ""

    def restart(self):
        self.paths.clear()
        self.restarts += 1

    def models(self):
        adapters = {name: {"parent": self.base, "root": path} for name, path in self.paths.items()}
        return {self.base: {"root": self.root}, **adapters}


class Managed(Router):
    """Commands wait in `pending` until the test lets them run."""

    def __init__(self, engines, entries, config=LEAST_BUSY, now=0.0):
        self.engines = engines if isinstance(engines, dict) else {n: Engine() for n in engines}
        servers = [endpoint(name, labels=e.labels) for name, e in self.engines.items()]
        super().__init__(config, servers, now=now)
        self.pending, self.log = [], []
        self.check = lambda command: None
        self.adapters = Controller(self.fleet, self.dispatcher.admission, self.take_command)
        self.dispatcher.adapters = self.adapters
        self.poll()
        self.set_catalog(*entries)

    def take_command(self, command):
        self.check(command)
        self.pending.append(command)

    def set_catalog(self, *entries):
        self.adapters.set_catalog(entries, self.now)

    def ask(self, model="sql", prompt=""):
        return self.send(request(prompt, model))

    def server(self, name):
        return self.fleet.endpoints[f"default/{name}"]

    def poll(self):
        for server in self.fleet.endpoints.values():
            engine = self.engines[server.name]
            self.fleet.observe(server, Metrics(started_at=100.0 * engine.restarts), self.now)
            self.fleet.set_models(server, engine.models())

    def run_command(self, index=0):
        command = self.pending.pop(index)
        result, error = self.engines[command.endpoint.name].run(command)
        self.log.append((command.action.value, command.name, command.endpoint.name))
        self.adapters.finished(command, result, self.now, error)
        self.advance(0)

    def settle(self):
        while self.pending:
            self.run_command()

    def live(self, seconds, step=TICK_SECONDS):
        for _ in range(round(seconds / step)):
            self.advance(step)
            self.poll()
            self.adapters.tick(self.now)
            self.advance(0)
            self.settle()

    def served(self, model="sql"):
        call = self.ask(model)
        self.settle()
        assert call.endpoint
        return call

    def status(self, name="sql"):
        return next(each for each in self.adapters.status(self.now) if each.name == name)

    def holders(self, of):
        return [name for name, engine in self.engines.items() if of.engine_name in engine.paths]
