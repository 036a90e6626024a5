"""Reads a page that a server offers, following redirects that stay on that server."""

import asyncio
import re
from dataclasses import dataclass
from urllib.parse import urljoin, urlsplit

from warmroute.net.client import Connection, Failure, Origin, fetch

_REDIRECTS = (301, 302, 303, 307, 308)
# Engines need one, to add a slash. The limit ends a loop.
MAX_REDIRECTS = 3


@dataclass
class Scrape:
    origin: Origin
    # The URL that `origin` stands for, with any path that it puts before ours.
    base_url: str
    path: bytes
    interval: float
    # Where the last redirect led, so that later reads take one request.
    moved_to: bytes = b""

    async def read(self, lines: bytes, timeout: float) -> tuple[int, bytes]:
        """Status and body. A redirect that is not followed gives its own. Raises FetchError."""
        target = self.moved_to or self.path
        status, body = await fetch(self.origin, target, lines, timeout)
        for _ in range(MAX_REDIRECTS):
            if status not in _REDIRECTS:
                break
            location = await _location(self.origin, target, lines, timeout)
            if not (target := redirect_target(self.base_url, target, location)):
                break
            status, body = await fetch(self.origin, target, lines, timeout)
        self.moved_to = target if status == 200 else b""
        return status, body


def redirect_target(base_url: str, asked: bytes, location: bytes) -> bytes:
    """Empty if it leads outside `base_url`, where neither we nor the backend key may be sent."""
    if not re.fullmatch(rb"[!-~]+", location):
        return b""
    try:
        base, new = (
            urlsplit(base_url),
            urlsplit(urljoin(base_url + asked.decode(), location.decode())),
        )
        port = new.port or (443 if new.scheme == "https" else 80)
    except ValueError:
        return b""
    same = (new.scheme, new.hostname, port) == (base.scheme, base.hostname, base.port)
    if not (same and new.path.startswith(base.path + "/")):
        return b""
    return (new.path.removeprefix(base.path) + (new.query and f"?{new.query}")).encode()


class _Location:
    def __init__(self) -> None:
        self.value = b""
        self.known = asyncio.Event()
        self.complete = False

    def on_data(self, reply: Connection, data: bytes, done: bool) -> None:
        self.value, self.complete = dict(reply.headers).get(b"location", b"").strip(), done
        self.known.set()

    def on_failure(self, failure: Failure) -> None:
        self.known.set()


async def _location(origin: Origin, target: bytes, lines: bytes, timeout: float) -> bytes:
    """Asks again, because `fetch` keeps no headers."""
    found = _Location()
    timer = asyncio.get_running_loop().call_later(timeout, found.known.set)
    connection = origin.send(b"GET", target, lines, b"", found)
    try:
        await found.known.wait()
    finally:
        timer.cancel()
        if not found.complete:
            connection.abandon()
    return found.value
