"""Writes traffic as a trace: times, lengths, adapters and keyed block hashes, and never text."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from pathlib import Path
from time import monotonic
from typing import Any

import msgspec

from warmroute.config.settings import Recording
from warmroute.core import Media, hashing
from warmroute.core.flight import Flight
from warmroute.observe.line_file import LineFile
from warmroute.workload.traces import RECORDING, RECORDING_VERSION

BLOCK_TOKENS = 128
# What an image or other media item stands for.
MEDIA_TOKENS = 256


@contextmanager
def new_recording(path: Path, max_bytes: int) -> Iterator[Recording]:
    """Raises OSError, also if the file exists.

    A recording that stays empty is removed, so that a failed start can simply be tried again.
    """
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
    def __init__(self, recording: Recording) -> None:
        self.file = LineFile(recording.descriptor, "recording", recording.max_bytes)
        self._recording = recording
        self._open: dict[Flight, dict[str, Any]] = {}
        self._last_answer = 1

    def started(self, flight: Flight) -> None:
        request, key = flight.request, self._recording.key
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
        self._open[flight] = {
            "timestamp": round((monotonic() - self._recording.began_at) * 1000, 3),
            "input_length": -(-len(data) // 4),
            "hash_ids": [*map(int.from_bytes, keyed)],
        }

    def ended(self, flight: Flight) -> None:
        """A request that the router refused was demand too, and gets the last answer's length."""
        row, leg = self._open.pop(flight, None), flight.leg
        answer = leg and leg.output_tokens
        if row and not flight.error.startswith("4"):
            self._last_answer = answer or self._last_answer
            row |= {"adapter": flight.request.catalog_name or flight.request.adapter}
            row["output_length"] = self._last_answer
            self.file.write(row)
