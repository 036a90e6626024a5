"""Which base model an adapter is for, going by the name in its config.

An engine never compares the two: it loads any adapter whose shapes fit, and answers with it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from warmroute.core.api.records import Endpoint

# Only a bound on memory.
MAX_SEEN = 1000
# A download in Hugging Face's cache, whose path still tells the repository.
_CACHED = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/")


class Base(NamedTuple):
    """One entry of a server's list."""

    name: str
    # The repository or path that the weights came from. The name may be any alias.
    root: str
    # The server's first name for that root.
    served: str


class Match(IntEnum):
    NONE = 0
    # One of the two is a path or a bare name, and they end the same.
    ALIKE = 1
    SAME = 2


def listed_bases(endpoint: Endpoint) -> list[Base]:
    """vLLM lists each served name with the same `root`. They all stand for the first."""
    first: dict[str, str] = {}
    found = []
    for name in endpoint.base_models:
        root = (endpoint.models or {})[name].get("root")
        root = root if root and isinstance(root, str) else name
        found.append(Base(name, root, first.setdefault(root, name)))
    return found


def repository(name: str) -> str:
    """Empty for a local path. What could be either, such as models/big, counts as a repository."""
    if cached := _CACHED.search(name):
        return f"{cached[1]}/{cached[2]}".lower()
    is_path = name.startswith(("/", ".", "~")) or name.count("/") > 1
    return "" if is_path else name.lower()


def match(trained_on: str, base: Base) -> Match:
    wanted, held = repository(trained_on), repository(base.root)
    if trained_on == base.root or (wanted and wanted == held):
        return Match.SAME
    last, last_of_root = _last_part(wanted or trained_on), _last_part(held or base.root)
    if wanted and "/" in held:
        # The root outranks an alias, but a quantised copy is often served under its source's name.
        if trained_on == base.name and last in last_of_root:
            return Match.SAME
        return Match.ALIKE if wanted == last_of_root else Match.NONE
    if trained_on == base.name:
        return Match.SAME
    return Match.ALIKE if last in (last_of_root, _last_part(base.name)) else Match.NONE


class SeenBases:
    """None is forgotten, or the adapters of a model that is scaled to zero would go to another."""

    def __init__(self) -> None:
        self._seen: set[Base] = set()
        self._present: set[Base] = set()
        self._matches: dict[str, str] = {}
        # The served name, if there has only ever been one.
        self.only = ""

    def update(self, listed: Iterable[Base]) -> bool:
        """Takes all that the servers list now. True if that has changed."""
        before, self._present = self._present, set(listed)
        if self._present == before:
            return False
        if len(self._seen) < MAX_SEEN:
            self._seen |= self._present
        served = {base.served for base in self._seen}
        self.only = served.pop() if len(served) == 1 else ""
        self._matches.clear()
        return True

    def matching(self, trained_on: str) -> str:
        """The served name of the model that a config names. Empty if none, or if it is unclear."""
        if trained_on not in self._matches:
            if len(self._matches) >= MAX_SEEN:
                self._matches.clear()
            self._matches[trained_on] = self._find(trained_on) if trained_on else ""
        return self._matches[trained_on]

    def _find(self, trained_on: str) -> str:
        for bases in (self._present, self._seen):
            if same := [b.served for b in bases if match(trained_on, b) is Match.SAME]:
                return min(same)
            alike = {b.served for b in bases if match(trained_on, b)}
            if alike:
                return alike.pop() if len(alike) == 1 else ""
        return ""


def _last_part(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2].lower()
