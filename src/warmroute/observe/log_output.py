"""The process's log, which never makes its caller wait, and the count of lines that were lost."""

import logging
import os

from warmroute.observe.line_file import LineFile

_STDERR = 2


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
