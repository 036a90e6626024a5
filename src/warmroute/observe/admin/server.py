"""The metrics port: Prometheus metrics, probes, debug views, drains and the dashboard."""

import hmac
import ipaddress
from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from importlib.resources import files
from typing import Any

import msgspec
from aiohttp import web

from warmroute.config.settings import Settings
from warmroute.core import Refusal
from warmroute.core.fleet.readiness import Readiness
from warmroute.net import tls
from warmroute.observe.admin.views import Views
from warmroute.observe.requests import explanation
from warmroute.observe.requests.request_log import SHOWN, Search

_OPEN = ("/metrics", "/healthz", "/readyz")
_READS = ("GET", "HEAD")
_DASHBOARD = files("warmroute.observe.status") / "dashboard"
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_PAGES = {f"/{each.name}": each.name for each in _DASHBOARD.iterdir()} | {"/": "index.html"}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    # Or a browser could mix the modules of two releases.
    "cache-control": "no-cache",
}
REQUESTS_LISTED, MOST_REQUESTS_LISTED = 50, 500
NO_TOKEN = "none"
METRICS_NEED_A_TOKEN = (
    "With teams, /metrics needs a token beyond loopback. Set WARMROUTE_METRICS_TOKEN to one, or to"
    f' "{NO_TOKEN}" to let anyone read it.'
)


async def start(views: Views, readiness: Readiness, settings: Settings) -> web.AppRunner:
    async def metrics(_: web.Request) -> web.Response:
        page = await views.metrics()
        return web.Response(body=page, headers={"content-type": "text/plain; version=0.0.4"})

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        if readiness.wants_traffic:
            return web.Response(text="ok\n")
        why = "learning from other replicas" if readiness.settled else "looking for model servers"
        return web.Response(status=503, text=("draining" if readiness.draining else why) + "\n")

    async def endpoints(_: web.Request) -> web.Response:
        absent = views.draining.absent()
        return _json({"endpoints": views.endpoints(), "drained_and_absent": absent})

    async def drain(request: web.Request) -> web.Response:
        name = request.match_info["server"]
        try:
            if request.method in _READS:
                return _json(views.draining.progress(name))
            return _json(views.draining.order(name, drained=request.method == "PUT"))
        except Refusal as refusal:
            return _refuse(refusal.status, refusal.message)

    async def adapters(request: web.Request) -> web.Response:
        name = request.query.get("name", "")
        if views.adapters is None:
            return _refuse(404, "The router has no --adapters-dir or --adapters-file.")
        if not (rows := await views.adapter_rows(name)) and name:
            return _refuse(404, "The catalog has no adapter of that name.")
        return _json({"version": 1, "adapters": rows})

    async def status(_: web.Request) -> web.Response:
        return _json(views.everything())

    async def alerts(_: web.Request) -> web.Response:
        return _json(views.status.alerts())

    async def requests(request: web.Request) -> web.Response:
        try:
            search = _search(request.query)
        except ValueError as error:
            return _refuse(400, str(error))
        return _json({"version": 1, "requests": await views.requests(search)})

    async def decision(request: web.Request) -> web.Response:
        arrival = request.query.get("arrival", "")
        if latest := await views.decision(request.match_info["id"], arrival):
            return _json(latest | {"explanation": explanation.of(latest)})
        kept = settings.decisions
        return _refuse(404, f"That request is not among the last {kept:,} (see --decisions).")

    async def page(request: web.Request) -> web.Response:
        name = _PAGES[request.path]
        text, kind = (_DASHBOARD / name).read_text("utf-8"), _TYPES[name.rpartition(".")[2]]
        return web.Response(text=text, content_type=kind, headers=_PAGE_HEADERS)

    @web.middleware
    async def guard(request: web.Request, handler: Any) -> web.StreamResponse:
        refusal = None if request.path in _OPEN else _check_access(request, settings)
        if request.path == "/metrics":
            refusal = _check_metrics_access(request, settings)
        if request.method not in _READS and _from_a_page(request):
            refusal = _refuse(403, "A web page cannot change the router; use the command line.")
        response: web.StreamResponse = await handler(request) if refusal is None else refusal
        return response

    app = web.Application(middlewares=[guard])
    routes = dict(zip(_OPEN, (metrics, healthz, readyz), strict=True)) | dict.fromkeys(_PAGES, page)
    app.add_routes(web.get(path, handler) for path, handler in routes.items())
    app.router.add_get("/debug/endpoints", endpoints)
    app.router.add_get("/debug/status", status)
    app.router.add_get("/debug/troubles", alerts)
    app.router.add_get("/debug/requests", requests)
    app.router.add_get("/debug/decisions/{id:.+}", decision)
    app.router.add_get("/admin/adapters", adapters)
    for method in ("GET", "PUT", "DELETE"):
        app.router.add_route(method, "/admin/drains/{server:.+}", drain)
    context = None
    if folder := settings.metrics_cert_dir:
        rules = tls.Rules(client_ca_file=settings.metrics_client_ca_file)
        context = tls.renewing(folder, ["http/1.1"], rules)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(
        runner, settings.metrics_host, settings.metrics_port, ssl_context=context
    ).start()
    return runner


def _search(query: Mapping[str, str]) -> Search:
    """Raises ValueError."""
    filters = dict(query)
    limit = filters.pop("limit", str(REQUESTS_LISTED))
    known = [each.name for each in fields(Search)]
    if unknown := filters.keys() - known:
        raise ValueError(f'There is no parameter "{min(unknown)}". There are {", ".join(known)}.')
    if not (limit.isdecimal() and len(limit) < 10 and 0 < int(limit) <= MOST_REQUESTS_LISTED):
        raise ValueError(f"limit should be a number from 1 to {MOST_REQUESTS_LISTED}.")
    if filters.get("show", "") not in ("", *SHOWN):
        raise ValueError(f"show should be {' or '.join(SHOWN)}.")
    return Search(int(limit), **filters)


def _from_a_page(request: web.Request) -> bool:
    """Browsers add these to any request that could change something, and no script can stop them.

    Credentials prove nothing here, since a browser sends the ones that it has cached.
    """
    return "origin" in request.headers or "sec-fetch-site" in request.headers


def _check_access(request: web.Request, settings: Settings) -> web.Response | None:
    token = settings.debug_token
    if not token:
        # The Host header too, or any web page could read this by pointing its own name here.
        if is_loopback(settings.metrics_host) and is_loopback(request.url.host or ""):
            return None
        return _refuse(403, "Beyond loopback this needs a token; set WARMROUTE_DEBUG_TOKEN.")
    return _check_token(request, token, "debug")


def _check_metrics_access(request: web.Request, settings: Settings) -> web.Response | None:
    if metrics_lack_a_token(settings):
        return _refuse(403, METRICS_NEED_A_TOKEN)
    token = settings.metrics_token
    return None if token in ("", NO_TOKEN) else _check_token(request, token, "metrics")


def metrics_lack_a_token(settings: Settings) -> bool:
    """They name each team and its use, which other teams must not learn."""
    is_exposed = settings.teams_file is not None and not is_loopback(settings.metrics_host)
    return is_exposed and not settings.metrics_token


def _check_token(request: web.Request, token: str, kind: str) -> web.Response | None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    secret = given.encode("utf-8", "replace")
    if scheme.lower() == "basic":  # What a browser asks for. The token is the password.
        with suppress(ValueError):
            secret = b64decode(secret).partition(b":")[2]
    if hmac.compare_digest(secret, token.encode()):
        return None
    response = _refuse(401, f"Give the {kind} token, as a bearer token or as the password.")
    # A browser would keep the dashboard's script waiting while it asks for a password.
    if "x-requested-with" not in request.headers:
        response.headers["www-authenticate"] = 'Basic realm="warmroute"'
    return response


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _json(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")


def _refuse(status: int, message: str) -> web.Response:
    return _json({"error": {"message": message}}, status)
