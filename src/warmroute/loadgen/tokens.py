"""An optional Hugging Face tokenizer, for exact lengths."""

from pathlib import Path
from typing import Any

from warmroute.backends import tokenizer
from warmroute.core.api.request import BYTES_PER_TOKEN
from warmroute.workload.words import WORDS


class Counter:
    """Without a tokenizer, it estimates four bytes a token."""

    def __init__(self, loaded: Any = None) -> None:
        self._tokenizer = loaded
        self.exact = loaded is not None

    def count(self, text: str) -> int:
        if not self.exact:
            return -(-len(text.encode("utf-8", "replace")) // BYTES_PER_TOKEN)
        clean = text.encode("utf-8", "replace").decode()
        return len(self._tokenizer.encode(clean, add_special_tokens=False).ids)

    def words(self) -> list[str]:
        """Those that are one token each, after another word."""
        single = [w for w in WORDS if self.count(f" the {w}") == self.count(" the") + 1]
        if len(single) < 16:
            raise ValueError("it does not give common English words a token each")
        return single


def load(name: str, token: str) -> Counter:
    """From a tokenizer.json, its folder, or the Hugging Face hub. Raises ValueError."""
    counter = Counter(tokenizer.load(Path(name) if Path(name).exists() else name, token))
    counter.words()
    return counter
