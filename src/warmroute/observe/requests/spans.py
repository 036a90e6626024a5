"""Sends a span for each request, and one for each of its legs, to an OpenTelemetry collector.

It writes OTLP's JSON itself: xds-protos owns the `opentelemetry` package name, as the SDK does.
"""

import asyncio
import logging
import random
import re
import secrets
import ssl
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec

from warmroute.config.tracing import Tracing
from warmroute.core import Leg, Parameters, Plugin, Request
from warmroute.core.api.shares import SharedTable
from warmroute.core.lifecycle.result import RequestResult
from warmroute.net.client import FetchError, Origin, fetch
from warmroute.observe.requests.request_log import summary
from warmroute.wire import headers

log = logging.getLogger(__name__)

MAX_WAITING, BATCH = 10_000, 500
SEND_SECONDS, TIMEOUT_SECONDS = 0.5, 5.0
# OTLP's statuses that ask for a retry, and the longest pause before each one.
RETRY_STATUSES, RETRY_SECONDS = (429, 502, 503, 504), (1.0, 2.0, 4.0, 8.0, 16.0)
_SERVER, _CLIENT = 2, 3
_PARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})")


class _Trace(NamedTuple):
    id: str
    # The caller's span, if there is one.
    parent: str
    is_sampled: bool


class Spans(Plugin):
    """It listens to the ledger, to give each leg the `traceparent` that its server gets."""

    def __init__(self, origin: Origin, tracing: Tracing) -> None:
        super().__init__("spans", Parameters())
        self._origin, self._tracing = origin, tracing
        if origin.tls:  # What is trusted for model servers says nothing about the collector.
            origin.tls = _tls(tracing)
        self._open: dict[Request, _Trace] = {}
        # By their ids.
        self._waiting = SharedTable[str, dict[str, Any]](MAX_WAITING)
        self._task = asyncio.create_task(self._run())

    def stop(self) -> None:
        self._task.cancel()
        self._origin.close()

    def started(self, request: Request) -> None:
        parent = _PARENT.match(request.header("traceparent"))
        trace = parent[1] if parent else secrets.token_hex(16)
        if parent and self._tracing.follows_parent:
            is_sampled = bool(int(parent[3], 16) & 1)
        else:  # By the id's random part, so that replicas agree.
            is_sampled = int(trace[-14:], 16) < self._tracing.sampled_share * 16**14
        self._open[request] = _Trace(trace, parent[2] if parent else "", is_sampled)

    def on_send(self, leg: Leg) -> None:
        if trace := self._open.get(leg.cycle.request):
            leg.traceparent = f"00-{trace.id}-{secrets.token_hex(8)}-{trace.is_sampled:02x}"

    def ended(self, result: RequestResult) -> None:
        trace, parent, is_sampled = self._open.pop(result.request)
        if not is_sampled:
            return
        facts = summary(result)
        start = facts.pop("time")
        facts["continuations"] = ",".join(result.continuations) or None
        whole = _span(trace, parent, "warmroute.request", _SERVER, facts)
        whole |= _times(start, start + (facts["duration_ms"] or 0) / 1000)
        self._waiting.put(result.request.team, whole["spanId"], whole)
        offset = start - result.request.arrived_at
        for leg in (leg for legs in result.attempts for leg in legs):
            said = {"endpoint": leg.endpoint.name, "outcome": leg.outcome and leg.outcome.value}
            span = _span(trace, whole["spanId"], f"warmroute.{leg.stage}", _CLIENT, said)
            span["spanId"] = leg.traceparent.split("-")[2]
            ended_at = leg.finished_at or leg.sent_at
            span |= _times(offset + leg.sent_at, offset + ended_at)
            self._waiting.put(result.request.team, span["spanId"], span)

    async def _run(self) -> None:
        trouble = ""
        while True:
            await asyncio.sleep(SEND_SECONDS)
            while self._waiting.entries:
                before, trouble = trouble, await self._send()
                if trouble and trouble != before:
                    log.warning("spans are lost: the collector %s", trouble)

    async def _send(self) -> str:
        spans = [self._waiting.pop(each) for each in list(islice(self._waiting.entries, BATCH))]
        tracing = self._tracing
        named = tracing.resource.items()
        resource = {"attributes": [{"key": k, "value": {"stringValue": v}} for k, v in named]}
        scoped = [{"scope": {"name": "warmroute"}, "spans": spans}]
        body = msgspec.json.encode(
            {"resourceSpans": [{"resource": resource, "scopeSpans": scoped}]}
        )
        lines = headers.lines({**tracing.headers, "content-type": "application/json"})
        path = quote(tracing.path, safe="/%").encode()
        for pause in (*RETRY_SECONDS, 0.0):
            try:
                status, _ = await fetch(self._origin, path, lines, TIMEOUT_SECONDS, body)
            except FetchError as error:
                trouble = str(error)
            else:
                trouble = "" if status == 200 else f"answered {status}"
                if status not in RETRY_STATUSES:
                    break
            # At random, so that the routers do not all come back at once.
            await asyncio.sleep(pause * random.uniform(0.5, 1))
        return trouble


def _tls(tracing: Tracing) -> ssl.SSLContext:
    try:
        tls = ssl.create_default_context(cafile=tracing.ca_file or None)
        if tracing.client_cert_file:
            tls.load_cert_chain(tracing.client_cert_file, tracing.client_key_file or None, "")
    except OSError as error:
        log.warning("ignoring the certificates that OTEL_EXPORTER_OTLP_* name: %s", error)
        return ssl.create_default_context()
    return tls


def _span(trace: str, parent: str, name: str, kind: int, facts: dict[str, Any]) -> dict[str, Any]:
    types = {str: "stringValue", int: "intValue", float: "doubleValue", bool: "boolValue"}
    return {
        "traceId": trace,
        "spanId": secrets.token_hex(8),
        "parentSpanId": parent,
        "name": name,
        "kind": kind,
        "status": {"code": 0 if facts["outcome"] == "done" else 2},
        "attributes": [
            {"key": f"warmroute.{key}", "value": {types[type(value)]: value}}
            for key, value in facts.items()
            if value is not None
        ],
    }


def _times(start: float, end: float) -> dict[str, str]:
    return {"startTimeUnixNano": f"{start * 1e9:.0f}", "endTimeUnixNano": f"{end * 1e9:.0f}"}
