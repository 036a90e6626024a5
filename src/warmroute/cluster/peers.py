"""Carries this process's ledger events to other workers and replicas, and theirs back."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from time import monotonic

from warmroute.cluster.messages import LedgerEvents, News
from warmroute.cluster.workers import WorkerLinks
from warmroute.core.fleet.drains import Drains
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.core.sync.replicas import Replicas
from warmroute.core.sync.state_sync import BUSY_EVENTS, HEARTBEAT_SECONDS, StateSync

log = logging.getLogger(__name__)

# Under load, events are gathered for this long. An idle router sends at once.
BATCH_SECONDS = 0.005
# Past `BUSY_EVENTS` in a batch, messages are a large part of the CPU, and one request is a small
# part of the load. So they are gathered for longer.
BUSY_BATCH_SECONDS = 0.02


class Peers:
    def __init__(self, dispatcher: Dispatcher, drains: Drains) -> None:
        self.sharing = StateSync(secrets.token_hex(8), dispatcher, self._wake)
        self.sharing.share_drains(drains)
        # Each takes a message and returns at once.
        self.links: list[Callable[[bytes], None]] = []
        self.replicas = Replicas()
        self.has_store: Callable[[], bool] = lambda: False
        self._limits = dispatcher.team_limits
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None
        self._sent_at, self._pause = 0.0, BATCH_SECONDS
        self._task: asyncio.Task[None] | None = None

    def link_workers(self, workers: WorkerLinks) -> None:
        def hear(news: News) -> None:
            if isinstance(news, LedgerEvents):
                self.receive(news.data)

        workers.on_news.append(hear)
        self.links.append(lambda message: workers.tell(LedgerEvents(message)))

    def start(self) -> None:
        """Once the endpoints are known: news about any other server is dropped."""
        self._task = self._task or asyncio.create_task(self._beat())

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
        self._send()

    def receive(self, message: bytes) -> None:
        if self._task:
            before = self.sharing.unreadable
            self.sharing.receive(message, monotonic())
            if self.sharing.unreadable and not before:
                log.warning("a peer's message cannot be read; does it run another release?")

    def _wake(self) -> None:
        if self._timer is None:
            delay = self._sent_at + self._pause - monotonic()
            self._timer = self._loop.call_later(max(delay, 0), self._send)

    def _send(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._sent_at = None, monotonic()
        self._pause = BUSY_BATCH_SECONDS if self.sharing.backlog > BUSY_EVENTS else BATCH_SECONDS
        message = self.sharing.take()
        for link in self.links:
            link(message)
        if self.sharing.has_news:
            self._wake()

    async def _beat(self) -> None:
        while True:
            if monotonic() - self._sent_at > HEARTBEAT_SECONDS / 2:
                self._send()
            for name in self.sharing.expire(monotonic()):
                log.info("peer %s is silent, so its load no longer counts", name)
            now = monotonic()
            self._limits.keep_to(self.replicas.share(self.has_store(), now), now)
            await asyncio.sleep(HEARTBEAT_SECONDS)
