"""Makes the parts of a running router, and connects them. Nothing else knows them all."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from random import Random
from time import monotonic
from typing import TYPE_CHECKING

from warmroute.app.queue_timer import QueueTimer
from warmroute.app.reloading import Reloading
from warmroute.backends.adapter_catalog import CatalogWatch
from warmroute.backends.adapters import Adapters
from warmroute.backends.connections import Connections
from warmroute.backends.discovery import Discovery
from warmroute.backends.stored_search import StoredSearch
from warmroute.backends.tokenizing import Tokenizing
from warmroute.backends.watched_file import WatchedFiles
from warmroute.cluster.fleet_sync import CatalogSync, Follower, Leader, hand_on_drains
from warmroute.cluster.peers import Peers
from warmroute.cluster.workers import WorkerInfo, WorkerLinks
from warmroute.config import Config
from warmroute.config.endpoints import from_url
from warmroute.config.settings import Settings
from warmroute.config.teams import Teams
from warmroute.core import Endpoint
from warmroute.core.admission.objectives import Objectives
from warmroute.core.autoscaling import demand
from warmroute.core.autoscaling.request_costs import trusted_costs
from warmroute.core.fleet.drains import Drains
from warmroute.core.fleet.health import TICK_SECONDS
from warmroute.core.fleet.readiness import Readiness
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.front.handler import RequestHandler
from warmroute.front.keys import Keys
from warmroute.front.routed import Shared
from warmroute.front.stored import StoredObjects
from warmroute.net.client import IDLE_SECONDS
from warmroute.net.outbox import Outbox
from warmroute.observe.admin.adapters import AdapterReport
from warmroute.observe.admin.draining import Draining
from warmroute.observe.admin.views import Views
from warmroute.observe.logs import LineFile
from warmroute.observe.metrics.telemetry import Sources, Telemetry
from warmroute.observe.requests.recorder import Recorder
from warmroute.observe.requests.request_log import RequestLog, log_entry
from warmroute.observe.requests.spans import Spans
from warmroute.observe.status.status import Status
from warmroute.wire.connectors import CONNECTORS

if TYPE_CHECKING:
    from warmroute.cluster.redis import Store

log = logging.getLogger(__name__)


class Runtime:
    def __init__(
        self,
        config: Config,
        endpoints: Sequence[Endpoint],
        settings: Settings,
        worker: WorkerInfo | None = None,
    ) -> None:
        """`worker` is for one of several."""
        self.config, self.settings, self.worker = config, settings, worker
        self.leads = worker is None or worker.leads
        self.dispatcher = dispatcher = Dispatcher(
            config.scheduler, Random(), settings.retries, CONNECTORS[settings.connector].handoff
        )
        self.fleet = dispatcher.fleet
        self.fleet.health.down_silence_seconds = settings.health_timeout
        dispatcher.demand.configure(settings.server_startup_time, settings.target_utilization)
        self.readiness = Readiness(self.fleet)
        self.connections = Connections(config, settings, self.fleet, Outbox())
        self.drains = Drains(self.fleet)
        self.connections.on_add.append(lambda endpoint, _: self.drains.joined(endpoint))
        self._hurry: Callable[[Endpoint], None] = self.connections.hurry
        self.files = WatchedFiles(settings.max_config_bytes, worker.folder if worker else None)
        self.reloading = Reloading(
            config, settings, self.files, self.connections.check_certificates, self._use
        )

        pool_name = settings.pool.name if settings.pool else ""
        self._peers = Peers(dispatcher, self.drains) if worker or settings.store else None
        self._store: Store | None = None
        sharing = self._peers.sharing if self._peers else None
        store_connected = self._is_store_connected if settings.store else None
        sources = Sources(
            reloads=self.reloading.outcomes,
            refused_files=self.files.refused,
            poll_errors=self.connections.read_errors.polls,
            extract_errors=self.connections.read_errors.extracts,
            sharing=sharing,
            store_connected=store_connected,
        )
        self.telemetry = Telemetry(dispatcher, pool_name, worker is not None, sources)
        self.request_log = RequestLog(settings.decisions)
        self.request_log.on_end.append(self.telemetry.sessions.ended)
        workers = len(worker.paths) if worker else 1
        self.status = Status(
            dispatcher,
            self.telemetry.servers,
            settings,
            workers,
            self.files.refused,
            self.readiness,
        )
        draining = Draining(self.fleet, self.drains, sharing, store_connected)
        self.views = Views(dispatcher, self.telemetry, self.request_log, self.status, draining)

        counts = settings.counts_tokens
        if counts:
            self.request_log.on_end.append(self.telemetry.usage.ended)
        turn = self.connections.outbox.turn
        shared = Shared(
            dispatcher, self.request_log, self.telemetry, turn, settings.name_endpoint, counts
        )
        keys = Keys(settings, self._set_teams) if settings.requires_keys else None
        search = StoredSearch(dispatcher, self.connections.origins, settings.health_timeout)
        stored = StoredObjects(search, keys, settings.backend_key)
        self.handler = RequestHandler(settings, shared, self.readiness, config.apis, keys, stored)
        self._leader: Leader | None = None
        self._links: WorkerLinks | None = None
        self._fixed = endpoints
        self._started = ExitStack()
        self._fit_flow_control()
        self.telemetry.follow_config()
        dispatcher.admission.timers.on_earlier = QueueTimer(dispatcher.admission.timers).set

    def start(self) -> None:
        """Raises ConfigError for a bad file, OSError for a bad certificate, and ValueError."""
        self.connections.check_certificates(self.config)
        self._start_cache_knowledge()
        self._started.callback(self.connections.stop)
        self._start_keys()
        self._start_sharing()
        self._start_adapters()
        self._start_outputs()
        self._started.callback(asyncio.create_task(self.reloading.watch()).cancel)
        if self.leads:
            discovery = Discovery(
                self.settings, self.files, self.set_endpoints, self._set_objectives
            )
            self._started.callback(discovery.stop)
            discovery.start(self.config, self._fixed)
            self._started.callback(asyncio.create_task(self._keep_history()).cancel)
        self._started.callback(asyncio.create_task(self._tidy()).cancel)
        self._started.callback(asyncio.create_task(self._weigh_demand()).cancel)
        self._started.callback(asyncio.create_task(self._watch_for_silence()).cancel)

    def stop(self) -> None:
        self._started.close()

    def set_endpoints(self, endpoints: Sequence[Endpoint]) -> None:
        self.connections.set(endpoints)
        self.readiness.synced = True
        if self._peers:
            self._peers.start()

    def _use(self, config: Config) -> None:
        self.config, self.handler.read_apis = config, config.apis
        self.dispatcher.use(config.scheduler)
        self.connections.use(config)
        self._fit_flow_control()
        self.telemetry.follow_config()
        if self._peers:
            self._peers.sharing.follow_config()

    def _fit_flow_control(self) -> None:
        if flow_control := self.dispatcher.admission.last_flow_control:
            # Or low priorities could fill the buffer, and high ones be refused unread.
            flow_control.max_bytes = self.settings.max_buffered_bytes // 2

    def _start_keys(self) -> None:
        if keys := self.handler.keys:
            self._started.callback(keys.stop)
            keys.start(self.files)
        if self.settings.teams_file:
            self.request_log.on_end.append(self.handler.charges.settle)

    def _set_teams(self, teams: Teams) -> None:
        self.dispatcher.team_limits.use(teams.listed, monotonic())
        self.status.team_names = [team.name for team in teams.listed]
        self._expect_priorities("teams", [team.priority for team in teams.listed])

    def _expect_priorities(self, source: str, priorities: Iterable[int]) -> None:
        admission, highest = self.dispatcher.admission, max(priorities, default=0)
        admission.expect_priority(source, highest)
        if highest > 0 and admission.orders_priorities:
            log.info("the highest priority of the %s is %d", source, highest)
        elif highest > 0:
            log.warning(
                "priorities above 0 need the default policy or the flowControl feature gate"
            )

    def _start_outputs(self) -> None:
        settings, request_log = self.settings, self.request_log
        if settings.access_log is not None:
            lines = self.telemetry.outputs["access_log"] = LineFile(
                settings.access_log, "access log"
            )
            request_log.on_end.append(
                lambda result: lines.write(log_entry(result), result.request.team)
            )
            self.handler.refusals.write = lines.write
            self._started.callback(lines.close)
        if settings.recording:
            recorder = Recorder(settings.recording, self.dispatcher)
            self.telemetry.outputs["recording"] = recorder.file
            request_log.on_start.append(recorder.started)
            request_log.on_end.append(recorder.ended)
            self._started.callback(recorder.close)
        if settings.otlp_endpoint:
            spans = Spans(self.connections.origin(settings.otlp_endpoint), settings.tracing)
            self.dispatcher.ledger.listen(spans)
            request_log.on_start.append(spans.started)
            request_log.on_end.append(spans.ended)
            self._started.callback(spans.stop)

    def _set_objectives(self, objectives: Objectives) -> None:
        before, self.dispatcher.objectives = self.dispatcher.objectives, objectives
        if objectives != before:
            self._expect_priorities("objectives", objectives.priorities.values())
        if self._leader:
            self._leader.tell_objectives()

    def _start_sharing(self) -> None:
        settings, worker = self.settings, self.worker
        if not (peers := self._peers):
            return
        if worker:
            peers.link_workers(self._link_workers(worker))
        if settings.store:
            from warmroute.cluster.redis import Store  # redis is optional.

            group = worker.group if worker else secrets.token_bytes(8)
            store = Store(settings.store, settings.store_channel, peers, group, settings.store_keys)
            self._store = store
            self._started.callback(store.stop)
            self.readiness.catching_up = True
            self._started.callback(asyncio.create_task(self._catch_up(peers)).cancel)
        self._started.callback(peers.stop)

    async def _catch_up(self, peers: Peers) -> None:
        await peers.catch_up()
        self.readiness.catching_up = False

    def _is_store_connected(self) -> bool:
        return self._store is not None and self._store.connected

    def _link_workers(self, worker: WorkerInfo) -> WorkerLinks:
        self._links = links = WorkerLinks(worker, self.views.answer)
        self._started.callback(links.stop)
        self.views.ask_others, self.connections.heard_at = links.ask, self.views.heard_at
        hand_on_drains(links, self.drains)
        if worker.leads:
            self._leader = Leader(links, self.dispatcher, self.readiness, self.connections.hurry)
            self.connections.on_set.append(self._leader.tell_endpoints)
        else:
            self._hurry = Follower(links, self.dispatcher, self.set_endpoints).hurry
        self.connections.findings = self._leader
        return links

    def _start_adapters(self) -> None:
        settings = self.settings
        if not (settings.adapters_dir or settings.adapters_file):
            return
        self.handler.adapters = adapters = Adapters(self.dispatcher, self.connections, settings)
        self._started.callback(adapters.stop)
        self.views.adapters = report = AdapterReport(adapters.controller, lambda: adapters.catalog)
        self.request_log.on_end.append(report.count)
        use = adapters.use
        if self._links:
            sync = CatalogSync(self._links, self.fleet, adapters.use, self.connections.relist)
            use, adapters.relist = sync.use, self.connections.relist if self.leads else sync.relist
        if self.leads:
            watch = CatalogWatch(settings, use)
            self._started.callback(watch.stop)
            watch.start(self.files)

    def _start_cache_knowledge(self) -> None:
        needs, connections = self.config.needs, self.connections
        for producer in needs.kv_events:
            from warmroute.backends.kv_subscriber import Subscriber  # pyzmq is optional.

            subscriber = Subscriber(producer, self.settings)
            connections.on_add.append(subscriber.add)
            connections.on_remove.append(subscriber.remove)
            self._started.callback(subscriber.stop)
        if params := needs.tokenizer:
            origin = connections.origin(from_url(params.engine.url).url) if params.engine else None
            lines = self.settings.backend_lines
            tokenizing = Tokenizing(params, origin, self.fleet, connections.origins, lines)
            self.handler.tokenizing = tokenizing
            self.telemetry.tokenizations = tokenizing.outcomes
            connections.on_remove.append(tokenizing.forget)
            self._started.callback(tokenizing.stop)

    async def _watch_for_silence(self) -> None:
        while True:
            try:
                self.fleet.tick(monotonic())
                for endpoint in self.fleet.known:
                    if endpoint.health.quiet:
                        self._hurry(endpoint)
            except Exception:
                log.exception("looking for hung servers failed")
            await asyncio.sleep(TICK_SECONDS)

    async def _weigh_demand(self) -> None:
        dispatcher = self.dispatcher
        while True:
            try:
                learned = trusted_costs(dispatcher.scheduler.plugins)
                waiting = dispatcher.admission.waiting_by_group()
                dispatcher.demand.tick(
                    monotonic(),
                    waiting.total(),
                    learned,
                    waiting,
                    dispatcher.admission.paused_by_group(),
                )
            except Exception:
                log.exception("working out the desired replicas failed")
            await asyncio.sleep(demand.TICK_SECONDS)

    async def _keep_history(self) -> None:
        while True:
            try:
                await self.views.take_reports()
            except Exception:
                log.exception("keeping the dashboard's history failed")
            await asyncio.sleep(self.status.window.step_seconds)

    async def _tidy(self) -> None:
        stale_after = self.settings.metrics_staleness_threshold
        while True:
            await asyncio.sleep(min(0.5, stale_after / 4))
            now = monotonic()
            self.handler.charges.follow_streams(now)
            self.telemetry.servers.tick(now)
            self.telemetry.stop_cuts.tick(now)
            if self.leads:
                self.telemetry.servers.log_changes()
            self.fleet.expire_metrics(now - stale_after)
            self.connections.close_idle(now - IDLE_SECONDS)
            if (tokenizing := self.handler.tokenizing) and tokenizing.origin:
                tokenizing.origin.close_idle(now - IDLE_SECONDS)
