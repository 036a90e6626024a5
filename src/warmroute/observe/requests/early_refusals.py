"""Keeps a record of requests that were refused before routing, such as for a wrong key.

Anyone who can reach the port can cause these, at far higher rates than real traffic. So all are
counted, but only so many a second are logged and listed.
"""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import monotonic

from warmroute.core import Refusal, Request
from warmroute.core.lifecycle.result import Grade, RequestResult
from warmroute.observe.metrics.usage import UsageMetrics
from warmroute.observe.requests.request_log import Facts, RequestLog, log_entry

# For each team and cause, so that one flood hides no other. Ten lines a second are about 4 KB,
# which the traffic of a single busy server exceeds.
LINES_PER_SECOND, BURST_LINES = 10.0, 100.0
MAX_TEXT_BYTES = 256


@dataclass(slots=True)
class _Allowance:
    at: float
    lines: float = BURST_LINES
    # Refusals since the last one that was logged.
    skipped: int = 0


class EarlyRefusals:
    def __init__(self, request_log: RequestLog, usage: UsageMetrics) -> None:
        # Set if there is an access log. It takes a line's facts and its team.
        self.write: Callable[[Facts, str], None] | None = None
        self._request_log, self._usage = request_log, usage
        self._allowances: dict[tuple[str, str], _Allowance] = {}

    def add(self, refusal: Refusal, target: bytes, given: Mapping[bytes, bytes], team: str) -> str:
        """Gives the request's id, for its reply.

        It keeps no message, query or other header, as those may hold a key or a prompt.
        """
        request_id = _text(given.get(b"x-request-id", b"")) or secrets.token_hex(16)
        path = target.partition(b"?")[0]
        if path == b"/health":  # That is an answer to a probe.
            return request_id
        now, key = monotonic(), (team, refusal.code)
        self._usage.requests[key] += 1
        how: Grade = "rejected" if refusal.blames_client else "failed"
        self._request_log.early_counts[team, how, refusal.code] += 1
        allowance = self._allowances.get(key) or self._allowances.setdefault(key, _Allowance(now))
        earned = (now - allowance.at) * LINES_PER_SECOND
        allowance.lines, allowance.at = min(BURST_LINES, allowance.lines + earned), now
        if allowance.lines < 1:
            allowance.skipped += 1
            return request_id
        request = Request(request_id)
        request.arrived_at, request.team, request.runs_model = now, team, False
        result = RequestResult(
            request, now, error=refusal.code, refused_for_client=refusal.blames_client
        )
        self._request_log.refused(result)
        if self.write:
            more = {"status": refusal.status, "path": _text(path), "skipped": allowance.skipped}
            self.write(log_entry(result) | more, team)
        allowance.lines -= 1
        allowance.skipped = 0
        return request_id


def _text(given: bytes) -> str:
    return given[:MAX_TEXT_BYTES].decode("latin-1")
