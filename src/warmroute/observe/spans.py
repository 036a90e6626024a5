"""Sends a span for each request, and one for each of its legs, to an OpenTelemetry collector.

It writes OTLP's JSON itself: xds-protos owns the `opentelemetry` package name, as the SDK does.
"""

import asyncio
import logging
import re
import secrets
from collections import deque
from typing import Any

import msgspec

from warmroute.core.flight import Flight
from warmroute.net.client import FetchError, Origin, fetch
from warmroute.observe.journal import summary

log = logging.getLogger(__name__)

MAX_WAITING, BATCH = 10_000, 500
SEND_SECONDS, TIMEOUT_SECONDS = 0.5, 5.0
_SERVER, _CLIENT = 2, 3
_PARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})")


class Spans:
    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._waiting: deque[dict[str, Any]] = deque(maxlen=MAX_WAITING)
        self._task = asyncio.create_task(self._run())

    def stop(self) -> None:
        self._task.cancel()
        self._origin.close()

    def ended(self, flight: Flight) -> None:
        parent = _PARENT.match(flight.request.header("traceparent"))
        if parent and not int(parent[3], 16) & 1:  # The caller chose not to sample it.
            return
        facts, trace = summary(flight), parent[1] if parent else secrets.token_hex(16)
        start = facts.pop("time")
        whole = _span(trace, parent[2] if parent else "", "warmroute.request", _SERVER, facts)
        self._waiting.append(whole | _times(start, start + (facts["duration_ms"] or 0) / 1000))
        offset = start - flight.request.arrived_at
        for leg in (leg for legs in flight.attempts for leg in legs):
            said = {"endpoint": leg.endpoint.name, "outcome": leg.outcome and leg.outcome.value}
            span = _span(trace, whole["spanId"], f"warmroute.{leg.stage}", _CLIENT, said)
            ended_at = leg.finished_at or leg.sent_at
            self._waiting.append(span | _times(offset + leg.sent_at, offset + ended_at))

    async def _run(self) -> None:
        trouble = ""
        while True:
            await asyncio.sleep(SEND_SECONDS)
            while self._waiting:
                before, trouble = trouble, await self._send()
                if trouble and trouble != before:
                    log.warning("spans are lost: the collector %s", trouble)

    async def _send(self) -> str:
        spans = [self._waiting.popleft() for _ in range(min(BATCH, len(self._waiting)))]
        resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "warmroute"}}]}
        scoped = [{"scope": {"name": "warmroute"}, "spans": spans}]
        body = msgspec.json.encode(
            {"resourceSpans": [{"resource": resource, "scopeSpans": scoped}]}
        )
        lines = b"content-type: application/json\r\n"
        try:
            status, _ = await fetch(self._origin, b"/v1/traces", lines, TIMEOUT_SECONDS, body)
        except FetchError as error:
            return str(error)
        return "" if status == 200 else f"answered {status}"


def _span(trace: str, parent: str, name: str, kind: int, facts: dict[str, Any]) -> dict[str, Any]:
    types = {str: "stringValue", int: "intValue", float: "doubleValue"}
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
