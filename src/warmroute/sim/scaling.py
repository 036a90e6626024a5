"""A simulated fleet that grows and shrinks, as Kubernetes would make it under a rule.

A new server is paid for from when it is asked for, and joins a start-up time later with a cold
cache. A removed one takes no more requests, and is paid for until it has answered its last.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import ceil
from random import Random

from warmroute.config import Config
from warmroute.core import Endpoint, demand
from warmroute.plugins.default_policy.request_costs import trusted_costs
from warmroute.sim.engine import Engine
from warmroute.sim.simulation import Clients, SimulatedServer, Simulation
from warmroute.sim.spec import EngineSpec

# Kubernetes' HPA: how often it decides, the relative change that it ignores, and how far it
# grows a fleet at once, which is by the larger of a factor and a number.
DECIDE_SECONDS, TOLERANCE = 15, 0.1
MOST_GROWTH, MOST_ADDED = 2, 4

# Gives the number of servers to have.
Rule = Callable[["ScalingSimulation"], int]


def follow_signal(simulation: ScalingSimulation) -> int:
    """`warmroute_desired_replicas`, through an HPA as the chart sets it up."""
    wanted = max(simulation.dispatcher.demand.desired().values(), default=simulation.size)
    return _as_hpa(wanted, simulation.size)


@dataclass
class Thresholds:
    """llm-d's KEDA triggers, with its defaults and the HPA's. It is for one run."""

    running: float = 16
    queued: float = 1
    # The fleet shrinks only to the highest number that this long a time has asked for.
    window_seconds: float = 300
    _asked: deque[tuple[float, int]] = field(default_factory=deque, init=False)

    def __call__(self, simulation: ScalingSimulation) -> int:
        size, waiting = simulation.size, simulation.dispatcher.waiting
        running = sum(each.in_flight for each in simulation.engines)
        wanted = max(_as_hpa(running / self.running, size), _as_hpa(waiting / self.queued, size))
        self._asked.append((simulation.now, wanted))
        while self._asked[0][0] < simulation.now - self.window_seconds:
            self._asked.popleft()
        return max(wanted, min(size, max(count for _, count in self._asked)))


def _as_hpa(wanted: float, size: int) -> int:
    if abs(wanted - size) <= TOLERANCE * size:
        return size
    return min(ceil(wanted), max(MOST_GROWTH * size, size + MOST_ADDED))


class ScalingSimulation(Simulation):
    def __init__(
        self,
        config: Config,
        spec: EngineSpec,
        clients: Clients,
        seed: int,
        rule: Rule,
        *,
        servers: int,
        limits: tuple[int, int],
        startup_seconds: float,
        seconds: float,
    ) -> None:
        """It starts with `servers`, stays within `limits`, and scales for `seconds`."""
        super().__init__(config, [SimulatedServer(spec)] * servers, clients, seed)
        self.dispatcher.demand.configure(startup_seconds, demand.UTILIZATION)
        self.server_seconds = 0.0
        # After each decision: the time, and the servers that are ready or starting.
        self.sizes: list[tuple[float, int]] = []
        self._spec, self._seed, self._rule, self._limits = spec, seed, rule, limits
        self._startup_seconds, self._ends_at = startup_seconds, seconds
        # Oldest first.
        self._wanted = list(self.engines)
        self._draining: Sequence[Endpoint] = ()
        self._ticks = 0
        self.later(demand.TICK_SECONDS, self._weigh)

    @property
    def size(self) -> int:
        return len(self._wanted)

    def _register(self, adapters: Iterable[str]) -> None:
        super()._register(adapters)
        self._models = self._wanted[0].models

    def _busy(self) -> bool:
        return super()._busy() or self.now < self._ends_at

    def _weigh(self) -> None:
        dispatcher = self.dispatcher
        learned = trusted_costs(dispatcher.scheduler.plugins)
        dispatcher.demand.tick(self.now, dispatcher.waiting, learned)
        self.server_seconds += (self.size + len(self._draining)) * demand.TICK_SECONDS
        for endpoint in self._draining:
            if not endpoint.in_flight:
                self._alive.remove(self.engines[endpoint])
        self._draining = [endpoint for endpoint in self._draining if endpoint.in_flight]
        self._ticks += 1
        if self._ticks * demand.TICK_SECONDS % DECIDE_SECONDS == 0:
            least, most = self._limits
            self._resize(min(max(self._rule(self), least), most))
        if self.now < self._ends_at:
            self.later(demand.TICK_SECONDS, self._weigh)

    def _resize(self, size: int) -> None:
        while self.size < size:
            number = len(self.engines)
            endpoint = Endpoint(f"server-{number}", f"http://server-{number}:8000")
            endpoint.models = self._models
            self.engines[endpoint] = Engine(self._spec, Random(f"engine {self._seed} {number}"))
            self._wanted.append(endpoint)
            self.later(self._startup_seconds, partial(self._started, endpoint))
        while self.size > size:
            # The newest goes first, as in a Deployment.
            endpoint = self._wanted.pop()
            if endpoint.id in self.dispatcher.fleet.endpoints:
                self.dispatcher.fleet.remove(endpoint)
                self._draining = [*self._draining, endpoint]
        self.sizes.append((self.now, size))

    def _started(self, endpoint: Endpoint) -> None:
        if endpoint in self._wanted:
            self._join(endpoint)
