"""Spares decoding what an agent's request repeats, byte for byte, of its turn before.

Of each long conversation it keeps a tag of the earlier turns and one of the tools, and no text.
The next body is decoded with a placeholder for each. If a placeholder then stands in the right
field, so did the bytes that it replaced, and those have been decoded and checked before.
"""

import re
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from xxhash import xxh3_64_intdigest

from warmroute.core import Media, Refusal
from warmroute.core.api.long_prompt import LEAST_REST_BYTES, LongPrompt, Start
from warmroute.core.api.request import Prompt
from warmroute.core.api.shares import SharedTable
from warmroute.wire import body, media, splitting, system_messages, turns
from warmroute.wire.apis import Api
from warmroute.wire.body import Body, Decoded, Fields

# A shorter body is decoded about as fast as it is recognised.
LEAST_BYTES = 32 << 10
# The bodies that are remembered add up to this. Their hashes take a twentieth as much memory.
REMEMBERED_BYTES = 512 << 20
# Clients move cache markers among their newest turns, so those are never taken to be repeated.
_NEWEST_TURNS = 3
# Until this much text follows the known turns, decoding it again costs less than a new tag does.
_LEAST_NEW_BYTES = 10 << 10
# A conversation is filed under a sample of its bytes, from the last multiple of the step in it.
_STEP_BYTES, _SAMPLE_BYTES = 8 << 10, 1 << 10

_SPACE = rb"[ \t\r\n]*"
_BEFORE_ITEM = re.compile(rb"%b[\[,]%b" % (_SPACE, _SPACE))
_COMMA = re.compile(rb"%b,%b" % (_SPACE, _SPACE))
_COLON = b"%b:%b" % (_SPACE, _SPACE)


# A team, and a hash of a sample of its conversation.
_Key = tuple[str, int]


class _Span(NamedTuple):
    """Bytes of a body, and a value that passes and fails the same checks as theirs did."""

    size: int = 0
    tag: bytes = b""
    stand_in: tuple[object, ...] = ()


class _Seen(NamedTuple):
    key: _Key | None = None
    # From the list's opening bracket to the end of a turn.
    turns: _Span = _Span()
    tools: _Span = _Span()
    # A tag of the text before the turns, apart from the tools.
    preamble: bytes = b""
    start: Start = Start()


class Repeats:
    def __init__(self, secret: bytes, max_depth: int) -> None:
        """`secret` has 32 random bytes. No client may learn them."""
        # A client that could forge a match could hide fields from the router. GMAC rules that out
        # in a fifth of SHA-256's time. Its tags are never shown, so they need no nonce.
        self._tag = partial(AESGCM(secret[:16]).encrypt, bytes(12), b"")
        self._placeholder = secret[16:].hex()
        self._max_depth = max_depth
        self._seen: SharedTable[_Key | None, _Seen] = SharedTable(REMEMBERED_BYTES)

    def read(self, data: Body, api: Api, team: str) -> Decoded | None:
        """None if it is no long conversation. Raises Refusal, as `body.parse` does.

        The fields have stand-ins for the tools and for the earlier turns.
        """
        if len(data) < LEAST_BYTES or not api.turns_field:
            return None
        if not (at := _value_at(data, api.turns_field, 0, len(data))):
            return None
        conversation = _Conversation(data, api, team, at)
        for steps in range((len(data) - at) // _STEP_BYTES, 0, -1):
            if seen := self._seen.entries.get(conversation.key(steps)):
                if decoded := self._read_rest(conversation, seen):
                    return decoded
                break
        fields = body.parse(data, self._max_depth)
        prompts = api.read_prompts(fields) if api.read_prompts else []
        if not _is_plain(fields, api, prompts[0]):
            return Decoded(fields, prompts)
        return self._remember(conversation, _Seen(), data, fields, prompts[0])

    def _read_rest(self, conversation: "_Conversation", seen: _Seen) -> Decoded | None:
        """None unless the body begins its turns as `seen` did, after the same preamble."""
        api, placeholder = conversation.api, self._placeholder
        if not (short := self._shortened(conversation, seen)):
            return None
        try:
            fields = body.parse(short, self._max_depth)
        except Refusal:  # Its message must count the characters of the whole body.
            return None
        items = fields.get(api.turns_field)
        if type(items) is not list or items[:1] != [placeholder]:
            return None
        if seen.tools.size and fields.get("tools") != placeholder:
            return None
        del items[0]
        rest = turns.read(items)
        if not _is_plain(fields, api, rest) or self._tag(_preamble(fields, api)) != seen.preamble:
            return None
        decoded = self._remember(conversation, seen, short, fields, rest)
        items[:0] = seen.turns.stand_in
        if seen.tools.size:
            fields["tools"] = list(seen.tools.stand_in)
        return decoded

    def _shortened(self, conversation: "_Conversation", seen: _Seen) -> bytes | None:
        """The body with placeholders, if it has the very bytes that they stand for."""
        data, at, quoted = conversation.data, conversation.at, f'"{self._placeholder}"'.encode()
        places = [(at, seen.turns, b"[" + quoted)]
        if seen.tools.size:
            after = at + seen.turns.size
            tools_at = _value_at(data, "tools", 0, at) or _value_at(data, "tools", after, len(data))
            if not tools_at:
                return None
            places.append((tools_at, seen.tools, quoted))
        pieces: list[bytes | memoryview] = []
        view, end = memoryview(data), 0
        for start, span, placeholder in sorted(places):
            if start < end or self._tag(view[start : start + span.size]) != span.tag:
                return None
            pieces += view[end:start], placeholder
            end = start + span.size
        return b"".join((*pieces, view[end:]))

    def _remember(
        self, conversation: "_Conversation", seen: _Seen, short: Body, fields: Fields, rest: Prompt
    ) -> Decoded:
        """`short` is the body that gave `fields`. `rest` is the text that follows `seen`."""
        data, api = conversation.data, conversation.api
        items, text = fields[api.turns_field], b"".join(rest)  # type: ignore[arg-type]
        is_due = not seen.key or len(text) >= _LEAST_NEW_BYTES
        count, newest_bytes = _settled(items) if is_due else (0, 0)
        encoded = _encoded(short, api.turns_field) if count else None
        now = seen
        if encoded and (size := conversation.span(seen.turns.size, encoded.turns, count)):
            stand_in = _stand_in([*seen.turns.stand_in, *items[:count]])
            tag = self._tag(memoryview(data)[conversation.at : conversation.at + size])
            now = _Seen(
                conversation.key(size // _STEP_BYTES),
                _Span(size, tag, stand_in),
                seen.tools if seen.key else self._tools(fields.get("tools"), encoded.tools),
                seen.preamble or self._tag(_preamble(fields, api)),
                Start(seen.start.size + len(text) - newest_bytes),
            )
            self._seen.pop(seen.key)
            self._seen.put(conversation.team, now.key, now, len(data))
        read_text = partial(_whole_text, data, api, self._max_depth)
        return Decoded(fields, [LongPrompt(seen.start, text, now.start, read_text)])

    def _tools(self, tools: object, encoded: msgspec.Raw) -> _Span:
        if not tools:
            return _Span()
        # Never empty, since some checks ask only whether there are any.
        stand_in = ({"type": "function"} if splitting.are_the_client_s(tools) else None,)
        return _Span(len(encoded), self._tag(memoryview(encoded)), stand_in)


class _Conversation(NamedTuple):
    data: Body
    api: Api
    team: str
    # Where its list of turns seems to begin.
    at: int

    def key(self, steps: int) -> _Key:
        """With the team's name, so that no team can tell from its speed what another has sent."""
        end = self.at + steps * _STEP_BYTES
        sample = self.data[end - _SAMPLE_BYTES : end]
        return self.team, xxh3_64_intdigest(self.api.path.encode() + sample, steps)

    def span(self, known_bytes: int, encoded: list[msgspec.Raw], count: int) -> int:
        """The bytes up to the end of `count` more turns. 0 if the list does not begin at `at`."""
        more = encoded[bool(known_bytes) :][:count]
        before = _BEFORE_ITEM.match(self.data, self.at + known_bytes)
        # An encoder puts the same spaces around every comma of a list.
        comma = before and _COMMA.match(self.data, before.end() + len(more[0]))
        if not (before and comma):
            return 0
        joined = comma[0].join(map(memoryview, more))
        size = before.end() + len(joined) - self.at
        return size if size >= _STEP_BYTES and self.data.startswith(joined, before.end()) else 0


class _Encoded(msgspec.Struct):
    turns: list[msgspec.Raw]
    tools: msgspec.Raw = msgspec.Raw()


@cache
def _decoder(turns_field: str) -> msgspec.json.Decoder[_Encoded]:
    field = "turns", list[msgspec.Raw], msgspec.field(name=turns_field)
    return msgspec.json.Decoder(msgspec.defstruct("Encoded", [field], bases=(_Encoded,)))


def _encoded(data: Body, turns_field: str) -> _Encoded | None:
    """None for what only Python's parser takes."""
    try:
        return _decoder(turns_field).decode(data)
    except (ValueError, RecursionError):
        return None


def _value_at(data: Body, field: str, start: int, end: int) -> int:
    """Only a guess, since the name may be that of a field deeper down. 0 if there is none."""
    name = f'"{field}"'.encode()
    # `find` takes a quarter of a pattern's time to get near it.
    near = data.find(name, start, end)
    found = re.compile(name + _COLON).search(data, near, end) if near >= 0 else None
    return found.end() if found else 0


def _is_plain(fields: Fields, api: Api, parts: Prompt) -> bool:
    """Other parts of the router need all of a body that has media or continues a stored one."""
    items = fields.get(api.turns_field)
    if type(items) is not list or fields.get("previous_response_id"):
        return False
    return Media not in map(type, parts) and not media.named(items)


def _settled(items: list[Any]) -> tuple[int, int]:
    """How many turns the next request should repeat, and the bytes of text in the others."""
    count, newest_bytes = len(items), 0
    while count and (len(items) - count < _NEWEST_TURNS or newest_bytes < LEAST_REST_BYTES):
        count -= 1
        newest_bytes += sum(map(len, turns.read([items[count]])))
    return count, newest_bytes


def _stand_in(items: list[Any]) -> tuple[object, ...]:
    if system_messages.has_late(items):
        return {"role": "user"}, {"role": "system"}
    return ({"role": "user"},) * system_messages.has_late([items[-1], {"role": "system"}])


def _preamble(fields: Fields, api: Api) -> bytes:
    return _text(fields | {api.turns_field: [], "tools": bool(fields.get("tools"))}, api)


def _whole_text(data: Body, api: Api, max_depth: int) -> bytes:
    return _text(body.parse(data, max_depth), api)


def _text(fields: Fields, api: Api) -> bytes:
    parts = api.read_prompts(fields)[0] if api.read_prompts else ()
    return b"".join([part.digest if isinstance(part, Media) else part for part in parts])
