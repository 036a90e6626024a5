"""Puts the prefill server's count of cached tokens into the decode server's reply.

The decode server counts what was handed to it as cached, or nothing at all. Neither is what a
client that is billed by cached tokens should see.
"""

import re

_OPENAI = re.compile(rb'("cached_tokens": ?)\d+(?=\D)')
_ANTHROPIC = re.compile(rb'"usage": ?\{[^{}]*"cache_read_input_tokens"[^{}]*\}')
_ANTHROPIC_COUNT = re.compile(
    rb'"(input|cache_read_input|cache_creation_input)_tokens": ?(\d{1,12})'
)
# Longer than any match.
_HELD_BYTES = 1024


class Corrector:
    __slots__ = ("_cached", "_held")

    def __init__(self, cached_tokens: int) -> None:
        self._cached = cached_tokens
        self._held = b""

    def feed(self, data: bytes, done: bool) -> bytes:
        """Holds back the end of an unfinished line, where a number may be cut in two."""
        data, self._held = self._held + data, b""
        if b'"cache' in data:
            data = _OPENAI.sub(rb"\g<1>%d" % self._cached, data)
            data = _ANTHROPIC.sub(self._anthropic, data)
        if done or data[-1:] == b"\n":
            return data
        cut = max(data.rfind(b"\n") + 1, len(data) - _HELD_BYTES)
        self._held = data[cut:]
        return data[:cut]

    def _anthropic(self, usage: re.Match[bytes]) -> bytes:
        """Here the three counts add up to the prompt."""
        prompt = sum(int(count) for _, count in _ANTHROPIC_COUNT.findall(usage[0]))
        cached = min(self._cached, prompt)
        counts = {b"input": prompt - cached, b"cache_read_input": cached}
        return _ANTHROPIC_COUNT.sub(
            lambda found: b'"%b_tokens":%d' % (found[1], counts.get(found[1], 0)), usage[0]
        )
