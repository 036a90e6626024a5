"""Writes logs from a thread, so that a slow disk or a full pipe stalls no request."""

import logging
import math
import os
import queue
import threading

import msgspec

from warmroute.core.api.shares import Shares

log = logging.getLogger(__name__)

MAX_WAITING = 20_000
_STDERR = 2


class LineFile:
    def __init__(self, descriptor: int, what: str, max_bytes: float = math.inf) -> None:
        """Each write is of whole lines, so workers can share a file that was opened to append."""
        # False once the file has reached `max_bytes`.
        self.open = True
        # As of its last write, with what other workers have added.
        self.size_bytes = 0
        self._descriptor, self._what, self._max_bytes = descriptor, what, max_bytes
        # Each line with its team. An empty line ends the thread.
        self._waiting: queue.SimpleQueue[tuple[bytes, str]] = queue.SimpleQueue()
        self._shares, self._shares_lock = Shares(MAX_WAITING), threading.RLock()
        # Two counts, because different threads add to them.
        self._overflowed = self._failed = 0
        self._failing = self._line_is_cut = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        """Lines that found no room to wait, or whose write failed."""
        return self._overflowed + self._failed

    def write(self, row: object, team: str = "") -> None:
        """As JSON."""
        self.write_line(msgspec.json.encode(row), team)

    def write_line(self, line: bytes, team: str = "") -> None:
        if not self.open:
            return
        with self._shares_lock:
            if self._shares.take(team):
                self._waiting.put((line + b"\n", team))
                return
        self._overflowed += 1
        if self._overflowed == 1:
            log.warning("the %s cannot be written fast enough; lines are lost", self._what)

    def close(self) -> None:
        self._waiting.put((b"", ""))
        self._thread.join(2)

    def _run(self) -> None:
        while self.open:
            line, team = self._waiting.get()
            if not line:
                return
            with self._shares_lock:
                self._shares.add(team, -1)
            try:
                self._append(line)
            except OSError as error:
                if not self._failing:
                    log.warning("the %s is losing lines: %s", self._what, error.strerror)
                self._failing = True
                self._failed += 1
            else:
                if self._failing and self.open:
                    log.warning("the %s is being written again", self._what)
                self._failing = False

    def _append(self, line: bytes) -> None:
        if self._line_is_cut:  # Or the stump would spoil this line too.
            line = b"\n" + line
        self.size_bytes = os.fstat(self._descriptor).st_size + len(line)
        if self.size_bytes > self._max_bytes:
            limit = f"{self._max_bytes:,}"
            log.warning("the %s ends here: it has reached its limit of %s bytes", self._what, limit)
            self.open = False
            return
        while line:
            written = os.write(self._descriptor, line)
            self._line_is_cut, line = not line.endswith(b"\n", 0, written), line[written:]


class LogHandler(logging.Handler):
    """Writes to standard error from a thread."""

    def __init__(self) -> None:
        super().__init__()
        # By process, because a fork leaves the writing thread behind.
        self._files: dict[int, LineFile] = {}

    @property
    def dropped(self) -> int:
        file = self._files.get(os.getpid())
        return file.dropped if file else 0

    def emit(self, record: logging.LogRecord) -> None:
        if (pid := os.getpid()) not in self._files:
            self._files[pid] = LineFile(_STDERR, "log")
        try:
            text = self.format(record)
        except Exception as error:  # `handleError` would write to standard error, and wait.
            text = f"cannot format the message of {record.pathname}:{record.lineno}: {error!r}"
        self._files[pid].write_line(text.encode("utf-8", "backslashreplace"))

    def close(self) -> None:
        if file := self._files.pop(os.getpid(), None):
            file.close()
        super().close()


def dropped_log_lines() -> int:
    return sum(each.dropped for each in logging.root.handlers if isinstance(each, LogHandler))
