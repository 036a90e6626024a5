"""vLLM's and SGLang's KV events: msgpack batches whose events are arrays or maps."""

import struct
from array import array
from typing import Any, NamedTuple

import msgspec

from warmroute.core.api.kv_events import (
    CPU,
    GPU,
    Cleared,
    Event,
    GroupRemoved,
    GroupStored,
    Removed,
    Stored,
)

END_OF_REPLAY = b"\xff" * 8

_FIELDS = {
    "BlockStored": (
        "block_hashes",
        "parent_block_hash",
        "token_ids",
        "block_size",
        "lora_id",
        "medium",
        "lora_name",
        "extra_keys",
        "group_idx",
        "kv_cache_spec_kind",
        "kv_cache_spec_sliding_window",
    ),
    "BlockRemoved": ("block_hashes", "medium", "group_idx"),
}
_WHOLE_PROMPT_KINDS = ("full_attention", "mla_attention", "sink_full_attention")
# These keep only what comes just before a hit's end. Any other kind has no say in a hit.
_WINDOW_KINDS = ("sliding_window", "sliding_window_mla", "mamba", "chunked_local_attention")
# A window that is longer than any prompt.
_WHOLE_PROMPT_TOKENS = 1 << 40
# SGLang's name for what vLLM calls "cpu".
_TIERS = {"cpu_pinned": CPU}
_MAX_GROUPS = 1024
_MAX_NAME_CHARS = 1024


class Batch(NamedTuple):
    time: float
    events: list[Event]
    # Events that could not be read.
    failures: int


class Decoder:
    """For one publisher, because removals name a cache group but not its kind."""

    def __init__(self) -> None:
        # The first full-attention group. Its events give the blocks' tokens.
        self._main_group: int | None = None
        # By each other group, its window in tokens, or None if it has no say in a hit.
        self._windows: dict[int, int | None] = {}

    def decode(self, payload: bytes) -> Batch:
        try:
            time, raw, *_ = msgspec.msgpack.decode(payload)
        except (ValueError, TypeError, RecursionError, OverflowError):
            return Batch(0.0, [], 1)
        if type(raw) is not list:
            return Batch(0.0, [], 1)
        events, failures = [], 0
        for each in _merge_removals(raw):
            try:
                if event := self._event(each):
                    events.append(event)
            except (ValueError, TypeError, LookupError, struct.error):
                failures += 1
        return Batch(time if type(time) is float else 0.0, events, failures)

    def _event(self, raw: Any) -> Event | None:
        """None for one that does not matter, which includes those of types yet to come."""
        tag = raw["type"] if type(raw) is dict else raw[0] if type(raw) is list else None
        if _text(tag) == "AllBlocksCleared":
            return Cleared()
        if tag not in _FIELDS:
            return None
        fields = raw if type(raw) is dict else dict(zip(_FIELDS[tag], raw[1:], strict=False))
        if type(fields.get("lora_name")) is dict:  # In SGLang's arrays, this place has a map.
            fields = fields | {
                "lora_name": None,
                "cache_salt": fields["lora_name"].get("cache_salt"),
            }
        if fields.get("ownership"):  # The blocks are in a storage backend, not in the engine.
            return None
        if type(hashes := fields["block_hashes"]) is not list:
            raise TypeError
        hashes, tier = _hashes(hashes), _text(fields.get("medium") or GPU).lower()
        tier, group = _TIERS.get(tier, tier), _count(fields.get("group_idx"))
        if kind := fields.get("kv_cache_spec_kind"):
            self._learn(group, kind, _count(fields.get("kv_cache_spec_sliding_window")))
        if group not in self._windows or not (kind or fields.get("group_idx") is not None):
            return Removed(hashes, tier) if tag == "BlockRemoved" else _stored(fields, hashes, tier)
        if (window := self._windows[group]) is None:
            return None
        if tag == "BlockRemoved":
            return GroupRemoved(group, hashes, tier)
        size, from_start = _count(fields.get("block_size")), fields.get("parent_block_hash") is None
        return GroupStored(group, hashes, tier, size, window, from_start)

    def _learn(self, group: int, kind: object, window_tokens: int) -> None:
        if group >= _MAX_GROUPS:
            raise ValueError
        if kind not in _WHOLE_PROMPT_KINDS:
            self._windows[group] = window_tokens if kind in _WINDOW_KINDS else None
        elif self._main_group in (None, group) or self._main_group in self._windows:
            self._main_group = group
            self._windows.pop(group, None)
        else:
            self._windows[group] = _WHOLE_PROMPT_TOKENS


def _merge_removals(events: list[Any]) -> list[Any]:
    """vLLM makes an event of each evicted block, and one of many is far cheaper to handle."""
    merged: list[Any] = []
    # The latest event, if it is a removal, and its hashes.
    last: dict[str, Any] | None = None
    run: list[Any] = []
    for event in events:
        if type(event) is not dict or type(hashes := event.get("block_hashes")) is not list:
            last = None
        else:
            event["block_hashes"] = run  # So that only their other fields can differ.
            if event == last:
                run += hashes
                continue
            event["block_hashes"] = run = hashes
            last = event if event.get("type") == "BlockRemoved" else None
        merged.append(event)
    return merged


def _stored(fields: dict[str, Any], hashes: list[int], tier: str) -> Stored:
    tokens, size = fields.get("token_ids") or (), fields.get("block_size") or 0
    if type(size) is not int or (tokens and len(tokens) != size * len(hashes)):
        raise ValueError
    if tokens and type(tokens[0]) is list:  # Under EAGLE, each token comes with the next.
        tokens = [first for first, _ in tokens]
    adapter = _text(fields.get("lora_name") or "")
    if not adapter and (number := fields.get("lora_id")):
        adapter = f"\0{number}"  # It has no name, so no request can match it.
    given = fields.get("parent_block_hash")
    parent, extras = None if given is None else _hash(given), {}
    # SGLang gives the first only where the engine's salt is not the one that the client sent.
    salt = _text(fields.get("request_cache_salt", fields.get("cache_salt")) or "")
    extra_keys = fields.get("extra_keys") or ()
    for block, keys in enumerate(extra_keys if any(extra_keys) else ()):
        if not keys or keys == [adapter]:
            continue
        keys = [key[1] if _is_tagged(key) else key for key in keys]
        if adapter and keys[0] == adapter:
            del keys[0]
        if block == 0 and parent is None and keys and type(keys[-1]) is str:
            salt = keys.pop()
        if keys:
            extras[block] = msgspec.msgpack.encode(keys)
    packed = struct.pack(f"<{len(tokens)}I", *tokens)
    return Stored(hashes, parent, packed, size, tier, adapter, salt, extras)


def _is_tagged(key: object) -> bool:
    return type(key) is list and len(key) > 1 and key[0] in ("lora", "cache_salt")


def _hashes(values: list[Any]) -> list[int]:
    try:
        return array("Q", values).tolist()  # vLLM's are unsigned, and need no step each.
    except (TypeError, OverflowError):
        return [*map(_hash, values)]


def _hash(value: object) -> int:
    """Unsigned, signed, or the last eight bytes of a digest."""
    if type(value) is int:
        return value & 0xFFFFFFFFFFFFFFFF
    if type(value) is bytes and value:
        return int.from_bytes(value[-8:])
    raise TypeError


def _count(value: object) -> int:
    if value is None:
        return 0
    if type(value) is not int or value < 0:
        raise TypeError
    return value


def _text(value: object) -> str:
    if type(value) is not str or len(value) > _MAX_NAME_CHARS:
        raise TypeError
    return value
