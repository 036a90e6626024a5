"""Refuses a body of too many JSON values before it is decoded.

Decoding costs by the value, not by the byte: `[],` takes 3 bytes on the wire and 64 in memory.
"""

import json
import re

from warmroute.core import Refusal
from warmroute.wire.body import Body

# A number is only stored. A string, list or object is also visited, and often copied.
WEIGHT = 8
# The most that a byte of JSON can count, as in `[[[]]]`. Short bodies therefore need no check.
MOST_PER_BYTE = WEIGHT // 2
# Counting goes piece by piece, to stop early and to copy little.
PIECE_BYTES = 64 << 10
# The most that each byte of JSON's syntax adds to the count. A string has two quotes.
_MOST_PER_MARK = {b",": 1, b"[": WEIGHT - 1, b"{": WEIGHT - 1, b'"': WEIGHT // 2}

_OPENS = re.compile(rb"(?:\xef\xbb\xbf)?[ \t\r\n]*+[\[{]")


def check(body: Body, max_values: int) -> None:
    """Raises Refusal."""
    if not _is_surely_within(body, max_values) and count(body, max_values) > max_values:
        message = (
            f"The body holds more than {max_values:,} JSON values,"
            f" where a string, list or object counts as {WEIGHT}."
        )
        raise Refusal(413, "too_many_values", message)


def _is_surely_within(body: Body, max_values: int) -> bool:
    """Takes the marks inside strings for syntax too, which is nine times as fast as `count`."""
    most = 0
    for at in range(0, len(body), PIECE_BYTES):
        if most + MOST_PER_BYTE * (len(body) - at) <= max_values or most > max_values:
            break
        for mark, weight in _MOST_PER_MARK.items():
            most += weight * body.count(mark, at, at + PIECE_BYTES)
    return most <= max_values


def count(body: Body, stop_above: int) -> int:
    """Within one for each list or object. 0 for a body that is neither, such as an upload."""
    encoding = json.detect_encoding(body)
    if not encoding.startswith("utf-8"):  # Python's parser takes UTF-16 and UTF-32 too.
        body = body.decode(encoding, "replace").encode()
    if not _OPENS.match(body):
        return 0
    total, at, in_string = 0, 0, False
    while at < len(body) and total <= stop_above:
        piece = body[at : at + PIECE_BYTES]
        at += len(piece)
        if (len(piece) - len(piece.rstrip(b"\\"))) % 2:
            at += 1  # The next byte is escaped.
        if in_string and b'"' not in piece:
            continue
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        parts = piece.split(b'"')
        quotes = len(parts) - 1
        strings = (quotes + (not in_string)) // 2
        syntax = b"".join(parts[in_string::2])
        in_string ^= quotes % 2 == 1
        containers = syntax.count(b"[") + syntax.count(b"{")
        # Numbers are counted by their commas. The weight of any other value includes its comma.
        total += syntax.count(b",") + (WEIGHT - 1) * (strings + containers)
    return total
