"""One simulated vLLM server's HTTP API. A token is four bytes of the prompt."""

import asyncio
import secrets
import struct
import time
from collections.abc import Iterable, Mapping
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any

from aiohttp import web

from warmroute.core import Media, Refusal, Request, Usage
from warmroute.mock import replies
from warmroute.mock.metrics_page import MetricsPage
from warmroute.mock.runner import Listener, Runner
from warmroute.sim.engine import Engine, Job
from warmroute.sim.network import RACK_LABEL, Network
from warmroute.sim.reporting_cache import Blocks, ReportingCache
from warmroute.sim.spec import EngineSpec
from warmroute.wire import apis, body, prompts

if TYPE_CHECKING:
    from warmroute.mock.publisher import Publisher

DEFAULT_OUTPUT_TOKENS = 16
MEDIA_TOKENS = 256

_ROUTES = apis.table(())
_APIS = {
    "/v1/completions": "completions",
    "/v1/chat/completions": "chat",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
    "/v1/embeddings": "embeddings",
}


class MockServer:
    def __init__(
        self,
        spec: EngineSpec,
        model: str = "base",
        adapters: Iterable[str] = (),
        seed: int = 0,
        labels: Mapping[str, str] | None = None,
        network: Network | None = None,
        kv_events: str | None = None,
    ) -> None:
        """`kv_events` is a listener's address, or "" to publish on a free port."""
        self._kv_events = kv_events
        self._publisher: Publisher | None = None
        self.model = model
        self.adapters = dict.fromkeys(adapters)
        self.engine: Engine[Listener] = Engine(spec, Random(seed))
        self.port = 0
        self.labels = labels or {}
        self._network = network or Network()
        self._runner = Runner(self.engine)
        self._page = MetricsPage(self.engine, model)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    async def start(self, port: int = 0, host: str = "127.0.0.1") -> None:
        app = web.Application(client_max_size=64 << 20, middlewares=[_errors])
        for path, api in _APIS.items():
            app.router.add_post(path, partial(self._generate, api))
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/v1/{verb:load|unload}_lora_adapter", self._change_adapters)
        app.router.add_post("/reset_prefix_cache", self._reset_cache)
        app.router.add_get("/kv_event_sources", self._event_sources)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._models)
        self._app = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            keepalive_timeout=5,
            shutdown_timeout=0.01,
        )
        await self._app.setup()
        await web.TCPSite(self._app, host, port, backlog=4096).start()
        self.port = self._app.addresses[0][1]
        if self._kv_events is not None:
            from warmroute.mock.publisher import Publisher  # pyzmq is optional.

            self._publisher = Publisher(
                host, f"kv@{host}:{self.port}@{self.model}", self._kv_events
            )
            spec, report = self.engine.spec, self._publisher.report
            self.engine.cache = ReportingCache(spec.cache_tokens, spec.block_tokens, report)

    async def stop(self) -> None:
        """Like a crash: open replies break off."""
        if self._publisher:
            self._publisher.stop()
        await self._app.cleanup()

    async def _generate(self, api: str, http: web.Request) -> web.StreamResponse:
        raw = await http.read()
        request = Request()
        fields = body.parse(raw, 128)
        body.describe(fields, _ROUTES[http.path.encode()], request)
        job = self._job(request, api)
        options = fields.get("stream_options")
        with_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        name = http.headers.get("x-request-id") or secrets.token_hex(8)
        reply = replies.BY_API[api](name, request.model or self.model, int(time.time()), with_usage)
        handoff = await self._hand_off(fields.get("kv_transfer_params"), job)
        if not request.stream or api == "embeddings":
            await self._runner.run(job)
            return web.json_response(reply.whole(_usage(job)) | handoff)
        response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
        await response.prepare(http)
        chunked = http.version >= (1, 1)

        def on_tokens(numbers: range) -> None:
            data = b"".join(map(reply.token, numbers))
            if numbers.start == 0:
                data = reply.opening(_usage(job)) + data
            # Straight to the socket: awaiting a write for each token would be most of the cost.
            if http.transport and not http.transport.is_closing():
                http.transport.write(b"%x\r\n%b\r\n" % (len(data), data) if chunked else data)

        job.owner.on_tokens = on_tokens
        await self._runner.run(job)
        await response.write_eof(reply.closing(_usage(job)))
        return response

    async def _hand_off(self, params: object, job: Job[Listener]) -> dict[str, Any]:
        """vLLM's NIXL protocol. A decode waits for its KV; a prefill's reply says where that is."""
        rack = self.labels.get(RACK_LABEL)
        if isinstance(params, dict) and params.get("do_remote_prefill"):
            if params.get("remote_num_tokens") != job.prompt_tokens:
                raise Refusal(400, "BadRequestError", "kv_transfer_params are for another prompt.")
            job.prefilled, near = True, params.get("remote_rack") == rack
            await asyncio.sleep(
                self._network.transfer_seconds(self.engine.uncached_tokens(job), near)
            )
        elif isinstance(params, dict) and params.get("do_remote_decode"):
            source = {"remote_port": self.port, "remote_rack": rack}
            flags = {"do_remote_prefill": True, "do_remote_decode": False}
            return {"kv_transfer_params": flags | source | {"remote_num_tokens": job.prompt_tokens}}
        return {}

    def _job(self, request: Request, api: str) -> Job[Listener]:
        model = request.model or self.model
        if model != self.model and model not in self.adapters:
            raise Refusal(404, "NotFoundError", f"The model `{model}` does not exist.")
        prompt = _prompt_bytes(request)
        if not prompt:
            raise Refusal(400, "BadRequestError", "The prompt is missing or empty.")
        output = 1 if api == "embeddings" else request.max_output_tokens or DEFAULT_OUTPUT_TOKENS
        adapter = "" if model == self.model else model
        blocks = Blocks(prompt, self.engine.spec.block_tokens, adapter, request.cache_salt)
        job = Job(Listener(None), adapter, blocks, len(prompt) // 4, output)
        if not self.engine.can_hold(job):
            limit = self.engine.spec.cache_tokens
            message = f"This model's maximum context length is {limit} tokens."
            raise Refusal(400, "BadRequestError", message)
        return job

    async def _tokenize(self, http: web.Request) -> web.Response:
        fields = body.parse(await http.read(), 128)
        read = prompts.chat if "messages" in fields else prompts.completions
        data = _prompt_bytes(Request(prompts=read(fields)))
        count = len(data) // 4
        tokens = struct.unpack(f"<{count}I", data)
        limit = self.engine.spec.cache_tokens
        return web.json_response({"count": count, "max_model_len": limit, "tokens": tokens})

    async def _change_adapters(self, http: web.Request) -> web.Response:
        name = str(body.parse(await http.read(), 128).get("lora_name"))
        if http.match_info["verb"] == "load":
            if name in self.adapters:
                raise Refusal(400, "InvalidUserInput", f"The adapter '{name}' is already loaded.")
            self.adapters[name] = None
        elif name in self.adapters:
            del self.adapters[name]
        else:
            raise Refusal(404, "NotFoundError", f"The adapter '{name}' cannot be found.")
        return web.Response(text="Success")

    async def _reset_cache(self, _: web.Request) -> web.Response:
        self.engine.cache.clear_unused()
        return web.Response()

    async def _event_sources(self, _: web.Request) -> web.Response:
        return web.json_response(self._publisher.sources if self._publisher else {})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(text=self._page.render(bool(self.adapters)))

    async def _models(self, _: web.Request) -> web.Response:
        common = {"object": "model", "created": int(time.time()), "owned_by": "vllm"}
        limit = self.engine.spec.cache_tokens
        data = [{"id": self.model, "root": self.model, "parent": None, "max_model_len": limit}]
        data += [
            {"id": name, "root": f"adapters/{name}", "parent": self.model, "max_model_len": None}
            for name in self.adapters
        ]
        return web.json_response({"object": "list", "data": [entry | common for entry in data]})


def _prompt_bytes(request: Request) -> bytes:
    data = b"".join(
        part.digest * (MEDIA_TOKENS // 2) if isinstance(part, Media) else part
        for prompt in request.prompts
        for part in prompt
    )
    return data + bytes(-len(data) % 4)


def _usage(job: Job[Listener]) -> Usage:
    return Usage(job.prompt_tokens, job.output_tokens, job.cached_tokens)


@web.middleware
async def _errors(request: web.Request, handler: Any) -> web.StreamResponse:
    try:
        response: web.StreamResponse = await handler(request)
    except Refusal as refusal:
        status = refusal.status
        error = {"message": refusal.message, "type": refusal.code, "param": None, "code": status}
        return web.json_response({"error": error}, status=status)
    return response
