"""The two changes that a reply may need on its way back.

After a split, the decode server counts what was handed to it as cached, or nothing at all; the
client is to see the prefill server's count. After a rewrite, it is to see the model it asked for.
"""

import json
import re
from itertools import product

_OPENAI = re.compile(rb'("cached_tokens": ?)\d+(?=\D)')
_ANTHROPIC = re.compile(rb'"usage": ?\{[^{}]*"cache_read_input_tokens"[^{}]*\}')
_ANTHROPIC_COUNT = re.compile(
    rb'"(input|cache_read_input|cache_creation_input)_tokens": ?(\d{1,12})'
)
# Longer than any match.
_HELD_BYTES = 4096


class Editor:
    __slots__ = ("_cached", "_held", "_names")

    def __init__(self, cached_tokens: int | None, model: str = "", client_model: str = "") -> None:
        self._cached = cached_tokens
        self._names: dict[bytes, bytes] = {}
        if client_model:
            for escaped, key in product((True, False), (b'"model":', b'"model": ')):
                served = json.dumps(model, ensure_ascii=escaped).encode("utf-8", "surrogatepass")
                self._names[key + served] = key + json.dumps(client_model).encode()
        self._held = b""

    def feed(self, data: bytes, done: bool) -> bytes:
        """Holds back the end of an unfinished line, where a number may be cut in two."""
        data, self._held = self._held + data, b""
        for served, asked in self._names.items():
            data = data.replace(served, asked)
        if self._cached is not None and b'"cache' in data:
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
        cached = min(self._cached or 0, prompt)
        counts = {b"input": prompt - cached, b"cache_read_input": cached}
        return _ANTHROPIC_COUNT.sub(
            lambda found: b'"%b_tokens":%d' % (found[1], counts.get(found[1], 0)), usage[0]
        )
