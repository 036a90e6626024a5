"""What the debug routes and the dashboard show."""

from __future__ import annotations

from collections.abc import Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any

from warmroute.core import Endpoint
from warmroute.plugins.producers.lora_placement import LoraPlacement

if TYPE_CHECKING:
    from warmroute.app.runtime import Runtime

RECENT = 12


def endpoints(runtime: Runtime) -> list[dict[str, Any]]:
    return [_endpoint(endpoint, runtime) for endpoint in runtime.fleet.endpoints.values()]


def activity(runtime: Runtime) -> dict[str, Any]:
    """One worker's part of the overview."""
    dispatcher = runtime.dispatcher
    bands = dispatcher.gate.bands if dispatcher.gate else {}
    queues = {f"priority {priority}": len(band.tickets) for priority, band in bands.items()}
    return {
        "requests": runtime.telemetry.requests,
        "queues": {"held by the policy": dispatcher.waiting - sum(queues.values())} | queues,
        "recent": runtime.journal.recent(RECENT),
    }


def overview(runtime: Runtime, workers: Mapping[int, dict[str, Any]]) -> dict[str, Any]:
    queues: dict[str, int] = {}
    for name, size in (pair for each in workers.values() for pair in each["queues"].items()):
        queues[name] = queues.get(name, 0) + size
    recent = [row for each in workers.values() for row in each["recent"]]
    return {
        "requests": sum(each["requests"] for each in workers.values()),
        "queues": queues,
        "endpoints": endpoints(runtime),
        "history": list(runtime.history.points),
        "recent": sorted(recent, key=lambda row: -row["time"])[:RECENT],
    }


def _endpoint(endpoint: Endpoint, runtime: Runtime) -> dict[str, Any]:
    metrics, scraped_at = endpoint.metrics, endpoint.scraped_at
    # Requests in flight for each adapter that is thought to be loaded.
    adapters: dict[str, int | None] = dict.fromkeys(metrics.running_adapters)
    for plugin in runtime.config.scheduler.plugins:
        if isinstance(plugin, LoraPlacement) and (placement := plugin.placements.get(endpoint)):
            adapters = {**dict.fromkeys(placement.loaded, 0), **placement.active}
    return {
        "name": endpoint.name,
        "url": endpoint.url,
        "labels": dict(endpoint.labels),
        "healthy": endpoint.healthy,
        "trouble": endpoint.trouble or None,
        "engine": metrics.engine or None,
        "models": None if endpoint.models is None else list(endpoint.models),
        "in_flight": endpoint.in_flight,
        "waiting": metrics.waiting,
        "running": metrics.running,
        "kv_usage": metrics.kv_usage,
        "hit_rate": runtime.history.hit_rate(endpoint),
        "adapters": adapters,
        "running_adapters": sorted(metrics.running_adapters),
        "max_adapters": metrics.max_adapters or None,
        "cache_tokens": metrics.cache_tokens or None,
        "metrics_age_seconds": None if scraped_at is None else monotonic() - scraped_at,
    }
