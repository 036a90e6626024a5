"""Replicas' link to each other: one Valkey or Redis channel. Nothing is kept in the store."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from time import monotonic
from urllib.parse import urlsplit

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from warmroute.cluster.cipher import Cipher
from warmroute.cluster.peers import Peers

log = logging.getLogger(__name__)

# Messages that may wait for a slow store. Peers notice any that are dropped.
MAX_WAITING = 1000
# Our own heartbeats come back to us, so this much silence means that the store is lost.
SILENCE_SECONDS = 2.0
RETRY_SECONDS = 1.0
_BAD_URL = "--store should be a URL such as redis://valkey:6379"


class Store:
    def __init__(
        self, url: str, channel: str, peers: Peers, group: bytes, keys: Sequence[str] = ()
    ) -> None:
        """`group` marks the messages of this machine's workers, which hear each other directly.

        Raises ValueError for a bad URL.
        """
        self.connected = False
        self._url = url.replace("valkey", "redis", 1) if url.startswith("valkey") else url
        self._peers, self._group = peers, group
        self._logged_causes: set[str] = set()
        # Older clients take redis:6379 for a URL without a host, and dial localhost.
        if "://" not in url:
            raise ValueError(_BAD_URL)
        try:
            database = self._client().connection_pool.connection_kwargs.get("db")
        except ValueError:
            raise ValueError(_BAD_URL) from None
        # The store hands a message to a channel's subscribers in every database.
        self._channel = f"{channel}@{database}" if database else channel
        self._cipher = Cipher(keys, self._channel)
        self._where = urlsplit(url).netloc.rpartition("@")[2] or urlsplit(url).path
        self._waiting: deque[bytes] = deque(maxlen=MAX_WAITING)
        self._has_waiting = asyncio.Event()
        self._task = asyncio.create_task(self._run())
        peers.links.append(self._send)
        peers.has_store = lambda: self.connected

    def stop(self) -> None:
        self._task.cancel()

    def _client(self) -> Redis:
        client: Redis = Redis.from_url(self._url, retry=Retry(NoBackoff(), 0))
        return client

    def _send(self, message: bytes) -> None:
        if self.connected:
            self._waiting.append(self._group + self._cipher.close(message))
            self._has_waiting.set()

    async def _run(self) -> None:
        said = False
        while True:
            try:
                async with self._client() as client, asyncio.TaskGroup() as group:
                    group.create_task(self._publish(client))
                    await self._listen(client)
            except Exception as error:
                cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
                if self.connected or not said:
                    message = "no store at %s, so routing on this replica's knowledge alone: %s"
                    log.warning(message, self._where, type(cause).__name__)
                said, self.connected = True, False
                self._waiting.clear()
            await asyncio.sleep(RETRY_SECONDS)

    async def _listen(self, client: Redis) -> None:
        async with client.pubsub() as subscription, asyncio.timeout(SILENCE_SECONDS) as limit:
            await subscription.subscribe(self._channel)
            loop, size = asyncio.get_running_loop(), len(self._group)
            async for message in subscription.listen():
                if (limit.when() or 0) < loop.time() + SILENCE_SECONDS * 0.75:
                    limit.reschedule(loop.time() + SILENCE_SECONDS)
                if message["type"] == "subscribe":
                    log.info("sharing with replicas through %s", self._where)
                    self.connected, self._peers.sharing.warm_above = True, 0
                elif message["type"] == "message" and message["data"][:size] != self._group:
                    self._receive(message["data"][:size], message["data"][size:])

    def _receive(self, group: bytes, data: bytes) -> None:
        try:
            message = self._cipher.open(data)
        except ValueError as error:
            if (cause := str(error)) not in self._logged_causes:
                self._logged_causes.add(cause)
                log.warning("ignoring a message in the store that %s; do the keys differ?", cause)
        else:
            self._peers.replicas.heard(group, monotonic())
            self._peers.receive(message)

    async def _publish(self, client: Redis) -> None:
        while True:
            await self._has_waiting.wait()
            self._has_waiting.clear()
            while self._waiting:
                await client.publish(self._channel, self._waiting.popleft())
