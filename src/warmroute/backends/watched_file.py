"""Follows a file. Reading it by path each time survives renames and symlink swaps.

With several workers, the last good text of every watched file outlives the worker that read it,
so that a new worker starts from what the others run, whatever the file holds by then.
"""

import asyncio
import logging
import os
import tempfile
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from warmroute.config import ConfigError
from warmroute.config.document import read_text

log = logging.getLogger(__name__)

T = TypeVar("T")


class WatchedFile(Generic[T]):
    # Where workers keep the last good texts. The supervisor sets it before it starts them.
    copies: ClassVar[Path | None] = None
    # The watched files of this process that are not in force as they stand: what and why.
    refused: ClassVar[dict[Path, tuple[str, str]]] = {}

    def __init__(
        self, path: Path, max_bytes: int, parse: Callable[[str, str], T], applied: str = ""
    ) -> None:
        """`parse` takes the text and the file's name, and raises ConfigError."""
        self._path = path
        self._max_bytes = max_bytes
        self._parser = parse
        # The last text that was acted on, whether it was taken or refused.
        self._tried = self._in_use = applied
        self._copy_name = sha256(bytes(path.absolute())).hexdigest()

    def read(self) -> T:
        """Raises ConfigError. A new worker's first reading is of the last good text."""
        text = None if self._tried else self._last_good()
        if text is None:
            text = read_text(self._path, self._max_bytes)
        found = self._parse(text)
        self.keep(text)
        return found

    async def watch(self, interval: float, what: str, apply: Callable[[T], None]) -> None:
        """`apply` may refuse a text too, by raising ConfigError."""
        self._catch_up(what, apply)
        try:
            await self._follow(interval, what, apply)
        finally:
            self.refused.pop(self._path, None)

    def keep(self, text: str) -> None:
        """Notes that `text` is in use. `read` and `watch` do so by themselves."""
        self._tried = self._in_use = text
        if not self.copies:
            return
        try:
            descriptor, draft = tempfile.mkstemp(dir=self.copies)
            with open(descriptor, "wb") as file:
                file.write(text.encode())
            os.replace(draft, self.copies / self._copy_name)
        except OSError as error:
            log.warning("cannot keep a copy of %s for new workers: %s", self._path, error.strerror)

    async def _follow(self, interval: float, what: str, apply: Callable[[T], None]) -> None:
        seen = self._tried
        while True:
            await asyncio.sleep(interval)
            try:
                text = await asyncio.to_thread(read_text, self._path, self._max_bytes)
                # Act on the second sight of a text: the first may be a half-written file.
                if text == seen and text != self._tried:
                    apply(await asyncio.to_thread(self._parse, text))
                    self.keep(text)
                if text == self._in_use:
                    self.refused.pop(self._path, None)
                seen = text
            except ConfigError as error:
                if self.refused.get(self._path) != (what, str(error)):
                    log.error("keeping the current %s: %s", what, error)
                self.refused[self._path] = what, str(error)

    def _catch_up(self, what: str, apply: Callable[[T], None]) -> None:
        """What a new worker inherits from the supervisor is as old as the router."""
        text = self._last_good()
        if text is not None and text != self._tried:
            try:
                apply(self._parse(text))
            except ConfigError as error:
                log.error("cannot take over the other workers' %s: %s", what, error)

    def _last_good(self) -> str | None:
        try:
            return (self.copies / self._copy_name).read_bytes().decode() if self.copies else None
        except FileNotFoundError:
            return None

    def _parse(self, text: str) -> T:
        self._tried = text
        return self._parser(text, str(self._path))
