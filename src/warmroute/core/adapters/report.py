"""Tells the user how each adapter stands."""

from collections.abc import Iterable

from warmroute.core.adapters.catalog import Adapter, Catalog, Version
from warmroute.core.adapters.copies import Copies
from warmroute.core.adapters.status import AdapterStatus, VersionStatus
from warmroute.core.api.records import Endpoint


def describe(catalog: Catalog, copies: Copies, now: float) -> list[AdapterStatus]:
    paths = _paths_in_use(catalog, copies, now)
    return [_describe(adapter, copies, paths) for _, adapter in sorted(catalog.adapters.items())]


def trouble(version: Version, copies: Copies) -> str:
    """Why it cannot be loaded, or why its last load failed. Empty if nothing is wrong."""
    if copies.is_base_model(version.entry.name):
        return "a base model has the same name"
    if version.error:
        return version.error
    entry, base = version.entry, copies.base_of(version)
    servers = (s for s in copies.servers.values() if s.serves(base) and not s.contradicts(entry))
    first = next(servers, None)
    if copies.bases and not first:
        if entry.base_model:
            return f'no server has its base model "{base}"'
        hint = "set baseModel for it in --adapters-file"
        if entry.trained_on:
            named = f'"{entry.trained_on}", the base model in its config'
            return f"no server is known to run {named}; if one does under another name, {hint}"
        return f"it names no base model, and the servers have had several; {hint}"
    if first and first.trouble and not version.copies and all(each.trouble for each in servers):
        return f"no server takes adapters at run time ({first.trouble})"
    return ""


def _paths_in_use(catalog: Catalog, copies: Copies, now: float) -> set[str] | None:
    """Also by adapters that someone else loaded. None while some server's list is unknown."""
    paths = set[str]()
    for server in copies.servers.values():
        if server.models is None and server.answers:
            return None
        others = (e for name, e in (server.models or {}).items() if name not in catalog.versions)
        paths.update(str(entry.get("root")) for entry in others)
    for adapter in catalog.adapters.values():
        for version in adapter.versions.values():
            if adapter.is_current(version) or not copies.is_gone(version, now):
                paths.add(version.entry.path)
    return paths


def _describe(adapter: Adapter, copies: Copies, paths_in_use: set[str] | None) -> AdapterStatus:
    serving, latest = adapter.serving, adapter.latest
    versions = [
        VersionStatus(
            version.engine_name,
            version.entry.fingerprint,
            version.entry.path,
            "serving" if version is serving else "next" if version is latest else "old",
            _names(version.copies),
            paths_in_use is not None and version.entry.path not in paths_in_use,
        )
        for version in adapter.versions.values()
    ]
    safe = all(version.safe_to_delete for version in versions)
    error = trouble(latest, copies) if latest else ""
    return AdapterStatus(
        name=adapter.name,
        state=_state(adapter, error, safe),
        version=serving.entry.fingerprint if serving else "",
        path=serving.entry.path if serving else "",
        base_model=copies.base_of(serving) if serving else "",
        servers=_names(serving.copies) if serving else [],
        min_copies=latest.entry.min_copies if latest else 0,
        requests=adapter.requests,
        in_flight=sum(version.in_flight for version in adapter.versions.values()),
        last_error=error,
        safe_to_delete=safe,
        versions=versions,
    )


def _state(adapter: Adapter, error: str, safe_to_delete: bool) -> str:
    if (serving := adapter.serving) is None:
        return "retired" if safe_to_delete else "retiring"
    if serving is not adapter.latest:
        return "updating"
    if serving.copies:
        return "ready"
    return "loading" if serving.loading else "failed" if error else "idle"


def _names(endpoints: Iterable[Endpoint]) -> list[str]:
    return sorted(endpoint.server.name for endpoint in endpoints)
