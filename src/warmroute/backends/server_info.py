"""Asks SGLang how it was started: where decode servers meet it, and how many ranks it has."""

import asyncio
import logging

from warmroute.config.settings import Settings
from warmroute.core import Endpoint
from warmroute.net.client import FetchError, Origin, fetch
from warmroute.wire.engines.sglang import INFO_PATHS, read_bootstrap_port, read_rank_count

log = logging.getLogger(__name__)


async def bootstrap_port(endpoint: Endpoint, origin: Origin, settings: Settings) -> int:
    """The server's own, or else --bootstrap-port. An answer is kept until the server restarts."""
    state = endpoint.state
    if (asking := state.get(bootstrap_port)) is None:
        asking = state[bootstrap_port] = asyncio.create_task(_ask(endpoint, origin, settings))
    # Other requests wait for the same answer, so this one's end must not cancel it.
    port: int = await asyncio.shield(asking)
    return port


async def rank_count(origin: Origin, settings: Settings) -> int | None:
    try:
        status, body = await _fetch_info(origin, settings)
    except FetchError:
        return None
    return read_rank_count(body) if status == 200 else None


async def _fetch_info(origin: Origin, settings: Settings) -> tuple[int, bytes]:
    for path in INFO_PATHS:
        status, body = await fetch(origin, path, settings.backend_lines, settings.health_timeout)
        if status != 404:
            break
    return status, body


async def _ask(endpoint: Endpoint, origin: Origin, settings: Settings) -> int:
    try:
        status, body = await _fetch_info(origin, settings)
    except FetchError as error:
        trouble, may_pass = f"it {error}", True
    else:
        if status == 200 and (port := read_bootstrap_port(body)):
            return port
        trouble, may_pass = f"it answered {status} without one", status >= 500
    if may_pass:
        endpoint.state.pop(bootstrap_port, None)
    log.warning(
        "%s: asked for its bootstrap port, %s; using --bootstrap-port %d",
        *(endpoint.name, trouble, settings.bootstrap_port),
    )
    return settings.bootstrap_port
