"""Gets KV events to each server's feed, by dialling the server or from one listening socket."""

import asyncio
import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
import zmq
import zmq.asyncio

from warmroute.backends.kv_feed import Feed, open_socket, split
from warmroute.config.document import printable
from warmroute.config.settings import Settings
from warmroute.core import Endpoint
from warmroute.net.client import FetchError, Origin, fetch
from warmroute.plugins.prefix.precise import PrecisePrefixCache

log = logging.getLogger(__name__)

DEFAULT_PORT = 5557
# Batches that may wait for one server's replay. Those beyond are a gap like any other.
MAX_WAITING = 2000
# Of events that are read before requests get a turn. They take about half a millisecond.
BYTES_A_TURN = 16 << 10
# A batch costs at least as much as this many bytes of events.
SMALLEST_BATCH_BYTES = 1 << 10


class _Batch(msgspec.Struct, array_like=True):
    time: msgspec.Raw
    events: msgspec.Raw
    rank: int


class _Published(msgspec.Struct):
    """One rank's entry in vLLM's /kv_event_sources."""

    endpoint: str = ""
    replay_endpoint: str | None = None
    topic: str = ""


@dataclass
class _Link:
    feed: Feed
    origin: Origin
    inbox: asyncio.Queue[tuple[int, bytes]] = field(
        default_factory=lambda: asyncio.Queue(MAX_WAITING)
    )
    tasks: list[asyncio.Task[None]] = field(default_factory=list)
    topic: bytes | None = None
    address: str = ""


class Subscriber:
    def __init__(self, producer: PrecisePrefixCache, settings: Settings) -> None:
        """Raises ValueError if it cannot listen."""
        self._caches, self._config = producer.caches, producer.params.kv_events_config
        self._settings = settings
        self._context = zmq.asyncio.Context()
        self._links: dict[Endpoint, _Link] = {}
        self._by_topic: dict[bytes, list[_Link]] = {}
        self._listener: asyncio.Task[None] | None = None
        if address := self._config.zmq_endpoint:
            socket = self._subscription()
            socket.ipv6 = "[" in address
            try:
                socket.bind(address)
            except zmq.ZMQError as error:
                self._context.destroy()
                cause = zmq.strerror(error.errno or 0)
                raise ValueError(f"cannot listen for KV events on {address}: {cause}") from None
            self._listener = asyncio.create_task(self._read(socket, None))

    def add(self, endpoint: Endpoint, origin: Origin) -> None:
        link = self._links[endpoint] = _Link(Feed(endpoint, self._caches, self._context), origin)
        link.tasks.append(asyncio.create_task(self._follow(link)))
        self._by_topic.clear()

    def remove(self, endpoint: Endpoint) -> None:
        for task in self._links.pop(endpoint).tasks:
            task.cancel()
        self._by_topic.clear()

    def stop(self) -> None:
        if self._listener:
            self._listener.cancel()
        # No reader may wake to find its socket gone.
        for link in self._links.values():
            for task in link.tasks:
                task.cancel()
        self._context.destroy()

    async def _follow(self, link: _Link) -> None:
        endpoint, located_at = link.feed.endpoint, None
        while True:
            try:
                # Again after each outage, because a restarted server may have other ports.
                if endpoint.healthy and located_at != (endpoint.ready_at, endpoint.resets):
                    before = endpoint.ready_at, endpoint.resets
                    await self._locate(link)
                    located_at = before
                    await link.feed.catch_up()
                async with asyncio.timeout(self._settings.health_interval / 4):
                    message = await link.inbox.get()
                await link.feed.receive(*message)
                # Faster than they can come, so that the inbox empties and is passed by again.
                if not link.inbox.empty():
                    await link.feed.receive(*link.inbox.get_nowait())
                await asyncio.sleep(0)
            except TimeoutError:
                pass
            except FetchError:
                await asyncio.sleep(self._settings.health_interval)
            except Exception:
                self._give_up(endpoint)
                await asyncio.sleep(self._settings.health_interval)

    def _give_up(self, endpoint: Endpoint) -> None:
        log.exception("%s: following its KV events failed", endpoint.name)
        self._caches.forget(endpoint)

    async def _locate(self, link: _Link) -> None:
        """Ports come from the config, or else from the server. The host is always its own."""
        endpoint, given = link.feed.endpoint, self._config.pod_discovery_config
        rank, ranks = endpoint.rank or 0, await self._published(link)
        said = ranks.get(rank) or next(iter(ranks.values()), _Published())
        if len(ranks) > 1 and endpoint.rank is None:
            log.warning("%s: its cache is estimated, as it has several ranks", endpoint.name)
            return

        def address(configured: int | None, reported: str | None, default: int = 0) -> str:
            told = re.fullmatch(r"tcp://.*:(\d{1,5})", reported or "")
            port = configured + rank if configured else int(told[1]) if told else default
            return f"tcp://{endpoint.host}:{port}" if port else ""

        link.topic = said.topic.encode() if ranks else None
        self._by_topic.clear()
        link.feed.replay_address = address(given.replay_socket_port, said.replay_endpoint)
        wanted = address(given.socket_port, said.endpoint, DEFAULT_PORT + rank)
        if self._config.dials and wanted != link.address:
            link.address = wanted
            for task in link.tasks[1:]:
                task.cancel()
            socket = self._subscription()
            link.tasks[1:] = [asyncio.create_task(self._read(socket, link))]
            socket.connect(wanted)
            log.info("%s: reading KV events from %s", endpoint.name, wanted)

    async def _published(self, link: _Link) -> dict[int, _Published]:
        lines, timeout = self._settings.backend_lines, self._settings.health_timeout
        status, body = await fetch(link.origin, b"/kv_event_sources", lines, timeout)
        with suppress(ValueError, RecursionError):
            if status == 200:
                return msgspec.json.decode(body, type=dict[int, _Published])
        return {}

    def _subscription(self) -> zmq.asyncio.Socket:
        socket = open_socket(self._context, zmq.SUB)
        socket.subscribe(self._config.topic_filter)
        return socket

    async def _read(self, socket: zmq.asyncio.Socket, dialled: _Link | None) -> None:
        # The same socket without futures, which would cost as much as a batch's events.
        direct: zmq.Socket[bytes] = zmq.Socket.shadow(socket)
        with socket:
            while True:
                frames, size = await socket.recv_multipart(), 0
                with suppress(zmq.Again):
                    while self._deliver(frames, dialled):
                        size += max(len(frames[-1]), SMALLEST_BATCH_BYTES)
                        if size >= BYTES_A_TURN:
                            break
                        frames = direct.recv_multipart(zmq.NOBLOCK)
                await asyncio.sleep(0)

    def _deliver(self, frames: list[bytes], dialled: _Link | None) -> bool:
        """Whether it was applied at once. Otherwise `_follow` needs a turn to keep up."""
        try:
            message = split(frames)
        except ValueError:
            self._caches.counts["malformed"] += 1
            return False
        if not (link := dialled or self._sender(frames[0], frames[-1])):
            self._caches.counts["unknown_sender"] += 1
            return False
        try:
            if link.inbox.empty() and link.feed.take_if_next(*message):
                return True
        except Exception:
            self._give_up(link.feed.endpoint)
        with suppress(asyncio.QueueFull):
            link.inbox.put_nowait(message)
        return False

    def _sender(self, topic: bytes, payload: bytes) -> _Link | None:
        """The ranks of a server share a topic, and each batch names its own."""
        links = self._links_under(topic)
        if len(links) == 1:
            return links[0]
        with suppress(ValueError, RecursionError):
            rank = msgspec.msgpack.decode(payload, type=_Batch).rank
            return next((link for link in links if link.feed.endpoint.rank == rank), None)
        return None

    def _links_under(self, topic: bytes) -> list[_Link]:
        """By llm-d's kv@<address>@<model>, or by the topic that one server says it uses."""
        if topic not in self._by_topic:
            if len(self._by_topic) > 10_000:
                return []
            text = topic.decode("utf-8", "replace")
            name = text.split("@")[1] if "@" in text else text
            links = self._links.items()
            found = (
                [link for e, link in links if name in (e.address, e.server.name)]
                or [link for _, link in links if link.topic == topic]
                or [link for e, link in links if name == e.host]
            )
            is_one_server = len({link.feed.endpoint.server for link in found}) == 1
            self._by_topic[topic] = found if is_one_server else []
            if not is_one_server:
                log.warning('KV events under the topic "%s" name no one server', printable(text))
        return self._by_topic[topic]
