"""Chooses among designs. Each challenges the cheapest so far, at a size that would cost less."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass, field, replace

from warmroute.sim.experiment import Experiment
from warmroute.sim.planner.limit import Attempt, Limit, find_limit, relaxed
from warmroute.sim.planner.resources import Resource
from warmroute.sim.planner.sizing import Sized, next_cheaper, size
from warmroute.sim.planner.trial import Design, Outcome, Trials
from warmroute.sim.workers import worker_pool

# vLLM's defaults for --max-num-batched-tokens on small and on large GPUs.
BATCH_TOKENS = (2048, 8192)
ADAPTER_SLOTS = (8, 16, 32)
# What a further slot takes from the KV cache. Assumed, as in EngineSpec.
ADAPTER_BYTES = 100_000_000
# A second ratio is tried this far from one that won.
PREFILL_SHARE_STEP = 0.15
# Of the planned rate, for the curve of cost against load.
CURVE_LOADS = (0.25, 0.5, 2.0)
# The CPU tier that is tried, in GPU caches. For an H100 that is about 200 GB, and machines with
# eight of them usually have 2 TB.
HOST_CACHE_MULTIPLE = 4
# A tier that takes less than this share off the prefill is not simulated.
LEAST_PREFILL_SAVED = 0.02
# A policy can pass the ceiling a little, by letting some requests miss.
MOST_SHARE_OF_CEILING = 1.1

_base: Experiment


def _start_worker(base: Experiment) -> None:
    global _base
    _base = base
    logging.disable(logging.WARNING)


def _size(design: Design, rate: float, guess: int | None, most: int | None) -> Sized:
    return size(Trials(_base, design, rate), guess, most)


def _run_to_the_end(design: Design, rate: float, servers: int) -> Outcome:
    return Trials(_base, design, rate).run(servers, to_the_end=True)


def _attempt(resource: Resource | None, design: Design, rate: float, servers: int) -> Outcome:
    trials = Trials(*relaxed(resource, _base, design), rate)
    if rate > MOST_SHARE_OF_CEILING * trials.ceiling(servers):
        return Outcome(servers, servers, requests=0, passed=False, point=None)
    outcome = trials.run(servers)
    return trials.confirm(outcome) if outcome.requests_to_confirm else outcome


@dataclass(frozen=True)
class Question:
    base: Experiment
    rate: float
    # One for each engine, with the settings to start from.
    designs: Sequence[Design]
    # Config texts by name.
    rivals: Mapping[str, str] = field(default_factory=dict)
    # For each role.
    spares: int = 0
    choose_batch: bool = True
    choose_slots: bool = True
    # None leaves it to the search.
    split: bool | None = None
    curve: bool = False
    try_host_cache: bool = False
    find_limit: bool = False

    @property
    def steps(self) -> int:
        return len(self.designs) * len(_Search.STAGES) + 2

    def spares_of(self, design: Design) -> int:
        return self.spares * design.least_servers

    def cost(self, sized: Sized) -> float:
        """For an hour, or in servers if there are no prices."""
        if not sized.passed:
            return math.inf
        return (sized.passed.servers + self.spares_of(sized.design)) * (sized.design.price or 1)

    def with_host_cache(self, best: Sized) -> Design | None:
        """The best design with a CPU tier, if it has none and could do with fewer servers."""
        spec = best.design.server.spec
        if not self.try_host_cache or spec.host_cache_tokens or not best.failed:
            return None
        return best.design.with_spec(host_cache_tokens=HOST_CACHE_MULTIPLE * spec.cache_tokens)

    def most_to_beat(self, best: Sized | None, design: Design) -> int | None:
        """The largest fleet that is cheaper than the best by more than the search's resolution.

        A design with fewer slots need only match the best.
        """
        if not (best and best.passed):
            return None
        cost, spares = self.cost(best), self.spares_of(design)
        if _has_fewer_slots(design, best.design):
            return best.passed.servers
        if design.engine == best.design.engine:
            return next_cheaper(best.passed.servers) + self.spares_of(best.design) - spares
        return math.ceil(cost / (design.price or 1) - 1e-9) - 1 - spares


@dataclass
class Answer:
    best: Sized | None = None
    # Every design that was simulated, the best included.
    tried: list[Sized] = field(default_factory=list)
    # By engine: why no fleet of it can do, or none can cost less.
    ruled_out: dict[str, str] = field(default_factory=dict)
    rivals: list[Sized] = field(default_factory=list)
    curve: list[Sized] = field(default_factory=list)
    # The best design with a CPU tier. It has `passed` only if that saves servers.
    with_host_cache: Sized | None = None
    # Of the best design, or of the first if none passed. None if it was not looked for.
    limit: Limit | None = None

    def add_limit(self, question: Question, pool: Executor, attempt: Attempt) -> None:
        """A fleet of the least size has no server to save, and may be far from any limit."""
        sized = self.best or next(iter(self.tried), None)
        if question.find_limit and sized and sized.failed:
            self.limit = find_limit(pool, attempt, question.base, sized)


def answer(question: Question, jobs: int | None, on_step: Callable[[], None]) -> Answer:
    with worker_pool(_start_worker, question.base, jobs) as pool:
        return _Search(question, pool).run(on_step)


class _Search:
    def __init__(self, question: Question, pool: ProcessPoolExecutor) -> None:
        self.question, self.pool, self.answer = question, pool, Answer()

    def run(self, on_step: Callable[[], None]) -> Answer:
        question, hopeful = self.question, []
        for design in question.designs:
            bounds = self._trials(design).bounds
            if obstacle := bounds.obstacle():
                self.answer.ruled_out[design.engine] = obstacle
            else:
                hopeful.append((bounds.fewest_servers(question.rate), design))
        for fewest, design in sorted(hopeful, key=lambda each: each[0] * (each[1].price or 1)):
            if (
                most := question.most_to_beat(self.answer.best, design)
            ) is not None and most < fewest:
                reason = f"it needs at least {fewest} servers, which would cost no less"
                self.answer.ruled_out[design.engine] = reason
                continue
            # Too few slots would put the answer far from the bounds, and many runs away.
            design = self._slot_choices(design)[0]
            for stage in self.STAGES:
                design = self._challenge(list(stage(self, design))) or design
                on_step()
        if best := self.answer.best:
            self._put_in_context(best)
        on_step()
        self.answer.add_limit(question, self.pool, _attempt)
        on_step()
        return self.answer

    def _first(self, design: Design) -> Iterator[Design]:
        yield self._split(design) if self.question.split else design

    def _fewer_slots(self, design: Design) -> Iterator[Design]:
        design = self._split(design) if self.question.split and not design.prefill_share else design
        yield from self._slot_choices(design)[1:]

    def _slot_choices(self, design: Design) -> list[Design]:
        """From the most slots down to the engine's own."""
        (own,) = (
            each.server.spec for each in self.question.designs if each.engine == design.engine
        )
        adapters = len({item.adapter for item in self._trials(design).bounds.sample.items} - {""})
        tried = ADAPTER_SLOTS if self.question.choose_slots else ()
        counts = {min(slots, adapters, own.host_adapters or slots) for slots in tried}
        choices = []
        for slots in sorted({own.adapter_slots, *counts}, reverse=True):
            taken = (slots - own.adapter_slots) * ADAPTER_BYTES // own.kv_token_bytes
            if slots >= own.adapter_slots and taken < own.cache_tokens / 2:
                left = own.cache_tokens - taken
                choices.append(design.with_spec(adapter_slots=slots, cache_tokens=left))
        return choices

    def _other_batches(self, design: Design) -> Iterator[Design]:
        spec = design.server.spec
        for tokens in BATCH_TOKENS if self.question.choose_batch else ():
            if spec.max_sequences <= tokens != spec.batch_tokens:
                yield design.with_spec(batch_tokens=tokens)

    def _with_split(self, design: Design) -> Iterator[Design]:
        if self.question.split is None:
            yield self._split(design)

    def _other_ratios(self, design: Design) -> Iterator[Design]:
        if self.question.split and not design.prefill_share:
            design = self._split(design)
        for step in (-PREFILL_SHARE_STEP, PREFILL_SHARE_STEP) if design.prefill_share else ():
            if 0 < design.prefill_share + step < 1:
                yield replace(design, prefill_share=design.prefill_share + step)

    STAGES = (_first, _fewer_slots, _other_batches, _with_split, _other_ratios)

    def _split(self, design: Design) -> Design:
        """In the ratio of the work, as nearly as the fleet that will be simulated allows."""
        trials = self._trials(design)
        servers = max(trials.bounds.fewest_servers(self.question.rate), 2)
        modelled, share = trials.model_servers(servers), trials.bounds.load(servers).prefill_share
        prefill = replace(design, prefill_share=share).prefill_servers(modelled)
        return replace(design, prefill_share=prefill / modelled if modelled < servers else share)

    def _trials(self, design: Design) -> Trials:
        return Trials(self.question.base, design, self.question.rate)

    def _challenge(self, designs: Sequence[Design]) -> Design | None:
        """The one that became the best, if any did."""
        question, futures, winner = self.question, [], None
        for design in designs:
            most = question.most_to_beat(self.answer.best, design)
            if most is None or self._could_do(design, most):
                futures.append(self.pool.submit(_size, design, question.rate, None, most))
        for future in futures:
            self.answer.tried.append(sized := future.result())
            best = self.answer.best
            cost, least = question.cost(sized), question.cost(best) if best else math.inf
            wins_tie = best and cost == least and _has_fewer_slots(sized.design, best.design)
            if cost < least or wins_tie:
                self.answer.best, winner = sized, sized.design
        return winner

    def _could_do(self, design: Design, servers: int) -> bool:
        if servers < design.least_servers:
            return False
        return self._trials(design).ceiling(servers) >= self.question.rate

    def _put_in_context(self, best: Sized) -> None:
        assert best.passed
        question, pool, servers = self.question, self.pool, best.passed.servers
        whole = replace(best.design, prefill_share=0.0)
        rivals = [
            pool.submit(_size, rival, question.rate, self._rival_guess(rival, best), None)
            for name, text in question.rivals.items()
            for rival in [replace(whole, policy=name, config_text=text)]
        ]
        curve = [
            pool.submit(_size, best.design, question.rate * load, math.ceil(servers * load), None)
            for load in (CURVE_LOADS if question.curve else ())
        ]
        if best.failed and not best.failed.point:
            cheaper = pool.submit(_run_to_the_end, best.design, best.rate, best.failed.servers)
            self.answer.best = replace(best, failed=cheaper.result())
        if tiered := question.with_host_cache(best):
            self.answer.with_host_cache = self._size_with_host_cache(tiered, best.design, servers)
        self.answer.rivals = [future.result() for future in rivals]
        self.answer.curve = [future.result() for future in curve]

    def _size_with_host_cache(self, tiered: Design, plain: Design, servers: int) -> Sized:
        most, rate = next_cheaper(servers), self.question.rate
        after, before = (self._trials(d).bounds.load(most).prefill_seconds for d in (tiered, plain))
        if after > (1 - LEAST_PREFILL_SAVED) * before:
            return Sized(tiered, rate, None, None)
        return self.pool.submit(_size, tiered, rate, None, most).result()

    def _rival_guess(self, rival: Design, best: Sized) -> int:
        """Where it would have the same share of its ceiling as the plan has."""
        assert best.passed
        ceiling = self._trials(best.design).bounds.ceiling(best.passed.servers)
        return self._trials(rival).bounds.fewest_servers(ceiling)


def _has_fewer_slots(design: Design, best: Design) -> bool:
    fewer = design.server.spec.adapter_slots < best.server.spec.adapter_slots
    return fewer and design.engine == best.engine
