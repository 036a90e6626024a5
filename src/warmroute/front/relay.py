"""One request and its reply, from the moment that it has been read until it is counted as ended.

The proxy and the Envoy picker move bytes, each in its own protocol. Everything else about a reply
happens here: telling the flight, watching for the first token and the usage, editing, and giving
back what the request held.
"""

import asyncio
import logging
from time import monotonic
from typing import NamedTuple

from warmroute.core import Cycle, Leg, Refusal, Request
from warmroute.core.dispatch import Dispatcher
from warmroute.core.flight import Flight, Front
from warmroute.front.budget import HeldBody
from warmroute.observe.journal import Journal
from warmroute.observe.metrics import Telemetry
from warmroute.wire.apis import Api
from warmroute.wire.replies import BodyWatcher, StreamWatcher
from warmroute.wire.reply_edits import Editor

log = logging.getLogger(__name__)


class Shared(NamedTuple):
    """What all relays of a router have in common."""

    dispatcher: Dispatcher
    journal: Journal
    telemetry: Telemetry
    # Whether replies say which server answered.
    name_endpoint: bool


class Relay:
    __slots__ = (
        "_began_at",
        "_cycle",
        "_editor",
        "_front",
        "_shared",
        "_stats",
        "_tokenizing",
        "_watcher",
        "api",
        "body",
        "flight",
        "relayed_bytes",
        "status",
        "streamed",
    )

    _watcher: StreamWatcher | BodyWatcher

    def __init__(
        self, shared: Shared, api: Api, request: Request, body: HeldBody, began_at: float
    ) -> None:
        self.api = api
        # The body to forward. It is released once no retry can need it.
        self.body = body
        self.flight = Flight(shared.dispatcher, request, self)
        # Of the reply that the client gets; 0 until that has begun.
        self.status = 0
        self.streamed = False
        self.relayed_bytes = 0
        self._shared = shared
        self._began_at = began_at
        self._stats = shared.telemetry.model(request.model, request.client_model)
        # None before the start and after the end, which leaves no reference cycle behind.
        self._front: Front | None = None
        self._tokenizing: asyncio.Task[None] | None = None
        # Of the latest attempt.
        self._cycle: Cycle | None = None
        self._editor: Editor | None = None

    @property
    def edits(self) -> bool:
        """Whether the reply's length may differ from the server's."""
        return self._editor is not None

    def start(self, front: Front, tokenizing: asyncio.Task[None] | None) -> None:
        """Places the request at once, or when `tokenizing` has ended."""
        self._front = front
        self._stats.began(self.flight.request.size)
        self._shared.journal.started(self.flight)
        if tokenizing is None:
            self.flight.start(self._began_at)
        else:
            self._tokenizing = tokenizing
            tokenizing.add_done_callback(self._start_tokenized)

    # What the front end reports

    def begin_reply(
        self, status: int, content_type: bytes, cached_tokens: int | None = None, edit: bool = True
    ) -> dict[str, str] | None:
        """Gives the headers to add, or None if this reply is discarded for another try.

        `cached_tokens` is the prefill server's count, after a split.
        """
        flight = self.flight
        added = flight.respond(status, monotonic())
        if added is None:
            return None
        leg, request = flight.sent_leg, flight.request
        self.body.release()
        self.status, self.streamed = status, content_type.startswith(b"text/event-stream")
        leg.progress = self._watcher = StreamWatcher() if self.streamed else BodyWatcher()
        if edit and (cached_tokens is not None or request.client_model):
            self._editor = Editor(cached_tokens, request.model, request.client_model)
        if self._shared.name_endpoint:
            added["x-warmroute-endpoint"] = leg.endpoint.name
        return added

    def feed(self, data: bytes, done: bool) -> bytes:
        """Takes more of the server's reply, and gives what the client is to get.

        The flight ends before the client hears the last piece, so that the client's next request
        finds this one gone.
        """
        if self._editor:
            data = self._editor.feed(data, done)
        self.relayed_bytes += len(data)
        watcher = self._watcher
        had_text = watcher.has_text
        watcher.feed(data)
        if watcher.has_text is not had_text:
            self.flight.first_token(monotonic())
        if done:
            self.flight.finish(self.status, monotonic(), watcher.usage)
            self._end(str(self.status) if self.status >= 400 else "")
        return data

    def cancel(self) -> None:
        """The client has gone. It does nothing if the request has ended."""
        self.flight.cancel(monotonic())
        self._end("client_closed")

    def abort(self, refusal: Refusal) -> None:
        """End it for a reason of the router's own."""
        self.flight.cancel(monotonic())
        self.refuse(refusal)

    # What the flight asks for

    def send(self, leg: Leg) -> None:
        if leg.cycle is not self._cycle:
            telemetry = self._shared.telemetry
            if self._cycle:
                telemetry.retries += 1
            self._cycle = leg.cycle
            telemetry.decided(leg.cycle, monotonic())
        if self._front:
            self._front.send(leg)

    def drop(self, leg: Leg) -> bool:
        return self._front is not None and self._front.drop(leg)

    def refuse(self, refusal: Refusal) -> None:
        if front := self._front:
            self._end(refusal.code)
            front.refuse(refusal)

    def _start_tokenized(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            log.error("tokenising failed", exc_info=error)
        if not self.flight.over:
            self.flight.start(monotonic(), self._began_at)

    def _end(self, error: str) -> None:
        if self._front is None:
            return
        self._front = None
        if self._tokenizing:
            self._tokenizing.cancel()
            self._tokenizing = None
        self.body.release()
        self._shared.journal.ended(self.flight, error)
        self._stats.ended(self.flight.leg, self._began_at, self.relayed_bytes, error)
