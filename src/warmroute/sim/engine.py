"""One simulated vLLM server: continuous batching, chunked prefill, prefix cache, LoRA slots.

It has no clock. The caller calls `complete` when `ends_at` comes. Steps in which nothing but
decoding happens are taken as one run, in closed form, so cost follows requests and not tokens.
All decoding sequences gain the same tokens in a step, so one count, the gain, follows them all.
"""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from random import Random
from typing import Generic, TypeVar

from warmroute.core import Metrics
from warmroute.sim.adapter_memory import AdapterMemory
from warmroute.sim.host_cache import HostCache
from warmroute.sim.kv_cache import KvCache
from warmroute.sim.spec import EngineSpec

T = TypeVar("T")


class Job(Generic[T]):
    """A request inside an engine. `blocks` names its whole prompt blocks; "" is no adapter."""

    def __init__(
        self, owner: T, adapter: str, blocks: Sequence[int], prompt_tokens: int, output_tokens: int
    ) -> None:
        self.owner = owner
        self.adapter = adapter
        self.blocks = blocks
        # The blocks that its answer completes, if the cache is to keep them.
        self.answer_blocks: Sequence[int] = ()
        self.prompt_tokens = prompt_tokens
        self.output_tokens = output_tokens
        self.cached_tokens = self.computed = self.made = self.order = 0
        # Its prompt's KV has come from another server.
        self.prefilled = False
        # While decoding: the engine's gain at which it would have had no tokens.
        self.origin: int | None = None
        self.engine: Engine[T]

    @property
    def tokens(self) -> int:
        """Tokens made, as of the engine's last `sync`."""
        return self.made if self.origin is None else self.engine.gain_seen - self.origin


class Engine(Generic[T]):
    def __init__(self, spec: EngineSpec, rng: Random) -> None:
        self.spec = spec
        self.cache = KvCache(spec.cache_tokens, spec.block_tokens)
        self.host_cache = HostCache(spec) if spec.host_cache_tokens else None
        self.ends_at = math.inf
        self.gain_seen = self.waiting = 0
        self.preemptions = self.prompt_tokens = self.cached_tokens = self.gpu_cached_tokens = 0
        self.running: dict[Job[T], None] = {}
        self._rng = rng
        self._arrivals = 0
        # A queue for each adapter, so that those without a slot are passed over at no cost.
        self._queues: dict[str, deque[Job[T]]] = {}
        self._prefilling: list[Job[T]] = []
        # Jobs that hold their memory and wait for the CPU tier, with when each will be ready.
        self._restoring: dict[Job[T], float] = {}
        self._finishes: list[tuple[int, int, Job[T]]] = []
        self._aborted: list[Job[T]] = []
        self._active: dict[str, int] = {}
        self.adapters = AdapterMemory(spec)
        self._registrations: list[tuple[str, Callable[[float], None]]] = []
        self._decoding = self._context = self._steps = self._gain = self._generated = 0
        # For each decoding sequence: the most tokens that a step gives it, and how many it checks.
        self._stride, self._width = math.ceil(spec.tokens_per_step), 1 + spec.draft_tokens
        self._sequence_seconds = spec.sequence_seconds
        self._bend_seconds = lru_cache(maxsize=spec.max_sequences)(spec.bend_seconds)
        # The run under way: `_count` steps, each `_growth` longer than the one before.
        self._chunks: list[tuple[Job[T], int]] = []
        self._started_at = self._first = self._growth = self._stall = 0.0
        self._count = 0
        # How many waited as this run began, and the gauges as the one before ended.
        self._left_waiting = 0
        self._last_gauges = self._gauges(0)

    @property
    def adapter_loads(self) -> int:
        return self.adapters.loads

    def clear_caches(self) -> None:
        """As a restart does."""
        self.cache.clear_unused()
        if self.host_cache:
            self.host_cache.clear()

    def can_hold(self, job: Job[T]) -> bool:
        return job.prompt_tokens + job.output_tokens + self._stride <= self.spec.cache_tokens

    def uncached_tokens(self, job: Job[T]) -> int:
        return job.prompt_tokens - self.cache.leading(job.blocks) * self.spec.block_tokens

    def submit(self, job: Job[T], now: float) -> None:
        self._arrivals = job.order = self._arrivals + 1
        job.engine = self
        self._queues.setdefault(job.adapter, deque()).append(job)
        self.waiting += 1
        self._plan_again(now)

    def register_adapter(self, name: str, now: float, on_start: Callable[[float], None]) -> None:
        """A load at run time, between two steps. `on_start` is told how long it will take."""
        self._registrations.append((name, on_start))
        self._plan_again(now)

    def abort(self, job: Job[T], now: float) -> None:
        if job in self.running:
            self._aborted.append(job)
            self._end_run_after_this_step(now)
        elif job in self._queues.get(job.adapter, ()):
            self._dequeue(job)

    def complete(self) -> tuple[list[Job[T]], list[Job[T]]]:
        """End the run due at `ends_at`. Gives the jobs that made a first token, and a last."""
        self._steps += self._count
        gain = int(self._steps * self.spec.tokens_per_step)
        grown = (gain - self._gain) * self._decoding
        self.gain_seen = self._gain = gain
        if grown:
            self._context += grown
            self._generated += grown
            self.cache.grow(grown)
        first, last = [], []
        for job, tokens in self._chunks:
            job.computed += tokens
            if job.computed == job.prompt_tokens + job.made:
                if not job.made:
                    first.append(job)
                self._start_decoding(job)
        if self._aborted:
            for job in self._aborted:
                if job in self.running:
                    self._remove(job)
            first = [job for job in first if job in self.running]
            self._aborted.clear()
        while self._next_finish() <= gain:
            last.append(heapq.heappop(self._finishes)[2])
            self._remove(last[-1], answered=True)
        if self.spec.late_gauges:
            self._last_gauges = self._gauges(min(self._left_waiting, self.waiting))
        self._plan(self.ends_at)
        return first, last

    def sync(self, now: float) -> None:
        """Bring each job's `tokens` up to date."""
        if self._count > 1:
            self.gain_seen = int((self._steps + self._steps_done(now)) * self.spec.tokens_per_step)

    @property
    def generated_tokens(self) -> int:
        """By all jobs ever, as of the last `sync`."""
        return self._generated + (self.gain_seen - self._gain) * self._decoding

    def next_step_at(self, now: float) -> float:
        return self._step_end(self._steps_done(now) + 1) if self._count else self.ends_at

    def metrics(self) -> Metrics:
        """As vLLM reports them: an adapter that is idle, or was never scheduled, is in no list."""
        spec, adapters = self.spec, frozenset(self._active)
        if not spec.late_gauges:
            gauges = self._gauges(self.waiting)
        elif self.gain_seen > self._gain:  # A step of this run has ended.
            gauges = self._gauges(self._left_waiting)
        else:
            gauges = self._last_gauges
        metrics = Metrics(
            *gauges,
            adapters,
            adapters,
            spec.adapter_slots,
            spec.block_tokens,
            spec.cache_tokens,
            "vllm",
            generated_tokens=self.generated_tokens,
        )
        if self.host_cache and spec.lists_host_cache:
            metrics.host_cache_tokens = spec.host_cache_tokens
            metrics.restored_tokens = self.host_cache.restored_tokens
            metrics.restore_seconds = self.host_cache.restore_seconds
        return metrics

    def _gauges(self, waiting: int) -> tuple[int, int, float]:
        restoring, usage = len(self._restoring), 1.0 - self.cache.room / self.spec.cache_tokens
        return waiting + restoring, len(self.running) - restoring, usage

    def _plan_again(self, now: float) -> None:
        if self._count:
            self._end_run_after_this_step(now)
        else:
            self._plan(now)

    def _plan(self, now: float) -> None:
        spec = self.spec
        self._stall = 0.0
        while self._registrations:
            name, on_start = self._registrations.pop(0)
            self._stall += self.adapters.register(name, self._active)
            on_start(self._stall / spec.speed)
        while self._restoring and self._next_restored_at() <= now:
            job = next(iter(self._restoring))
            del self._restoring[job]
            self._prefilling.append(job)
        preempted = False
        while self.cache.room < self._decoding * self._stride + len(self._prefilling):
            self._preempt(next(reversed(self.running)))
            preempted = True
        prefill, step_tokens = self._plan_prefill(now, admit=not preempted)
        self._left_waiting = self.waiting
        if self._chunks or self._stall:
            self._count = 1
        elif self._decoding:
            until_full = self.cache.room // (self._decoding * self._stride)
            until_finish = math.ceil(self._next_finish() / spec.tokens_per_step) - self._steps
            self._count = min(max(until_finish, 1), until_full)
        else:
            self._count, self.ends_at = 0, self._next_restored_at()
            return
        scale = 1.0 / spec.speed
        if spec.noise:  # Over a run, the steps' noise averages out.
            scale *= max(0.1, self._rng.gauss(1.0, spec.noise / math.sqrt(self._count)))
        decode = self._decoding * self._sequence_seconds
        decode += self._context * spec.decode_context_seconds
        seconds = spec.step_seconds + decode + prefill
        if spec.bend:
            seconds += self._bend_seconds(step_tokens)
        growth = self._decoding * spec.decode_context_seconds * spec.tokens_per_step
        if self._active:
            seconds *= 1 + spec.adapter_cost
            growth *= 1 + spec.adapter_cost
        self._first, self._growth = (seconds + self._stall) * scale, growth * scale
        self._started_at = now
        self.ends_at = self._step_end(self._count)
        if self._restoring and self._next_restored_at() < self.ends_at:
            self._end_run_after_this_step(self._next_restored_at())

    def _next_restored_at(self) -> float:
        return next(iter(self._restoring.values()), math.inf)

    def _plan_prefill(self, now: float, admit: bool) -> tuple[float, int]:
        """The seconds that it adds to the step, and all of the step's tokens."""
        self._chunks = []
        seconds, budget = 0.0, self.spec.batch_tokens - self._decoding * self._width
        while budget > 0:
            index = len(self._chunks)
            if index == len(self._prefilling):
                if admit and self.waiting and self._admit(now):
                    continue
                break
            job = self._prefilling[index]
            tokens = min(budget, job.prompt_tokens + job.made - job.computed)
            self._chunks.append((job, tokens))
            seconds += self.spec.prefill_seconds(job.computed, tokens)
            budget -= tokens
        return seconds, self.spec.batch_tokens - budget

    def _admit(self, now: float) -> bool:
        """Start the oldest waiting job whose adapter has a slot, if there is room for it."""
        spec, queues, job = self.spec, self._queues, None
        for name in ("", *self._active) if len(self._active) >= spec.adapter_slots else queues:
            if name in queues and (job is None or queues[name][0].order < job.order):
                job = queues[name][0]
        if job is None or len(self.running) >= spec.max_sequences:
            return False
        private = self._private(job)
        if not self.cache.fits(job.blocks, private + (len(self.running) + 1) * self._stride):
            return False
        self._dequeue(job)
        # The last token is always computed, to get the first of the output.
        most = (job.prompt_tokens + job.made - 1) // spec.block_tokens
        on_gpu = found = min(self.cache.leading(job.blocks), most)
        if self.host_cache and not job.prefilled:
            found = min(self.host_cache.match_end(job.blocks, on_gpu), most)
        job.computed = found * spec.block_tokens
        if not job.made:
            job.cached_tokens = job.computed
            self.prompt_tokens += job.prompt_tokens
            self.cached_tokens += job.computed
            self.gpu_cached_tokens += on_gpu * spec.block_tokens
            if job.prefilled:
                job.computed = job.prompt_tokens - 1
        self.cache.take(job.blocks, private)
        self.running[job] = None
        if self.host_cache and found > on_gpu:
            tokens = (found - on_gpu) * spec.block_tokens
            self._restoring[job] = self.host_cache.restore(tokens, now)
        else:
            self._prefilling.append(job)
        if job.adapter:
            self._use_adapter(job.adapter)
        return True

    def _use_adapter(self, name: str) -> None:
        self._active[name] = self._active.get(name, 0) + 1
        self._stall += self.adapters.use(name, self._active)

    def _start_decoding(self, job: Job[T]) -> None:
        self._prefilling.remove(job)
        if self.host_cache:
            self.host_cache.store(job.blocks)
        job.made += 1
        self._generated += 1
        job.origin = self._gain - job.made
        self.cache.grow(1)
        self._decoding += 1
        self._context += job.prompt_tokens + job.made
        heapq.heappush(self._finishes, (job.origin + job.output_tokens, job.order, job))

    def _remove(self, job: Job[T], answered: bool = False) -> None:
        del self.running[job]
        if job in self._restoring:
            del self._restoring[job]
        elif job.origin is None:
            self._prefilling.remove(job)
        else:
            job.made, job.origin = self._gain - job.origin, None
            self._decoding -= 1
            self._context -= job.prompt_tokens + job.made
        private, size = self._private(job), self.spec.block_tokens
        if job.made > job.output_tokens:  # Drafts were accepted beyond the answer's end.
            self._generated -= job.made - job.output_tokens
            job.made = job.output_tokens
        if answered and job.answer_blocks:
            # The last token was never fed back, so it has no KV.
            self.cache.keep(job.blocks, job.answer_blocks[: (self._private(job) - 1) // size])
        self.cache.release(job.blocks, private, job.computed // size)
        if self.host_cache:
            self.host_cache.store(job.blocks[: job.computed // size])
        if name := job.adapter:
            self._active[name] -= 1
            if not self._active[name]:
                del self._active[name]
                self.adapters.rest(name)

    def _preempt(self, job: Job[T]) -> None:
        """As vLLM does: the newest job gives up its memory and is computed again later."""
        self._remove(job)
        self._queues.setdefault(job.adapter, deque()).appendleft(job)
        self.waiting += 1
        self.preemptions += 1

    def _dequeue(self, job: Job[T]) -> None:
        queue = self._queues[job.adapter]
        queue.remove(job)
        self.waiting -= 1
        if not queue:
            del self._queues[job.adapter]

    def _private(self, job: Job[T]) -> int:
        return job.prompt_tokens - len(job.blocks) * self.spec.block_tokens + job.made

    def _next_finish(self) -> float:
        """Entries of jobs that have stopped decoding are dropped as they surface."""
        while self._finishes:
            gain, _, job = self._finishes[0]
            if job.origin is not None and job.origin + job.output_tokens == gain:
                return gain
            heapq.heappop(self._finishes)
        return math.inf

    def _step_end(self, steps: int) -> float:
        return self._started_at + steps * (self._first + self._growth * (steps - 1) / 2)

    def _steps_done(self, now: float) -> int:
        """The inverse of `_step_end`, within the run."""
        elapsed, linear = now - self._started_at, self._first - self._growth / 2
        if elapsed <= 0:
            return 0
        steps = 2 * elapsed / (linear + math.sqrt(linear * linear + 2 * self._growth * elapsed))
        whole = int(steps + 1e-6)
        return whole if whole < self._count else self._count - 1

    def _end_run_after_this_step(self, now: float) -> None:
        if self._count > 1:
            self._count = self._steps_done(now) + 1
            self.ends_at = max(self._step_end(self._count), now)
