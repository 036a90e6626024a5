"""Tries one fleet at one rate, whole or as a scale model."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from warmroute.config import load_text
from warmroute.report.capacity import ATTAINMENT, SEED_MARGIN
from warmroute.report.steadiness import LEAST_STAYS
from warmroute.sim.experiment import Experiment, Point
from warmroute.sim.network import labels
from warmroute.sim.planner.bounds import Bounds
from warmroute.sim.planner.traffic import growing_requests, scaled_down, shared_openings
from warmroute.sim.simulation import SimulatedServer

# Fewer servers than this leave a policy too little choice to stand for a large fleet.
LEAST_MODEL_SERVERS = 4
# The stay is only estimated, so a first run is this much longer than it seems to need.
LENGTH_MARGIN = 1.15
# A run lasts this many times as long as chats grow, so that most of its scored part comes after.
GROWTH_LENGTHS = 2.5
# A run that leaves doubt is repeated, up to this many times `most_requests` or its length.
MOST_LENGTHENING = 2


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

    def with_spec(self, **changes: Any) -> "Design":
        spec = replace(self.server.spec, **changes)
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
    # Why a run with enough requests on target did not count as a pass.
    doubt: str = ""
    # It may have failed only for its warm-up. A run of this length would tell.
    requests_to_confirm: int = 0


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

    def ceiling(self, servers: int) -> float:
        """Servers that only prefill take no decode steps, so a split has a higher one."""
        load = self.bounds.load(servers)
        each = 1 / (load.prefill_seconds + load.decode_seconds)
        return servers * (each if self.design.prefill_share else load.rate)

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
        if modelled < servers and len(shared_openings(bounds.sample.items)) > 1:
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
        passed = enough and not doubt
        return Outcome(servers, modelled, run.requests, passed, point, reason, to_confirm)

    @cached_property
    def _least_requests(self) -> int:
        past_growth = math.ceil(GROWTH_LENGTHS * growing_requests(self.base.workload))
        warm = max(past_growth, self.bounds.sample.requests_to_warm_up())
        return max(self.base.requests, min(warm, self.base.most_requests))

    def _steady_requests(self, rate: float, servers: int) -> int:
        seconds = LEAST_STAYS * LENGTH_MARGIN * self.bounds.load(servers).stay_seconds
        return math.ceil(rate * seconds)

    def _experiment(self, modelled: int, servers: int, requests: int) -> Experiment:
        base, prefill = self.base, self.design.prefill_servers(modelled)
        return Experiment(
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
