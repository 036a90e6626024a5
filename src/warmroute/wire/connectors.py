"""What each KV connector wants in the bodies of a split request."""

from collections.abc import Mapping
from random import Random
from typing import Any, ClassVar, NamedTuple

import msgspec

from warmroute.core.lifecycle.dispatcher import Handoff
from warmroute.wire.apis import CHAT, Api
from warmroute.wire.body import Fields

_KV = "kv_transfer_params"
_LIMITS = ("max_tokens", "max_completion_tokens", "min_tokens")


class Prefiller(NamedTuple):
    host: str
    bootstrap_port: int
    # Mooncake's engine id for each data-parallel rank.
    engines: Mapping[str, str]
    # The data-parallel rank that the router has chosen, if any.
    rank: int | None = None


def capped(fields: Fields, api: Api) -> Fields:
    """For a leg that must compute the prompt and then stop."""
    changed = {key: value for key, value in fields.items() if key != "stream_options"}
    changed["stream"] = False
    if api.stores:  # Or the prefill server would keep a one-token response that nobody asks for.
        changed["store"] = False
    if api.sampling_field:
        given = msgspec.json.decode(msgspec.json.encode(fields.get(api.sampling_field)))
        limits = {api.max_tokens_field: 1, "min_tokens": 1}
        return changed | {api.sampling_field: (given if type(given) is dict else {}) | limits}
    return changed | {key: 1 for key in _LIMITS if key in fields} | {api.max_tokens_field: 1}


class Connector:
    """One attempt at one request."""

    handoff: ClassVar[Handoff] = Handoff()
    needs_engines: ClassVar[bool] = False
    # Extra lines for the head of the prefill leg.
    prefill_lines = b""

    def __init__(self, api: Api, prefiller: Prefiller, rng: Random) -> None:
        self.api = api

    def prefill(self, fields: Fields) -> Fields:
        raise NotImplementedError

    def decode(self, fields: Fields, reply: Fields) -> Fields:
        """`reply` is the prefill's, and is empty if the legs run at once."""
        raise NotImplementedError


class Nixl(Connector):
    def prefill(self, fields: Fields) -> Fields:
        remote = dict.fromkeys(f"remote_{n}" for n in ("engine_id", "block_ids", "host", "port"))
        params = {"do_remote_decode": True, "do_remote_prefill": False, **remote}
        return capped(fields, self.api) | {_KV: params}

    def decode(self, fields: Fields, reply: Fields) -> Fields:
        # Opaque: its contents change from release to release.
        return fields | {_KV: reply[_KV]} if _KV in reply else fields


class SharedStorage(Connector):
    """The servers share a store, such as LMCache, so the legs need not know of each other."""

    def prefill(self, fields: Fields) -> Fields:
        return capped(fields, self.api) | {"cache_hit_threshold": 0}

    def decode(self, fields: Fields, reply: Fields) -> Fields:
        return fields | {"cache_hit_threshold": 0}


class Sglang(Connector):
    # A decode server in SGLang's disaggregated mode refuses requests without a room.
    handoff = Handoff(concurrent=True, local_fallback=False)

    def __init__(self, api: Api, prefiller: Prefiller, rng: Random) -> None:
        self._meeting = {
            "bootstrap_host": prefiller.host,
            "bootstrap_port": prefiller.bootstrap_port,
            "bootstrap_room": rng.getrandbits(63),
        }
        if prefiller.rank is not None:  # Or both servers would work it out from the room.
            self._meeting["disagg_prefill_dp_rank"] = prefiller.rank

    def prefill(self, fields: Fields) -> Fields:
        return fields | self._meeting

    def decode(self, fields: Fields, reply: Fields) -> Fields:
        return fields | self._meeting


class Mooncake(Connector):
    handoff = Handoff(concurrent=True)
    needs_engines = True

    def __init__(self, api: Api, prefiller: Prefiller, rng: Random) -> None:
        self.api = api
        rank = str(prefiller.rank)
        if prefiller.rank is None:
            rank = rng.choice(list(prefiller.engines))
            self.prefill_lines = b"x-data-parallel-rank: %d\r\n" % int(rank)
        self._transfer = {"transfer_id": f"xfer-{rng.getrandbits(128):032x}"}
        host = f"[{prefiller.host}]" if ":" in prefiller.host else prefiller.host
        self._source = {
            "remote_engine_id": prefiller.engines[rank],
            "remote_bootstrap_addr": f"http://{host}:{prefiller.bootstrap_port}",
        }

    def prefill(self, fields: Fields) -> Fields:
        params = {"do_remote_decode": True, "do_remote_prefill": False, **self._transfer}
        return capped(fields, self.api) | {_KV: params}

    def decode(self, fields: Fields, reply: Fields) -> Fields:
        params = {"do_remote_decode": False, "do_remote_prefill": True, **self._transfer}
        return fields | {_KV: params | self._source}


class Sidecar(Connector):
    """A sidecar at the decode server does it all, told by headers."""

    handoff = Handoff(delegated=True)


CONNECTORS: dict[str, type[Connector]] = {
    "nixlv2": Nixl,
    "shared-storage": SharedStorage,
    "sglang": Sglang,
    "mooncake": Mooncake,
    "sidecar": Sidecar,
}


def mooncake_engines(body: bytes) -> dict[str, str]:
    """From the reply to /query. Raises ValueError."""
    ranks = msgspec.json.decode(body, type=dict[int, dict[str, Any]])
    engines = {str(rank): entry.get("engine_id") for rank, entry in ranks.items()}
    if not engines or not all(type(engine) is str for engine in engines.values()):
        raise ValueError("no engine ids")
    return {rank: str(engine) for rank, engine in engines.items()}


def encode_requests(fields: Fields) -> list[Fields]:
    """A capped chat for each distinct image, video or sound of a chat."""
    try:
        messages = msgspec.json.decode(msgspec.json.encode(fields.get("messages")))
    except ValueError:
        return []
    parts: dict[bytes, object] = {}
    for message in messages if type(messages) is list else ():
        content = message.get("content") if type(message) is dict else None
        for part in content if type(content) is list else ():
            kind = part.get("type") if type(part) is dict else None
            if kind in ("image_url", "video_url", "audio_url", "input_audio"):
                source = part.get(kind)
                url = source.get("url") if type(source) is dict else None
                parts.setdefault(msgspec.json.encode(url or part), part)
    base = capped(fields, CHAT)
    return [base | {"messages": [{"role": "user", "content": [part]}]} for part in parts.values()]
