"""The last few minutes of latency and cache hits, from a sample of requests, for the dashboard."""

from collections import deque
from time import time
from typing import Any

from warmroute.core import Endpoint, Outcome
from warmroute.core.flight import Flight
from warmroute.observe.journal import summary
from warmroute.report.stats import spread

POINT_SECONDS, POINTS = 2.0, 150
SAMPLE = 100
# Requests that a server's hit rate covers.
HIT_MEMORY = 50


class History:
    def __init__(self) -> None:
        self.points: deque[dict[str, Any]] = deque(maxlen=POINTS)
        self._sample: deque[Flight] = deque(maxlen=SAMPLE)
        self.add = self._sample.append
        self._due_at = 0.0

    def hit_rate(self, endpoint: Endpoint) -> float | None:
        cached, prompt = endpoint.state.get(self, (0.0, 0.0))
        return cached / prompt if prompt else None

    def tick(self, now: float, waiting: int) -> None:
        if now < self._due_at:
            return
        self._due_at = now + POINT_SECONDS
        rows, verdicts = [], []
        while self._sample:
            flight = self._sample.popleft()
            rows.append(row := summary(flight))
            request, leg = flight.request, flight.leg
            if (request.ttft_target or request.tpot_target) and row["outcome"] != "client_closed":
                late = 0 < request.ttft_target * 1000 < (row["ttft_ms"] or 0)
                slow = 0 < request.tpot_target * 1000 < (row["tpot_ms"] or 0)
                # A reply that is not streamed shows neither figure, but a failure is a miss.
                if row["ttft_ms"] is not None or row["outcome"] != "done":
                    verdicts.append(row["outcome"] == "done" and not (late or slow))
            if leg and leg.outcome is Outcome.DONE and row["cached_tokens"] is not None:
                state, keep = (leg.cycle.prefill or leg.endpoint).state, 1 - 1 / HIT_MEMORY
                cached, prompt = (keep * total for total in state.get(self, (0.0, 0.0)))
                state[self] = cached + row["cached_tokens"], prompt + (row["prompt_tokens"] or 0)
        self.points.append(
            {
                "time": time(),
                "ttft_ms": spread([row["ttft_ms"] for row in rows]),
                "tpot_ms": spread([row["tpot_ms"] for row in rows]),
                "attainment": sum(verdicts) / len(verdicts) if verdicts else None,
                "waiting": waiting,
            }
        )
