"""Ids of stored responses and videos. They say where one is and whose, so no router keeps a table.

A response's id is chosen by the router and given to the engine. It ends in a checksum over the
team's name. That needs no secret: a team can make up only ids that fit its own name, and no other
team's response is stored under one of those. It begins with the random name of its chain, which
each turn takes over from the response that it continues.

A video's id is chosen by the engine, at random. The client gets it encrypted with a secret of its
team, so another team that learns the client's id still cannot name the video.

Clients keep these ids across upgrades of the router. A new layout needs a new prefix.
"""

import hmac
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable
from hashlib import sha256, shake_256
from typing import NamedTuple

from warmroute.core import Request
from warmroute.wire.apis import ID

# SGLang refuses a response's id unless it starts with "resp_".
_RESPONSE, _VIDEO = "resp_w1", "video_w1"
# With these, an id just fits the 64 characters that OpenAI allows.
CHAIN_BYTES, _VERSION_BYTES, NONCE_BYTES = 7, 2, 8
_CHECK_BYTES = 12
# A longer name is left out, so that the id still fits in a path.
_MAX_MODEL_BYTES = 256
_SAFE_ID = re.compile(ID.decode(), re.ASCII)


class StoredId(NamedTuple):
    # What the engine calls it.
    engine_id: str
    # `candidates.tag` of the server that has it. Empty if the servers must be asked.
    server: str = ""
    # The model as the client named it, if the engine was given another name.
    model: str = ""
    # A response's `Request.chain` and `Request.chain_version`.
    chain: bytes = b""
    chain_version: bytes = b""


def is_safe(name: object) -> bool:
    """Whether it can stand in a path."""
    return type(name) is str and _SAFE_ID.fullmatch(name) is not None


def version_of(model: str) -> bytes:
    """Enough of a hash to tell the targets of one rewrite apart."""
    return shake_256(model.encode("utf-8", "surrogatepass")).digest(_VERSION_BYTES)


def for_response(request: Request, nonce: bytes, server: str, model: str) -> str:
    version = request.chain_version or bytes(_VERSION_BYTES)
    data = request.chain + version + nonce + _joined(server, model)
    return _RESPONSE + _text(data + _checksum(request.team, data))


def read_response(name: str, team: str) -> StoredId | None:
    """None unless `for_response` made it for this team."""
    data = _bytes(name, _RESPONSE)
    data, checksum = data[:-_CHECK_BYTES], data[-_CHECK_BYTES:]
    if checksum != _checksum(team, data):
        return None
    chain, rest = data[:CHAIN_BYTES], data[CHAIN_BYTES:]
    version, place = rest[:_VERSION_BYTES], rest[_VERSION_BYTES + NONCE_BYTES :]
    server, _, model = place.decode(errors="replace").partition(" ")
    return StoredId(name, server, model, chain, version)


def for_video(video: StoredId, secret: bytes) -> str:
    """Encrypts as SIV does: the MAC is also the nonce, so a video's id is always the same."""
    plain = video.engine_id.encode() + b" " + _joined(video.server, video.model)
    mac = _mac(secret, plain)
    return _VIDEO + _text(mac + _masked(plain, secret + mac))


def read_video(name: str, secrets: Iterable[bytes]) -> StoredId | None:
    """None unless `for_video` made it with one of the secrets."""
    data = _bytes(name, _VIDEO)
    mac, hidden = data[:_CHECK_BYTES], data[_CHECK_BYTES:]
    for secret in secrets:
        plain = _masked(hidden, secret + mac)
        if hmac.compare_digest(mac, _mac(secret, plain)):
            engine_id, _, place = plain.decode(errors="replace").partition(" ")
            server, _, model = place.partition(" ")
            video = StoredId(engine_id, server, model)
            # Without teams there is no secret, so a client can make up what is inside.
            return video if is_safe(video.engine_id) else None
    return None


def _joined(server: str, model: str) -> bytes:
    name = model.encode()
    return b"%b %b" % (server.encode(), name if len(name) <= _MAX_MODEL_BYTES else b"")


def _checksum(team: str, data: bytes) -> bytes:
    return _mac(sha256(team.encode()).digest(), data)


def _mac(key: bytes, data: bytes) -> bytes:
    return hmac.digest(key, data, "sha256")[:_CHECK_BYTES]


def _masked(data: bytes, seed: bytes) -> bytes:
    mask = shake_256(seed).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(mask)).to_bytes(len(data))


def _text(data: bytes) -> str:
    return urlsafe_b64encode(data).rstrip(b"=").decode()


def _bytes(name: str, prefix: str) -> bytes:
    """Empty unless `name` is the prefix and the one spelling that `_text` gives."""
    try:
        data = urlsafe_b64decode(name.removeprefix(prefix) + "==")
    except ValueError:
        return b""
    return data if name == prefix + _text(data) else b""
