"""Keeps a faulty plugin from breaking a page that shows what it says."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from warmroute.core import Plugin

log = logging.getLogger(__name__)


@contextmanager
def guarded(plugin: Plugin, hook: str) -> Iterator[None]:
    """Logs an exception instead of raising it."""
    try:
        yield
    except Exception as error:
        leave_out(plugin, hook, error)


def leave_out(plugin: Plugin, hook: str, error: Exception) -> None:
    _warn_once(plugin.name, hook, f"{type(error).__name__}: {error}")


@lru_cache(maxsize=256)  # Pages are read every few seconds, and would repeat it each time.
def _warn_once(plugin: str, hook: str, fault: str) -> None:
    log.warning('leaving out what plugin "%s" gave from %s(): %s', plugin, hook, fault)
