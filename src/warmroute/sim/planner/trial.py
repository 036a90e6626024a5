"""Tries one fleet at one rate, whole or as a scale model, and says what held it back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from statistics import fmean

from warmroute.config import load_text
from warmroute.core.fleet.pools import role_of
from warmroute.report.capacity import ATTAINMENT
from warmroute.report.stats import Record
from warmroute.report.steadiness import LEAST_STAYS, SCORED, scored
from warmroute.sim.experiment import Experiment, Point
from warmroute.sim.network import labels
from warmroute.sim.planner.bounds import Bounds
from warmroute.sim.planner.traffic import growing_requests, scaled_down, shared_openings
from warmroute.sim.simulation import SimulatedServer, Simulation

# One run must pass by this much, so that runs on other seeds pass too.
SEED_MARGIN = 0.02
# Fewer servers than this leave a policy too little choice to stand for a large fleet.
LEAST_MODEL_SERVERS = 4
# The stay is only estimated, so a first run is this much longer than it seems to need.
LENGTH_MARGIN = 1.15
# A run lasts this many times as long as chats grow, so that most of its scored part comes after.
GROWTH_LENGTHS = 2.5
# A run that leaves doubt is repeated, up to this many times `most_requests` or its length.
MOST_LENGTHENING = 2
# The KV cache or the adapter slots are the limit if they are this full, on average. A guess.
FULL_SHARE = 0.8
# Full slots are no limit to a fleet that reaches this share of its ceiling. A guess.
NEAR_CEILING = 0.8
GAUGE_SAMPLES = 40


@dataclass(frozen=True)
class Design:
    """A fleet, but for its size."""

    engine: str
    server: SimulatedServer
    # For a server and an hour. None if no prices were given.
    price: float | None
    policy: str
    config_text: str
    # Of the servers. 0 does not split prefill from decode.
    prefill_share: float = 0.0

    @property
    def least_servers(self) -> int:
        return 2 if self.prefill_share else 1

    def with_spec(self, **changes: int) -> "Design":
        spec = replace(self.server.spec, **changes)  # type: ignore[arg-type]
        return replace(self, server=replace(self.server, spec=spec))

    def prefill_servers(self, servers: int) -> int:
        if not self.prefill_share:
            return 0
        return min(max(round(servers * self.prefill_share), 1), servers - 1)

    @cached_property
    def plugin_types(self) -> set[str]:
        return {plugin.type for plugin in load_text(self.config_text).scheduler.plugins}


@dataclass(frozen=True)
class Outcome:
    servers: int
    # Fewer than `servers` in a scale model.
    simulated_servers: int
    requests: int
    passed: bool
    # None if the run was ended early, because it was sure to fail.
    point: Point | None
    limit: str
    # Why a run with enough requests on target did not count as a pass.
    doubt: str = ""
    # It may have failed only for its warm-up. A run of this length would tell.
    requests_to_confirm: int = 0


@dataclass(frozen=True)
class _Watched(Experiment):
    """Reads the gauges of the servers that decode, and keeps the records."""

    kv_usage: list[float] = field(default_factory=list)
    slots_full: list[bool] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)

    def _simulation(self, config_text: str, rate: float) -> Simulation:
        simulation = super()._simulation(config_text, rate)
        start, end = (share * self.items[-1].at / rate for share in SCORED)
        for sample in range(GAUGE_SAMPLES):
            at = start + (end - start) * sample / GAUGE_SAMPLES
            simulation.later(at, partial(self._read_gauges, simulation))
        return simulation

    def _finish(self, simulation: Simulation, rate: float) -> tuple[Point, list[Record]]:
        point, records = super()._finish(simulation, rate)
        self.records.extend(records[scored(len(records))])
        return point, records

    def _read_gauges(self, simulation: Simulation) -> None:
        for endpoint, engine in simulation.engines.items():
            if role_of(endpoint) != "prefill":
                metrics = engine.metrics()
                self.kv_usage.append(metrics.kv_usage or 0.0)
                self.slots_full.append(len(metrics.running_adapters) >= metrics.max_adapters)


@dataclass(frozen=True)
class Trials:
    # Its servers are ignored. A fleet whose steady run exceeds its `most_requests` is scaled down.
    base: Experiment
    design: Design
    rate: float

    @cached_property
    def bounds(self) -> Bounds:
        follows = any("prefix" in name for name in self.design.plugin_types)
        return Bounds(self.base.workload, self.design.server.spec, self.base.seed, follows)

    def model_servers(self, servers: int) -> int:
        """A model is half of the largest whole fleet, because a large fleet takes more runs."""
        load = self.bounds.load(servers)
        fitting = self.base.most_requests / self._steady_requests(load.rate, servers)
        model = max(int(fitting / 2), LEAST_MODEL_SERVERS)
        return servers if servers <= max(fitting, 2 * model) else model

    def run(self, servers: int, to_the_end: bool = False) -> Outcome:
        return self._run(servers, to_the_end, confirming=0)

    def confirm(self, outcome: Outcome) -> Outcome:
        """A backlog that grows once, or misses that stop, may be a warm-up. Twice is overload."""
        return self._run(outcome.servers, False, outcome.requests_to_confirm)

    def _run(self, servers: int, to_the_end: bool, confirming: int) -> Outcome:
        """A scale model gets the same share of its ceiling as the fleet would."""
        design, bounds, modelled = self.design, self.bounds, self.model_servers(servers)
        of_model = bounds
        if modelled < servers and len(shared_openings(bounds.items)) > 1:
            of_model = replace(bounds, workload=scaled_down(bounds.workload, modelled / servers))
        rate = self.rate * of_model.ceiling(modelled) / bounds.ceiling(servers)
        if prefill := design.prefill_servers(modelled):
            # The model's ratio is coarser. Neither role may have it easier there.
            real, model = design.prefill_servers(servers) / servers, prefill / modelled
            rate *= max(model / real, (1 - model) / (1 - real))
        requests = max(self._steady_requests(rate, modelled), self._least_requests)
        longest = MOST_LENGTHENING * max(self.base.most_requests, requests)
        requests, to_confirm = confirming or requests, 0
        while True:
            run = self._experiment(modelled, servers, min(requests, longest))
            point = (run.run if to_the_end else run.attempt)(design.config_text, rate)
            margin, doubt = run.trial(point)
            enough = margin >= SEED_MARGIN
            if point and not enough:
                doubt = point.steadiness.doubt_of_failure(ATTAINMENT + SEED_MARGIN)
            if not doubt or requests >= longest:
                break
            failing = doubt.overload or not enough
            if confirming and failing:
                break
            requests = math.ceil(requests * doubt.longer * LENGTH_MARGIN)
            if failing:
                to_confirm = requests
                break
        reason = doubt.reason if doubt and margin >= 0 else ""
        if 0 <= margin < SEED_MARGIN:
            reason = f"that is too near {ATTAINMENT:.0%} to rely on"
        passed, limit = enough and not doubt, self._limit(run, rate)
        return Outcome(servers, modelled, run.requests, passed, point, limit, reason, to_confirm)

    @cached_property
    def _least_requests(self) -> int:
        past_growth = math.ceil(GROWTH_LENGTHS * growing_requests(self.base.workload))
        return max(self.base.requests, min(past_growth, self.base.most_requests))

    def _steady_requests(self, rate: float, servers: int) -> int:
        seconds = LEAST_STAYS * LENGTH_MARGIN * self.bounds.load(servers).stay_seconds
        return math.ceil(rate * seconds)

    def _experiment(self, modelled: int, servers: int, requests: int) -> _Watched:
        base, prefill = self.base, self.design.prefill_servers(modelled)
        return _Watched(
            scaled_down(base.workload, modelled / servers),
            [replace(self.design.server, labels=labels(n, prefill, 0, 1)) for n in range(modelled)],
            requests,
            base.seed,
            tell_targets=base.tell_targets,
            stream=base.stream,
            network=replace(base.network, bytes_per_token=self.design.server.spec.kv_token_bytes),
            client_timeout=base.client_timeout,
            usage=base.usage,
            cached_tokens=base.cached_tokens,
            wait_for_answers=base.wait_for_answers,
            max_pause=base.max_pause,
        )

    def _limit(self, run: _Watched, rate: float) -> str:
        load = self.bounds.load(len(run.servers))
        if _mean(run.kv_usage) >= FULL_SHARE:
            return "KV memory"
        far_from_ceiling = rate < NEAR_CEILING * self.bounds.ceiling(len(run.servers))
        if _mean(run.slots_full) >= FULL_SHARE and far_from_ceiling:
            return "adapter slots"
        workload = run.workload
        late = sum((record.ttft or 0) > workload.ttft_target for record in run.records)
        slow = sum((record.tpot or 0) > workload.tpot_target for record in run.records)
        if self.design.prefill_share and late != slow:
            return "prefill" if late > slow else "decode"
        if late and not slow and far_from_ceiling:
            return "prefill"
        # The two share each step, so the one that takes more of it is the limit.
        return "prefill" if load.prefill_seconds > load.decode_seconds else "decode"


def _mean(values: Sequence[float]) -> float:
    return fmean(values) if values else 0.0
