"""The gRPC ports: ext_proc, and health."""

import asyncio
import ssl
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from warmroute.app.runtime import Runtime
from warmroute.extproc import calls, messages, self_signed
from warmroute.extproc.stream import Stream
from warmroute.front.intake import Budget, Intake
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
    disable_endpoint_subset_filter: bool = False
    grpc_max_recv_msg_size: int = 4 << 20


class Picker:
    flag = "--grpc-port or --grpc-health-port"

    def __init__(self, runtime: Runtime, options: Options) -> None:
        self.runtime = runtime
        self.intake = Intake(runtime)
        self.budget = Budget(runtime.settings.max_buffered_bytes)
        self.obeys_subsets = not options.disable_endpoint_subset_filter
        self.port, self.health_port = options.grpc_port, options.grpc_health_port
        self._options = options
        self._servers: list[calls.Server] = []

    async def start(self) -> None:
        """Raises OSError if it cannot listen, and ValueError for a bad certificate."""
        options = self._options
        health: dict[str, calls.Method] = {"/grpc.health.v1.Health/Check": self._check}
        picking = {f"/{SERVICE}/Process": lambda call: Stream(self, call).run()}
        context = None
        if options.secure_serving and options.cert_path:
            context = tls.renewing(options.cert_path, ["h2"])
        elif options.secure_serving:
            context = self_signed.context(["h2"])
        server = calls.Server(health | picking, options.grpc_max_recv_msg_size)
        self.port = await self._listen(server, self.port, context)
        try:
            server = calls.Server(health, MAX_HEALTH_BYTES)
            self.health_port = await self._listen(server, self.health_port, None)
        except OSError:
            self.port = self.health_port  # For the message.
            await self.stop()
            raise

    async def drain(self, delay: float) -> None:
        """Fail readiness, accept for `delay` more while gateways notice, then finish up."""
        self.runtime.draining = True
        await asyncio.sleep(delay)
        self.runtime.dispatcher.queue.close(monotonic())
        await self._servers[0].drain(self.runtime.settings.drain_timeout)

    async def stop(self) -> None:
        for server in self._servers:
            await server.stop()

    async def _listen(self, server: calls.Server, port: int, context: ssl.SSLContext | None) -> int:
        runtime = self.runtime
        port = await server.start(runtime.settings.host, port, context, runtime.seat is not None)
        self._servers.append(server)
        return port

    async def _check(self, call: calls.Call) -> None:
        """An empty pool is still served, with a 503 of our own that says why."""
        runtime, service = (
            self.runtime,
            messages.parse(await call.read(), HealthCheckRequest).service,
        )
        if service not in ("liveness", *_READINESS_NAMES):
            raise calls.Status(calls.NOT_FOUND, "unknown service")
        serving = service == "liveness" or (runtime.settled and not runtime.draining)
        answer = HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")
        await call.write(answer.SerializeToString())
