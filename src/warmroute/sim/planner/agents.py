"""The cheapest fleet for a number of agents. A Question's `rate` is that number."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from warmroute.report.capacity import ATTAINMENT, SEED_MARGIN
from warmroute.sim.agent_experiment import AgentExperiment
from warmroute.sim.experiment import Experiment
from warmroute.sim.network import labels
from warmroute.sim.planner.choice import BATCH_TOKENS, CURVE_LOADS, Answer, Question
from warmroute.sim.planner.limit import relaxed
from warmroute.sim.planner.resources import Resource
from warmroute.sim.planner.sizing import Sized, bracket
from warmroute.sim.planner.trial import Design, Outcome
from warmroute.sim.workers import worker_pool

# A larger fleet is scaled from a model of this size, with as many agents on each server.
MODEL_SERVERS = 12
# Agents that keep their cache need little prefill. A guess.
PREFILL_SHARE = 0.25

_base: AgentExperiment


def _start_worker(base: Experiment) -> None:
    global _base
    assert isinstance(base, AgentExperiment)
    _base = base
    logging.disable(logging.WARNING)


def answer(question: Question, jobs: int | None, on_step: Callable[[], None]) -> Answer:
    found, sessions = Answer(), math.ceil(question.rate)
    with worker_pool(_start_worker, question.base, jobs) as pool:
        for design in question.designs:
            for variant in _variants(question, design):
                most = question.most_to_beat(found.best, variant)
                if most is None or most >= variant.least_servers:
                    found.tried.append(
                        sized := pool.submit(_size, variant, sessions, most).result()
                    )
                    found.best = sized if sized.passed else found.best
                on_step()
        if best := found.best:
            whole = replace(best.design, prefill_share=0.0)
            rivals = [
                pool.submit(_size, replace(whole, policy=name, config_text=text), sessions)
                for name, text in question.rivals.items()
            ]
            curve = [
                pool.submit(_size, best.design, math.ceil(sessions * load))
                for load in (CURVE_LOADS if question.curve else ())
            ]
            if tiered := question.with_host_cache(best):
                most = question.most_to_beat(best, tiered)
                found.with_host_cache = pool.submit(_size, tiered, sessions, most).result()
            found.rivals = [future.result() for future in rivals]
            found.curve = [future.result() for future in curve]
        on_step()
        found.add_limit(question, pool, _attempt)
    on_step()
    return found


def _variants(question: Question, design: Design) -> Iterator[Design]:
    spec = design.server.spec
    batches = [spec.batch_tokens]
    if question.choose_batch:
        # Small batches first: a long prompt in large steps slows every answer beside it.
        batches = sorted({*batches, *(n for n in BATCH_TOKENS if n >= spec.max_sequences)})
    designs = [design.with_spec(batch_tokens=tokens) for tokens in batches]
    if not question.split:
        yield from designs
    if question.split is not False:
        yield replace(designs[-1], prefill_share=PREFILL_SHARE)


def _size(design: Design, sessions: int, most: int | None = None) -> Sized:
    """With `most`, one run there decides whether the design is worth a search."""
    trials, least = _Trials(_base, design, sessions), design.least_servers
    # With a server for each agent, it is not the load that makes a fleet fail.
    enough = sessions * least
    guess = math.ceil(sessions / trials.experiment(1).sessions_in_cache)
    start = most or min(max(guess, least), enough)
    return Sized(design, sessions, *bracket(trials.run, start, least, most or enough))


def _attempt(resource: Resource | None, design: Design, sessions: float, servers: int) -> Outcome:
    base, design = relaxed(resource, _base, design)
    assert isinstance(base, AgentExperiment)
    return _Trials(base, design, math.ceil(sessions)).run(servers)


@dataclass(frozen=True)
class _Trials:
    base: AgentExperiment
    design: Design
    sessions: int

    def experiment(self, servers: int) -> AgentExperiment:
        server, prefill = self.design.server, self.design.prefill_servers(servers)
        return replace(
            self.base,
            servers=[replace(server, labels=labels(n, prefill, 0, 1)) for n in range(servers)],
            network=replace(self.base.network, bytes_per_token=server.spec.kv_token_bytes),
        )

    def run(self, servers: int) -> Outcome:
        modelled = min(servers, MODEL_SERVERS)
        chats = self.base.chats_per_second * modelled / servers
        run = replace(self.experiment(modelled), chats_per_second=chats)
        point, _ = run.record(self.design.config_text, self.sessions * modelled / servers)
        margin, doubt = point.attainment - ATTAINMENT, ""
        if 0 <= margin < SEED_MARGIN:
            doubt = f"that is too near {ATTAINMENT:.0%} to rely on"
        elif margin >= 0 and point.timeouts:
            doubt = "some clients would give up"
        passed = margin >= 0 and not doubt
        return Outcome(servers, modelled, point.turns, passed, point, doubt)
