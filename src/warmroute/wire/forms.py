"""Multipart forms, in which audio and images come with the name of their model."""

import re
from collections.abc import Container, Iterator

from warmroute.core import Refusal

# The engines' web framework takes no more either.
MAX_PARTS = 1000
MAX_HEAD_BYTES = 4096
# Of a field that routing reads.
MAX_VALUE_BYTES = 4096
_READ = (b"model", b"stream")

_BOUNDARY = re.compile(rb'\s*multipart/form-data\s*;(?:.*;)?\s*boundary="?([^";]+)', re.IGNORECASE)
_FIRST_LINE = re.compile(rb"(?:\r\n)?(--[^\r\n]{1,256})\r\n")
_NAME = re.compile(
    rb'^content-disposition:[^\r\n]*?;\s*name="?([^";\r\n]*)', re.IGNORECASE | re.MULTILINE
)

# As every client library writes a part's head. A file's name has its quotes as %22.
_PLAIN_HEAD = re.compile(
    rb"""\r\n(?:content-(?:type|length):[^\r\n]*\r\n)*
    content-disposition:[ ]*form-data;[ ]*name=(?P<quote>"?)(?P<name>[\w.\[\]-]+)(?P=quote)
    (?:;[ ]*filename\*?=(?:"[^"\\\r\n]*"|[^";\s]+))*
    (?:\r\ncontent-(?:type|length|transfer-encoding):[^\r\n]*)*""",
    re.IGNORECASE | re.VERBOSE,
)


def is_form(body: bytes | bytearray) -> bool:
    """No JSON begins as a form does."""
    return _FIRST_LINE.match(body) is not None


def read(body: bytes | bytearray, content_type: bytes) -> dict[str, object]:
    """The fields that routing needs, as JSON would give them. Raises Refusal."""
    named, first = _BOUNDARY.match(content_type), _FIRST_LINE.match(body)
    if not (named and first and first[1] == b"--" + named[1].rstrip()):
        message = "The body does not begin with the form boundary that content-type names."
        raise Refusal(400, "invalid_form", message)
    # As in the engines, the last field of a name counts.
    found = {
        name: body[start : min(end, start + MAX_VALUE_BYTES)].decode("utf-8", "replace")
        for name, start, end in _parts(body)
        if name in _READ
    }
    streams = found.get(b"stream", "").lower() in ("true", "1")
    return {"model": found.get(b"model"), "stream": streams}


def has_plain_names(body: bytes | bytearray, banned: Container[str]) -> bool:
    """Whether every parser would name its parts alike, and give none a `banned` name."""
    heads = (_PLAIN_HEAD.fullmatch(body, at, head_end) for at, head_end, _ in _spans(body))
    return all(head and head["name"].decode() not in banned for head in heads)


def with_model(body: bytes | bytearray, model: str) -> bytes:
    pieces, at = [], 0
    for name, start, end in _parts(body):
        if name == b"model":
            pieces += [body[at:start], model.encode()]
            at = end
    return b"".join([*pieces, body[at:]])


def has(body: bytes | bytearray, field: bytes) -> bool:
    return any(name == field for name, _, _ in _parts(body))


def with_first(body: bytes | bytearray, field: bytes, value: bytes) -> bytes:
    """A form with one more field, before its own."""
    first = _FIRST_LINE.match(body)
    assert first is not None
    part = b'%b\r\ncontent-disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    return b"".join((part % (first[1], field, value), memoryview(body)[first.start(1) :]))


def _parts(body: bytes | bytearray) -> Iterator[tuple[bytes, int, int]]:
    """Each part's name, and where its value starts and ends.

    An empty value may share its line break with the next boundary, and then ends before it starts.
    """
    for at, head_end, end in _spans(body):
        if name := _NAME.search(body, at, head_end):
            yield bytes(name[1]), head_end + 4, end


def _spans(body: bytes | bytearray) -> Iterator[tuple[int, int, int]]:
    """Where each part starts, where its head ends, and where it ends."""
    if not (first := _FIRST_LINE.match(body)):
        return
    delimiter, at = b"\r\n" + first[1], first.end(1)
    for _ in range(MAX_PARTS + 1):
        if body[at : at + 2] == b"--":
            return
        head_end = body.find(b"\r\n\r\n", at, at + MAX_HEAD_BYTES)
        end = body.find(delimiter, head_end + 2) if head_end >= 0 else -1
        if end < 0:
            raise Refusal(400, "invalid_form", "A part of the form is malformed or cut short.")
        yield at, head_end, end
        at = end + len(delimiter)
    raise Refusal(400, "invalid_form", f"The form has more than {MAX_PARTS:,} parts.")
