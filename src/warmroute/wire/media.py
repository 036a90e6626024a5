"""Recognises media in a prompt, and reads an inline image's size from its header."""

import binascii
import re
import struct
from typing import Any, Literal

from xxhash import xxh3_64_digest

from warmroute.core import Media

_KINDS: dict[str, Literal["image", "video", "audio"]] = {
    "image_url": "image",
    "input_image": "image",
    "image": "image",
    "computer_screenshot": "image",
    "video_url": "video",
    "audio_url": "audio",
    "input_audio": "audio",
}
# Base64 characters to look through: a JPEG's size comes after its EXIF data, of up to 64 KiB.
_HEADER_CHARS = 96 * 1024
# A data URL, or a longer run of base64 than any word, path or id has.
_BINARY = re.compile(r"data:[^,]{0,100};base64,|[A-Za-z0-9+/]{200}")


def from_block(block: dict[str, Any]) -> Media | None:
    name = block.get("type")
    if type(name) is not str or name not in _KINDS:
        return None
    source = block.get(name) or block.get("image_url") or block.get("source")
    if type(source) is dict:
        source = source.get("url") or source.get("data")
    source = source or block.get("data") or block.get("uuid") or block.get("file_id")
    return _media(_KINDS[name], source) if type(source) is str else None


def from_value(value: str) -> Media | None:
    """For a value in a block of no known type. A file or a tensor counts as an image."""
    return _media("image", value) if _BINARY.match(value) else None


def named(items: object) -> list[dict[str, Any]]:
    """The blocks to which a client has given a name of its own."""
    found: list[dict[str, Any]] = []
    unread: list[Any] = [items] if type(items) is list else []
    while unread:
        item = unread.pop()
        if type(item) is dict:
            if "uuid" in item and type(item["uuid"]) is str:
                found.append(item)
            for field in ("content", "output"):
                if field in item and type(item[field]) is list:
                    unread += item[field]
        # The second test spares going through a long list of token ids.
        elif type(item) is list and not {dict, list}.isdisjoint(map(type, item)):
            unread += item
    return found


def _media(kind: Literal["image", "video", "audio"], source: str) -> Media:
    digest = xxh3_64_digest(source.encode("utf-8", "surrogatepass"))
    return Media(kind, digest, *(_image_size(source) if kind == "image" else (0, 0)))


def _image_size(source: str) -> tuple[int, int]:
    start = source.find(",", 0, 100) + 1 if source.startswith("data:") else 0
    try:
        if source.startswith("iVBORw0KGg", start):  # PNG
            return struct.unpack_from(">II", binascii.a2b_base64(source[start : start + 32]), 16)
        if source.startswith("/9j/", start):
            return _jpeg_size(binascii.a2b_base64(source[start : start + _HEADER_CHARS]))
    except (ValueError, struct.error):
        pass
    return 0, 0


def _jpeg_size(data: bytes) -> tuple[int, int]:
    at = 2
    for _ in range(64):
        marker, length = struct.unpack_from(">HH", data, at)
        if marker in (0xFFC0, 0xFFC1, 0xFFC2):  # start of frame
            height, width = struct.unpack_from(">HH", data, at + 5)
            return width, height
        at += 2 + length
    return 0, 0
