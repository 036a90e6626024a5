"""Reads JSON as it goes by, without holding a long value: an object's members, or its outline."""

import re
from collections.abc import Container, Iterator

# No field that the router reads or edits comes near this. Longer members hold a model's output.
MAX_MEMBER_BYTES = 256 << 10
# Room for the outlines of tens of thousands of choices.
MAX_OUTLINE_BYTES = 4 << 20
# Longer than the protocols' names and words.
_MAX_WORD_BYTES = 32

# The groups are atomic because Python before 3.11.5 keeps part of a failed round of `(?:...)*+`.
_IN_STRING = rb'(?>[^"\\]++|\\.)*+'
_FLAT = rb'[^"\[\]{}]++|"%b"' % _IN_STRING
_NESTED = _FLAT
# Logprobs nest four deep for each token. Passing over that in the pattern saves a step per bracket.
for _ in range(4):
    _NESTED = rb"%b|[\[{](?>%b)*+[\]}]" % (_FLAT, _NESTED)
_skip_string = re.compile(_IN_STRING, re.DOTALL).match
_skip_nested = re.compile(rb"(?>%b)*+" % _NESTED, re.DOTALL).match
_skip_to_comma = re.compile(rb'(?>[^"\[\]{},]++|"%b")*+' % _IN_STRING, re.DOTALL).match
_skip_scalars = re.compile(rb'[^"\[\]{}]*+').match
_skip_space = re.compile(rb"\s*+").match


class Members:
    """For one object, or one on each line. Anything else is passed on as it is."""

    __slots__ = ("_depth", "_escaped", "_in_string", "_is_json", "_is_long", "held")

    def __init__(self) -> None:
        # The start of a member whose end has not come.
        self.held = b""
        self._depth = 0
        self._in_string = self._escaped = self._is_long = False
        self._is_json = True

    def feed(self, data: bytes) -> Iterator[tuple[bytes, bool]]:
        """Gives every byte once, in parts. A part with True is a whole `"name": value`."""
        start = 0
        for at in self._delimiters(data):
            is_member = data[at : at + 1] != b"{" and not self._is_long
            yield self.held + data[start:at], is_member
            yield data[at : at + 1], False
            self.held, self._is_long, start = b"", False, at + 1
        self.held += data[start:]
        self._is_long = self._is_long or len(self.held) > MAX_MEMBER_BYTES
        if self._is_long or not self._depth:
            rest, self.held = self.held, b""
            yield rest, False

    def _delimiters(self, data: bytes) -> Iterator[int]:
        """Where the outermost braces are, and the commas between them."""
        at = 0
        if self._escaped and data:
            at, self._escaped = 1, False
        while self._is_json:
            if self._in_string:
                skip = _skip_string
            else:
                skip = (_skip_space, _skip_to_comma, _skip_nested)[min(self._depth, 2)]
            skipped = skip(data, at)
            assert skipped is not None  # Each pattern also matches nothing.
            at = skipped.end()
            if not (mark := data[at : at + 1]):
                return
            if not self._depth and mark != b"{":
                self._is_json = False
            elif mark == b"\\":  # The piece ends inside an escape.
                self._escaped = True
            elif mark == b'"':
                self._in_string = not self._in_string
            elif mark in b"{[":
                self._depth += 1
                if self._depth == 1:
                    yield at
            else:
                self._depth -= mark != b","
                if mark == b"," or not self._depth:
                    yield at
            at += 1


class Outline:
    """A short JSON text of the same shape.

    The objects and lists of members not named in `kept` are emptied, and strings that are no short
    words become "x".
    """

    __slots__ = ("_escaped", "_in_string", "_kept", "_skipped_depth", "_word", "text")

    def __init__(self, kept: Container[bytes]) -> None:
        self.text = bytearray()
        self._kept = kept
        # The start of the latest string that was not skipped.
        self._word = b""
        self._skipped_depth = 0
        self._in_string = self._escaped = False

    def feed(self, data: bytes) -> None:
        at = 0
        if self._escaped and data:
            at, self._escaped = 1, False
        while at < len(data) and len(self.text) < MAX_OUTLINE_BYTES:
            outside = _skip_nested if self._skipped_depth else _skip_scalars
            found = (_skip_string if self._in_string else outside)(data, at)
            assert found is not None  # Each pattern also matches nothing.
            end = found.end()
            if self._in_string and not self._skipped_depth:
                self._word = (self._word + data[at:end])[: _MAX_WORD_BYTES + 1]
            elif not self._skipped_depth:
                self.text += data[at:end].strip()
            if mark := data[end : end + 1]:
                self._take(mark)
            at = end + 1

    def _take(self, mark: bytes) -> None:
        if mark == b"\\":  # The piece ends inside an escape.
            self._escaped, self._word = True, b"x" * (_MAX_WORD_BYTES + 1)
        elif mark == b'"':
            self._in_string = not self._in_string
            if self._in_string:
                self._word = b""
            elif not self._skipped_depth:
                word = self._word
                is_word = len(word) <= _MAX_WORD_BYTES and word.isascii() and b"\\" not in word
                self.text += b'"%b"' % (word if is_word else b"x")
        elif self._skipped_depth:
            self._skipped_depth += 1 if mark in b"{[" else -1
            if not self._skipped_depth:
                self.text += mark
        else:
            if mark in b"{[" and self.text.endswith(b":") and self._word not in self._kept:
                self._skipped_depth = 1
            self.text += mark
