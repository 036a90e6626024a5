"""Prompts from local files, for `bench`."""

from pathlib import Path

from warmroute.config.document import ConfigError, Problem
from warmroute.workload import reader
from warmroute.workload.chats import Chat
from warmroute.workload.rows import TraceError

# Of a text corpus, which is held whole.
MAX_BYTES = 1 << 30


class DataSets:
    """Reads each file of a run once, and remembers what it skipped there."""

    def __init__(self, options: reader.Options | None = None) -> None:
        self._options = options or reader.Options()
        self.readings: dict[str, reader.Reading] = {}

    def chats(self, path: str) -> list[Chat]:
        """Raises ConfigError. The list is the caller's own."""
        if path not in self.readings:
            try:
                with reader.opened(Path(path)) as text:
                    self.readings[path] = _with_chats(reader.read(text, self._options))
            except TraceError as error:
                raise ConfigError([Problem(path, error.line, (), str(error))]) from None
        return list(self.readings[path].chats)


def read(path: str) -> list[Chat]:
    """Raises ConfigError."""
    return DataSets().chats(path)


def _with_chats(reading: reader.Reading) -> reader.Reading:
    if reading.items:
        raise TraceError(0, f"is a trace ({reading.format}), with no text. Give it as --workload.")
    if not reading.chats:
        raise TraceError(0, "holds no prompts")
    return reading
