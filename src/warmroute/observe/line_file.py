"""Appends JSON lines to a file from a thread, so that a slow disk never stalls a request."""

import logging
import math
import os
import queue
import threading
from contextlib import suppress

import msgspec

log = logging.getLogger(__name__)

MAX_WAITING = 20_000


class LineFile:
    def __init__(self, descriptor: int, what: str, max_bytes: float = math.inf) -> None:
        """Each write is of whole lines, so workers can share a file that was opened to append."""
        self.open = True
        self._descriptor, self._what, self._max_bytes = descriptor, what, max_bytes
        self._waiting: queue.Queue[bytes] = queue.Queue(MAX_WAITING)
        self._dropped = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def write(self, row: object) -> None:
        try:
            if self.open:
                self._waiting.put_nowait(msgspec.json.encode(row) + b"\n")
        except queue.Full:
            if not self._dropped:
                log.warning("the %s cannot be written fast enough; lines are lost", self._what)
            self._dropped = True

    def close(self) -> None:
        with suppress(queue.Full):
            self._waiting.put(b"", timeout=1)
        self._thread.join(2)

    def _run(self) -> None:
        while line := self._waiting.get():
            try:
                if os.fstat(self._descriptor).st_size + len(line) > self._max_bytes:
                    raise OSError(0, f"it has reached its limit of {self._max_bytes:,} bytes")
                while line:
                    line = line[os.write(self._descriptor, line) :]
            except OSError as error:
                log.warning("the %s ends here: %s", self._what, error.strerror)
                self.open = False
                return
