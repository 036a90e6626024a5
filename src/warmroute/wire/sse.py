"""The framing of server-sent events: where one ends, what its data is, and how to write one."""

import re
from collections.abc import Iterator

CONTENT_TYPE = b"text/event-stream"
DONE = b"data: [DONE]\n\n"
_BLANK_LINE = re.compile(rb"\n\r?\n")
_EVENT_ENDS = (b"\n\n", b"\n\r\n")


def event(data: bytes) -> bytes:
    """`data` must be one line."""
    return b"data: %b\n\n" % data


def whole_events_end(data: bytes) -> int:
    """Where the last whole event ends."""
    if data[-2:] == b"\n\n":
        return len(data)
    return max((at + len(end) for end in _EVENT_ENDS if (at := data.rfind(end)) >= 0), default=0)


def split(events: bytes) -> Iterator[bytes]:
    """Each event with its blank line, and then whatever follows the last."""
    start = 0
    for blank in _BLANK_LINE.finditer(events):
        yield events[start : blank.end()]
        start = blank.end()
    if rest := events[start:]:
        yield rest


def payloads(events: bytes) -> Iterator[bytes]:
    """The data of each whole event. Comments have none."""
    for each in _BLANK_LINE.split(events)[:-1]:
        if lines := [line[5:].strip() for line in each.split(b"\n") if line.startswith(b"data:")]:
            yield b"\n".join(lines)


def ends_with_done(events: bytes) -> bool:
    return events.rstrip().endswith(b"[DONE]")
