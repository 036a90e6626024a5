"""Carries this process's ledger events to other workers and replicas, and theirs back."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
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
# A new replica listens for this long before it takes traffic: enough for a peer to reconnect to a
# store that has just restarted, send a heartbeat, and answer.
LISTEN_SECONDS = 2.0
# It then does without what the others know, so that a store that is down stops no rollout.
LONGEST_CATCH_UP_SECONDS = 10.0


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
        self._started = asyncio.Event()

    def link_workers(self, workers: WorkerLinks) -> None:
        def hear(news: News) -> None:
            if isinstance(news, LedgerEvents):
                self.receive(news.data)

        workers.on_news.append(hear)
        self.links.append(lambda message: workers.tell(LedgerEvents(message)))

    def start(self) -> None:
        """Once the endpoints are known: news about any other server is dropped."""
        self._task = self._task or asyncio.create_task(self._beat())
        self._started.set()

    async def catch_up(self) -> None:
        """Returns when other replicas, if there are any, have told their caches and drains."""
        await self._started.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(LONGEST_CATCH_UP_SECONDS):
                while not self.has_store():
                    await asyncio.sleep(BUSY_BATCH_SECONDS)
                await asyncio.sleep(LISTEN_SECONDS)
                # Servers are told one by one, with no mark at the end.
                while monotonic() - self.sharing.warmed_at < HEARTBEAT_SECONDS:
                    await asyncio.sleep(BUSY_BATCH_SECONDS)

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
