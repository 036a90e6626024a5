"""One policy on a closed loop of agents. Where an Experiment has a rate, this has their number."""

import math
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from statistics import fmean
from typing import ClassVar

from warmroute.report import words
from warmroute.report.capacity import Capacity, Trial
from warmroute.report.stats import Record, spread
from warmroute.report.steadiness import SCORED, Visit, judge
from warmroute.sim.call import CLIENT_TIMEOUT
from warmroute.sim.closed_loop import ClosedLoop, Crowd
from warmroute.sim.experiment import PRECISION, ROUGH_STEP, Experiment, Point
from warmroute.workload.agents import Agents

# About one session's life, so that young and old sessions mix as they would for ever.
LEAST_SECONDS = 3600.0
# A rough time for an agent's answer, which only sets how long a run of few agents lasts.
ANSWER_SECONDS = 5.0
# A search gives up here. No simulation of more would end in useful time.
MOST_SESSIONS = 100_000


@dataclass(frozen=True, kw_only=True)
class AgentPoint(Point):
    """`rate` is the number of agents, and `throughput` the turns that they finish in a second.

    A turn that failed, or still waits when the run ends, has its wait until then as its TTFT.
    """

    seconds: float
    turns: int
    mean_ttft: float
    longest_ttft: float
    # Turns whose client hung up, in the whole run.
    timeouts: int
    still_waiting: int
    # Of the short chats beside the agents. None if there were none.
    chat_attainment: float | None


@dataclass(frozen=True, kw_only=True)
class AgentExperiment(Experiment):
    """`workload` gives only the name, the targets and the adapters."""

    agents: Agents
    # Without it, a run lasts LEAST_SECONDS, or for about `requests` turns if that is longer.
    seconds: float | None = None
    sends_ids: bool = True
    chats_per_second: float = 0.0

    load_unit: ClassVar[str] = words.AGENTS

    def load_near(self, rate: float) -> float:
        return math.ceil(rate)

    @cached_property
    def sessions_in_cache(self) -> float:
        """How many sessions of the mean size one server holds. Searches start from this."""
        tokens = fmean(item.prompt_tokens for each in self.agents.sessions for item in each.items())
        return fmean(server.spec.kept_tokens for server in self.servers) / tokens

    def record(self, config_text: str, rate: float) -> tuple[AgentPoint, list[Record]]:
        sessions, shares = math.ceil(rate), self.workload.adapters
        crowd = Crowd(sessions, self._seconds(sessions), self.sends_ids, self.chats_per_second)
        simulation = self.simulation(config_text, crowd.seconds)
        loop = ClosedLoop(simulation, self.agents.replays(self.seed, shares), crowd, self.seed)
        loop.run([*filter(None, shares), *self.agents.adapters])
        return self._score(loop), loop.turns

    def attempt(self, config_text: str, rate: float) -> Point:
        """A closed loop has no backlog that grows, so no run is ended early."""
        return self.run(config_text, rate)

    def trial(self, point: Point | None, tail: float | None = None) -> Trial:
        return Trial(super().trial(point, tail).margin)

    def ceiling(self) -> float:
        """Not known: how many agents an ideal fleet holds depends on which of them it pauses."""
        return 0.0

    def capacity(
        self,
        config_text: str,
        guess: float | None = None,
        step: float = ROUGH_STEP,
        tail: float | None = None,
        at_guess: Point | None = None,
    ) -> tuple[Capacity, list[Point]]:
        """The most agents that passed, when one more, or PRECISION times as many, did not."""
        sessions = math.ceil(guess or self.sessions_in_cache * len(self.engine_specs))
        points, passed, failed = list[Point](), 0, math.inf
        while failed > max(passed + 1, passed * PRECISION):
            if passed >= MOST_SESSIONS:
                return Capacity(None, self.requests, f"even {passed:,} agents passed"), points
            points.append(point := self.run(config_text, min(sessions, MOST_SESSIONS)))
            if self.trial(point, tail).margin >= 0:
                passed = int(point.rate)
            else:
                failed = point.rate
            if failed == math.inf:
                sessions = math.ceil(passed * step)
            else:
                sessions = int((passed + failed) / 2 if passed else failed / step) or 1
            step = min(step**2, 2)
        note = "" if passed else "even one agent had too few turns on target"
        return Capacity(passed, self.requests, note), sorted(points, key=attrgetter("rate"))

    def _seconds(self, sessions: int) -> float:
        if self.seconds:
            return self.seconds
        pause = fmean(turn.pause for each in self.agents.sessions for turn in each.turns)
        return max(LEAST_SECONDS, self.requests * (pause + ANSWER_SECONDS) / sessions)

    def _score(self, loop: ClosedLoop) -> AgentPoint:
        end = loop.crowd.seconds
        start, engines = SCORED[0] * end, loop.simulation.engines.values()
        turns = self._decided(loop.turns, start, end)
        chats = self._decided(loop.chats, start, end)
        begun = [turn for turn in turns if turn.first_token_at is not None]
        waits = [turn.waited(end) for turn in turns]
        visits = [
            Visit(turn.arrived_at, (turn.ended_at or end) - turn.arrived_at, self._meets(turn))
            for turn in turns
        ]
        prompt_tokens = sum(turn.prompt_tokens for turn in begun)
        return AgentPoint(
            rate=loop.crowd.sessions,
            attainment=sum(visit.on_target for visit in visits) / (len(visits) or 1),
            ttft=spread(waits),
            tpot=spread([turn.tpot for turn in turns]),
            hit_rate=sum(turn.cached_tokens for turn in begun) / (prompt_tokens or 1),
            split_share=sum(turn.split for turn in begun) / (len(begun) or 1),
            adapter_loads=sum(engine.adapter_loads for engine in engines),
            preemptions=sum(engine.preemptions for engine in engines),
            failed=sum(turn.has_failed for turn in turns),
            throughput=sum((turn.finished_at or 0) > start for turn in loop.turns) / (end - start),
            steadiness=judge(visits),
            lost=sum(turn.has_failed for turn in loop.turns),
            ejections=loop.simulation.ejections,
            seconds=end,
            turns=len(turns),
            mean_ttft=fmean(waits or [0]),
            longest_ttft=max(waits, default=0.0),
            timeouts=sum(turn.refusal == CLIENT_TIMEOUT for turn in loop.turns),
            still_waiting=sum(t.first_token_at is None and t.ended_at is None for t in turns),
            chat_attainment=fmean(map(self._meets, chats)) if chats else None,
        )

    def _decided(self, records: list[Record], start: float, end: float) -> list[Record]:
        """Those that waited after `start`, less the last, which may yet be in time."""
        return [
            record
            for record in records
            if record.arrived_at + record.waited(end) >= start
            and (
                record.first_token_at is not None
                or record.ended_at is not None
                or record.waited(end) > self.workload.ttft_target
            )
        ]

    def _meets(self, record: Record) -> bool:
        """An answer that is under way at the end is judged by its first token."""
        if record.ended_at is None:
            return record.ttft is not None and record.ttft <= self.workload.ttft_target
        return record.meets(self.workload.ttft_target, self.workload.tpot_target)
