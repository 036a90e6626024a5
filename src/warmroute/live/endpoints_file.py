"""Follows an endpoints file. Reading it by path each time survives renames and symlink swaps."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from warmroute.config import ConfigError, endpoints
from warmroute.config.document import read_text
from warmroute.core import Endpoint

log = logging.getLogger(__name__)


class EndpointsFile:
    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._applied = ""

    def read(self) -> list[Endpoint]:
        """Raises ConfigError."""
        return self._parse(read_text(self._path, self._max_bytes))

    async def watch(self, interval: float, apply: Callable[[list[Endpoint]], None]) -> None:
        seen, complaint = self._applied, ""
        while True:
            await asyncio.sleep(interval)
            try:
                text = await asyncio.to_thread(read_text, self._path, self._max_bytes)
                # Act on the second sight of a text: the first may be a half-written file.
                if text == seen and text != self._applied:
                    apply(await asyncio.to_thread(self._parse, text))
                    complaint = ""
                seen = text
            except ConfigError as error:
                if str(error) != complaint:
                    log.error("keeping the current endpoints: %s", error)
                complaint = str(error)

    def _parse(self, text: str) -> list[Endpoint]:
        self._applied = text
        found, problems = endpoints.from_text(text, str(self._path))
        if problems:
            log.warning("skipping bad endpoints: %s", ConfigError(problems))
        return found
