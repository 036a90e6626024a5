"""Older spellings of llm-d's config, mapped to today's. No plugin knows about them."""

from typing import Any

from warmroute.config.document import Document, Place
from warmroute.config.schema import PluginEntry

RENAMED_TYPES = {
    "by-label-selector": "label-selector-filter",
    "kv-cache-scorer": "kv-cache-utilization-scorer",
    "tokenizer": "token-producer",
}
REMOVED_GATES = frozenset({"dataLayer", "prepareDataPlugins", "enableLegacyMetrics"})

_INDEX = "approx-prefix-cache-producer"
_BYTE_SIZES = ("hashblocksize", "blocksize")
_INDEX_KEYS = (
    *_BYTE_SIZES,
    "blocksizetokens",
    "autotune",
    "maxprefixblockstomatch",
    "maxprefixtokenstomatch",
    "lrucapacityperserver",
)


def upgrade_root(document: Document) -> None:
    root = document.data
    if "data" in root and "dataLayer" not in root:
        document.warn(("data",), 'is now called "dataLayer"')
        root["dataLayer"] = root.pop("data")


def upgrade_plugin(entry: PluginEntry, document: Document, place: Place) -> list[PluginEntry]:
    """Today's form of one entry, which may take several."""
    name, kind, parameters = entry.name or entry.type, entry.type, dict(entry.parameters)
    if kind in RENAMED_TYPES:
        kind = RENAMED_TYPES[kind]
        document.warn((*place, "type"), f'"{entry.type}" is now called "{kind}"')
    entries = []
    if kind == _INDEX and (size := _take(parameters, ("blocksize",))):
        document.warn((*place, "parameters"), '"blockSize" is now called "blockSizeTokens"')
        parameters.setdefault("blockSizeTokens", *size.values())
    elif kind == "prefix-cache-scorer" and (index := _take(parameters, _INDEX_KEYS)):
        message = f"index parameters now belong to an {_INDEX}"
        document.warn((*place, "parameters"), message, "They were moved to one of its own.")
        parameters["prefixMatchInfoProducerName"] = f"{name}-index"
        entries.append(_entry(_INDEX, f"{name}-index", _scorer_index(index)))
    return [*entries, _entry(kind, name, parameters)]


def _scorer_index(parameters: dict[str, Any]) -> dict[str, Any]:
    """The scorer's own index measured blocks in bytes and had a lower cap, in blocks."""
    for size in _take(parameters, _BYTE_SIZES).values():
        parameters["blockSizeTokens"] = max(1, size // 4) if isinstance(size, int) else size
    given = {key.lower(): value for key, value in parameters.items()}
    if "maxprefixtokenstomatch" not in given:
        blocks, size = given.get("maxprefixblockstomatch", 256), given.get("blocksizetokens", 16)
        if isinstance(blocks, int) and isinstance(size, int):
            parameters["maxPrefixTokensToMatch"] = blocks * size
    return parameters


def _take(parameters: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: parameters.pop(key) for key in list(parameters) if key.lower() in keys}


def _entry(kind: str, name: str, parameters: dict[str, Any]) -> PluginEntry:
    return PluginEntry(type=kind, name=name, parameters=parameters)
