"""Watches a reply go by for its first token and its usage, however it is cut into pieces."""

import re
from typing import Protocol

from warmroute.core import Usage
from warmroute.core.api.records import NO_USAGE
from warmroute.wire import envelope
from warmroute.wire.json_members import Members

# Of a longer event that comes in pieces, only the end is looked at.
MAX_LINE_BYTES = 64 * 1024

# Quotes inside a JSON string are escaped, so generated text cannot imitate these keys. Routes that
# take and give tokens send their ids alone.
TEXT = re.compile(
    rb'"(?:content|text|delta|reasoning|reasoning_content|thinking|arguments|partial_json)"'
    rb': ?"[^"]|"(?:token|output)_ids": ?\[\d'
)
_COUNT = re.compile(
    rb'"(prompt|input|completion|output|total|cached|cache_read_input|cache_creation_input)'
    rb'_tokens"'
    rb"\s*:\s*(\d{1,12})"
)
# Ollama's counts are members of its reply, or of the last line of its stream.
_OLLAMA_COUNT = re.compile(rb'\s*"(prompt_)?eval_count"\s*:\s*(\d{1,12})\s*')
# Room for one count, so that a server that repeats them takes no more memory.
_COUNT_BYTES = 64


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


def has_text(events: bytes) -> bool:
    """Whether any of these events has a token."""
    if b'"response":' not in events:
        return TEXT.search(events) is not None
    # A response's first events repeat its request's tools and metadata, with any keys they like.
    searched = 0
    for line_at, line_end, event in envelope.in_events(events):
        if isinstance(whole := event.response, envelope.Envelope):
            if TEXT.search(events, searched, line_at) or TEXT.search(whole.output):
                return True
            searched = line_end
    return TEXT.search(events, searched) is not None


class Backlog(Protocol):
    """Plain events that the client has been sent, and that nothing else has seen yet."""

    events: int

    def hand_over(self) -> bytes:
        """All of them. It takes no more after this."""


class StreamWatcher:
    """For server-sent events. It looks only at whole lines."""

    __slots__ = ("_counts", "_events", "_rest", "_totals", "backlog", "has_text")

    def __init__(self) -> None:
        self._events = 0
        self.backlog: Backlog | None = None
        self.has_text = False
        self._rest = b""
        self._counts: dict[bytes, bytes] = {}
        # The sums over the events that have usage and no choice.
        self._totals: dict[bytes, int] = {}

    def feed(self, data: bytes) -> None:
        if self._rest or data[-1:] != b"\n":
            lines, _, rest = (self._rest + data).rpartition(b"\n")
            data, self._rest = lines, rest[-MAX_LINE_BYTES:]
        self._events += data.count(b"data:")
        if b'_tokens"' in data:
            events = envelope.in_events(data)
            for line_at, line_end, event in events:
                if data.find(b'_tokens"', line_at, line_end) >= 0:
                    self._count(event)
            if not events:  # Only the end of a very long event is here, and its usage is near that.
                self._counts.update(_COUNT.findall(data.rpartition(b'"usage":')[2]))
        if not self.has_text and has_text(data):
            self.has_text = True

    def count(self, plain_events: bytes) -> None:
        self._events += plain_events.count(b"data:")

    @property
    def events(self) -> int:
        return self._events + self.backlog.events if self.backlog else self._events

    @property
    def is_steady(self) -> bool:
        """Whether `feed` would do nothing with plain events but `count` them."""
        return self.has_text and not self._rest

    @property
    def usage(self) -> Usage:
        return _usage(self._counts)

    def _count(self, event: envelope.Envelope) -> None:
        """Most counts replace earlier ones, but TensorRT-LLM closes each prompt with its own."""
        counts = dict(_COUNT.findall(event.counts))
        if event.choices == []:
            for name, count in counts.items():
                self._totals[name] = self._totals.get(name, 0) + int(count)
                counts[name] = b"%d" % self._totals[name]
        self._counts.update(counts)


class BodyWatcher:
    """For one JSON object, of any size."""

    __slots__ = ("_counts", "_members")

    events = 0
    has_text = False

    def __init__(self) -> None:
        self._counts = b""
        self._members: Members | None = None

    def feed(self, data: bytes) -> None:
        # Most replies come in one piece, and one call then finds the counts.
        may_be_whole = self._members is None and data[:1] == b"{" and data[-1:] == b"}"
        whole = envelope.read_all(data) if may_be_whole else ()
        if whole and whole[0].eval_count is None:
            self._counts = whole[0].counts
            return
        self._members = self._members or Members()
        for part, is_member in self._members.feed(data):
            if is_member and part.lstrip().startswith((b'"usage"', b'"meta_info"')):
                self._counts = part
            elif is_member and (found := _OLLAMA_COUNT.fullmatch(part)):
                name = b"prompt" if found[1] else b"completion"
                self._counts = self._counts[-_COUNT_BYTES:] + b'"%b_tokens":%b,' % (name, found[2])

    @property
    def usage(self) -> Usage:
        return read_usage(self._counts)


def read_usage(data: bytes) -> Usage:
    """For bytes in which only the protocol has objects, such as a reply's usage."""
    return _usage(dict(_COUNT.findall(data)))


def _usage(counts: dict[bytes, bytes]) -> Usage:
    if not counts:
        return NO_USAGE
    get = {name: int(count) for name, count in counts.items()}.get
    output = get(b"completion", get(b"output"))
    prompt, cached = get(b"prompt"), get(b"cached")
    if prompt is None and (prompt := get(b"input")) is not None and cached is None:
        # Anthropic's input_tokens leaves out what came from or went into the cache. OpenAI's,
        # which comes with cached_tokens, does not.
        prompt += get(b"cache_read_input", 0) + get(b"cache_creation_input", 0)
    if prompt is None and (total := get(b"total")) is not None:  # All that a rerank tells.
        prompt = max(total - (output or 0), 0)
    return Usage(prompt, output, get(b"cache_read_input") if cached is None else cached)
