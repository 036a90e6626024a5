"""Encrypts replicas' messages, so that the store and its other clients cannot read or forge them.

A sealed message is `_MARK`, a random salt, and the AES-GCM of its length, itself and its padding.
Each has a key of its own, from the salt: under one key, busy replicas would use up GCM's safe
number of random nonces within weeks.
"""

import os
from collections.abc import Sequence
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from warmroute.config.store_keys import NO_KEY

# A byte that msgpack never uses, and the format's version.
_MARK = b"\xc1\x01"
_SALT_BYTES, _LENGTH_BYTES = 24, 4
_NONCE = bytes(12)
# A message grows with its prompts, so it is padded to a power of two. Under the default config, a
# prompt of 10,000 tokens fits in the smallest.
_SMALLEST_BYTES = 1024


class Cipher:
    def __init__(self, keys: Sequence[str], channel: str) -> None:
        """The first key seals, and any of them opens. `NO_KEY` stands for plain messages."""
        keys = keys or [NO_KEY]
        self._keys = [key.encode() for key in keys if key != NO_KEY]
        # With the channel in it, a message cannot be copied to another pool.
        self._purpose = b"warmroute peers " + _MARK + channel.encode("utf-8", "surrogateescape")
        self._sends_plain, self._takes_plain = keys[0] == NO_KEY, NO_KEY in keys

    def close(self, message: bytes) -> bytes:
        if self._sends_plain:
            return message
        framed, salt = len(message).to_bytes(_LENGTH_BYTES) + message, os.urandom(_SALT_BYTES)
        padded = framed.ljust(max(1 << (len(framed) - 1).bit_length(), _SMALLEST_BYTES), b"\0")
        return _MARK + salt + self._cipher(self._keys[0], salt).encrypt(_NONCE, padded, None)

    def open(self, data: bytes) -> bytes:
        """Raises ValueError with the cause, of which there are only a few."""
        if not data.startswith(_MARK):
            if self._takes_plain:
                return data
            raise ValueError("is not encrypted")
        start = len(_MARK) + _SALT_BYTES
        salt, encrypted = data[len(_MARK) : start], data[start:]
        for key in self._keys:
            with suppress(InvalidTag):
                padded = self._cipher(key, salt).decrypt(_NONCE, encrypted, None)
                return padded[_LENGTH_BYTES:][: int.from_bytes(padded[:_LENGTH_BYTES])]
        raise ValueError("is encrypted with a key that this replica lacks")

    def _cipher(self, key: bytes, salt: bytes) -> AESGCM:
        return AESGCM(HKDF(SHA256(), length=32, salt=salt, info=self._purpose).derive(key))
