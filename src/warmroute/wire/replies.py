"""Watches a reply go by for its first token and its usage, however it is cut into pieces."""

import re

from warmroute.core import Usage
from warmroute.core.records import NO_USAGE

# A longer event is relayed like any other, but only its end is looked at.
MAX_LINE_BYTES = 64 * 1024
_USAGE_BYTES = 2048

# Quotes inside a JSON string are escaped, so generated text cannot imitate these keys.
TEXT = re.compile(
    rb'"(?:content|text|delta|reasoning|reasoning_content|thinking|arguments|partial_json)"'
    rb': ?"[^"]'
)
_COUNT = re.compile(
    rb'"(prompt|input|completion|output|cached|cache_read_input|cache_creation_input)_tokens"'
    rb"\s*:\s*(\d{1,12})"
)


def is_plain(data: bytes) -> bool:
    """Whether these are whole events that tell of no failure, no usage and no finish reason."""
    # For bytes, `find` takes half the time of `in`.
    return (
        data[-2:] == b"\n\n"
        and data.find(b"error") < 0
        and data.find(b'"abort"') < 0
        and data.find(b'_tokens"') < 0
        and data.find(b'"finish_reason":"') < 0
    )


class StreamWatcher:
    """For server-sent events. It looks only at whole lines."""

    __slots__ = ("_counts", "_rest", "events", "has_text")

    def __init__(self) -> None:
        self.events = 0
        self.has_text = False
        self._rest = b""
        self._counts: dict[bytes, bytes] = {}

    def feed(self, data: bytes) -> None:
        if self._rest or data[-1:] != b"\n":
            lines, _, rest = (self._rest + data).rpartition(b"\n")
            data, self._rest = lines, rest[-MAX_LINE_BYTES:]
        self.events += data.count(b"data:")
        if b'_tokens"' in data:
            # A response repeats its request's tools before its usage, with any keys they like.
            for line in data.split(b"\n"):
                self._counts.update(_COUNT.findall(line, max(0, line.rfind(b'"usage":'))))
        if not self.has_text and TEXT.search(data):
            self.has_text = True

    @property
    def is_steady(self) -> bool:
        """Whether `feed` would do nothing with plain events but count them."""
        return self.has_text and not self._rest

    @property
    def usage(self) -> Usage:
        return _usage(self._counts)


class BodyWatcher:
    """For one JSON object, of any size. It keeps what follows the last "usage" key."""

    __slots__ = ("_found", "_tail")

    events = 0
    has_text = False

    def __init__(self) -> None:
        self._tail = b""
        self._found = b""

    def feed(self, data: bytes) -> None:
        if self._found:
            self._found += data[: _USAGE_BYTES - len(self._found)]
        data = self._tail + data
        if (at := data.rfind(b'"usage":')) >= 0:
            self._found = data[at : at + _USAGE_BYTES]
        self._tail = data[-7:]

    @property
    def usage(self) -> Usage:
        return read_usage(self._found)


def read_usage(data: bytes) -> Usage:
    return _usage(dict(_COUNT.findall(data)))


def _usage(counts: dict[bytes, bytes]) -> Usage:
    if not counts:
        return NO_USAGE
    get = counts.get
    prompt = get(b"prompt") or get(b"input")
    output = get(b"completion") or get(b"output")
    read = get(b"cache_read_input")
    cached = get(b"cached") or read
    # Anthropic's input_tokens leaves out what came from or went into the cache.
    apart = int(read) + int(get(b"cache_creation_input", 0)) if read else 0
    return Usage(
        int(prompt) + apart if prompt else None,
        int(output) if output else None,
        int(cached) if cached else None,
    )
