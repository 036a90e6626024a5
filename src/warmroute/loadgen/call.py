"""Times one request, and judges whether its answer was whole."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from time import monotonic

from warmroute.loadgen.data import Ask
from warmroute.loadgen.tokens import Counter
from warmroute.net.client import Connection, Failure
from warmroute.report.results import BY_EVENTS, BY_SERVER, BY_TOKENIZER, Row
from warmroute.wire.replies import MAX_LINE_BYTES, TEXT, read_usage

BACKEND_HEADER = b"x-warmroute-endpoint"
MAX_KEPT_BYTES = 16 << 20

_ERROR = re.compile(rb'"error": ?[{"]|"object": ?"error"')
_ENDED = re.compile(rb'data: ?\[DONE\]|"finish_reason": ?"')
_WORDS = re.compile(
    rb'"(?:content|text|reasoning|reasoning_content|arguments)": ?("(?:[^"\\]|\\.)*")'
)
_MESSAGE = re.compile(rb'"(?:message|error|detail)": ?"((?:[^"\\]|\\.){0,200})')


class Call:
    __slots__ = (
        "_ask",
        "_counter",
        "_done",
        "_error",
        "_forced",
        "_kept",
        "_last_pieces",
        "_rest",
        "_room",
        "_streamed",
        "connection",
        "row",
        "times",
    )

    connection: Connection

    def __init__(
        self, row: Row, ask: Ask, forced: bool, counter: Counter, done: Callable[["Call"], None]
    ) -> None:
        self.row = row
        # When each event with text came.
        self.times: list[float] = []
        self._ask = ask._replace(messages=(), verbatim=None)
        self._forced, self._counter, self._done = forced, counter, done
        self._streamed: bool | None = None
        self._rest = self._error = self._last_pieces = b""
        self._kept: list[bytes] = []
        self._room = MAX_KEPT_BYTES

    def on_data(self, reply: Connection, data: bytes, done: bool) -> None:
        now = monotonic()
        if self._streamed is None:
            by_name = dict(reply.headers)
            self.row.backend = by_name.get(BACKEND_HEADER, b"").decode("latin-1")[:200]
            is_stream = by_name.get(b"content-type", b"").startswith(b"text/event-stream")
            self._streamed = is_stream and reply.status == 200
        if self._streamed:
            if self._rest or data[-1:] != b"\n":
                lines, _, rest = (self._rest + data + b"\n" * done).rpartition(b"\n")
                data, self._rest = lines + b"\n", rest[-MAX_LINE_BYTES:]
            if TEXT.search(data):
                events = data.count(b"data:")
                if events > 1:
                    events = sum(1 for line in data.split(b"\n") if TEXT.search(line))
                self.times += [now] * events
            if b'"error"' in data and (found := _ERROR.search(data)):
                self._error = data[found.start() :][:1000]
            self._last_pieces = self._last_pieces[-700:] + data
        if (self._counter.exact or not self._streamed) and self._room > 0:
            self._kept.append(data)
            self._room -= len(data)
        if done:
            self._judge(reply.status)
            self._end(now)

    def on_failure(self, failure: Failure) -> None:
        self.row.cause = "Timeout" if failure is Failure.SILENT else f"Server {failure.value}"
        self._end(monotonic())

    def _end(self, now: float) -> None:
        row = self.row
        row.end = now
        if math.isnan(row.prompt_tokens):
            row.prompt_tokens = self._ask.prompt_tokens
        if self.times:
            row.first_token, row.last_token = self.times[0], self.times[-1]
        self._done(self)

    def _judge(self, status: int) -> None:
        row, whole = self.row, b"".join(self._kept)
        if status != 200 or self._error or (not self._streamed and b'"choices"' not in whole):
            row.cause = "Error event" if self._error else _status_label(status)
            if said := _MESSAGE.search(self._error or whole):
                row.message = said[1].decode("utf-8", "replace")
            return
        prompt, output, cached = read_usage(self._last_pieces or whole)
        row.prompt_tokens = math.nan if prompt is None else prompt
        row.cached_tokens = math.nan if cached is None else cached
        if output is not None:
            row.output_tokens, row.counted_by = output, BY_SERVER
        elif self._counter.exact:
            row.output_tokens, row.counted_by = self._counter.count(_text(whole)), BY_TOKENIZER
        else:
            estimate = len(self.times) if self._streamed else self._counter.count(_text(whole))
            row.output_tokens, row.counted_by = estimate, BY_EVENTS
        wanted = self._ask.output_tokens
        # Text does not always tokenize back to the tokens that made it.
        least = {BY_SERVER: wanted, BY_TOKENIZER: wanted // 2, BY_EVENTS: 0}[row.counted_by]
        stopped = re.search(rb'"finish_reason": ?"stop"', self._last_pieces or whole)
        if self._streamed and not _ENDED.search(self._last_pieces):
            row.cause = "Stream cut short"
        elif self._forced and (row.output_tokens < least or (stopped and output is None)):
            row.cause = "Ended early"
            row.message = f"{row.output_tokens:g} of {wanted} forced tokens"


def _status_label(status: int) -> str:
    if status == 200:
        return "200 - Not a completion"
    with suppress(ValueError):
        return f"{status} - {'Rate Limit' if status == 429 else HTTPStatus(status).phrase}"
    return str(status)


def _text(reply: bytes) -> str:
    """All generated text, to be counted in one piece."""
    with suppress(ValueError):
        return "".join(json.loads(b"[%b]" % b",".join(_WORDS.findall(reply))))
    return ""
