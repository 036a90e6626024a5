"""Runs the adapter controller live: gives it the catalog, and carries out its commands."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from time import monotonic

from warmroute.backends import adapter_snapshots
from warmroute.backends.adapter_folder import holds, still_holds
from warmroute.backends.adapter_snapshots import Changed, Snapshots, is_snapshot
from warmroute.backends.connections import Connections
from warmroute.config.adapters import MAX_ADAPTERS, Catalog
from warmroute.config.settings import Settings
from warmroute.core import Endpoint, Refusal, Request
from warmroute.core.adapters import Action, Command, Controller, Entry, Result
from warmroute.core.adapters.copies import COMMAND_TIMEOUT_SECONDS
from warmroute.core.fleet.health import TICK_SECONDS
from warmroute.core.fleet.models import unversioned_name
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.net.client import FetchError, fetch
from warmroute.wire import adapter_calls
from warmroute.wire.engines import dialect_at

log = logging.getLogger(__name__)

# How long a request waits for a folder that is being written. Balancers often give up at 30 s.
MAX_SETTLING_SECONDS = 25.0
# A disk that hangs must not stop the adapters that the servers have in memory.
MAX_CHECK_SECONDS, CHECK_THREADS = 1.0, 4
# The check before a reply is shown holds up the event loop, so a slow disk is given less time.
MAX_REPLY_CHECK_SECONDS = 0.05
# A snapshot is looked for before a request, but at most this often, to spare busy adapters.
SNAPSHOT_CHECK_SECONDS = 0.05
CHANGED = "its files have changed, and the new ones are not served yet"
# Long enough for a new list of models to arrive.
REMOVE_AGAIN_SECONDS = 2.0


class Adapters:
    def __init__(
        self, dispatcher: Dispatcher, connections: Connections, settings: Settings
    ) -> None:
        self.controller = Controller(dispatcher.fleet, dispatcher.admission, self._send)
        dispatcher.adapters = self.controller
        self.catalog = Catalog()
        # Has a server's list of models read. With several workers, it asks the one that does so.
        self.relist: Callable[[Endpoint], None] = connections.relist
        self._fleet, self._connections = dispatcher.fleet, connections
        self._lines = settings.backend_lines + b"content-type: application/json\r\n"
        # The adapters whose files the router sees, by name.
        self._folders: dict[str, Entry] = {}
        # The names of those that a server has loaded straight from their folder.
        self._unprotected: set[str] = set()
        self._checker = ThreadPoolExecutor(CHECK_THREADS)
        self._reply_check: Future[bool] | None = None
        # By name, when a request last had its snapshot looked for.
        self._looked_at: dict[str, float] = {}
        self._snapshots = Snapshots(settings.adapters_dir) if settings.adapters_dir else None
        # The engine-side names that servers have from snapshots. Then, by path, those of them
        # whose snapshot someone has deleted.
        self._snapshotted: set[str] = set()
        self._lost: dict[str, str] = {}
        self._warned: set[str] = set()
        self._new_catalog = asyncio.Event()
        self._removing_from: set[Endpoint] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._start(self._tick())
        if self._snapshots:
            self._start(self._tend(self._snapshots, settings.health_interval / 2))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._checker.shutdown(wait=False, cancel_futures=True)

    def use(self, catalog: Catalog) -> None:
        spoiled = catalog.spoiled - self.catalog.spoiled
        self.catalog, now = catalog, monotonic()
        entries = catalog.entries
        self._folders = {entry.name: entry for entry in entries if entry.fingerprint}
        self._unprotected &= {*self._folders, *map(unversioned_name, catalog.spoiled)}
        self._looked_at.clear()
        if spoiled:
            for name, endpoint in product(spoiled, self._fleet.endpoints.values()):
                if not is_snapshot(_root(endpoint, name)):
                    self._disown(name, endpoint, now)
            # An old version is loaded again for as long as the new one fails. Retiring the
            # adapter for an instant ends that.
            stale = set(map(unversioned_name, spoiled))
            self.controller.set_catalog([e for e in entries if e.name not in stale], now)
        self.controller.set_catalog(entries, now)
        self._new_catalog.set()
        self._new_catalog = asyncio.Event()

    # Folders that are not served, or may have changed

    def is_unfit(self, model: str) -> bool:
        """Whether it names a folder that is not served, and nothing else."""
        return model in self.catalog.troubles and not self._fleet.lists(model)

    def needs_check(self, model: str) -> bool:
        """Whether a request for it must be `settled` first, since a server may read its files."""
        entry = self._folders.get(self._folder_name(model))
        if entry is None or self._reads_folder(entry):
            return entry is not None
        now = monotonic()
        if now - self._looked_at.get(entry.name, 0.0) < SNAPSHOT_CHECK_SECONDS:
            return False
        self._looked_at[entry.name] = now
        return True

    def check_weights(self, request: Request, endpoint: Endpoint) -> None:
        """Before a reply begins or ends. Raises Refusal if files that it may rest on have changed.

        A request that waits in the engine, or is preempted there, can make it read them again.
        """
        name = request.adapter
        if not request.catalog_name or is_snapshot(root := _root(endpoint, name)):
            return
        if not root and self._snapshots and request.catalog_name not in self._unprotected:
            return  # It has only just been loaded, and from a snapshot.
        if name in self.catalog.spoiled or not self._is_unchanged(name):
            message = f'The files of the adapter "{request.catalog_name}" changed while it ran.'
            raise Refusal(503, "adapter_unavailable", message, retry_after_seconds=1)

    def _is_unchanged(self, engine_name: str) -> bool:
        """True also while the disk does not answer. The scans then still have their say."""
        entry = self.controller.entry_of(engine_name)
        if not (entry and entry.fingerprint) or (
            self._reply_check and not self._reply_check.done()
        ):
            return True
        self._reply_check = self._checker.submit(still_holds, entry)
        with suppress(TimeoutError):
            return self._reply_check.result(MAX_REPLY_CHECK_SECONDS)
        return True

    def _reads_folder(self, entry: Entry) -> bool:
        return entry.name in self._unprotected or entry.engine_name not in self._snapshotted

    async def settled(self, model: str, after: asyncio.Task[None] | None = None) -> None:
        """Waits while the model's folder is being written. Raises Refusal if it ends up unfit."""
        if after:
            await after
        name = self._folder_name(model)
        if (entry := self._folders.get(name)) and not self._reads_folder(entry):
            await self._look_for_snapshot(entry)
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_SETTLING_SECONDS):
                while True:
                    new_catalog = self._new_catalog
                    if not await self._is_being_written(name):
                        break
                    await new_catalog.wait()
        if self.is_unfit(name):
            message = f'The adapter "{name}" cannot be loaded: {self.catalog.troubles[name]}'
            raise Refusal(503, "adapter_unavailable", message)

    def _folder_name(self, model: str) -> str:
        """SGLang's clients write base:adapter."""
        name = model.rpartition(":")[2]
        return name if name in self._folders else model

    async def _is_being_written(self, name: str) -> bool:
        """It looks for itself, as the next scan of the folder would be too late."""
        entry, is_changing = self._folders.get(name), name in self.catalog.changing
        if entry is None:
            return is_changing
        if name in self.catalog.troubles and entry.engine_name in self.catalog.spoiled:
            return is_changing
        check = asyncio.get_running_loop().run_in_executor(self._checker, holds, entry)
        with suppress(TimeoutError):
            return not await asyncio.wait_for(check, MAX_CHECK_SECONDS)
        return False

    # Versions whose files have changed or gone

    def _remove_spoiled(self, now: float) -> None:
        """At once, and not after their open requests: any further one could kill a server."""
        suspects = self.catalog.spoiled.union(self._lost.values())
        for endpoint in self._fleet.endpoints.values():
            listed = suspects.intersection(endpoint.models or ())
            names = [name for name in listed if self._is_spoiled(name, endpoint)]
            for name in names:
                self._disown(name, endpoint, now)
            if names and endpoint not in self._removing_from:
                self._removing_from.add(endpoint)
                self._start(self._remove(names, endpoint))

    def _is_spoiled(self, name: str, endpoint: Endpoint) -> bool:
        root = _root(endpoint, name)
        return root in self._lost if is_snapshot(root) else name in self.catalog.spoiled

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

    # Snapshots

    async def _look_for_snapshot(self, entry: Entry) -> None:
        """A sync may have deleted it since `_tend` looked, and reading it would kill the server."""
        name = entry.engine_name
        roots = {_root(endpoint, name) for endpoint in self._fleet.endpoints.values()}
        check = asyncio.get_running_loop().run_in_executor(
            self._checker, adapter_snapshots.missing, filter(is_snapshot, roots)
        )
        with suppress(TimeoutError):
            if lost := await asyncio.wait_for(check, MAX_CHECK_SECONDS):
                self._lost |= dict.fromkeys(lost, name)
                self._remove_spoiled(monotonic())

    async def _tend(self, snapshots: Snapshots, interval: float) -> None:
        started_at = renewed_at = monotonic()
        while True:
            await asyncio.sleep(interval)
            try:
                listed = self._read_roots()
                self._snapshotted = set(listed.values())
                lost = await asyncio.to_thread(adapter_snapshots.missing, listed)
                self._lost = {path: listed[path] for path in lost}
                if monotonic() - renewed_at >= adapter_snapshots.RENEW_SECONDS:
                    renewed_at = monotonic()
                    needed = {entry.fingerprint for entry in self._folders.values()}
                    needed.update(path.rpartition("/")[2] for path in listed)
                    # After an outage, the other routers need time to renew theirs.
                    may_remove = renewed_at - started_at >= adapter_snapshots.STALE_SECONDS
                    await asyncio.to_thread(snapshots.renew, needed, may_remove)
            except Exception:
                log.exception("tending the adapters' snapshots failed")

    def _read_roots(self) -> dict[str, str]:
        """By snapshot, the name that servers list for it. Notes the unprotected adapters too."""
        listed = {}
        for endpoint in self._fleet.endpoints.values():
            for engine_name in endpoint.models or ():
                name, root = unversioned_name(engine_name), _root(endpoint, engine_name)
                if name and is_snapshot(root):
                    listed[root] = engine_name
                elif name in self._folders:
                    self._unprotected.add(name)
        return listed

    # Commands

    async def _tick(self) -> None:
        while True:
            try:
                if self.catalog.spoiled or self._lost:
                    self._remove_spoiled(monotonic())
                self.controller.tick(monotonic())
            except Exception:
                log.exception("placing adapters failed")
            await asyncio.sleep(TICK_SECONDS)

    def _send(self, command: Command) -> None:
        self._start(self._run(command))

    async def _run(self, command: Command) -> None:
        if command.action is Action.LOAD:
            result, error = await self._load(command)
        else:
            result, error = await self._call(command.action, command.endpoint, command.engine_name)
        self.controller.finished(command, result, monotonic(), error)
        if result is Result.DONE:
            log.debug("%s: %s of %r", command.endpoint.name, command.action, command.engine_name)
            self.relist(command.endpoint)

    async def _load(self, command: Command) -> tuple[Result, str]:
        entry, endpoint, name = command.version.entry, command.endpoint, command.engine_name
        if base := self.controller.guessed_base(entry):
            said = f"the adapter {entry.name!r} is loaded on {base!r}, the only base model"
            self._warn(f"{said}, though it may be for another; set its baseModel")
        if not entry.fingerprint:
            return await self._call(Action.LOAD, endpoint, name, entry.path)
        if not self._snapshots:
            return await self._load_unprotected(command, "snapshots need --adapters-dir")
        try:
            path = await asyncio.to_thread(self._snapshots.take, entry)
        except Changed:
            return Result.BAD_ADAPTER, CHANGED
        except OSError as error:
            why = f"no snapshot can be written in the adapters folder ({error.strerror})"
        else:
            self._lost.pop(path, None)
            result, said = await self._call(Action.LOAD, endpoint, name, path)
            if not (result is Result.BAD_ADAPTER and adapter_snapshots.FOLDER in said):
                return result, said
            why = f"{endpoint.name} cannot read the snapshots in the adapters folder"
        return await self._load_unprotected(command, why)

    async def _load_unprotected(self, command: Command, why: str) -> tuple[Result, str]:
        entry, endpoint, name = command.version.entry, command.endpoint, command.engine_name
        if not await asyncio.to_thread(holds, entry):
            return Result.BAD_ADAPTER, CHANGED
        result, said = await self._call(Action.LOAD, endpoint, name, entry.path)
        if result is not Result.DONE:
            return result, said
        self._unprotected.add(entry.name)
        self._warn(f"{why}, so saving an adapter in place fails the requests that are open on it")
        if not await asyncio.to_thread(holds, entry):  # The server may have read either version.
            await self._call(Action.UNLOAD, endpoint, name)
            return Result.BAD_ADAPTER, CHANGED
        return result, said

    def _warn(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < MAX_ADAPTERS:
            self._warned.add(message)
            log.warning("%s", message)

    async def _call(
        self, action: Action, endpoint: Endpoint, name: str, path: str = ""
    ) -> tuple[Result, str]:
        routes, origin = dialect_at(endpoint).adapters, self._connections.origins.get(endpoint)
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
            self._connections.report(endpoint, error.failure)
            return Result.UNREACHABLE, f"it {error}"
        return adapter_calls.judge(routes, action, status, answer)

    def _start(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _root(endpoint: Endpoint, name: str) -> str:
    """The path from which the server reads an adapter, if it lists one."""
    return str((endpoint.models or {}).get(name, {}).get("root") or "")
