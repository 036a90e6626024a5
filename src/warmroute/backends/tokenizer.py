"""Loads a Hugging Face tokenizer, for the router and the load generator."""

from pathlib import Path
from typing import Any


def load(source: Path | str, token: str = "") -> Any:
    """From a tokenizer.json or its folder, or by its name on the hub. Raises ValueError."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise ValueError("install it with: pip install 'warmroute[tokenizer]'") from None
    try:
        if isinstance(source, str):
            found = Tokenizer.from_pretrained(source, token=token or None)
        else:
            found = Tokenizer.from_file(
                str(source / "tokenizer.json" if source.is_dir() else source)
            )
        found.truncation = found.padding = None
        return found.compile()
    except Exception as error:  # The library raises plain Exception.
        raise ValueError(str(error).partition("\n")[0]) from None
