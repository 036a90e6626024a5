"""Older spellings of llm-d's config, mapped to today's. No plugin knows about them."""

from typing import Any

from warmroute.config.document import Document, Place
from warmroute.config.schema import PluginEntry
from warmroute.config.validate import validate
from warmroute.plugins.flow.utilization import Utilization

RENAMED_TYPES = {
    "by-label-selector": "label-selector-filter",
    "kv-cache-scorer": "kv-cache-utilization-scorer",
    "model-server-protocol-metrics": "core-metrics-extractor",
    "model-server-protocol-models": "models-data-extractor",
    "prefill-header-handler": "disagg-headers-handler",
    "tokenizer": "token-producer",
}
# Each of these becomes several of today's plugins.
_PD_HANDLER, _PRECISE_SCORER = "pd-profile-handler", "precise-prefix-cache-scorer"
REPLACED_TYPES = (_PD_HANDLER, _PRECISE_SCORER)
INLINE_DETECTOR = "saturation-detector"
REMOVED_GATES = frozenset({"dataLayer", "prepareDataPlugins", "enableLegacyMetrics"})

_FLAT_STAGES = {
    "decodeprofile": ("profiles", "decode"),
    "prefillprofile": ("profiles", "prefill"),
    "encodeprofile": ("profiles", "encode"),
    "deciderpluginname": ("deciders", "prefill"),
    "prefilldeciderpluginname": ("deciders", "prefill"),
    "encodedeciderpluginname": ("deciders", "encode"),
}
_OLD_API = "inference.networking.x-k8s.io/v1alpha1"
_THRESHOLDS = ("queuedepththreshold", "kvcacheutilthreshold", "metricsstalenessthreshold")
_PRECISE = "precise-prefix-cache-producer"
_INDEX = "approx-prefix-cache-producer"
_MEDIA_CACHE = "mm-embeddings-cache-producer"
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
    detector, plugins = _get(root, "saturationdetector"), _get(root, "plugins")
    if isinstance(detector, dict) and (thresholds := _take(detector, _THRESHOLDS)):
        message = "its thresholds are now parameters of a utilization-detector"
        hint = "Declare one, and name it in flowControl.saturationDetector.pluginRef."
        document.warn(("saturationDetector",), message, hint)
        # Checked here, where a mistake can still be shown in its place.
        valid = validate(Utilization.Params, thresholds, document, ("saturationDetector",))
        if isinstance(plugins, list):
            entry = {"type": Utilization.type, "name": INLINE_DETECTOR}
            plugins.append(entry | {"parameters": thresholds if valid else {}})
            detector.setdefault("pluginRef", INLINE_DETECTOR)


def upgrade_plugin(entry: PluginEntry, document: Document, place: Place) -> list[PluginEntry]:
    """Today's form of one entry, which may take several."""
    name, kind, parameters = entry.name or entry.type, entry.type, dict(entry.parameters)
    if kind in RENAMED_TYPES:
        kind = RENAMED_TYPES[kind]
        document.warn((*place, "type"), f'"{entry.type}" is now called "{kind}"')
    entries = []
    mode = _take_mode(parameters, document, place) if kind == "prefix-cache-scorer" else ""
    if kind == _PRECISE_SCORER or mode == "cache_tracking":
        kind, entries = "prefix-cache-scorer", _from_precise(name, parameters, document, place)
    elif kind == _INDEX and (size := _take(parameters, ("blocksize",))):
        document.warn((*place, "parameters"), '"blockSize" is now called "blockSizeTokens"')
        parameters.setdefault("blockSizeTokens", *size.values())
    elif kind == _MEDIA_CACHE and (size := _take(parameters, ("cachesizeinmb",))):
        message = '"cacheSizeInMB" is read as "cacheSizeInMBPerServer"'
        document.warn((*place, "parameters"), message)
        parameters.setdefault("cacheSizeInMBPerServer", *size.values())
    elif kind == "prefix-cache-scorer" and (index := _take(parameters, _INDEX_KEYS)):
        message = f"index parameters now belong to an {_INDEX}"
        document.warn((*place, "parameters"), message, "They were moved to one of its own.")
        parameters["prefixMatchInfoProducerName"] = f"{name}-index"
        entries.append(_entry(_INDEX, f"{name}-index", _scorer_index(index)))
    elif kind == "disagg-profile-handler":
        _nest_stages(parameters, document, (*place, "parameters"))
    elif kind == _PD_HANDLER:
        message = 'is now "disagg-profile-handler", with "profiles" and "deciders"'
        document.warn((*place, "type"), message)
        kind, entries = "disagg-profile-handler", _from_pd(name, parameters, document, place)
    entries.append(_entry(kind, name, parameters))
    return entries


def _is_old(document: Document) -> bool:
    return str(_get(document.data, "apiversion")).lower() == _OLD_API


def _take_mode(parameters: dict[str, Any], document: Document, place: Place) -> str:
    for key, mode in _take(parameters, ("mode",)).items():
        if mode == "cache_tracking":
            return str(mode)
        if mode == "estimate":
            document.warn((*place, "parameters", key), "is now the only mode; remove it")
        else:
            document.error((*place, "parameters", key), "should be estimate or cache_tracking")
    return ""


def _from_precise(
    name: str, parameters: dict[str, Any], document: Document, place: Place
) -> list[PluginEntry]:
    """Leaves the scorer's parameters, and gives the producer unless one is declared."""
    index = _take(parameters, tuple(key.lower() for key in parameters))
    # Up to llm-d v0.8 it scaled its scores, and those releases knew only the old apiVersion.
    relative = _is_old(document)
    if isinstance(indexer := _get(index, "indexerconfig"), dict):
        for nested in _take(indexer, ("tokenprocessorconfig",)).values():
            index["tokenProcessorConfig"], relative = nested, True
        for key in _take(indexer, ("tokenizerspoolconfig", "prefixstoreconfig")):
            where = (*place, "parameters", "indexerConfig", key)
            document.warn(where, "has no effect: tokens come from the token-producer")
    today = f"a {_PRECISE}, and a prefix-cache-scorer that names it"
    document.warn((*place, "type"), f"is now {today}{' and has relative: true' * relative}")
    declared = [
        str(_get(entry, "name") or _PRECISE)
        for entry in _get(document.data, "plugins")
        if _get(entry, "type") == _PRECISE
    ]
    if len(declared) > 1:
        document.error(place, f"cannot choose between {' and '.join(declared)}")
    elif declared and index:
        document.warn((*place, "parameters"), f'has no effect: "{declared[0]}" is the index')
    source = declared[0] if declared else f"{name}-index"
    parameters.update(prefixMatchInfoProducerName=source, relative=relative)
    return [] if declared else [_entry(_PRECISE, source, index)]


def _nest_stages(parameters: dict[str, Any], document: Document, place: Place) -> None:
    flat = _take(parameters, tuple(_FLAT_STAGES))
    if flat and _take(dict(parameters), ("profiles", "deciders")):
        document.error(place, f'"{next(iter(flat))}" cannot be mixed with "profiles" or "deciders"')
    elif flat:
        document.warn(place, 'stages are now named under "profiles" and "deciders"')
        _nest(flat, parameters)


def _nest(flat: dict[str, Any], parameters: dict[str, Any]) -> None:
    for key, value in flat.items():
        group, stage = _FLAT_STAGES[key.lower()]
        parameters.setdefault(group, {})[stage] = value


def _from_pd(
    name: str, parameters: dict[str, Any], document: Document, place: Place
) -> list[PluginEntry]:
    """Rewrites the parameters, and gives the decider that the oldest form had built in."""
    for key in _take(parameters, ("prefixpluginname", "prefixplugintype")):
        document.warn((*place, "parameters", key), "has no effect: the decider names its index")
    old = _take(parameters, ("threshold", "hashblocksize", "prefixmatchinfoproducername"))
    flat = _take(parameters, tuple(_FLAT_STAGES))
    for key in _take(parameters, ("profiles", "deciders")):
        document.error((*place, "parameters", key), "belongs to disagg-profile-handler")
    _nest(flat, parameters)
    deciders = parameters.setdefault("deciders", {})
    has_threshold = any(key.lower() != "prefixmatchinfoproducername" for key in old)
    if "prefill" not in deciders and has_threshold:
        deciders["prefill"] = f"{name}-threshold"
        return [_entry("byte-threshold-pd-decider", deciders["prefill"], old)]
    for key in old:
        document.warn((*place, "parameters", key), "has no effect: it is up to the decider")
    if "prefill" not in deciders:
        # Today's default is a declared decider. Before deciders existed, it always split.
        today = "prefix-based-pd-decider"
        deciders["prefill"] = today if today in str(document.data) else f"{name}-always"
        if deciders["prefill"] != today:
            return [_entry("always-disagg-pd-decider", deciders["prefill"], {})]
    return []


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


def _get(mapping: object, key: str) -> Any:
    given = mapping.items() if isinstance(mapping, dict) else ()
    return next((value for name, value in given if name.lower() == key), None)


def _take(parameters: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: parameters.pop(key) for key in list(parameters) if key.lower() in keys}


def _entry(kind: str, name: str, parameters: dict[str, Any]) -> PluginEntry:
    return PluginEntry(type=kind, name=name, parameters=parameters)
