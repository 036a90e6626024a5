"""Follows a file. Reading it by path each time survives renames and symlink swaps."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from warmroute.config import ConfigError
from warmroute.config.document import read_text

log = logging.getLogger(__name__)

T = TypeVar("T")


class WatchedFile(Generic[T]):
    def __init__(
        self, path: Path, max_bytes: int, parse: Callable[[str, str], T], applied: str = ""
    ) -> None:
        """`parse` takes the text and the file's name, and raises ConfigError."""
        self._path = path
        self._max_bytes = max_bytes
        self._parser = parse
        self._applied = applied

    def read(self) -> T:
        """Raises ConfigError."""
        return self._parse(read_text(self._path, self._max_bytes))

    async def watch(self, interval: float, what: str, apply: Callable[[T], None]) -> None:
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
                    log.error("keeping the current %s: %s", what, error)
                complaint = str(error)

    def _parse(self, text: str) -> T:
        self._applied = text
        return self._parser(text, str(self._path))
