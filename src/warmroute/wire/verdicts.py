"""Whether a reply with status 200 is really an answer.

An engine sends a stream's status before it has run anything, so its failures come as events.
Quotes inside a JSON string are escaped, so generated text cannot imitate what is looked for here.
"""

import re
from typing import NamedTuple

from warmroute.core.faults import Fault

_ERROR = re.compile(
    rb'^(?:error:|event: ?(?:error|response\.failed)\r?$|(?:data: ?)?\{\s*"(?:error" ?: ?[{"]'
    rb'|(?:object|type)" ?: ?"error"))',
    re.MULTILINE,
)
_STATUS = re.compile(rb'"(?:code|status_code)" ?: ?"?([45]\d\d)\b')
_CLIENT_ERROR = re.compile(rb'"type" ?: ?"(?:invalid_request_error|BadRequestError)"')
_ABORTED = re.compile(rb'"finish_reason" ?: ?(?:\{"type" ?: ?)?"(?:abort|error)"')
_FINISHED = re.compile(
    rb'"(?:finish|stop)_reason" ?: ?["{]|"type" ?: ?"(?:message_stop|response\.(?:in)?complete)'
)
_LAST_EVENT = re.compile(
    rb"^(?:data: ?\[DONE\]|event: ?(?:message_stop|response\.(?:completed|incomplete)))",
    re.MULTILINE,
)
# As vLLM, SGLang and llama.cpp word it.
_TOO_LONG = re.compile(
    rb"maximum (?:context|model|allowed) length|model's context length|available context size"
    rb"|cannot be greater than max_model_len"
)
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")


class Failed(NamedTuple):
    fault: Fault
    # Where the event that tells of it begins.
    at: int = 0
    # The status that the engine would have sent, had it not sent 200 already.
    status: int = 500

    @property
    def blames_server(self) -> bool:
        return self.status >= 500 or self.status == 429

    @property
    def servers_fault(self) -> Fault:
        """What is held against the server, if it is blamed."""
        return Fault.BUSY if self.status in (429, 503) else self.fault


def in_events(data: bytes) -> Failed | None:
    """The first failure among whole events."""
    if found := _ERROR.search(data):
        at = _event_start(data, found.start())
        if code := _STATUS.search(data, at):
            return Failed(Fault.ERROR_EVENT, at, int(code[1]))
        return Failed(Fault.ERROR_EVENT, at, 400 if _CLIENT_ERROR.search(data, at) else 500)
    if found := _ABORTED.search(data):
        return Failed(Fault.ABORTED, _event_start(data, found.start()))
    return None


def in_body(data: bytes, content_type: bytes) -> Failed | None:
    """For the whole body of a reply that is not streamed."""
    if not data or data.isspace():
        return Failed(Fault.EMPTY)
    if content_type.startswith(b"text/html"):  # Such as the error page of a proxy in between.
        return Failed(Fault.GARBLED)
    if _ERROR.match(data) or b'"abort"' in data or b'"error"' in data:
        return in_events(data)
    return None


def says_too_long(error: bytes) -> bool:
    """Whether an engine's error is about its context limit."""
    return _TOO_LONG.search(error) is not None


def has_finished(data: bytes) -> bool:
    """Whether these events say why the answer ended."""
    return _FINISHED.search(data) is not None


def ends_stream(data: bytes) -> bool:
    """Whether the last of these events is the one at which a client stops reading."""
    return _LAST_EVENT.search(data, _event_start(data, len(data.rstrip()))) is not None


def whole_events_end(data: bytes) -> int:
    """Where the last whole event ends."""
    return max((at + len(end) for end in _EVENT_ENDS if (at := data.rfind(end)) >= 0), default=0)


def _event_start(data: bytes, inside: int) -> int:
    return whole_events_end(data[:inside])
