"""One server's KV events in order: it replays gaps, and notices restarts."""

import asyncio
import logging
from collections.abc import Sequence

import zmq
import zmq.asyncio

from warmroute.core import Endpoint
from warmroute.plugins.prefix.known_caches import KnownCaches
from warmroute.wire.kv_events import END_OF_REPLAY, Batch, Decoder

log = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 64 << 20
# Of silence from a replay socket, and then until it is asked again.
REPLAY_TIMEOUT, REPLAY_PAUSE = 2.0, 30.0


def open_socket(context: zmq.asyncio.Context, kind: int) -> zmq.asyncio.Socket:
    socket = context.socket(kind)
    socket.linger, socket.ipv6, socket.maxmsgsize = 0, True, MAX_MESSAGE_BYTES
    socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 30
    return socket


class Feed:
    def __init__(
        self, endpoint: Endpoint, caches: KnownCaches, context: zmq.asyncio.Context
    ) -> None:
        self.endpoint = endpoint
        self.replay_address = ""
        self._caches, self._context = caches, context
        self._decoder = Decoder()
        self._replay_after = self._last_time = 0.0
        self._next, self._last_live = 0, -1

    async def catch_up(self) -> None:
        """Ask for everything, if the server is not being followed yet."""
        if self.endpoint not in self._caches.servers:
            self._restart()
            if await self._replay() and not self._next:
                self._caches.begin(self.endpoint, whole=True)

    def take_if_next(self, number: int, payload: bytes) -> bool:
        """The usual case of `receive`, which needs no waiting. False if this is another."""
        if number != self._next or self.endpoint not in self._caches.servers:
            return False
        self._last_live = number
        self._apply(number, self._decoder.decode(payload))
        return True

    async def receive(self, number: int, payload: bytes) -> None:
        batch, caches = self._decoder.decode(payload), self._caches
        if number < self._next and (number <= self._last_live or batch.time > self._last_time):
            log.info("%s: its KV events started again", self.endpoint.name)
            caches.counts["restart"] += 1
            caches.forget(self.endpoint)
        if self.endpoint not in caches.servers:
            self._restart()
        self._last_live = number
        if number > self._next:
            caches.counts["gap"] += 1
            await self._replay()
        self._apply(number, batch)

    def _restart(self) -> None:
        self._next, self._last_live, self._last_time = 0, -1, 0.0

    def _apply(self, number: int, batch: Batch) -> None:
        """What a replay has brought already is skipped."""
        caches, endpoint = self._caches, self.endpoint
        if endpoint not in caches.servers:
            self._next = 0
        if number < self._next:
            return
        missed = number > self._next or batch.failures
        if missed and (endpoint not in caches.servers or caches.servers[endpoint].whole):
            cause = "could not be read" if batch.failures else "were missed"
            log.warning("%s: KV events %s, so its cache is partly estimated", endpoint.name, cause)
        # A lost removal would leave a block for ever, so nothing from before is kept.
        if missed or endpoint not in caches.servers:
            caches.begin(endpoint, whole=not missed)
        caches.counts["malformed"] += batch.failures
        self._next, self._last_time = number + 1, max(batch.time, self._last_time)
        caches.apply(endpoint, batch.events)

    async def _replay(self) -> bool:
        now = asyncio.get_running_loop().time
        if not self.replay_address or now() < self._replay_after:
            return False
        with open_socket(self._context, zmq.DEALER) as socket:
            try:
                socket.connect(self.replay_address)
                await socket.send_multipart([b"", self._next.to_bytes(8)])
                while True:
                    async with asyncio.timeout(REPLAY_TIMEOUT):
                        frames = await socket.recv_multipart()
                    if frames[-2:-1] == [END_OF_REPLAY]:
                        return True
                    number, payload = split(frames)
                    self._apply(number, self._decoder.decode(payload))
                    await asyncio.sleep(0)
            except (TimeoutError, ValueError, zmq.ZMQError):
                log.warning("%s: no replay from %s", self.endpoint.name, self.replay_address)
                self._replay_after = now() + REPLAY_PAUSE
                return False


def split(frames: Sequence[bytes]) -> tuple[int, bytes]:
    """The sequence number and payload. Raises ValueError. Older replays have no topic."""
    *_, number, payload = frames
    if len(number) != 8:
        raise ValueError
    return int.from_bytes(number), payload
