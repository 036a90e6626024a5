"""Publishes a simulated server's KV events as vLLM does, with a socket for replays."""

import asyncio
import struct
import time
from collections import deque
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from warmroute.core.api.kv_events import Event, Removed, Stored
from warmroute.wire.kv_events import END_OF_REPLAY

REPLAYED_BATCHES = 10_000


class Publisher:
    def __init__(self, host: str, topic: str, listener: str, rank: int = 0) -> None:
        """It connects to `listener`, or without one binds a free port."""
        self._topic, self._rank = topic.encode(), rank
        self._context = zmq.asyncio.Context.instance()
        self._live, self._replay = (self._context.socket(kind) for kind in (zmq.PUB, zmq.ROUTER))
        for socket in (self._live, self._replay):
            socket.linger, socket.sndhwm = 0, 100_000
        if listener:
            self._live.connect(listener)
        else:
            self._live.bind(f"tcp://{host}:0")
        self._replay.bind(f"tcp://{host}:0")
        self.sources = {
            str(rank): {
                "endpoint": listener or self._live.getsockopt_string(zmq.LAST_ENDPOINT),
                "replay_endpoint": self._replay.getsockopt_string(zmq.LAST_ENDPOINT),
                "topic": topic,
            }
        }
        self._pending: list[Event] = []
        self._sent: deque[list[bytes]] = deque(maxlen=REPLAYED_BATCHES)
        self._count = 0
        self._task = asyncio.create_task(self._answer_replays())

    def report(self, event: Event) -> None:
        if not self._pending:
            asyncio.get_running_loop().call_soon(self._flush)
        if isinstance(event, Stored) and not event.tokens:
            # vLLM reports the CPU tier's blocks one by one, and by their hashes alone.
            self._pending += [event._replace(hashes=[h], block_tokens=0) for h in event.hashes]
        else:
            self._pending.append(event)

    def stop(self) -> None:
        self._task.cancel()
        self._live.close()
        self._replay.close()

    def _flush(self) -> None:
        payload = msgspec.msgpack.encode([time.time(), [*map(as_map, self._pending)], self._rank])
        self._sent.append([self._topic, self._count.to_bytes(8), payload])
        self._pending, self._count = [], self._count + 1
        if not self._live.closed:
            self._live.send_multipart(self._sent[-1])

    async def _answer_replays(self) -> None:
        while True:
            peer, *_, first = await self._replay.recv_multipart()
            wanted = [frames for frames in self._sent if frames[1] >= first]
            for frames in (*wanted, [b"", END_OF_REPLAY, b""]):
                await self._replay.send_multipart([peer, b"", *frames])


def as_map(event: Event) -> dict[str, Any]:
    if isinstance(event, Removed):
        return {"type": "BlockRemoved", "block_hashes": event.hashes, "medium": event.tier.upper()}
    if not isinstance(event, Stored):
        return {"type": "AllBlocksCleared"}
    extra_keys = [[event.adapter] if event.adapter else [] for _ in event.hashes]
    if event.cache_salt:
        extra_keys[0].append(event.cache_salt)
    return {
        "type": "BlockStored",
        "block_hashes": event.hashes,
        "parent_block_hash": event.parent,
        "token_ids": struct.unpack(f"<{len(event.tokens) // 4}I", event.tokens),
        "block_size": event.block_tokens,
        "medium": event.tier.upper(),
        "lora_name": event.adapter or None,
        "extra_keys": [keys or None for keys in extra_keys],
    }
