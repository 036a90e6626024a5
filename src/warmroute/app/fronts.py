"""Puts a front end before a runtime."""

import ssl
from collections.abc import Sequence
from typing import TYPE_CHECKING

from warmroute.app.runtime import Runtime
from warmroute.proxy.server import Listener, Proxy
from warmroute.proxy.sidecar import AsTold, Sidecar

if TYPE_CHECKING:
    from warmroute.extproc.server import ExtProcServer, Options


def proxy(runtime: Runtime, tls: ssl.SSLContext | None = None) -> Proxy:
    settings = runtime.settings
    listener = Listener(settings.port, tls, runtime.worker.clients if runtime.worker else None)
    return Proxy(listener, runtime.handler, runtime.connections, runtime.readiness, settings)


def sidecars(
    runtime: Runtime, picker: AsTold, ports: Sequence[int], tls: ssl.SSLContext | None = None
) -> list[Sidecar]:
    """One for each data-parallel rank."""
    picker.fleet = runtime.fleet
    parts = runtime.handler, runtime.connections, runtime.readiness, runtime.settings
    return [Sidecar(Listener(port, tls), *parts) for port in ports]


def ext_proc(runtime: Runtime, options: "Options") -> "ExtProcServer":
    from warmroute.extproc.server import ExtProcServer  # Envoy's protocol files are optional.

    shares_ports = runtime.worker is not None
    server = ExtProcServer(
        options, runtime.handler, runtime.readiness, runtime.settings, shares_ports
    )
    runtime.telemetry.streams = server.streams
    return server
