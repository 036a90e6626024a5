"""Times one request, and judges whether its answer was whole."""

import json
import math
import re
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from http import HTTPStatus
from operator import sub
from statistics import fmean
from time import monotonic

from warmroute.core import Usage
from warmroute.loadgen.request_spec import RequestSpec
from warmroute.loadgen.tokens import Counter
from warmroute.net.client import Connection, Failure
from warmroute.report.results import BY_EVENTS, BY_SERVER, BY_TOKENIZER, Row
from warmroute.wire.replies import MAX_LINE_BYTES, TEXT, read_usage
from warmroute.wire.verdicts import says_too_long

BACKEND_HEADER = b"x-warmroute-endpoint"
MAX_KEPT_BYTES = 16 << 20
MAX_ERROR_BYTES = 1000
# The text of this many events shows how a reply's tokens are spread over its events.
SAMPLED_EVENTS = 32
# The one cause that is not the server's fault.
TOO_LONG = "Longer than the context"

_ERROR = re.compile(rb'"error": ?[{"]|"object": ?"error"')
_ENDED = re.compile(rb'data: ?\[DONE\]|"finish_reason": ?"')
_WORDS = re.compile(
    rb'"(?:content|text|reasoning|reasoning_content|arguments)": ?("(?:[^"\\]|\\.)*")'
)
_ANSWER = re.compile(rb'"(?:content|text)": ?("(?:[^"\\]|\\.)*")')
_CHOICE = re.compile(rb'"choices": ?\[ ?\{')
_ROLE = re.compile(rb'"role": ?"')
_MESSAGE = re.compile(rb'"(?:message|error|detail)": ?"((?:[^"\\]|\\.){0,200})')


class Ending(Enum):
    # The reply never said why its answer ended.
    CUT = auto()
    # The model chose to end it.
    STOPPED = auto()
    WHOLE = auto()


class Call:
    """It reads completions and chat. `TypedCall` reads the other APIs."""

    max_line_bytes = MAX_LINE_BYTES
    connection: Connection
    reply_headers: dict[bytes, bytes]

    def __init__(
        self,
        row: Row,
        ask: RequestSpec,
        forced: bool,
        counter: Counter,
        done: Callable[["Call"], None],
        context_tokens: int = 0,
        keeps_answer: bool = False,
    ) -> None:
        """`context_tokens` is the model's limit as the server lists it, if it does."""
        self.row = row
        # When each event with tokens came. Until the end, only those with text.
        self.times: list[float] = []
        # Events that may hold a token without text: in the answer, and with its finish reason.
        self._textless: list[float] = []
        self._textless_end: list[float] = []
        self._has_choices = False
        self._sampled_events: list[bytes] = []
        self._context_tokens, self._keeps = context_tokens, keeps_answer or counter.exact
        self._ask = ask._replace(messages=(), verbatim=None)
        self._forced, self._counter, self._done = forced, counter, done
        self._streamed: bool | None = None
        self._rest = self._error = self._last_pieces = b""
        self._kept: list[bytes] = []
        self._room = MAX_KEPT_BYTES

    def on_data(self, reply: Connection, data: bytes, done: bool) -> None:
        now = monotonic()
        if self._streamed is None:
            self.reply_headers = by_name = dict(reply.headers)
            self.row.backend = by_name.get(BACKEND_HEADER, b"").decode("latin-1")[:200]
            is_stream = by_name.get(b"content-type", b"").startswith(b"text/event-stream")
            self._streamed = is_stream and reply.status == 200
        if self._streamed:
            if self._rest or data[-1:] != b"\n":
                lines, _, rest = (self._rest + data + b"\n" * done).rpartition(b"\n")
                data, self._rest = lines + b"\n", rest[-self.max_line_bytes :]
            self._read_events(data, now)
        if (self._keeps or not self._streamed) and self._room > 0:
            self._kept.append(data)
            self._room -= len(data)
        if done:
            self._judge(reply.status)
            self._end(now)

    def on_failure(self, failure: Failure) -> None:
        self.row.cause = "Timeout" if failure is Failure.SILENT else f"Server {failure.value}"
        self._end(monotonic())

    def gaps(self) -> list[float]:
        """Before each token but those that opened the answer."""
        row, times = self.row, self.times
        later = times[bisect_right(times, times[0]) - 1 :]
        gaps = list(map(sub, later[1:], later))
        shared = int(row.output_tokens - row.opening_tokens) - len(gaps)
        if shared < 0 and self._textless_end:
            return gaps[:-1]  # The last event held only the finish reason.
        # Tokens that shared an event with another came no time after it.
        return gaps + [0.0] * min(shared, 100_000)

    def answer(self) -> str:
        """What a client sends back in the next turn, which leaves out reasoning."""
        return _text(b"".join(self._kept), _ANSWER)

    def _generated(self, whole: bytes) -> str:
        return _text(whole, _WORDS)

    def _sampled_lengths(self) -> list[int]:
        """Of the text in each of the first events that have any."""
        return [len(_text(event, _WORDS)) for event in self._sampled_events]

    def _usage(self, whole: bytes) -> Usage:
        return read_usage(self._last_pieces or whole)

    def _ending(self, whole: bytes) -> Ending:
        if re.search(rb'"finish_reason": ?"stop"', self._last_pieces or whole):
            return Ending.STOPPED
        is_cut = self._streamed and not _ENDED.search(self._last_pieces)
        return Ending.CUT if is_cut else Ending.WHOLE

    def _read_body(self, whole: bytes) -> bool:
        """Whether it is an answer in this API."""
        return b'"choices"' in whole

    def _read_events(self, lines: bytes, now: float) -> None:
        if lines.count(b"data:") == 1 and TEXT.search(lines):
            self.times.append(now)
            if len(self.times) <= SAMPLED_EVENTS:
                self._sampled_events.append(lines)
        else:
            self._sort_events(lines, now)
        if b'"error"' in lines and (found := _ERROR.search(lines)):
            self._error = lines[found.start() :][:MAX_ERROR_BYTES]
        self._last_pieces = self._last_pieces[-700:] + lines

    def _sort_events(self, data: bytes, now: float) -> None:
        for event in data.split(b"\n"):
            if TEXT.search(event):
                self.times.append(now)
                if len(self.times) <= SAMPLED_EVENTS:
                    self._sampled_events.append(event)
            elif _CHOICE.search(event):
                is_first, self._has_choices = not (self._has_choices or self.times), True
                if _ENDED.search(event):
                    self._textless_end.append(now)
                elif not (is_first and _ROLE.search(event)):
                    self._textless.append(now)

    def _time_textless_tokens(self, tokens: int | None) -> None:
        """Special tokens have no text. Nor do keep-alives, which the server's count rules out."""
        times, textless = self.times, self._textless
        if tokens is None or not 0 <= tokens - len(times) - len(textless) <= 1:
            # Events and tokens do not match, so one before the first text may be either.
            textless = [at for at in textless if not times or at >= times[0]]
        if tokens is not None:
            textless = (textless + self._textless_end)[: max(0, tokens - len(times))]
        if textless:
            self.times = sorted(times + textless)

    def _opening_tokens(self, tokens: int) -> int:
        """Servers count only the whole answer, so its text shows how much of it came first."""
        times = self.times
        events = bisect_right(times, times[0])
        if events == len(times):
            return tokens
        if tokens <= len(times) or times[0] in self._textless:
            return events
        # With tokens to spare, an empty last event is more likely only the finish reason.
        if (later_events := len(times) - events - len(self._textless_end)) <= 0:
            return tokens
        lengths = self._sampled_lengths()
        first, later = sum(lengths[:events]), lengths[events:]
        if not (first and later):
            return events
        share = first / (first + fmean(later) * later_events)
        return min(max(round(tokens * share), events), tokens - later_events)

    def _is_too_long(self, status: int, error: bytes) -> bool:
        """Our count is an estimate, so the server's word is taken too, if it names its limit."""
        limit = self._context_tokens
        if not limit or not (status in (400, 413, 422) or (self._error and says_too_long(error))):
            return False
        if self._ask.prompt_tokens + self._ask.output_tokens > limit:
            return True
        return says_too_long(error) and re.search(rb"\b%d\b" % limit, error) is not None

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
        if status != 200 or self._error or not (self._streamed or self._read_body(whole)):
            row.cause = "Error event" if self._error else _status_label(status)
            if self._is_too_long(status, self._error or whole):
                row.cause = TOO_LONG
            if said := _MESSAGE.search(self._error or whole):
                row.message = said[1].decode("utf-8", "replace")
            return
        prompt, output, cached = self._usage(whole)
        self._time_textless_tokens(output)
        row.prompt_tokens = math.nan if prompt is None else prompt
        row.cached_tokens = math.nan if cached is None else cached
        if output is not None:
            row.output_tokens, row.counted_by = output, BY_SERVER
        elif self._counter.exact:
            row.output_tokens = self._counter.count(self._generated(whole))
            row.counted_by = BY_TOKENIZER
        else:
            estimate = (
                len(self.times) if self._streamed else self._counter.count(self._generated(whole))
            )
            row.output_tokens, row.counted_by = estimate, BY_EVENTS
        if self.times:
            row.opening_tokens = self._opening_tokens(int(row.output_tokens))
        wanted = self._ask.output_tokens
        # Text does not always tokenize back to the tokens that made it.
        least = {BY_SERVER: wanted, BY_TOKENIZER: wanted // 2, BY_EVENTS: 0}[row.counted_by]
        ending = self._ending(whole)
        stopped = ending is Ending.STOPPED
        if ending is Ending.CUT:
            row.cause = "Stream cut short" if self._streamed else "Ended early"
        elif self._forced and (row.output_tokens < least or (stopped and output is None)):
            row.cause = "Ended early"
            row.message = f"{row.output_tokens:g} of {wanted} forced tokens"


def _status_label(status: int) -> str:
    if status == 200:
        return "200 - Not a completion"
    with suppress(ValueError):
        return f"{status} - {'Rate Limit' if status == 429 else HTTPStatus(status).phrase}"
    return str(status)


def _text(reply: bytes, strings: re.Pattern[bytes]) -> str:
    """All generated text, to be counted in one piece."""
    with suppress(ValueError):
        return "".join(json.loads(b"[%b]" % b",".join(strings.findall(reply))))
    return ""
