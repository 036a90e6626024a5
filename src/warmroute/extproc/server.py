"""The gRPC ports: ext_proc, and health."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

import grpc
from envoy.service.ext_proc.v3 import external_processor_pb2 as ext_proc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from warmroute.extproc import tls
from warmroute.extproc.stream import Stream
from warmroute.live.intake import Budget, Intake
from warmroute.live.runtime import Runtime

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
# The last is not in the specification, but llm-d's chart probes it.
_READINESS_NAMES = ("", "readiness", SERVICE, "inference-extension")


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
        self._servers: list[Any] = []

    async def start(self) -> None:
        """Raises OSError if it cannot listen, and ValueError for a bad certificate."""
        options = self._options
        process = grpc.stream_stream_rpc_method_handler(
            self._process,
            ext_proc.ProcessingRequest.FromString,
            ext_proc.ProcessingResponse.SerializeToString,
        )
        check = grpc.unary_unary_rpc_method_handler(
            self._check, HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString
        )
        health = grpc.method_handlers_generic_handler("grpc.health.v1.Health", {"Check": check})
        picking = grpc.method_handlers_generic_handler(SERVICE, {"Process": process})
        credentials = tls.credentials(options.cert_path) if options.secure_serving else None
        self.port = await self._listen(self.port, [picking, health], credentials)
        try:
            self.health_port = await self._listen(self.health_port, [health], None)
        except OSError:
            self.port = self.health_port  # For the message.
            await self.stop()
            raise

    async def drain(self, delay: float) -> None:
        """Fail readiness, accept for `delay` more while gateways notice, then finish up."""
        self.runtime.draining = True
        await asyncio.sleep(delay)
        self.runtime.dispatcher.queue.close(monotonic())
        await self._servers[0].stop(self.runtime.settings.drain_timeout)

    async def stop(self) -> None:
        for server in self._servers:
            await server.stop(None)

    async def _listen(self, port: int, handlers: list[Any], credentials: Any) -> int:
        tuning = {
            "grpc.so_reuseport": int(self.runtime.seat is not None),
            "grpc.max_receive_message_length": self._options.grpc_max_recv_msg_size,
            # Gateways ping their connections, and by default that gets them closed.
            "grpc.keepalive_permit_without_calls": 1,
            "grpc.http2.min_ping_interval_without_data_ms": 1000,
            # By default, streams are refused at random from a burst of a thousand.
            "grpc.server.max_pending_requests": 40_000,
            "grpc.server.max_pending_requests_hard_limit": 40_000,
        }
        server = grpc.aio.server(handlers=handlers, options=list(tuning.items()))
        host = self.runtime.settings.host
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            if credentials:
                port = server.add_secure_port(address, credentials)
            else:
                port = server.add_insecure_port(address)
        except RuntimeError:
            raise OSError("the address is in use, or is not this machine's") from None
        await server.start()
        self._servers.append(server)
        return port

    async def _process(self, _: object, context: Any) -> None:
        await Stream(self, context).run()

    async def _check(self, request: Any, context: Any) -> Any:
        """An empty pool is still served, with a 503 of our own that says why."""
        runtime = self.runtime
        if request.service not in ("liveness", *_READINESS_NAMES):
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        serving = request.service == "liveness" or (runtime.settled and not runtime.draining)
        return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")
