"""Runs one attempt's encode and prefill legs, and gives the decode leg its body."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from random import Random

import msgspec

from warmroute.backends import server_info
from warmroute.backends.connections import Connections
from warmroute.config.settings import Settings
from warmroute.core import Leg, Outcome, Usage
from warmroute.core.api.records import NO_USAGE
from warmroute.front.routed import RoutedRequest
from warmroute.net.client import Failure, FetchError, Origin, fetch
from warmroute.proxy.reader import Incoming
from warmroute.wire import body, connectors, headers, ranks, verdicts
from warmroute.wire.body import Fields
from warmroute.wire.connectors import Connector, Prefiller
from warmroute.wire.replies import BodyWatcher

log = logging.getLogger(__name__)

# Requests at once to one encoder, for one client's request.
ENCODES_AT_ONCE = 16
_FAULTS = {404: Failure.NOT_FOUND, 429: Failure.BUSY, 503: Failure.BUSY}
_JSON = b"content-type: application/json\r\n"


class _Failed(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class SplitAttempt:
    def __init__(
        self,
        routed: RoutedRequest,
        incoming: Incoming,
        connections: Connections,
        settings: Settings,
        rng: Random,
    ) -> None:
        # What the prefill server had cached, once it has said.
        self.cached_tokens: int | None = None
        self._connections, self._settings, self._rng = connections, settings, rng
        self._routed = routed
        self._incoming = incoming
        self._api = routed.api
        self._fields = body.raw_fields(routed.body.data)
        self._encodes: list[Fields] | None = None
        self._encoded: Fields = {}
        self._connector: Connector | None = None
        self._prefill_reply: Fields = {}
        self._tasks: dict[Leg, asyncio.Task[None]] = {}
        # A decode leg that runs at once with the prefill needs its connector first.
        self._on_prepared: Callable[[], None] | None = None
        # Engines pair the legs by this, and clients may repeat their own ids.
        self.id_line = b"x-request-id: %b-%08x\r\n" % (
            routed.request.id.encode("latin-1"),
            rng.getrandbits(32),
        )

    def start(self, leg: Leg) -> None:
        self._tasks[leg] = asyncio.create_task(self._run(leg))

    def drop(self, leg: Leg) -> None:
        if task := self._tasks.pop(leg, None):
            task.cancel()
        self._on_prepared = None

    def when_ready(self, leg: Leg, send_decode: Callable[[], None]) -> None:
        if leg.cycle.prefill and not self._connector:
            self._on_prepared = send_decode
        else:
            send_decode()

    def decode_body(self) -> bytes:
        fields = self._with_encodings()
        if self._connector:
            fields = self._connector.decode(fields, self._prefill_reply)
        self._fields, self._encodes = {}, None
        return msgspec.json.encode(fields)

    async def _run(self, leg: Leg) -> None:
        usage = NO_USAGE
        try:
            if leg.stage == "encode":
                await self._encode(leg)
            else:
                usage = await self._prefill(leg)
            outcome = Outcome.DONE
        except _Failed as failure:
            outcome = failure.outcome
        except Exception:
            log.exception("the %s leg failed", leg.stage)
            outcome = Outcome.BROKEN
        del self._tasks[leg]
        self._routed.helper_ended(leg, outcome, usage)

    async def _encode(self, leg: Leg) -> None:
        """The items are dealt to the encoders in turn."""
        if self._encodes is None:
            self._encodes = (
                connectors.encode_requests(self._fields) if self._api.splits_media else []
            )
        encoders = leg.cycle.encoders
        mine = list(enumerate(self._encodes))[encoders.index(leg.endpoint) :: len(encoders)]
        queue = iter(mine)

        async def work() -> None:
            for index, fields in queue:
                lines = _JSON + self.id_line[:-2] + b"-enc-%d\r\n" % index
                lines += headers.forwarded({}, leg.traceparent)
                if key := self._incoming.headers.get(b"authorization"):
                    lines += b"authorization: %b\r\n" % key
                reply = body.raw_fields(await self._post(leg, lines, fields))
                self._encoded |= body.raw_fields(
                    msgspec.json.encode(reply.get("ec_transfer_params"))
                )

        workers = [asyncio.create_task(work()) for _ in mine[:ENCODES_AT_ONCE]]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()

    async def _prefill(self, leg: Leg) -> Usage:
        kind = connectors.CONNECTORS[self._settings.connector]
        host, port = self._origin(leg).host, self._settings.bootstrap_port
        if kind is connectors.Sglang:
            port = await server_info.bootstrap_port(leg.endpoint, self._origin(leg), self._settings)
        engines = await self._engines(leg, host, port) if kind.needs_engines else {}
        rank = None if leg.rank_index is None else leg.endpoint.rank
        if engines and rank is not None and str(rank) not in engines:
            log.warning("%s: its bootstrap server does not know its rank", leg.endpoint.name)
            raise _Failed(Outcome.UNSENT)
        self._connector = kind(self._api, Prefiller(host, port, engines, rank), self._rng)
        fields = self._connector.prefill(self._with_encodings())
        lines = headers.forwarded(self._incoming.headers, leg.traceparent) + self.id_line
        send_decode, self._on_prepared = self._on_prepared, None
        if send_decode:
            send_decode()
        answer = await self._post(leg, lines + self._connector.prefill_lines, fields)
        if kind.handoff.local_fallback:  # SGLang's reply is a stream, and says nothing of use.
            self._prefill_reply = body.raw_fields(answer)
            watcher = BodyWatcher()
            watcher.feed(answer)
            self.cached_tokens = watcher.usage.cached_tokens or 0
            return watcher.usage
        return NO_USAGE

    async def _engines(self, leg: Leg, host: str, port: int) -> dict[str, str]:
        """Kept until the server restarts."""
        state = leg.endpoint.state
        if Prefiller not in state:
            url = f"http://{leg.endpoint.host}:{port}"
            origin = self._connections.origin(url)
            try:
                _, answer = await fetch(origin, b"/query", b"", self._settings.health_timeout)
                state[Prefiller] = connectors.mooncake_engines(answer)
            except (FetchError, ValueError) as error:
                log.warning("%s: cannot read %s/query: %s", leg.endpoint.name, url, error)
                raise _Failed(Outcome.UNSENT) from None
            finally:
                origin.close()
        engines: dict[str, str] = state[Prefiller]
        return engines

    async def _post(self, leg: Leg, lines: bytes, fields: Fields) -> bytes:
        data = bytes(ranks.with_field(msgspec.json.encode(fields), leg))
        lines += headers.lines(ranks.header(leg))
        timeout = self._settings.response_timeout
        try:
            status, answer = await fetch(
                self._origin(leg), self._incoming.target, lines, timeout, data
            )
        except FetchError as error:
            self._connections.report(leg.endpoint, error.failure)
            leg.fault = error.failure
            raise _Failed(Outcome.BROKEN if error.failure.sent else Outcome.UNSENT) from None
        if status >= 300:
            leg.fault = _FAULTS.get(status, Failure.SERVER_ERROR if status >= 500 else None)
            raise _Failed(Outcome.UNSENT if leg.fault else Outcome.REJECTED)
        if failed := verdicts.in_body(answer, b""):
            leg.fault = failed.fault
            raise _Failed(Outcome.UNSENT)
        return answer

    def _origin(self, leg: Leg) -> Origin:
        if leg.endpoint not in self._connections.origins:  # It left while an earlier stage ran.
            raise _Failed(Outcome.UNSENT)
        return self._connections.origins[leg.endpoint]

    def _with_encodings(self) -> Fields:
        return (
            self._fields | {"ec_transfer_params": self._encoded} if self._encoded else self._fields
        )
