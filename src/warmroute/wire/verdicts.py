"""Whether a reply with status 200 is really an answer.

An engine sends a stream's status before it has run anything, so its failures come as events. Each
API has its own way to tell of an abort, and some have none.
"""

import re
from typing import NamedTuple

from warmroute.core.api.faults import Fault
from warmroute.wire import envelope, sse
from warmroute.wire.apis import Api
from warmroute.wire.envelope import Envelope
from warmroute.wire.replies import TEXT, has_text, read_usage

# JSON has no line breaks inside its strings, so generated text cannot begin a line.
_ERROR_LINE = re.compile(rb"^(?:error:(.*)|event: ?(?:error|response\.failed)\r?$)", re.MULTILINE)
_STATUS = re.compile(r"[45]\d\d", re.ASCII)
_CLIENT_ERRORS = ("invalid_request_error", "BadRequestError")
_MAY_HAVE_FINISHED = re.compile(
    rb'"(?:finish|stop)_reason" ?: ?["{]|"type" ?: ?"(?:message_stop|response\.(?:in)?complete)'
)
_RESPONSE_ENDS = ("response.completed", "response.incomplete")
_LAST_EVENT = re.compile(
    rb"^(?:data: ?\[DONE\]|event: ?(?:message_stop|response\.(?:completed|incomplete)))",
    re.MULTILINE,
)
# As vLLM, SGLang and llama.cpp word it.
_TOO_LONG = re.compile(
    rb"maximum (?:context|model|allowed) length|model's context length|available context size"
    rb"|cannot be greater than max_model_len"
)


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


def can_judge(api: Api, content_type: bytes) -> bool:
    """Whether we know what an answer looks like on this route."""
    if api.raw_reply:  # Ollama's routes give plain JSON unless they stream.
        return api.generates and content_type.startswith(b"application/json")
    return api.read_prompts is not None


def may_fail(data: bytes) -> bool:
    """False for most events and replies, which then need no parsing."""
    # For bytes, `find` takes half the time of `in`.
    return (
        data.find(b"error") >= 0
        or data.find(b'"abort"') >= 0
        or data.find(b'output_tokens"') >= 0
        or data.find(b'"ERROR"') >= 0
        or data.find(b'"COMPLETE"') >= 0
    )


def in_events(data: bytes, had_text: bool = False) -> Failed | None:
    """The first failure among whole events. `had_text` is about those that came before."""
    if not may_fail(data):
        return None
    named = _ERROR_LINE.search(data)
    named_at = _event_start(data, named.start()) if named else len(data)
    for line_at, line_end, event in envelope.in_events(data):
        if line_at >= named_at:
            break
        if not may_fail(data[line_at:line_end]):
            continue
        if _is_error(event):
            return Failed(Fault.ERROR_EVENT, _event_start(data, line_at), _status(event))
        if _is_aborted(event) or (
            _made_nothing(event) and not (had_text or has_text(data[:line_at]))
        ):
            return Failed(Fault.ABORTED, _event_start(data, line_at))
    if named is None:
        return None
    # llama.cpp has the error on the line that names it.
    told = (named[1] or data[named.end() :]).strip()
    statuses = (_status(event) for _, _, event in envelope.in_events(told))
    return Failed(Fault.ERROR_EVENT, named_at, next(statuses, 500))


def in_body(data: bytes, content_type: bytes) -> Failed | None:
    """For the whole body of a reply that is not streamed."""
    if not data or data.isspace():
        return Failed(Fault.EMPTY)
    if content_type.startswith(b"text/html"):  # Such as the error page of a proxy in between.
        return Failed(Fault.GARBLED)
    if not (may_fail(data) or b'"eval_count"' in data):
        return None
    if not data.lstrip().startswith((b"{", b"[")):  # SGLang's prefill server answers in events.
        return in_events(data)
    for whole in envelope.read_all(data):
        for reply in envelope.read_all(whole.predictions) or [whole]:
            if _is_aborted(reply) or _made_nothing(reply):
                return Failed(Fault.ABORTED)
            if _is_error(reply):
                return Failed(Fault.ERROR_EVENT, 0, _status(reply))
    return None


def ends_empty(data: bytes, done: bool) -> Failed | None:
    """For the next events of a stream that has had neither a token nor a finish reason."""
    has_last = ends_stream(data)
    if not (done or has_last) or has_text(data) or has_finished(data):
        return None
    return Failed(Fault.EMPTY, _event_start(data, len(data.rstrip())) if has_last else len(data))


def says_too_long(error: bytes) -> bool:
    """Whether an engine's error is about its context limit."""
    return _TOO_LONG.search(error) is not None


def has_finished(data: bytes) -> bool:
    """Whether these events say why the answer ended."""
    return _MAY_HAVE_FINISHED.search(data) is not None and any(
        event.type in ("message_stop", *_RESPONSE_ENDS)
        or event.finish_reasons
        or event.reply.stop_reason
        or event.reply.finish_reason
        for _, _, event in reversed(envelope.in_events(data))
    )


def ends_stream(data: bytes) -> bool:
    """Whether the last of these events is the one at which a client stops reading."""
    return _LAST_EVENT.search(data, _event_start(data, len(data.rstrip()))) is not None


def _is_error(event: Envelope) -> bool:
    """Whether it tells of a failure in a way that the API's clients know for one."""
    if event.type == "message-end":
        return bool(event.reply.finish_reason == "ERROR")
    is_typed = event.type in ("error", "response.failed") or event.object == "error"
    return is_typed or isinstance(event.error, dict) or bool(event.error)


def _status(event: Envelope) -> int:
    error = event.error or event.reply.error
    told = error if isinstance(error, dict) else {"code": event.code, "type": event.type}
    for code in (told.get("code"), told.get("status_code")):
        if _STATUS.fullmatch(str(code)):
            return int(str(code))
    return 400 if told.get("type") in _CLIENT_ERRORS else 500


def _is_aborted(event: Envelope) -> bool:
    if event.type in ("message", "message_delta"):  # vLLM leaves out the reason that it cannot map.
        return event.reply.stop_reason is None
    if event.object == "response" or event.type in _RESPONSE_ENDS:
        return event.reply.status in ("failed", "cancelled")
    if event.type == "message-end":  # vLLM makes this up for a stream that stopped unfinished.
        return event.reply.finish_reason == "COMPLETE" and not event.counts
    reasons = event.finish_reasons
    return "abort" in reasons or "error" in reasons or event.finish_reason == "ERROR"


def _made_nothing(event: Envelope) -> bool:
    """vLLM's Responses and Cohere chat, and SGLang's Messages and Ollama, end an abort normally.

    A model that ends its answer at once has still made the token that says so.
    """
    if event.eval_count == 0:
        return True
    reply = event.reply
    ended = (
        (reply.object == "response" and reply.status == "completed")
        or reply.stop_reason == "end_turn"
        or reply.finish_reason == "COMPLETE"
    )
    if not ended or read_usage(event.counts).output_tokens != 0:
        return False
    # Some servers count nothing. Cohere's answer is one level down.
    holder = reply.message if isinstance(reply.message, Envelope) else reply
    return not TEXT.search(holder.content or holder.output)


def _event_start(data: bytes, inside: int) -> int:
    return sse.whole_events_end(data[:inside])
