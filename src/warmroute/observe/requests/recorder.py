"""Writes traffic as a trace: times, lengths, adapters and keyed block hashes, and never text.

Now and then a setup line adds the targets, the fleet's sizes and the learned speeds.
"""

import asyncio
import logging
import os
import secrets
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from hashlib import blake2b
from pathlib import Path
from statistics import median_low
from time import monotonic
from typing import Any

import msgspec

from warmroute.config.settings import Recording
from warmroute.core import Media, Request
from warmroute.core.api import hashing
from warmroute.core.api.request import MAX_NAME_CHARS
from warmroute.core.api.shares import Shares
from warmroute.core.fleet.pools import role_of
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.core.lifecycle.result import RequestResult
from warmroute.core.prediction.speeds import model_groups
from warmroute.observe.logs import LineFile
from warmroute.workload.reader import RECORDING, RECORDING_VERSION
from warmroute.workload.setup import Setup

log = logging.getLogger(__name__)

BLOCK_TOKENS = 128
# What an image or other media item stands for.
MEDIA_TOKENS = 256
# A recording that is still being written, or whose router died, has a setup line this recent.
SETUP_SECONDS = 10.0
# The recorded targets are the medians of this many recent requests.
TARGET_REQUESTS = 256
# A line cannot be taken back, so past this much of the file, only teams within their part add any.
OPEN_TO_ALL_SHARE = 0.75


@contextmanager
def new_recording(path: Path, max_bytes: int) -> Iterator[Recording]:
    """Raises OSError, also if the file exists. A folder gets a new file, as restarts need.

    A recording that stays empty is removed, so that a failed start can simply be tried again.
    """
    if path.is_dir():
        # Replicas may share the folder, and start in the same second.
        path /= f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(4)}.jsonl"
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
    head = {"format": RECORDING, "version": RECORDING_VERSION, "block_tokens": BLOCK_TOKENS}
    empty_bytes = os.write(descriptor, msgspec.json.encode(head) + b"\n")
    try:
        yield Recording(descriptor, max_bytes, monotonic())
    finally:
        if os.fstat(descriptor).st_size == empty_bytes:
            path.unlink(missing_ok=True)
        os.close(descriptor)


class Recorder:
    def __init__(self, recording: Recording, dispatcher: Dispatcher) -> None:
        self.file = LineFile(recording.descriptor, "recording", recording.max_bytes)
        self._recording = recording
        self._open: dict[Request, dict[str, Any]] = {}
        self._written = Shares(int(OPEN_TO_ALL_SHARE * recording.max_bytes))
        self._left_out: set[str] = set()
        self._last_answer = 1
        self._dispatcher = dispatcher
        self._targets: deque[tuple[float, float]] = deque(maxlen=TARGET_REQUESTS)
        self._setup_at = monotonic()
        self._setup_task: asyncio.Task[None] | None = None

    def started(self, request: Request) -> None:
        key = self._recording.key
        data = b"".join(
            (part.digest * MEDIA_TOKENS)[: MEDIA_TOKENS * 4] if isinstance(part, Media) else part
            for prompt in request.prompts
            for part in prompt
        )
        if not (data and self.file.open):
            return
        root = hashing.root(request.model, request.cache_salt)
        chain = hashing.chain(data, root, BLOCK_TOKENS * 4, len(data))
        keyed = (blake2b(block.to_bytes(8), key=key, digest_size=6).digest() for block in chain)
        self._open[request] = {
            "timestamp": round(self._milliseconds(), 3),
            "input_length": -(-len(data) // 4),
            "hash_ids": [*map(int.from_bytes, keyed)],
        }

    def ended(self, result: RequestResult) -> None:
        """A request that the router refused was demand too, and gets the last answer's length."""
        request = result.request
        row = self._open.pop(request, None)
        if row and not result.error.startswith("4"):
            self._last_answer = result.output_tokens or self._last_answer
            row |= {"adapter": request.catalog_name or request.adapter[:MAX_NAME_CHARS]}
            row["output_length"] = self._last_answer
            row["duration_ms"] = round(self._milliseconds() - row["timestamp"], 3)
            self._write(request.team, msgspec.json.encode(row))
            self._targets.append((request.ttft_target, request.tpot_target))
            if monotonic() - self._setup_at >= SETUP_SECONDS:
                self._setup_at = monotonic()
                self._setup_task = asyncio.create_task(self._write_setup_between_requests())

    def close(self) -> None:
        if self._setup_task:
            self._setup_task.cancel()
        if self._targets:
            for _ in self._writing_setup():
                pass
        self.file.close()

    def _write(self, team: str, line: bytes) -> None:
        written = self._written
        if self.file.size_bytes > OPEN_TO_ALL_SHARE * self._recording.max_bytes:
            # Other workers have filled the rest.
            written.capacity = min(written.capacity, written.used)
        if not team or written.has_room(team, len(line)):
            written.add(team, len(line))
            self.file.write_line(line, team)
        elif team not in self._left_out:
            self._left_out.add(team)
            log.warning("the recording leaves out team %s from here: it has used its share", team)

    def _milliseconds(self) -> float:
        return (monotonic() - self._recording.began_at) * 1000

    async def _write_setup_between_requests(self) -> None:
        """In one piece, fitting the speeds would hold up every stream for 20 ms."""
        for _ in self._writing_setup():
            await asyncio.sleep(0)

    def _writing_setup(self) -> Iterator[None]:
        """Yields wherever other work may come in."""
        groups = model_groups(self._dispatcher.scheduler.plugins)
        group = max(groups.values(), key=lambda each: each.timing.samples, default=None)
        timed = {server.endpoint for server in group.servers} if group else set()
        servers = [
            endpoint
            for endpoint in self._dispatcher.fleet.endpoints.values()
            if endpoint.healthy and (not group or endpoint in timed)
        ]
        setup = Setup(
            ttft_target_ms=_usual(ttft * 1000 for ttft, _ in self._targets),
            tpot_target_ms=_usual(tpot * 1000 for _, tpot in self._targets),
            models=len(groups),
            servers=len(servers),
            prefill_servers=sum(role_of(each) == "prefill" for each in servers),
            cache_tokens=int(_usual(each.metrics.cache_tokens for each in servers)),
            block_tokens=int(_usual(each.metrics.block_tokens for each in servers)),
            adapter_slots=int(_usual(each.metrics.max_adapters for each in servers)),
        )
        costs = None
        for so_far in group.engine_fit.solving() if group else ():
            costs = so_far
            yield
        if group and costs:
            setup = msgspec.structs.replace(
                setup,
                samples=group.timing.samples,
                batch_tokens=round(1 / group.timing.steps_per_prefill_token),
                **{f"{name}_seconds": cost for name, cost in costs._asdict().items()},
            )
        self.file.write(setup)


def _usual(values: Iterable[float]) -> float:
    """The median of those that are known, or 0."""
    return median_low([value for value in values if value] or [0])
