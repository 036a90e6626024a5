"""How many servers a number of agents needs.

An agent sends its next turn only after its last answer. So a small fleet sees few turns from many
agents, and a large one many turns from few: their rate says little. Their number is the demand.
"""

from math import sqrt
from typing import NamedTuple

from warmroute.core.autoscaling import sizing
from warmroute.core.autoscaling.arrivals import Mean
from warmroute.core.autoscaling.sizing import Aim, RequestCost

# The margin for chance, in standard deviations: of the memory that a server's sessions hold, whose
# sizes differ by about half their mean, and of the turns that run on it at once.
MEMORY_DEVIATIONS, SIZE_SPREAD, RUNNING_DEVIATIONS = 1.0, 0.5, 1.0
# The search for the agents that one server takes ends within 1% after this many halvings.
MOST_AGENTS_A_SERVER, _HALVINGS = 10_000.0, 10


class Agents(NamedTuple):
    """One model's sessions, if they come back turn after turn."""

    # Of all routers: the turns that have been sent so far, and those that run now.
    turns_sent: int
    running: int
    # If sessions are kept warm.
    turn_cost: RequestCost
    # Of the requests that are too short to be sessions. None if there have been none.
    other_cost: RequestCost | None
    # For each turn: the mean time until its agent's next, and for which it keeps its memory idle.
    pause_seconds: float
    kept_seconds: float
    # In the engine's tokens: what a session has to itself, and what all have in common.
    own_tokens: float
    shared_tokens: float


class Census:
    """How many agents are at work. By Little's law, the idle ones are their rate times a pause."""

    def __init__(self, turns_sent: int, short_seconds: float, long_seconds: float) -> None:
        self._turns_sent, self._seconds_to_go = turns_sent, short_seconds
        # The rate has the memory of all arrivals' rate, so that the difference is the others'.
        self._rate = Mean(short_seconds)
        self._steady_rate, self._open = Mean(long_seconds), Mean(long_seconds)

    @property
    def is_ready(self) -> bool:
        """One turn in its first second would be a crowd."""
        return self._seconds_to_go <= 0

    @property
    def turn_rate(self) -> float:
        return self._rate.value

    def count(self, pause_seconds: float) -> float:
        return self._open.value + self._steady_rate.value * pause_seconds

    def servers_by_memory(self, agents: Agents, cache_tokens: float) -> float:
        """For those that run, are paused, or are idle and worth keeping. It needs no speeds."""
        if not cache_tokens:
            return 0.0
        each_holds = max((cache_tokens - agents.shared_tokens) / agents.own_tokens, 1.0)
        return self.count(min(agents.kept_seconds, agents.pause_seconds)) / each_holds

    def tick(self, agents: Agents, paused: int, seconds: float) -> None:
        rate = max(agents.turns_sent - self._turns_sent, 0) / seconds
        self._turns_sent = agents.turns_sent
        self._seconds_to_go -= seconds
        self._rate.add(rate, seconds)
        self._steady_rate.add(rate, seconds)
        self._open.add(agents.running + paused, seconds)


def servers_for(count: float, agents: Agents, aim: Aim, cache_tokens: float) -> float:
    """Never more than one for each agent. A `cache_tokens` of 0 is unknown."""
    fits, too_many = 1.0, MOST_AGENTS_A_SERVER
    for _ in range(_HALVINGS):
        middle = sqrt(fits * too_many)
        if _fit_one_server(middle, agents, aim, cache_tokens):
            fits = middle
        else:
            too_many = middle
    rate = count / (agents.pause_seconds + _stay_seconds(fits, agents))
    return min(max(count / fits, sizing.for_prefill(rate, agents.turn_cost, aim)), round(count))


def _fit_one_server(count: float, agents: Agents, aim: Aim, cache_tokens: float) -> bool:
    cost, stay = agents.turn_cost, _stay_seconds(count, agents)
    work, rate = cost.prefill_seconds + cost.decode_seconds, count / (agents.pause_seconds + stay)
    warm = rate * (stay + agents.kept_seconds)
    warm += MEMORY_DEVIATIONS * SIZE_SPREAD * sqrt(warm)
    held_tokens = agents.shared_tokens + warm * agents.own_tokens
    if cache_tokens and held_tokens > cache_tokens:
        return False
    if not aim.tpot:
        return rate * work <= aim.utilization
    running_share = stay / (agents.pause_seconds + stay)
    neighbours = (count - 1) * running_share
    neighbours += RUNNING_DEVIATIONS * sqrt(neighbours * (1 - running_share))
    token_seconds = (
        cost.step_seconds + (cost.decode_seconds + neighbours * work) / cost.answer_tokens
    )
    return token_seconds <= aim.tpot


def _stay_seconds(count: float, agents: Agents) -> float:
    """Of a turn on a server with so many agents. Each of the others that runs adds its work:

    stay = alone + work * (count - 1) * stay / (pause + stay).
    """
    cost, pause = agents.turn_cost, agents.pause_seconds
    work = cost.prefill_seconds + cost.decode_seconds
    alone = cost.answer_tokens * cost.step_seconds + work
    half = (alone + work * (count - 1) - pause) / 2
    return half + sqrt(half * half + alone * pause)
