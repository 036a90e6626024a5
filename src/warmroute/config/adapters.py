"""The adapters file: which LoRA adapters to serve, and where the servers find them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field, field_validator

from warmroute.config.document import Document
from warmroute.config.validate import validate
from warmroute.core import Parameters
from warmroute.core.adapters import Entry

# As many as one server's list of models may hold.
MAX_ADAPTERS = 10_000
MAX_NAME_CHARS = 128
# SGLang splits names at a colon, and vLLM's metrics join them with commas.
_NAME = re.compile(rf"[^\s:,]{{1,{MAX_NAME_CHARS}}}")
NAME_RULE = f"should have 1 to {MAX_NAME_CHARS} printable characters, and no space, colon or comma"


def is_adapter_name(name: str) -> bool:
    return name.isprintable() and _NAME.fullmatch(name) is not None


@dataclass(frozen=True)
class Catalog:
    """What the adapters folder and file hold, taken together."""

    entries: Sequence[Entry] = ()
    # Why a folder, or its newest content, is not served, and which of those are being written.
    troubles: Mapping[str, str] = field(default_factory=dict)
    changing: frozenset[str] = frozenset()
    # The engine-side names of versions whose files have changed or gone.
    spoiled: frozenset[str] = frozenset()


class Listed(Parameters):
    name: str
    # Without a path, the entry only adds settings to the folder of that name.
    path: str | None = Field(None, max_length=4096)
    base_model: str = Field("", max_length=1024)
    min_copies: int = Field(0, ge=0, le=10_000)

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not is_adapter_name(name):
            raise ValueError(NAME_RULE)
        return name

    @field_validator("path")
    @classmethod
    def _check_path(cls, path: str | None) -> str | None:
        # An engine takes a relative path that it cannot find for a repository to download.
        if path is not None and not (path.startswith("/") and path.isprintable()):
            raise ValueError("should be an absolute path on the servers, such as /adapters/sql-v1")
        return path


class _File(Parameters):
    version: Literal[1]
    adapters: list[Any] = Field(max_length=MAX_ADAPTERS)


def from_text(text: str, name: str, has_folder: bool = False) -> list[Listed]:
    """Raises ConfigError. One bad entry spoils the file, as skipping it would retire it."""
    document = Document(text, name)
    if document.data is None:  # Also what a reader sees while an editor is saving.
        document.error((), "is empty", 'For no adapters, write "version: 1" and "adapters: []".')
        document.raise_errors()
    file = validate(_File, document.data, document, ())
    found: dict[str, Listed] = {}
    for index, raw in enumerate(file.adapters if file else ()):
        place = ("adapters", index)
        if not (entry := validate(Listed, raw, document, place)):
            continue
        if found.setdefault(entry.name, entry) is not entry:
            document.error((*place, "name"), f'another adapter is named "{entry.name}"')
        if entry.path is None and not has_folder:
            hint = "Only with --adapters-dir can an entry do without."
            document.error(place, '"path" is missing', hint)
    document.raise_errors()
    return list(found.values())
