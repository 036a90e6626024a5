"""Unpacks a request's body. Engines read only plain ones, and so must the router to route them."""

import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import Protocol

from warmroute.core import Refusal
from warmroute.wire.body import Body

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

HEADER = b"content-encoding"
# The most that RFC 9659 lets a sender use: 8 MiB. The library would allocate up to 128 MiB.
_ZSTD_LIMITS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 23}


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: Body, max_length: int, /) -> bytes: ...


_DECOMPRESSORS: dict[bytes, Callable[[], _Decompressor]] = {
    b"gzip": partial(zlib.decompressobj, 16 + zlib.MAX_WBITS),
    b"deflate": zlib.decompressobj,
    b"zstd": partial(zstd.ZstdDecompressor, options=_ZSTD_LIMITS),
}
ACCEPTED = b", ".join(_DECOMPRESSORS).decode()


def is_plain(coding: bytes) -> bool:
    return coding.strip().lower() in (b"", b"identity")


def unpack(data: Body, coding: bytes, most_bytes: int) -> bytes:
    """Stops one byte past `most_bytes`, to show that the body is longer. Raises Refusal."""
    name = coding.strip().lower()
    if name not in _DECOMPRESSORS:
        message = f"Content-Encoding must be one of: {ACCEPTED}."
        raise Refusal(415, "unsupported_encoding", message)
    decompressor = _DECOMPRESSORS[name]()
    try:
        plain = decompressor.decompress(data, most_bytes + 1)
    except (zlib.error, zstd.ZstdError) as error:
        raise _invalid(name, str(error)) from None
    if len(plain) > most_bytes:
        return plain
    if not decompressor.eof:
        raise _invalid(name, "it is cut short")
    if decompressor.unused_data:
        raise _invalid(name, "more data follows its end")
    return plain


def _invalid(name: bytes, cause: str) -> Refusal:
    return Refusal(400, "invalid_encoding", f"The body is not valid {name.decode()}: {cause}.")
