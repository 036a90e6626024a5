"""What simulated requests share: the clock, the router, the servers and the faults in force."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from random import Random
from typing import Any

from warmroute.config import Config
from warmroute.core import Endpoint, Leg
from warmroute.core.api.request import DEFAULT_MAX_PAUSE_SECONDS
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.sim.engine import Engine, Job
from warmroute.sim.faults import InjectedFault, Kind
from warmroute.sim.network import Network

BASE_MODEL = "base"


@dataclass(frozen=True)
class Clients:
    """Targets are what the router is told about its traffic, in seconds; 0 is none."""

    ttft_target: float = 0.0
    tpot_target: float = 0.0
    stream: bool = True
    # They leave if their whole answer has not come in this many seconds.
    timeout: float = math.inf
    # They ask for usage at the end of a stream. A whole reply always has it.
    usage: bool = True
    # Usage has `cached_tokens`. vLLM gives them only with --enable-prompt-tokens-details.
    cached_tokens: bool = True
    # A chat's next turn is not sent before the answer to the last has ended.
    wait_for_answers: bool = False
    # They give each answer's true length as `max_tokens`, as load generators do.
    state_lengths: bool = False
    # The router can stop their background requests, which it cannot behind every gateway.
    can_give_way: bool = True
    # The router's --max-pause.
    max_pause: float = DEFAULT_MAX_PAUSE_SECONDS


class World:
    def __init__(self, config: Config, clients: Clients, seed: int, network: Network) -> None:
        self.clients = clients
        self.now = 0.0
        self.dispatcher = Dispatcher(config.scheduler, Random(f"router {seed}"))
        self.network = network
        self.precise = config.needs.kv_events
        self.engines: dict[Endpoint, Engine[Any]] = {}
        # For each leg that the router is waiting on, whether or not an engine is running it.
        self.jobs: dict[Leg, Job[Any]] = {}
        self.faults: dict[Endpoint, InjectedFault] = {}
        # Legs that wait for their server to wake.
        self.parked: dict[Leg, None] = {}
        # With an adapter catalog: the path of each adapter that each server knows, by name.
        # A server is known by its first rank.
        self.registered: dict[Endpoint, dict[str, str]] = {}
        self.text_rng = Random(f"text {seed}")
        self._fault_rng = Random(f"faults {seed}")
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (self.now + seconds, next(self._order), action))

    def has(self, endpoint: Endpoint, kind: Kind) -> bool:
        return endpoint in self.faults and self.faults[endpoint].kind is kind

    def fault_for_request(self, endpoint: Endpoint) -> InjectedFault | None:
        fault, engine = self.faults.get(endpoint), self.engines[endpoint]
        if fault and fault.strikes(self._fault_rng, len(engine.running) + engine.waiting):
            return fault
        return None

    def deliver(self, leg: Leg, seconds: float = 0.0) -> None:
        """To its engine, after that long and the server's own latency."""
        if seconds := seconds + self.engines[leg.endpoint].spec.latency_seconds:
            self.later(seconds, partial(self.submit, leg))
        else:
            self.submit(leg)

    def submit(self, leg: Leg) -> None:
        if leg not in self.jobs:
            return
        if self.faults and self.has(leg.endpoint, Kind.ASLEEP):
            self.parked[leg] = None
        else:
            self.engines[leg.endpoint].submit(self.jobs[leg], self.now)
