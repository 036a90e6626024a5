"""A simulated fleet that grows and shrinks, as Kubernetes would make it under a rule.

A new server is paid for from when it is asked for, and joins a start-up time later with a cold
cache. A removed one takes no more requests, and is paid for until it has answered its last.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import ceil, inf
from random import Random

from warmroute.config import Config
from warmroute.core import Endpoint
from warmroute.core.autoscaling import demand
from warmroute.core.autoscaling.request_costs import trusted_costs
from warmroute.sim.engine import Engine
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.spec import EngineSpec
from warmroute.sim.world import Clients

# Kubernetes' HPA: how often it decides, the relative change that it ignores, and how far it
# grows a fleet at once, which is by the larger of a factor and a number.
DECIDE_SECONDS, TOLERANCE = 15, 0.1
MOST_GROWTH, MOST_ADDED = 2, 4
# The `stabilizationWindowSeconds` of the chart's ScaledObject.
CHART_WINDOW_SECONDS = 30

# Gives the number of servers to have.
Rule = Callable[["ScalingSimulation"], int]


class _Window:
    """An HPA shrinks a fleet only to the highest number that this long a time has asked for."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._asked: deque[tuple[float, int]] = deque()

    def allowed(self, wanted: int, size: int, now: float) -> int:
        if not self._asked:  # An HPA counts the size that it finds as asked for.
            self._asked.append((now, size))
        self._asked.append((now, wanted))
        while len(self._asked) > 1 and self._asked[0][0] <= now - self._seconds:
            self._asked.popleft()
        return max(wanted, min(size, max(count for _, count in self._asked)))


class Signal:
    """`warmroute_desired_replicas`, through an HPA as the chart sets it up. It is for one run."""

    def __init__(self) -> None:
        self._window = _Window(CHART_WINDOW_SECONDS)

    def __call__(self, simulation: ScalingSimulation) -> int:
        size = simulation.size
        wanted = max(simulation.dispatcher.demand.desired().values(), default=size)
        return self._window.allowed(_as_hpa(wanted, size), size, simulation.now)


class Thresholds:
    """llm-d's KEDA triggers, with its defaults: requests for each server. It is for one run.

    With `add_every_seconds` or `remove_every_seconds`, it goes that way one server at a time, as
    llm-d's guides do against overshoot.
    """

    def __init__(
        self,
        running: float = 16,
        queued: float = 1,
        window_seconds: float = 300,
        add_every_seconds: float = 0,
        remove_every_seconds: float = 0,
    ) -> None:
        self._running, self._queued, self._window = running, queued, _Window(window_seconds)
        # Both by the direction of a step.
        self._pauses = {1: add_every_seconds, -1: remove_every_seconds}
        self._stepped_at = {1: -inf, -1: -inf}

    def __call__(self, simulation: ScalingSimulation) -> int:
        size, waiting, now = (
            simulation.size,
            simulation.dispatcher.admission.waiting,
            simulation.now,
        )
        running = sum(each.in_flight for each in simulation.engines)
        wanted = max(_as_hpa(running / self._running, size), _as_hpa(waiting / self._queued, size))
        wanted = self._window.allowed(wanted, size, now)
        step = 1 if wanted > size else -1
        if wanted == size or not self._pauses[step]:
            return wanted
        if now - self._stepped_at[step] < self._pauses[step]:
            return size
        self._stepped_at[step] = now
        return size + step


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
        waiting, paused = dispatcher.admission.waiting, dispatcher.admission.paused_by_group()
        dispatcher.demand.tick(self.now, waiting, learned, paused_by_group=paused)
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
