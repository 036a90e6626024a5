"""The changes that a reply may need on its way back. Only the protocol's own fields are touched.

After a split, the decode server counts what was handed to it as cached, or nothing at all; the
client is to see the prefill server's count. After a rewrite, it is to see the model it asked for.
"""

import json
import re
from collections.abc import Callable, Mapping

import msgspec

from warmroute.wire.body import Fields, raw_fields
from warmroute.wire.json_members import Members

# For each field whose value is a string: what the client is to see in place of that string.
Renames = Mapping[str, Callable[[str], str]]

# The last event of a response repeats all of its output. A longer one is passed on unedited.
MAX_LINE_BYTES = 32 << 20
# Where events of Responses, Messages and Cohere's chat have the fields of a whole reply.
_WRAPPERS = ("response", "message", "delta")
# The second is SGLang's own.
_USAGES = ("usage", "meta_info")
_CHOICES = b',"choices":'

# These are applied only inside the protocol's own usage object.
_OPENAI = re.compile(rb'("cached_tokens"\s*:\s*)\d+')
_ANTHROPIC = re.compile(
    rb'("(input|cache_read_input|cache_creation_input)_tokens"\s*:\s*)(\d{1,12})'
)


def replacing(served: str, asked: str) -> Callable[[str], str]:
    return lambda name: asked if name == served else name


class Editor:
    """For one reply, however it is cut into pieces."""

    __slots__ = ("_cached", "_head", "_held", "_keys", "_members", "_new_head", "_renames")

    def __init__(self, streamed: bool, cached_tokens: int | None, renames: Renames) -> None:
        self._cached, self._renames = cached_tokens, renames
        # An object that has none of these needs no parsing.
        self._keys = [b'"%b"' % name.encode() for name in renames]
        if cached_tokens is not None:
            self._keys.append(b'"cache')
        self._members = None if streamed else Members()
        self._held = b""
        # What every chunk of a chat or completion begins with, before and after its edit.
        self._head = self._new_head = b""

    def feed(self, data: bytes, done: bool) -> bytes:
        """Holds back an unfinished event, or an unfinished member of a whole reply."""
        if members := self._members:
            parts = [self._member(part) if whole else part for part, whole in members.feed(data)]
            return b"".join(parts) + (members.held if done else b"")
        if self._held or data[-1:] != b"\n":
            data = self._held + data
            end = len(data) if done or len(data) > MAX_LINE_BYTES else data.rfind(b"\n") + 1
            data, self._held = data[:end], data[end:]
        head = self._head
        if head and data.startswith(head) and data.find(b'"cache') < 0:
            if data.find(b"\n") >= len(data) - 2:
                return self._new_head + data[len(head) :]
            if data.count(b"\n" + head) == data.count(b"\ndata:"):
                return (b"\n" + data).replace(b"\n" + head, b"\n" + self._new_head)[1:]
        if not self._may_change(data):
            return data
        return b"\n".join(map(self._line, data.split(b"\n")))

    def _may_change(self, data: bytes) -> bool:
        return any(key in data for key in self._keys)

    def _member(self, member: bytes) -> bytes:
        if not self._may_change(member):
            return member
        bare = member.strip()
        return member.replace(bare, self._object(b"{%b}" % bare)[1:-1])

    def _line(self, line: bytes) -> bytes:
        if not (line.startswith(b"data:") and self._may_change(line)):
            return line
        payload = line[5:].strip()
        edited = line.replace(payload, self._object(payload, is_event=True))
        if not self._head:
            self._learn_head(line, edited)
        return edited

    def _learn_head(self, line: bytes, edited: bytes) -> None:
        """If all that is renamed comes before the choices, later chunks need no parsing."""
        head, found, _ = line.partition(_CHOICES)
        if found and self._renames.keys() <= raw_fields(head[5:] + b"}").keys():
            new_head, _, _ = edited.partition(_CHOICES)
            if b'"cache' not in head:
                self._head, self._new_head = head + _CHOICES, new_head + _CHOICES

    def _object(self, data: bytes, is_event: bool = False) -> bytes:
        """Its other fields keep their order, digits and escapes."""
        fields = raw_fields(data)
        changes = self._changes(fields)
        if is_event and "type" in fields:
            for name in fields.keys() & _WRAPPERS:
                inner = bytes(fields[name])
                if (edited := self._object(inner)) is not inner:
                    changes[name] = edited
        if not changes:
            return data
        return msgspec.json.encode(fields | {k: msgspec.Raw(v) for k, v in changes.items()})

    def _changes(self, fields: Fields) -> dict[str, bytes]:
        changes = {}
        for name, rename in self._renames.items():
            if (value := bytes(fields.get(name, b""))).startswith(b'"'):
                old = json.loads(value.decode("utf-8", "replace"))
                if (new := rename(old)) != old:
                    changes[name] = json.dumps(new).encode()
        if self._cached is not None:
            for name in fields.keys() & _USAGES:
                usage = bytes(fields[name])
                if (corrected := _with_cached(usage, self._cached)) != usage:
                    changes[name] = corrected
        return changes


def _with_cached(usage: bytes, cached: int) -> bytes:
    if b'"cache_read_input_tokens"' not in usage:
        return _OPENAI.sub(rb"\g<1>%d" % cached, usage)
    # Anthropic's three counts add up to the prompt.
    prompt = sum(int(count) for _, _, count in _ANTHROPIC.findall(usage))
    cached = min(cached, prompt)
    counts = {b"input": prompt - cached, b"cache_read_input": cached}
    return _ANTHROPIC.sub(lambda found: b"%b%d" % (found[1], counts.get(found[2], 0)), usage)
