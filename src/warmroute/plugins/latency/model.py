"""All that the latency types read of the default policy."""

from math import exp
from typing import NamedTuple

from warmroute.core import Cycle, Endpoint, Wiring
from warmroute.core.prediction.load import ServerLoad
from warmroute.core.prediction.self_check import SAMPLES_TO_TRUST, Mode
from warmroute.plugins.default_policy.tracker import Tracker
from warmroute.plugins.prefix.source import PrefixSource

# How far back a server's share of time in prefill looks. A guess: less than most answers take.
PREFILL_MEMORY_SECONDS = 2.0
# Engines decode a step with each batch of prefill, so streams never stop altogether. A guess.
MOST_PREFILL_SHARE = 0.9


class Latency(NamedTuple):
    """In seconds."""

    ttft: float
    tpot: float
    whole: float


class LatencyModel:
    def __init__(self, wiring: Wiring, prefix: PrefixSource) -> None:
        self._tracker = wiring.plugin(Tracker)
        self._prefix = prefix

    def predict(self, cycle: Cycle) -> dict[Endpoint, Latency]:
        """For every candidate. Empty until enough replies are timed, and while it proves wrong."""
        servers = [self._tracker.server(endpoint) for endpoint in cycle.candidates]
        request, found = cycle.request, {}
        for group in dict.fromkeys(server.group for server in servers):
            if group.timing.samples < SAMPLES_TO_TRUST or group.check.mode is Mode.SIMPLE:
                return {}
            estimator = self._tracker.estimator(cycle, group)
            estimator.match = self._prefix.of(cycle)
            answer = group.traffic.lengths(estimator.prompt).mean if request.generates else 1
            steps = max(min(answer, request.max_output_tokens or answer) - 1, 0)
            for server in servers:
                if server.group is group:
                    estimate = estimator.on(server, cycle.now)
                    tpot = estimate.step / (1 - self._prefill_share(server, cycle.now))
                    whole = estimate.ttft + steps * tpot
                    found[server.endpoint] = Latency(estimate.ttft, tpot, whole)
        return found

    def _prefill_share(self, server: ServerLoad, now: float) -> float:
        """Of its recent time. Later prompts are taken to pause the new stream as much."""
        state, total = server.endpoint.state, server.prefill_seconds
        share, before, at = state.get(self, (0.0, total, now))
        share *= exp((at - now) / PREFILL_MEMORY_SECONDS)
        share += (total - before) / max(PREFILL_MEMORY_SECONDS, now - at)
        state[self] = share, total, now
        return float(min(max(share, 0.0), MOST_PREFILL_SHARE))
