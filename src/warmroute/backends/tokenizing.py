"""Finds a request's real tokens before it is placed. Without them, it is placed all the same."""

import asyncio
import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from random import Random
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from warmroute.backends.token_sources import (
    BadPrompt,
    EngineSource,
    LocalSource,
    NoRoute,
    SourceDown,
)
from warmroute.core import Endpoint, Media, Refusal, Request
from warmroute.core.api.shares import Shares
from warmroute.core.fleet.fleet import Fleet
from warmroute.net.client import Origin
from warmroute.plugins.prefix.tokens import MAX_PROMPTS, Engine, TokenEstimate
from warmroute.wire.apis import COMPLETIONS, RESPONSES, Api
from warmroute.wire.token_cache import Fields, Subject, TokenCache, splice

log = logging.getLogger(__name__)

MOST_AT_ONCE = 256
# A source that failed is tried again after this long, and no request waits for that.
RETRY_SECONDS = 5.0
# A source without an API's render route is asked again after this long, in case it was restarted.
NO_ROUTE_SECONDS = 60.0
# Splices of a kind are compared with the whole prompt's tokens: the first few, then one in many.
FIRST_CHECKS, CHECK_EVERY = 3, 100
MAX_KINDS = 4096

Source = EngineSource | LocalSource


class Tokenizing:
    def __init__(
        self,
        params: TokenEstimate.Params,
        origin: Origin | None,
        fleet: Fleet,
        origins: Mapping[Endpoint, Origin],
        backend_lines: bytes,
    ) -> None:
        """`origin` leads to `params.engine`. With no source in `params`, the servers are asked."""
        self.outcomes: Counter[str] = Counter()
        self.origin = origin
        self._model = params.model_name
        self._fixed: Source | None = LocalSource(Path(params.local.path)) if params.local else None
        if params.engine and origin:
            self._fixed = EngineSource(origin, params.engine.timeout)
        self._fleet, self._origins = fleet, origins
        self._lines = backend_lines
        self._servers: dict[Endpoint, EngineSource] = {}
        self._down_until: WeakKeyDictionary[Source, float] = WeakKeyDictionary()
        # By source, and then by the API's path.
        self._no_route_until: WeakKeyDictionary[Source, dict[str, float]] = WeakKeyDictionary()
        self._cache = TokenCache()
        # By kind of request: splices so far, or -1 after one was wrong.
        self._splices: Counter[int] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()
        self._running = Shares(MOST_AT_ONCE)
        self._rng = Random()
        self._said = ""

    def begin(self, request: Request, api: Api, body: Fields) -> asyncio.Task[None] | None:
        """A task to wait for before placing the request, if there is anything to wait for."""
        field = api.tokenized_field
        content, is_chat = self._content(api, body), field in ("messages", "input")
        parts = [part for prompt in request.prompts for part in prompt]
        batch: list[Any] = content if field == "prompt" and isinstance(content, list) else [content]
        if not (content and 0 < len(request.prompts) <= MAX_PROMPTS) or Media in map(type, parts):
            outcome = "unsupported"
        elif not is_chat and not any(isinstance(prompt, str) for prompt in batch):
            request.token_ids, outcome = [p for p in parts if isinstance(p, bytes)], "given"
        elif any(type(prompt) is not (list if is_chat else str) for prompt in batch):
            outcome = "unsupported"
        elif not self._running.has_room(request.team, 1):
            outcome = "busy"
        elif not (found := self._source(request)):
            outcome = "source_down"
        elif self._no_route_until.get(found[0], {}).get(api.path, 0.0) > monotonic():
            outcome = "unsupported"
        else:
            task = asyncio.create_task(self._run(request, api, batch, body, *found))
            self._keep(task)
            self._running.add(request.team, 1)
            task.add_done_callback(lambda _: self._running.add(request.team, -1))
            return task
        self.outcomes[outcome] += 1
        return None

    def forget(self, endpoint: Endpoint) -> None:
        self._servers.pop(endpoint, None)

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self.origin:
            self.origin.close()

    @staticmethod
    def _content(api: Api, body: Fields) -> Any:
        """The field to tokenise. None if no source could."""
        content = body.get(api.tokenized_field) if api.tokenized_field else None
        if api is RESPONSES and body.get("previous_response_id"):
            return None  # The earlier turns are in one server's store, which no render route reads.
        if api is RESPONSES and isinstance(content, str):
            return [{"role": "user", "content": content}]
        return content

    def _source(self, request: Request) -> tuple[Source, str, bytes] | None:
        """One that is not known to be down, the model to ask it for, and header lines."""
        # No server lists an adapter of the catalog, and none needs it to tokenise.
        listed = self._fleet.servers_list(request.model) or not request.base_model
        try:
            servers = self._fleet.candidates(request.model if listed else request.base_model)
        except Refusal:
            servers = ()
        model = self._model or request.base_model or request.model
        # A client's key is for the model servers alone.
        key = b"" if self._fixed else request.headers.get(b"authorization", b"")
        lines = self._lines or (b"authorization: %b\r\n" % key if key else b"")
        tried = self._rng.sample(servers, min(len(servers), 3))
        for source in [self._fixed] if self._fixed else map(self._at, tried):
            if source not in self._down_until:
                return source, model, lines
            if self._down_until[source] <= monotonic():
                self._down_until[source] = monotonic() + RETRY_SECONDS
                self._keep(asyncio.create_task(self._probe(source, model, lines)))
        return None

    def _at(self, endpoint: Endpoint) -> EngineSource:
        if endpoint not in self._servers:
            self._servers[endpoint] = EngineSource(self._origins[endpoint], Engine().timeout)
        return self._servers[endpoint]

    async def _run(
        self,
        request: Request,
        api: Api,
        batch: list[str | list[object]],
        body: Fields,
        source: Source,
        model: str,
        lines: bytes,
    ) -> None:
        try:
            request.token_ids = [
                await self._tokens(Subject(model, content, body, api, request.team), source, lines)
                for content in batch
            ]
        except (BadPrompt, UnicodeError) as error:
            self.outcomes["bad_prompt"] += 1
            cause = str(error) if isinstance(error, BadPrompt) else "it is not valid Unicode"
            if cause != self._said:
                log.warning("a prompt's tokens are estimated: %s", cause)
            self._said = cause
        except NoRoute as error:
            self.outcomes["unsupported"] += 1
            if self._is_to_blame(source, model):
                until = self._no_route_until.setdefault(source, {})
                if api.path not in until:
                    log.warning("tokens of %s are estimated: %s", api.path, error)
                until[api.path] = monotonic() + NO_ROUTE_SECONDS
        except SourceDown as error:
            self.outcomes["source_down"] += 1
            if self._is_to_blame(source, model):
                if source not in self._down_until:
                    log.warning("tokens are estimated for now: the tokenizer %s", error)
                self._down_until[source] = monotonic() + RETRY_SECONDS

    def _is_to_blame(self, source: Source, model: str) -> bool:
        """A made-up model name must not switch the tokenizer off for everyone."""
        return bool(self._model) or isinstance(source, LocalSource) or self._fleet.may_serve(model)

    async def _tokens(self, subject: Subject, source: Source, lines: bytes) -> bytes:
        earlier, tokens = self._cache.find(subject), None
        if earlier and earlier.size == len(subject.data):
            self.outcomes["cached"] += 1
            return earlier.tokens
        if len(self._splices) > MAX_KINDS:
            self._splices.clear()
        if earlier and self._splices[subject.kind] >= 0 and (ends := subject.ends(earlier)):
            try:
                old, new = [await source.tokens(subject.api, end, lines) for end in ends]
                tokens = splice(earlier.tokens, old, new)
            except BadPrompt:
                pass  # The template does not take a chat that starts there.
        done = self._splices[subject.kind]
        if tokens and done >= 0:
            self._splices[subject.kind] += 1
        if tokens and done >= FIRST_CHECKS and done % CHECK_EVERY:
            self.outcomes["extended"] += 1
        else:
            whole = await source.tokens(subject.api, subject.whole, lines)
            if tokens and tokens != whole:
                log.warning(
                    "prompts are tokenised whole: tokenising only the end gave other tokens"
                )
                self._splices[subject.kind], self._cache = -1, TokenCache()
            tokens = whole
            self.outcomes["whole"] += 1
        self._cache.add(subject, tokens)
        return tokens

    async def _probe(self, source: Source, model: str, lines: bytes) -> None:
        try:
            await source.tokens(COMPLETIONS, {"model": model, "prompt": "a"}, lines)
        except SourceDown:
            return
        except BadPrompt:
            pass
        if self._down_until.pop(source, None):
            log.info("the tokenizer works again")

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
