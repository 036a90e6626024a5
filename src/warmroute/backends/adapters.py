"""Runs the adapter controller live: gives it the catalog, and carries out its commands."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import product
from time import monotonic

from warmroute.backends.pools import Pools
from warmroute.config.adapters import Catalog
from warmroute.config.settings import Settings
from warmroute.core import Endpoint, Refusal, Request
from warmroute.core.adapters import Action, Command, Controller, Entry, Result
from warmroute.core.adapters.copies import COMMAND_TIMEOUT_SECONDS
from warmroute.core.adapters.servers import base_models
from warmroute.core.dispatch import Dispatcher
from warmroute.core.health import TICK_SECONDS
from warmroute.core.model_names import unversioned_name
from warmroute.net.client import FetchError, fetch
from warmroute.wire import adapter_calls
from warmroute.wire.engines import dialect_at

log = logging.getLogger(__name__)

# How long a request waits for a folder that is being written. Balancers often give up at 30 s.
MAX_SETTLING_SECONDS = 25.0
MAX_BASE_NAMES = 1000
# Long enough for a new list of models to arrive.
REMOVE_AGAIN_SECONDS = 2.0


class Adapters:
    def __init__(self, dispatcher: Dispatcher, pools: Pools, settings: Settings) -> None:
        self.controller = Controller(dispatcher.fleet, dispatcher.queue, self._send)
        dispatcher.adapters = self.controller
        self.catalog = Catalog()
        # Has a server's list of models read. With several workers, it asks the one that does so.
        self.relist: Callable[[Endpoint], None] = pools.relist
        self._fleet, self._pools = dispatcher.fleet, pools
        self._lines = settings.backend_lines + b"content-type: application/json\r\n"
        # The served name for each name and root that a base model has had. None is forgotten, or
        # the adapters of a model that is scaled to zero would be loaded on another.
        self._bases: dict[str, str] = {}
        self._lists_read: dict[Endpoint, object] = {}
        self._new_catalog = asyncio.Event()
        self._removing_from: set[Endpoint] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._start(self._tick())

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    def use(self, catalog: Catalog) -> None:
        spoiled = catalog.spoiled - self.catalog.spoiled
        self.catalog, now = catalog, monotonic()
        self._learn_bases()
        entries = self._entries()
        if spoiled:
            for name, endpoint in product(spoiled, self._fleet.endpoints.values()):
                self._disown(name, endpoint, now)
            # An old version is loaded again for as long as the new one fails. Retiring the
            # adapter for an instant ends that.
            stale = set(map(unversioned_name, spoiled))
            self.controller.set_catalog([e for e in entries if e.name not in stale], now)
        self.controller.set_catalog(entries, now)
        self._new_catalog.set()
        self._new_catalog = asyncio.Event()

    # Folders that are not served

    def is_unfit(self, model: str) -> bool:
        """Whether it names a folder that is not served, and nothing else."""
        return model in self.catalog.troubles and not self._fleet.lists(model)

    async def settled(self, model: str) -> None:
        """Waits while the model's folder is being written. Raises Refusal if it ends up unfit."""
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_SETTLING_SECONDS):
                while model in self.catalog.changing:
                    await self._new_catalog.wait()
        if self.is_unfit(model):
            message = f'The adapter "{model}" cannot be loaded: {self.catalog.troubles[model]}'
            raise Refusal(503, "adapter_unavailable", message)

    # Versions whose files have changed or gone

    def _remove_spoiled(self, now: float) -> None:
        """At once, and not after their open requests: any further one could kill a server."""
        spoiled = self.catalog.spoiled
        for endpoint in self._fleet.endpoints.values():
            names = spoiled.intersection(endpoint.models or ())
            for name in names:
                self._disown(name, endpoint, now)
            if names and endpoint not in self._removing_from:
                self._removing_from.add(endpoint)
                self._start(self._remove(names, endpoint))

    def _disown(self, name: str, endpoint: Endpoint, now: float) -> None:
        """The controller takes the server to lack it, whatever its list says, for some seconds."""
        with suppress(KeyError):  # It does not know that version.
            self.controller.missing(Request(model=name), endpoint, now)

    async def _remove(self, names: Iterable[str], endpoint: Endpoint) -> None:
        for name in names:
            result, _ = await self._call(Action.UNLOAD, endpoint, name)
            self.controller.counters.unloads[result.value] += 1
            if result is not Result.DONE:
                break
        self.relist(endpoint)
        await asyncio.sleep(REMOVE_AGAIN_SECONDS)
        self._removing_from.discard(endpoint)

    # Base models

    def _learn_bases(self) -> bool:
        """Whether a server has listed a new one."""
        known, read = len(self._bases), self._lists_read
        self._lists_read = {e: e.models for e in self._fleet.endpoints.values()}
        for endpoint in self._lists_read:
            is_new = endpoint.models is not read.get(endpoint)
            if is_new and len(self._bases) < MAX_BASE_NAMES:
                self._bases |= base_models(endpoint.models or {})
        return len(self._bases) > known

    def _entries(self) -> list[Entry]:
        trained_on = self.catalog.trained_on
        served = {name: self._served_as(name) for name in set(trained_on.values())}
        return [
            replace(e, base_model=served[trained_on[e.name]]) if e.name in trained_on else e
            for e in self.catalog.entries
        ]

    def _served_as(self, trained_on: str) -> str | None:
        """A config names a repository or a path at training time, and servers may use another."""
        if trained_on in self._bases:
            return trained_on
        last = _last_part(trained_on)
        alike = {served for name, served in self._bases.items() if _last_part(name) == last}
        if len(alike) == 1:
            return alike.pop()
        return trained_on if len(set(self._bases.values())) > 1 else None

    # Commands

    async def _tick(self) -> None:
        while True:
            try:
                if self.catalog.trained_on and self._learn_bases():
                    self.controller.set_catalog(self._entries(), monotonic())
                if self.catalog.spoiled:
                    self._remove_spoiled(monotonic())
                self.controller.tick(monotonic())
            except Exception:
                log.exception("placing adapters failed")
            await asyncio.sleep(TICK_SECONDS)

    def _send(self, command: Command) -> None:
        self._start(self._run(command))

    async def _run(self, command: Command) -> None:
        result, error = await self._call(
            command.action, command.endpoint, command.engine_name, command.path
        )
        self.controller.finished(command, result, monotonic(), error)
        if result is Result.DONE:
            log.debug("%s: %s of %r", command.endpoint.name, command.action, command.engine_name)
            self.relist(command.endpoint)

    async def _call(
        self, action: Action, endpoint: Endpoint, name: str, path: str = ""
    ) -> tuple[Result, str]:
        routes, origin = dialect_at(endpoint).adapters, self._pools.origins.get(endpoint)
        if origin is None:
            return Result.UNREACHABLE, "it has left"
        if routes is None and endpoint.models is None:
            return Result.UNREACHABLE, "its engine is not known yet"
        if routes is None:
            return Result.UNSUPPORTED, "only vLLM and SGLang can load adapters while they run"
        route, body = adapter_calls.call(routes, action, name, path)
        try:
            status, answer = await fetch(origin, route, self._lines, COMMAND_TIMEOUT_SECONDS, body)
        except FetchError as error:
            self._pools.report(endpoint, error.failure)
            return Result.UNREACHABLE, f"it {error}"
        return adapter_calls.judge(routes, action, status, answer)

    def _start(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _last_part(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2].lower()
