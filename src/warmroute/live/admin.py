"""The metrics port: Prometheus metrics, probes and debug views."""

from time import monotonic
from typing import Any

from aiohttp import web

from warmroute.core import Endpoint
from warmroute.live.runtime import Runtime


async def start(runtime: Runtime) -> web.AppRunner:
    async def metrics(_: web.Request) -> web.Response:
        page = await runtime.metrics_page()
        return web.Response(body=page, headers={"content-type": "text/plain; version=0.0.4"})

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        # With flow control, requests must reach an empty pool's router for it to be scaled up.
        if runtime.ready or (runtime.dispatcher.gate and runtime.settled and not runtime.draining):
            return web.Response(text="ok\n")
        why = "draining" if runtime.draining else "no healthy model server"
        return web.Response(status=503, text=why + "\n")

    async def endpoints(_: web.Request) -> web.Response:
        return web.json_response({"endpoints": [*map(_view, runtime.fleet.endpoints.values())]})

    app = web.Application()
    app.router.add_get("/metrics", metrics)
    app.router.add_get("/healthz", healthz)
    app.router.add_get("/readyz", readyz)
    app.router.add_get("/debug/endpoints", endpoints)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    settings = runtime.settings
    await web.TCPSite(runner, settings.metrics_host, settings.metrics_port).start()
    return runner


def _view(endpoint: Endpoint) -> dict[str, Any]:
    metrics, scraped_at = endpoint.metrics, endpoint.scraped_at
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
        "running_adapters": sorted(metrics.running_adapters),
        "max_adapters": metrics.max_adapters or None,
        "cache_tokens": metrics.cache_tokens or None,
        "metrics_age_seconds": None if scraped_at is None else monotonic() - scraped_at,
    }
