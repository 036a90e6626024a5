"""Ties the core to real servers. A front end needs this and nothing else."""

import asyncio
import logging
import math
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from random import Random
from time import monotonic
from typing import Any

from warmroute.app.reloading import Reloading
from warmroute.backends.discovery import Discovery
from warmroute.backends.pools import Servers
from warmroute.backends.tokenizing import Tokenizing
from warmroute.cluster.peers import Peers
from warmroute.cluster.workers import Crew, Seat
from warmroute.config import Config
from warmroute.config.endpoints import from_url
from warmroute.config.settings import Settings
from warmroute.core import Endpoint
from warmroute.core.dispatch import Dispatcher
from warmroute.core.objectives import Objectives
from warmroute.core.records import NOT_CHECKED
from warmroute.net.client import IDLE_SECONDS
from warmroute.net.outbox import Outbox
from warmroute.observe import views
from warmroute.observe.history import History
from warmroute.observe.journal import Journal, summary
from warmroute.observe.line_file import LineFile
from warmroute.observe.metrics import Telemetry
from warmroute.observe.recorder import Recorder
from warmroute.observe.spans import Spans
from warmroute.plugins.prefix.precise import PrecisePrefixCache
from warmroute.plugins.prefix.tokens import TokenEstimate
from warmroute.wire.connectors import CONNECTORS

log = logging.getLogger(__name__)


class Runtime:
    def __init__(
        self,
        config: Config,
        endpoints: Sequence[Endpoint],
        settings: Settings,
        seat: Seat | None = None,
    ) -> None:
        """`seat` is for one of several workers."""
        self.config, self.settings, self.seat = config, settings, seat
        self.dispatcher = Dispatcher(
            config.scheduler, Random(), settings.retries, CONNECTORS[settings.connector].handoff
        )
        self.fleet = self.dispatcher.fleet
        self.telemetry = Telemetry(self.dispatcher, by_worker=seat is not None)
        self.outbox = Outbox()
        self.servers = Servers(config, settings, self.fleet, self.outbox)
        self.origins = self.servers.origins
        self.draining = False
        # Set once it is known which servers there are.
        self.synced = asyncio.Event()
        self.tokenizing: Tokenizing | None = None
        self.peers: Peers | None = None
        self.crew: Crew | None = None
        self.journal, self.history = Journal(settings.decisions), History()
        self.journal.on_end.append(self.history.add)
        self.reloading = Reloading(self)
        self.telemetry.reloads = self.reloading.outcomes
        self._fit_gate()
        self._fixed = endpoints
        self._started = ExitStack()
        self._queue_timer: asyncio.TimerHandle | None = None
        self.dispatcher.queue.on_earlier = self._time_queue

    @property
    def ready(self) -> bool:
        return bool(self.fleet.healthy) and not self.draining

    @property
    def settled(self) -> bool:
        """The servers are known, and one is healthy or else each has been checked."""
        checked = (e.trouble != NOT_CHECKED for e in self.fleet.endpoints.values())
        return self.synced.is_set() and (bool(self.fleet.healthy) or all(checked))

    def start(self) -> None:
        """Raises ConfigError for a bad file, OSError for a bad certificate, and ValueError."""
        self.servers.check_certificates(self.config)
        self._start_cache_knowledge()
        self._started.callback(self.servers.stop)
        self._start_sharing()
        self._start_outputs()
        self._started.callback(asyncio.create_task(self.reloading.watch()).cancel)
        if not self.crew or self.crew.leads:
            discovery = Discovery(self.settings, self.set_endpoints, self._set_objectives)
            self._started.callback(discovery.stop)
            discovery.start(self.config, self._fixed)
        self._started.callback(asyncio.create_task(self._tidy()).cancel)

    def stop(self) -> None:
        self._started.close()

    def set_endpoints(self, endpoints: Sequence[Endpoint]) -> None:
        self.servers.set(endpoints)
        self.synced.set()
        if self.crew and self.crew.leads:
            self.crew.tell_endpoints()
        if self.peers:
            self.peers.start()

    def use(self, config: Config) -> None:
        self.config = config
        self.dispatcher.use(config.scheduler)
        self.servers.use(config)
        self._fit_gate()
        if self.peers:
            self.peers.sharing.follow_config()

    async def ask_workers(self, question: str, detail: str = "") -> dict[int, Any]:
        """Each one's `answer` by its number, this one's included."""
        others = await self.crew.ask(question, detail) if self.crew else {}
        return {0: self.answer(question, detail), **others}

    def answer(self, question: str, detail: str) -> object:
        if question == "metrics":
            return self.telemetry.own()
        return self.journal.find(detail) if question == "decision" else views.activity(self)

    def _fit_gate(self) -> None:
        if gate := self.dispatcher.gate:
            gate.on_wait = self.telemetry.gate_seconds.add
            # Or low priorities could fill the buffer, and high ones be refused unread.
            gate.max_bytes = min(gate.max_bytes, self.settings.max_buffered_bytes // 2)

    def _start_outputs(self) -> None:
        settings, journal = self.settings, self.journal
        if settings.access_log is not None:
            lines = LineFile(settings.access_log, "access log")
            journal.on_end.append(lambda flight: lines.write(summary(flight)))
            self._started.callback(lines.close)
        if settings.recording:
            recorder = Recorder(settings.recording, self.fleet)
            journal.on_start.append(recorder.started)
            journal.on_end.append(recorder.ended)
            self._started.callback(recorder.file.close)
        if settings.otlp_endpoint:
            spans = Spans(self.servers.origin(settings.otlp_endpoint))
            journal.on_end.append(spans.ended)
            self._started.callback(spans.stop)

    def _set_objectives(self, objectives: Objectives) -> None:
        before, self.dispatcher.objectives = self.dispatcher.objectives, objectives
        raised = objectives != before and any(p > 0 for p in objectives.priorities.values())
        if raised and not self.dispatcher.gate:
            log.warning("priorities above 0 have no effect without the flowControl feature gate")
        if self.crew:
            self.crew.tell_objectives()

    def _start_sharing(self) -> None:
        settings, seat = self.settings, self.seat
        if not (seat or settings.store):
            return
        self.peers = peers = Peers(self.dispatcher)
        self.telemetry.sharing = peers.sharing
        if seat:
            self.crew = crew = Crew(self, seat)
            self.servers.findings = crew if crew.leads else None
            peers.links.append(crew.send_events)
            self._started.callback(crew.stop)
        if settings.store:
            from warmroute.cluster.redis import Store  # redis is optional.

            mark = seat.crew if seat else secrets.token_bytes(8)
            store = Store(settings.store, settings.store_channel, peers, mark)
            self.telemetry.store_connected = lambda: store.connected
            self._started.callback(store.stop)
        self._started.callback(peers.stop)

    def _start_cache_knowledge(self) -> None:
        plugins, servers = self.config.scheduler.plugins, self.servers
        precise = [p for p in plugins if isinstance(p, PrecisePrefixCache)]
        for producer in precise:
            from warmroute.backends.kv_subscriber import Subscriber  # pyzmq is optional.

            subscriber = Subscriber(producer, self.settings)
            servers.on_add.append(subscriber.add)
            servers.on_remove.append(subscriber.remove)
            self._started.callback(subscriber.stop)
        counters = [p.params for p in plugins if isinstance(p, TokenEstimate)]
        params = max(counters, key=lambda each: each.has_source, default=None)
        if params and (precise or params.has_source):
            origin = servers.origin(from_url(params.engine.url).url) if params.engine else None
            lines = self.settings.backend_lines
            self.tokenizing = Tokenizing(params, origin, self.fleet, self.origins, lines)
            self.telemetry.tokenizations = self.tokenizing.outcomes
            servers.on_remove.append(self.tokenizing.forget)
            self._started.callback(self.tokenizing.stop)

    def _time_queue(self, at: float) -> None:
        if self._queue_timer:
            self._queue_timer.cancel()
        delay = at - monotonic()
        # The loop's timers are in whole milliseconds, and an early one would spin.
        delay = delay + 0.001 if delay > 0 else 0
        self._queue_timer = asyncio.get_running_loop().call_later(delay, self._release_queue)

    def _release_queue(self) -> None:
        queue = self.dispatcher.queue
        try:
            queue.release(monotonic())
        finally:
            if queue.next_at < math.inf:
                self._time_queue(queue.next_at)

    async def _tidy(self) -> None:
        stale_after = self.settings.metrics_staleness_threshold
        while True:
            await asyncio.sleep(min(0.5, stale_after / 4))
            now = monotonic()
            self.telemetry.fold()
            self.history.tick(now, self.dispatcher.waiting)
            self.fleet.expire_metrics(now - stale_after)
            self.servers.close_idle(now - IDLE_SECONDS)
            if self.tokenizing and self.tokenizing.origin:
                self.tokenizing.origin.close_idle(now - IDLE_SECONDS)
