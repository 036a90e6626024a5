"""Prompts from files, local or on the hub, for `bench`."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from warmroute.config.document import ConfigError, Problem
from warmroute.loadgen import hub, parquet
from warmroute.loadgen.schema import Data
from warmroute.workload import reader
from warmroute.workload.chats import Chat
from warmroute.workload.rows import TraceError

# Of a text corpus, which is held whole.
MAX_BYTES = 1 << 30


class DataSets:
    """Reads each file of a run once, and remembers what it skipped there."""

    def __init__(self, options: reader.Options | None = None) -> None:
        self._options = replace(options or reader.Options(), wants_text=True)
        self.readings: dict[str, reader.Reading] = {}
        # For the user, from those who choose among the rows.
        self.needed = self._options.needed
        self._fetched: dict[hub.Published, str] = {}

    def path(self, data: Data) -> str:
        """Raises BenchError."""
        if data.path:
            return data.path
        if (wanted := hub.published(data)) not in self._fetched:
            self._fetched[wanted] = hub.fetch(wanted)
        return self._fetched[wanted]

    def reading(self, data: Data) -> reader.Reading:
        """Raises ConfigError."""
        if (path := self.path(data)) not in self.readings:
            images = data.visionarena if data.type == "visionarena" else None
            options = self._options
            if images:
                options = replace(options, exactly=options.exactly or images.num_rows)
            if data.type == "infinity_instruct":
                options = replace(options, keeps_exchanges=True)
            try:
                is_parquet = images or path.lower().endswith(".parquet")
                with (
                    nullcontext(parquet.text(path, images))
                    if is_parquet
                    else reader.opened(Path(path))
                ) as text:
                    self.readings[path] = _with_chats(reader.read(text, options))
            except TraceError as error:
                raise ConfigError([Problem(path, error.line, (), str(error))]) from None
            # The config asked for no more.
            self.readings[path].is_whole |= bool(images)
        return self.readings[path]


def read(path: str) -> list[Chat]:
    """Raises ConfigError."""
    return DataSets().reading(Data(type="jsonl", path=path)).chats


def _with_chats(reading: reader.Reading) -> reader.Reading:
    if reading.items:
        raise TraceError(0, f"is a trace ({reading.format}), with no text. Give it as --workload.")
    if not reading.chats:
        raise TraceError(0, "holds no prompts")
    return reading
