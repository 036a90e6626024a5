"""Follows a file. Reading it by path each time survives renames and symlink swaps.

With several workers, the last good text of every watched file outlives the worker that read it,
so that a new worker starts from what the others run, whatever the file holds by then.
"""

import asyncio
import logging
import os
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Generic, TypeVar

from warmroute.config import ConfigError, cuts
from warmroute.config.cuts import Ending
from warmroute.config.document import MAX_BYTES, Problem, read_text

log = logging.getLogger(__name__)

T = TypeVar("T")

# A text that may be cut short applies at this sight of it, which is after 10 s by default. A guess:
# longer than a writer stalls, and short enough for a key that was deleted from the file's end.
DOUBT_LOOKS = 20


@dataclass(frozen=True)
class Guard(Generic[T]):
    """The further care that a file of keys needs."""

    # For a refused text. It takes a part of the text in use and the refused one, and withdraws
    # what only the first grants.
    revoke: Callable[[str, str], Awaitable[None]]
    # Raises ConfigError for what a text that may be cut short must never bring about.
    check_doubted: Callable[[T], None] = lambda _: None


@dataclass(frozen=True)
class WatchedFiles:
    """What all the watched files of a router have in common."""

    max_bytes: int = MAX_BYTES
    # Where workers keep the last good texts.
    copies: Path | None = None
    # The files that are not in force as they stand: what and why.
    refused: dict[Path, tuple[str, str]] = field(default_factory=dict)


class WatchedFile(Generic[T]):
    def __init__(
        self, files: WatchedFiles, path: Path, parse: Callable[[str, str], T], applied: str = ""
    ) -> None:
        """`parse` takes the text and the file's name, and raises ConfigError."""
        self._path = path
        self._max_bytes, self._copies, self._refused = files.max_bytes, files.copies, files.refused
        self._parser = parse
        # The last text that was acted on, whether it was taken or refused.
        self._tried = self._in_use = applied
        # The last text that may be cut short, and will be judged again if it lasts.
        self._doubted: str | None = None
        self._inode = _inode_of(path)
        self._copy_name = sha256(bytes(path.absolute())).hexdigest()

    def read(self) -> T:
        """Raises ConfigError. A new worker's first reading is of the last good text."""
        text = None if self._tried else self._last_good()
        if text is None:
            text = read_text(self._path, self._max_bytes)
        found = self._parse(text)
        self.keep(text)
        return found

    async def watch(
        self, interval: float, what: str, apply: Callable[[T], None], guard: Guard[T] | None = None
    ) -> None:
        """`apply` may refuse a text too, by raising ConfigError."""
        self._catch_up(what, apply)
        try:
            await self._follow(interval, what, apply, guard)
        finally:
            self._refused.pop(self._path, None)

    def keep(self, text: str) -> None:
        """Notes that `text` is in use. `read` and `watch` do so by themselves."""
        self._tried = self._in_use = text
        self._doubted = None
        if not self._copies:
            return
        try:
            descriptor, draft = tempfile.mkstemp(dir=self._copies)
            with open(descriptor, "wb") as file:
                file.write(text.encode())
            os.replace(draft, self._copies / self._copy_name)
        except OSError as error:
            log.warning("cannot keep a copy of %s for new workers: %s", self._path, error.strerror)

    async def _follow(
        self, interval: float, what: str, apply: Callable[[T], None], guard: Guard[T] | None
    ) -> None:
        seen, looks, replaced = self._tried, 0, False
        while True:
            await asyncio.sleep(interval)
            try:
                inode_before, self._inode = self._inode, None
                text, self._inode = await self._look_or_revoke(guard)
                if text != seen:
                    seen, looks = text, 0
                    replaced = inode_before not in (None, self._inode)
                looks += 1
                # Act on the second sight of a text: the first may be a half-written file.
                is_new = looks > 1 and text != self._tried
                if is_new or (looks == DOUBT_LOOKS and text == self._doubted):
                    await self._take(text, replaced, not is_new, apply, guard)
                if text == self._in_use:
                    self._refused.pop(self._path, None)
            except ConfigError as error:
                if self._refused.get(self._path) != (what, str(error)):
                    log.error("keeping the current %s: %s", what, error)
                self._refused[self._path] = what, str(error)

    async def _take(
        self,
        text: str,
        replaced: bool,
        has_lasted: bool,
        apply: Callable[[T], None],
        guard: Guard[T] | None,
    ) -> None:
        """Raises ConfigError.

        A text that may be cut is taken once it `has_lasted`, or if its file `replaced` the one
        before, as by a rename, which is how writers say that they have finished.
        """
        old = self._in_use
        ending, reached = await asyncio.to_thread(cuts.judge, old, text)
        may_be_meant = ending in (Ending.OPEN_LINE, Ending.SHORTER)
        self._doubted = text if may_be_meant else None
        try:
            found = await asyncio.to_thread(self._parse, text)
            if ending is Ending.CUT or not (ending is Ending.WHOLE or replaced):
                if guard and may_be_meant:
                    guard.check_doubted(found)
                if not (may_be_meant and has_lasted):
                    hint = "It will apply if it stays as it is." if may_be_meant else ""
                    raise ConfigError([Problem(str(self._path), 0, (), ending.value, hint)])
            apply(found)
        except ConfigError:
            if guard:
                # A cut alone cannot have changed anything before it.
                was_edited = has_lasted and ending is Ending.SHORTER and not old.startswith(text)
                await guard.revoke(old if was_edited else reached, text)
            raise
        self.keep(text)

    async def _look_or_revoke(self, guard: Guard[T] | None) -> tuple[str, int | None]:
        """Raises ConfigError. The edit that removes a key may also spoil the file's encoding."""
        try:
            return await asyncio.to_thread(self._look)
        except ConfigError:
            if guard and (text := await asyncio.to_thread(self._read_despite_encoding)):
                change = await asyncio.to_thread(cuts.judge, self._in_use, text)
                await guard.revoke(change.reached, text)
                self._tried = "\0"  # Any readable text is news, and the old one gives keys back.
            raise

    def _read_despite_encoding(self) -> str:
        """Keys are ASCII, with zero bytes between in UTF-16. Empty if it has another fault."""
        with suppress(OSError):
            if self._path.is_file() and self._path.stat().st_size <= self._max_bytes:
                return self._path.read_text("ascii", "ignore").replace("\0", "")
        return ""

    def _look(self) -> tuple[str, int | None]:
        """The text and the inode. Raises ConfigError."""
        while True:
            inode = _inode_of(self._path)
            text = read_text(self._path, self._max_bytes)
            if inode == _inode_of(self._path):
                return text, inode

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
            return (self._copies / self._copy_name).read_bytes().decode() if self._copies else None
        except FileNotFoundError:
            return None

    def _parse(self, text: str) -> T:
        self._tried = text
        return self._parser(text, str(self._path))


def _inode_of(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None
