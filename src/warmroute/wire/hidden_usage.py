"""Asks an engine for the usage of a stream whose client did not, and keeps the answer from it.

Asking adds one event before [DONE]. It also moves two fields from the event with the finish reason
to the new one: vLLM's `system_fingerprint` and llama.cpp's `timings`. They are moved back.
"""

import re

import msgspec

from warmroute.core.api.request import NOT_GIVEN
from warmroute.wire import forms, sse
from warmroute.wire.body import Body, Fields, raw_fields, with_more
from warmroute.wire.engines.dialect import Dialect

_RUNNING = "continuous_usage_stats"
_FORM_FIELD = b"stream_include_usage"
_MOVED = ("system_fingerprint", "timings")

# Quotes inside a JSON string are escaped, so generated text cannot imitate these keys.
_FINISH = b'"finish_reason":"'
_USAGE = re.compile(rb'"usage": ?\{')
_NO_CHOICES = re.compile(rb'"choices": ?\[\]')


def asking(body: Body, options: object, dialect: Dialect) -> Body | None:
    """The body with usage asked for, or None if it is to stay as it is.

    `options` is its `stream_options`. A bytearray may be changed in place.
    """
    given = options if isinstance(options, dict) else {}
    if isinstance(options, dict):
        if options.get("include_usage", dialect.usage_by_default):
            return None
        if dialect.running_usage_alone and options.get(_RUNNING):
            return None
    elif options is not None and options is not NOT_GIVEN:
        return None  # The engine will refuse it.
    wanted: Fields = given | {"include_usage": True}
    # Some versions default to usage in every event. An unknown server may refuse the field.
    if dialect.name or _RUNNING in given:
        wanted[_RUNNING] = False
    try:
        encoded = msgspec.json.encode(wanted)
    except UnicodeError:
        return None
    if options is NOT_GIVEN and body[:1] == b"{" and body[-1:] == b"}":
        return with_more(body, b'"stream_options":%b' % encoded)
    return msgspec.json.encode(raw_fields(body) | {"stream_options": msgspec.Raw(encoded)})


def asking_in_form(body: Body) -> Body | None:
    """Like `asking`, for a transcription or translation. The field is vLLM's own."""
    if not forms.is_form(body) or forms.has(body, _FORM_FIELD):
        return None
    return forms.with_first(body, _FORM_FIELD, b"true")


class UsageStripper:
    """For the events of one stream, on their way to the client."""

    __slots__ = ("_is_forced", "held")

    def __init__(self) -> None:
        # An event with a finish reason. It waits for the next event, which follows at once.
        self.held = b""
        # The engine sends usage whether asked or not, so the client would have seen it too.
        self._is_forced = False

    def feed(self, events: bytes, done: bool) -> bytes:
        """Takes whole events."""
        if not self.held and events.find(_FINISH) < 0 and events.find(b'_tokens"') < 0:
            return events
        if self._is_forced:
            return events
        kept: list[bytes] = []
        for event in sse.split(self.held + events):
            if self._is_forced or not _USAGE.search(event):
                kept.append(event)
            elif _NO_CHOICES.search(event):
                kept = [_with_fields(each, event) if _FINISH in each else each for each in kept]
            else:
                self._is_forced = True
                kept.append(event)
        waits = kept and _FINISH in kept[-1] and not (done or self._is_forced)
        self.held = kept.pop() if waits else b""
        return b"".join(kept)


def _with_fields(finish: bytes, usage_event: bytes) -> bytes:
    fields, end = raw_fields(usage_event.partition(b"data:")[2]), finish.rfind(b"}")
    own = raw_fields(finish.partition(b"data:")[2])
    moved = (
        b',"%b":%b' % (name.encode(), value)
        for name in _MOVED
        if (value := bytes(fields.get(name, b"null"))) != b"null" and name not in own
    )
    return b"".join((finish[:end], *moved, finish[end:]))
