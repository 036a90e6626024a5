"""The gRPC ports: ext_proc, and health."""

import asyncio
import ssl
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from warmroute.config.settings import Settings
from warmroute.core.fleet.readiness import Readiness
from warmroute.extproc import grpc, messages, self_signed
from warmroute.extproc.stream import Stream
from warmroute.front.handler import RequestHandler
from warmroute.front.keep_alive import tick_seconds
from warmroute.net import tls

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
# The last is not in the specification, but llm-d's chart probes it.
_READINESS_NAMES = ("", "readiness", SERVICE, "inference-extension")
# The health port is open to more than gateways, and a check is only a name.
MAX_HEALTH_BYTES = 1024


@dataclass(frozen=True, kw_only=True)
class Options:
    grpc_port: int = 9002
    grpc_health_port: int = 9003
    secure_serving: bool = True
    cert_path: Path | None = None
    tls_rules: tls.Rules = tls.DEFAULT_RULES
    disable_endpoint_subset_filter: bool = False
    grpc_max_recv_msg_size: int = 4 << 20


class ExtProcServer:
    flag = "--grpc-port or --grpc-health-port"

    def __init__(
        self,
        options: Options,
        handler: RequestHandler,
        readiness: Readiness,
        settings: Settings,
        shares_ports: bool,
    ) -> None:
        """`shares_ports` is for one of several workers."""
        self._handler, self._readiness, self._settings = handler, readiness, settings
        self._shares_ports = shares_ports
        self.port, self.health_port = options.grpc_port, options.grpc_health_port
        # The calls that have ended, by gRPC's name for how. An alert needs a 0 to rise from.
        self.streams = Counter({"OK": 0, "Canceled": 0, "Internal": 0})
        self._options = options
        self._servers: list[grpc.GrpcServer] = []
        self._open_streams: set[Stream] = set()
        self._ticker: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Raises OSError if it cannot listen, and ValueError for a bad certificate."""
        options = self._options
        health: dict[str, grpc.Method] = {"/grpc.health.v1.Health/Check": self._check}
        picking = {f"/{SERVICE}/Process": self._process}
        context = None
        if options.secure_serving and options.cert_path:
            context = tls.renewing(options.cert_path, ["h2"], options.tls_rules)
        elif options.secure_serving:
            context = self_signed.context(["h2"], options.tls_rules)
        server = grpc.GrpcServer(health | picking, options.grpc_max_recv_msg_size)
        self.port = await self._listen(server, self.port, context)
        try:
            server = grpc.GrpcServer(health, MAX_HEALTH_BYTES)
            self.health_port = await self._listen(server, self.health_port, None)
        except OSError:
            self.port = self.health_port  # For the message.
            await self.stop()
            raise
        if interval := self._settings.keep_alive_interval:
            self._ticker = asyncio.create_task(self._keep_streams_alive(interval))

    async def drain(self, delay: float) -> None:
        """Fail readiness, accept for `delay` more while gateways notice, then finish up."""
        self._readiness.draining = True
        await asyncio.sleep(delay)
        self._handler.wind_down(self._settings.drain_timeout)
        await self._servers[0].drain(self._settings.drain_timeout)

    async def stop(self) -> None:
        if self._ticker:
            self._ticker.cancel()
        for server in self._servers:
            await server.stop()

    async def _keep_streams_alive(self, interval: float) -> None:
        seconds = tick_seconds(interval)
        while True:
            await asyncio.sleep(seconds)
            for stream in self._open_streams:
                stream.keep_alive(interval, seconds)

    async def _listen(
        self, server: grpc.GrpcServer, port: int, context: ssl.SSLContext | None
    ) -> int:
        port = await server.start(self._settings.host, port, context, self._shares_ports)
        self._servers.append(server)
        return port

    async def _process(self, call: grpc.Call) -> None:
        obeys_subsets = not self._options.disable_endpoint_subset_filter
        code = grpc.OK
        self._open_streams.add(stream := Stream(call, self._handler, obeys_subsets))
        try:
            await stream.run()
        except grpc.Gone:
            pass
        except Exception as error:
            code = error.args[0] if isinstance(error, grpc.Status) else grpc.INTERNAL
            raise
        finally:
            self._open_streams.remove(stream)
            self.streams["Canceled" if call.closed and not code else grpc.CODE_NAMES[code]] += 1

    async def _check(self, call: grpc.Call) -> None:
        """An empty pool is still served, with a 503 of our own that says why."""
        service = messages.parse(await call.read(), HealthCheckRequest).service
        if service not in ("liveness", *_READINESS_NAMES):
            raise grpc.Status(grpc.NOT_FOUND, "unknown service")
        serving = service == "liveness" or self._readiness.wants_traffic
        answer = HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")
        await call.write(answer.SerializeToString())
