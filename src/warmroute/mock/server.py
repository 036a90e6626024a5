"""One simulated vLLM server's HTTP API. A token is four bytes of the prompt."""

import asyncio
import math
import secrets
import struct
import time
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain
from random import Random
from typing import TYPE_CHECKING, Any

from aiohttp import web

from warmroute.core import Refusal, Request, Usage
from warmroute.mock import failures, language, replies, tool_calls
from warmroute.mock.adapters import Adapters, EngineDied
from warmroute.mock.language import Context
from warmroute.mock.messages_reply import Messages
from warmroute.mock.metrics_page import MetricsPage
from warmroute.mock.response_store import ResponseStore
from warmroute.mock.responses_reply import Responses
from warmroute.mock.runner import Listener, Runner
from warmroute.sim.engine import Engine, Job
from warmroute.sim.faults import SLOW_HEALTH_SECONDS, WHOLE_SERVER, InjectedFault, Kind
from warmroute.sim.network import RACK_LABEL, Network
from warmroute.sim.reporting_cache import Blocks, ReportingCache
from warmroute.sim.spec import EngineSpec
from warmroute.wire import apis, body, prompts
from warmroute.wire.ranks import HEADER as RANK_HEADER

if TYPE_CHECKING:
    from warmroute.mock.publisher import Publisher

DEFAULT_OUTPUT_TOKENS = 16

_ROUTES = apis.table(())
_APIS = {
    "/v1/completions": "completions",
    "/v1/chat/completions": "chat",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
    "/v1/embeddings": "embeddings",
}
_REPLIES: dict[str, type[replies.Reply]] = {
    "completions": replies.Completion,
    "chat": replies.Chat,
    "messages": Messages,
    "responses": Responses,
    "embeddings": replies.Embeddings,
}
_TAKE_TOOLS = ("chat", "messages", "responses")
_TAKE_RANK = ("completions", "chat", "messages")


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
        ranks: int = 1,
    ) -> None:
        """`kv_events` is a listener's address, or "" to publish on a free port."""
        self._kv_events = kv_events
        self._publishers: list[Publisher] = []
        self.model = model
        self.adapters = Adapters(adapters, spec.adapter_slots)
        # One for each data-parallel rank.
        self.engines: list[Engine[Listener]] = [
            Engine(spec, Random(seed * ranks + rank)) for rank in range(ranks)
        ]
        self.engine = self.engines[0]
        self.port = 0
        # vLLM's --enable-prompt-tokens-details.
        self.gives_cached_tokens = True
        self.labels = labels or {}
        self._store = ResponseStore()
        self._network = network or Network()
        self._runners = deque(map(Runner, self.engines))
        self._page = MetricsPage(self.engines, model)
        # How many have come to its inference routes, and how many of those have not ended.
        self.requests = self.open_requests = 0
        self._fault: InjectedFault | None = None
        self._fault_rng = Random(f"faults {seed}")
        self._fault_timers: list[asyncio.TimerHandle] = []
        self._restarting: asyncio.Task[None] | None = None
        self._awake = asyncio.Event()
        self._awake.set()

    @property
    def fault(self) -> InjectedFault | None:
        """The one in force. On a started server, setting it takes effect at once."""
        return self._fault

    @fault.setter
    def fault(self, fault: InjectedFault | None) -> None:
        was_dead, self._fault = self._has(Kind.DEATH), fault
        if self._has(Kind.ASLEEP):
            self._awake.clear()
            self._clear_gpu_caches()
        else:
            self._awake.set()
        if self._has(Kind.DEATH):
            self._die()
        elif was_dead:
            self._restarting = asyncio.create_task(self._restart())

    def schedule(self, fault: InjectedFault) -> None:
        """Put it in force between its times, counted from now."""

        def begin() -> None:
            self.fault = fault

        def end() -> None:
            if self.fault is fault:
                self.fault = None

        loop = asyncio.get_running_loop()
        self._fault_timers.append(loop.call_later(fault.starts_at, begin))
        if fault.ends_at < math.inf:
            self._fault_timers.append(loop.call_later(fault.ends_at, end))

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    async def start(self, port: int = 0, host: str = "127.0.0.1") -> None:
        app = web.Application(client_max_size=64 << 20, middlewares=[self._front_door, _errors])
        for path, api in _APIS.items():
            app.router.add_post(path, partial(self._generate, api))
        app.router.add_post("/v1/messages/count_tokens", self._count_tokens)
        app.router.add_get("/v1/responses/{id}", self._store.retrieve)
        app.router.add_post("/v1/responses/{id}/cancel", self._store.cancel)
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
        self._host, self.port = host, port
        await self._listen()
        if self._kv_events is not None:
            from warmroute.mock.publisher import Publisher  # pyzmq is optional.

            topic, spec = f"kv@{host}:{self.port}@{self.model}", self.engine.spec
            for rank, engine in enumerate(self.engines):
                self._publishers.append(Publisher(host, topic, self._kv_events, rank))
                report = self._publishers[rank].report
                engine.cache = ReportingCache(spec.cache_tokens, spec.block_tokens, report)
                if engine.host_cache:
                    engine.host_cache.report = report

    async def stop(self) -> None:
        """Like a crash: open replies break off."""
        for publisher in self._publishers:
            publisher.stop()
        for timer in self._fault_timers:
            timer.cancel()
        if self._restarting:
            self._restarting.cancel()
        self._socket.close()
        await self._app.cleanup()

    async def _listen(self) -> None:
        assert self._app.server
        loop = asyncio.get_running_loop()
        self._socket = await loop.create_server(
            self._app.server, self._host, self.port, backlog=4096
        )
        self.port = self._socket.sockets[0].getsockname()[1]

    def _die(self) -> None:
        if self._restarting:
            self._restarting.cancel()
        self._socket.close()
        for connection in self._app.server.connections if self._app.server else ():
            if connection.transport:
                connection.transport.abort()

    async def _restart(self) -> None:
        for engine in self.engines:
            engine.clear_caches()
        self.adapters.restart()
        self._store.clear()
        self._page = MetricsPage(self.engines, self.model)
        await self._listen()

    def _usage(self, job: Job[Listener], reply: replies.Reply) -> Usage:
        is_told = self.gives_cached_tokens or reply.always_gives_cached_tokens
        cached = job.cached_tokens if is_told else None
        return Usage(job.prompt_tokens, job.output_tokens, cached)

    def _clear_gpu_caches(self) -> None:
        for engine in self.engines:
            engine.cache.clear_unused()

    def _runner_for(self, api: str, http: web.Request) -> Runner:
        """The rank that the header names, or else the least busy, whatever it has cached."""
        try:
            rank = int(http.headers.get(RANK_HEADER, "")) if api in _TAKE_RANK else None
        except ValueError:
            rank = None
        if rank is None:
            self._runners.rotate()  # So that ties go to each in turn.
            return min(self._runners, key=lambda r: r.engine.waiting + len(r.engine.running))
        if not 0 <= rank < len(self.engines):
            message = f"data_parallel_rank {rank} is out of range [0, {len(self.engines)})."
            raise Refusal(400, "BadRequestError", message)
        return next(each for each in self._runners if each.engine is self.engines[rank])

    def _has(self, kind: Kind) -> bool:
        return self._fault is not None and self._fault.kind == kind

    @web.middleware
    async def _front_door(self, request: web.Request, handler: Any) -> web.StreamResponse:
        counted = request.path in _APIS
        self.requests += counted
        fault = self._fault
        lost = fault and fault.kind is Kind.NOT_FOUND and request.path != "/health"
        if fault and lost and fault.strikes(self._fault_rng, 0):
            return web.json_response({"detail": "Not Found"}, status=404)
        self.open_requests += counted
        try:
            response: web.StreamResponse = await handler(request)
        finally:
            self.open_requests -= counted
        return response

    def _fault_for_request(self, engine: Engine[Listener]) -> InjectedFault | None:
        """The fault that replaces this request's answer, or part of it."""
        fault = self._fault
        if not fault or fault.kind in WHOLE_SERVER or fault.kind is Kind.NOT_FOUND:
            return None
        struck = fault.strikes(self._fault_rng, len(engine.running) + engine.waiting)
        return fault if struck else None

    async def _generate(self, api: str, http: web.Request) -> web.StreamResponse:
        raw = await http.read()
        request = Request()
        fields = body.parse(raw, 128)
        if api == "responses":
            fields = self._store.with_history(fields)
        body.describe(fields, _ROUTES[http.path.encode()], request)
        job, words = self._job(request, api, fields)
        if (
            api in ("chat", "completions")
            and type(interval := fields.get("stream_interval")) is int
        ):
            job.owner.stream_interval = interval
        options = fields.get("stream_options")
        with_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        name = http.headers.get("x-request-id") or secrets.token_hex(8)
        model = request.model or self.model
        call = tool_calls.choose(fields) if api in _TAKE_TOOLS else None
        asked = replies.Asked(fields, call, self.engine.spec.block_tokens)
        reply = _REPLIES[api](name, model, int(time.time()), with_usage, words, asked)
        runner = self._runner_for(api, http)
        handoff = await self._hand_off(fields.get("kv_transfer_params"), job, runner.engine)
        if fault := self._fault_for_request(runner.engine):
            failures.refuse_at_once(fault.kind)
            if fault.kind is Kind.HANG:
                await failures.hang(http)
            job.output_tokens = fault.tokens_made(job.output_tokens)
        if request.stream and api != "embeddings":
            return await self._stream(http, runner, job, reply, fault)
        await self._run(runner, job)
        if fault:
            return await failures.whole(fault.kind, http, reply, self._usage(job, reply))
        self._keep(job, reply)
        return web.json_response(reply.whole(self._usage(job, reply)) | handoff)

    async def _stream(
        self,
        http: web.Request,
        runner: Runner,
        job: Job[Listener],
        reply: replies.Reply,
        fault: InjectedFault | None,
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers=failures.STREAM_HEADERS)
        await response.prepare(http)
        chunked = http.version >= (1, 1)

        def on_tokens(events: list[range]) -> None:
            data = b"".join(map(reply.tokens, events))
            if events[0].start == 0:
                data = reply.opening(self._usage(job, reply)) + data
            # Straight to the socket: awaiting a write for each token would be most of the cost.
            if http.transport and not http.transport.is_closing():
                http.transport.write(b"%x\r\n%b\r\n" % (len(data), data) if chunked else data)

        job.owner.on_tokens = on_tokens
        await self._run(runner, job)
        if fault:
            await failures.end_stream(fault.kind, http, response, reply, self._usage(job, reply))
        else:
            self._keep(job, reply)
            await response.write_eof(reply.closing(self._usage(job, reply)))
        return response

    def _keep(self, job: Job[Listener], reply: replies.Reply) -> None:
        if isinstance(reply, Responses):
            self._store.keep(reply.asked.fields, reply.whole(self._usage(job, reply)))

    async def _run(self, runner: Runner, job: Job[Listener]) -> None:
        if latency := self.engine.spec.latency_seconds:
            await asyncio.sleep(latency)
        await self._awake.wait()
        if job.output_tokens:
            await runner.run(job)

    async def _hand_off(
        self, params: object, job: Job[Listener], engine: Engine[Listener]
    ) -> dict[str, Any]:
        """vLLM's NIXL protocol. A decode waits for its KV; a prefill's reply says where that is."""
        rack = self.labels.get(RACK_LABEL)
        if isinstance(params, dict) and params.get("do_remote_prefill"):
            if params.get("remote_num_tokens") != job.prompt_tokens:
                raise Refusal(400, "BadRequestError", "kv_transfer_params are for another prompt.")
            job.prefilled, near = True, params.get("remote_rack") == rack
            await asyncio.sleep(self._network.transfer_seconds(engine.uncached_tokens(job), near))
        elif isinstance(params, dict) and params.get("do_remote_decode"):
            source = {"remote_port": self.port, "remote_rack": rack}
            flags = {"do_remote_prefill": True, "do_remote_decode": False}
            return {"kv_transfer_params": flags | source | {"remote_num_tokens": job.prompt_tokens}}
        return {}

    def _job(
        self, request: Request, api: str, fields: dict[str, Any]
    ) -> tuple[Job[Listener], list[str]]:
        """And the words of its answer."""
        model = self._served(request.model)
        if api == "chat":
            context = language.chat(fields)
        elif api == "completions":
            context = language.open_ended(list(request.prompts))
        elif api in ("messages", "responses"):
            context = language.templated(list(request.prompts))
        else:
            context = language.closed(list(request.prompts))
        if not (prompt := context.tokens):
            raise Refusal(400, "BadRequestError", "The prompt is missing or empty.")
        room = max(0, self.engine.spec.cache_tokens - len(prompt) // 4)
        output = 1 if api == "embeddings" else _answer_tokens(request, api, fields, context, room)
        adapter = "" if model == self.model else model
        blocks = Blocks(prompt, self.engine.spec.block_tokens, adapter, request.cache_salt)
        # An answer that is already whole gets one token with no text, which ends it.
        job = Job(Listener(None), adapter, blocks, len(prompt) // 4, output or 1)
        if not self.engine.can_hold(job):
            limit = self.engine.spec.cache_tokens
            message = f"This model's maximum context length is {limit} tokens."
            raise Refusal(400, "BadRequestError", message)
        words = context.words(output, self._weights_of(adapter))
        if self.engine.spec.cache_answers:
            job.answer_blocks = blocks.follow_with("".join(words).encode())
        return job, words or [""]

    def _served(self, model: str | None) -> str:
        if model and model != self.model and model not in self.adapters.roots:
            raise Refusal(404, "NotFoundError", f"The model `{model}` does not exist.")
        return model or self.model

    async def _count_tokens(self, http: web.Request) -> web.Response:
        request = Request()
        body.describe(body.parse(await http.read(), 128), apis.MESSAGES, request)
        self._served(request.model)
        count = len(language.templated(list(request.prompts)).tokens) // 4
        edits = {"original_input_tokens": count}
        return web.json_response({"input_tokens": count, "context_management": edits})

    async def _tokenize(self, http: web.Request) -> web.Response:
        fields = body.parse(await http.read(), 128)
        if "messages" in fields:
            data = language.chat(fields).tokens
        else:
            data = language.open_ended(prompts.completions(fields)).tokens
        count = len(data) // 4
        tokens = struct.unpack(f"<{count}I", data)
        limit = self.engine.spec.cache_tokens
        return web.json_response({"count": count, "max_model_len": limit, "tokens": tokens})

    def _weights_of(self, adapter: str) -> str:
        try:
            return self.adapters.use(adapter)
        except EngineDied:
            self.fault = InjectedFault(Kind.DEATH)
            raise ConnectionResetError from None

    async def _change_adapters(self, http: web.Request) -> web.Response:
        fields = body.parse(await http.read(), 128)
        if http.match_info["verb"] == "load":
            await asyncio.sleep(self.engine.spec.adapter_load_seconds / self.engine.spec.speed)
            self.adapters.load(fields.get("lora_name"), fields.get("lora_path"), self.model)
        else:
            self.adapters.unload(fields.get("lora_name"))
        return web.Response(text="Success")

    async def _reset_cache(self, _: web.Request) -> web.Response:
        self._clear_gpu_caches()
        return web.Response()

    async def _event_sources(self, _: web.Request) -> web.Response:
        sources = (each.sources.items() for each in self._publishers)
        return web.json_response(dict(chain.from_iterable(sources)))

    async def _health(self, _: web.Request) -> web.Response:
        if self._has(Kind.SLOW_HEALTH):
            await asyncio.sleep(SLOW_HEALTH_SECONDS)
        return web.Response()

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(
            text=self._page.render(bool(self.adapters.roots), self._has(Kind.ASLEEP))
        )

    async def _models(self, _: web.Request) -> web.Response:
        common = {"object": "model", "created": int(time.time()), "owned_by": "vllm"}
        limit = self.engine.spec.cache_tokens
        data = [{"id": self.model, "root": self.model, "parent": None, "max_model_len": limit}]
        data += [
            {"id": name, "root": root, "parent": self.model, "max_model_len": None}
            for name, root in self.adapters.roots.items()
        ]
        return web.json_response({"object": "list", "data": [entry | common for entry in data]})


def _answer_tokens(
    request: Request, api: str, fields: dict[str, Any], context: Context, room: int
) -> int:
    """A completion's default is a limit on new tokens. A chat's is where the model stops."""
    least, most = fields.get("min_tokens"), request.max_output_tokens
    least = least if isinstance(least, int) else 0
    if fields.get("max_tokens") == 0 or fields.get("max_completion_tokens") == 0:
        raise Refusal(400, "BadRequestError", "max_tokens must be at least 1, got 0.")
    is_open_ended = not most and api != "completions"
    most = room if is_open_ended else most or DEFAULT_OUTPUT_TOKENS
    if least < 0:
        message = f"min_tokens must be greater than or equal to 0, got {least}."
        raise Refusal(400, "BadRequestError", message)
    if least > most:
        message = f"min_tokens must be less than or equal to max_tokens={most}, got {least}."
        raise Refusal(400, "BadRequestError", message)
    return max(DEFAULT_OUTPUT_TOKENS - context.answered, least) if is_open_ended else most


@web.middleware
async def _errors(request: web.Request, handler: Any) -> web.StreamResponse:
    try:
        response: web.StreamResponse = await handler(request)
    except Refusal as refusal:
        status = refusal.status
        if request.path.startswith("/v1/messages"):
            told = {"type": refusal.code, "message": refusal.message}
            return web.json_response({"type": "error", "error": told}, status=status)
        error = {"message": refusal.message, "type": refusal.code, "param": None, "code": status}
        return web.json_response({"error": error}, status=status)
    except ConnectionResetError:  # The client has left, so nobody reads this.
        return web.Response(status=499)
    return response
