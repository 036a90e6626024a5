"""What arithmetic alone says about a workload on an engine. All of it is optimistic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median
from typing import NamedTuple

from warmroute.report.capacity import ATTAINMENT
from warmroute.sim.planner.sample import SAMPLE_REQUESTS, Sample
from warmroute.sim.spec import EngineSpec
from warmroute.workload.catalog import Workload


class Load(NamedTuple):
    """What a mean request takes of one server, when that server is full."""

    prefill_seconds: float
    decode_seconds: float
    # Requests a second, within the TPOT target, the KV cache and the limit on sequences.
    rate: float
    # Of a typical request in flight, as `steadiness` counts it.
    stay_seconds: float

    @property
    def prefill_share(self) -> float:
        """Of a split fleet's servers. Those that prefill lose no time to decode steps."""
        return self.prefill_seconds * self.rate


@dataclass(frozen=True)
class Bounds:
    workload: Workload
    spec: EngineSpec
    seed: int
    # The policy sends a prompt where its prefix is. If not, requests go to the servers in turn.
    follows_prefixes: bool = True

    @cached_property
    def sample(self) -> Sample:
        return Sample(self.workload, self.seed)

    def load(self, servers: int) -> Load:
        """More servers hold more prefixes, which leaves less to prefill."""
        if servers not in self._loads:
            self._loads[servers] = self._load(self._with_hits(servers))
        return self._loads[servers]

    def ceiling(self, servers: int) -> float:
        """Requests a second, with perfect balance and no limit on adapters."""
        return servers * self.load(servers).rate

    def fewest_servers(self, rate: float) -> int:
        servers = max(math.ceil(rate / self.load(SAMPLE_REQUESTS).rate), 1)
        while self.ceiling(servers) < rate:
            servers += 1 + servers // 32
        return servers

    def obstacle(self) -> str:
        """Why too many requests miss even on an idle server with a warm cache; "" if few do."""
        spec, workload = self.spec, self.workload
        requests = self._with_hits(SAMPLE_REQUESTS)
        too_big = [prompt + output >= spec.cache_tokens for _, prompt, output in requests]
        ttfts = [self._idle_ttft(cached, prompt) for cached, prompt, _ in requests]
        tpots = [self._idle_tpot(prompt) * (output > 1) for _, prompt, output in requests]
        late = [ttft > workload.ttft_target for ttft in ttfts]
        slow = [tpot > workload.tpot_target for tpot in tpots]
        if fmean(map(any, zip(too_big, late, slow, strict=True))) <= 1 - ATTAINMENT:
            return ""
        reasons = (
            (too_big, f"do not fit in a KV cache of {spec.cache_tokens:,} tokens"),
            (late, f"miss the TTFT target (the median is {median(ttfts) * 1000:,.0f} ms)"),
            (slow, f"miss the TPOT target (the median is {median(tpots) * 1000:,.1f} ms)"),
        )
        found = [f"{fmean(missed):.0%} of requests {why}" for missed, why in reasons if any(missed)]
        return f"even on an idle server, {' and '.join(found)}"

    @cached_property
    def _loads(self) -> dict[int, Load]:
        return {}

    def _with_hits(self, servers: int) -> list[tuple[int, int, int]]:
        caches, spec = 1 if self.follows_prefixes else servers, self.spec
        return self.sample.with_hits(
            caches, spec.kept_tokens * servers // caches, spec.block_tokens
        )

    def _load(self, requests: Sequence[tuple[int, int, int]]) -> Load:
        spec = self.spec
        prefill = decode = steps = squares = token_steps = 0.0
        for cached, prompt, output in requests:
            count = (output - 1) / spec.tokens_per_step
            prefill += spec.prefill_seconds(cached, prompt - cached)
            each = spec.sequence_seconds + spec.decode_context_seconds * (prompt + output / 2)
            decode += count * each
            steps += count
            squares += count**2
            token_steps += count * (prompt - cached + output / 2)
        work = prefill + decode
        # By Little's law, the requests in flight grow with the length of a step. So each limit
        # on them is a longest step, and leaves this much time for the steps' fixed part.
        fixed = spec.step_seconds + min((seconds for _, seconds in spec.bend), default=0.0)
        longest_step = self.workload.tpot_target * spec.tokens_per_step
        overhead = max(
            work * fixed / max(longest_step - fixed, fixed / 100),
            fixed * token_steps / spec.cache_tokens,
            fixed * steps / spec.max_sequences,
        )
        step = fixed * (work + overhead) / overhead
        total = len(requests)
        stay = prefill / total + step * squares / max(steps, 1)
        return Load(prefill / total, decode / total, total / (work + overhead), stay)

    def _idle_ttft(self, cached: int, prompt: int) -> float:
        spec, new = self.spec, prompt - cached
        fixed = spec.step_seconds + spec.bend_seconds(min(new, spec.batch_tokens))
        return spec.latency_seconds + fixed + spec.prefill_seconds(cached, new)

    def _idle_tpot(self, prompt: int) -> float:
        spec = self.spec
        step = spec.step_seconds + spec.bend_seconds(1) + spec.sequence_seconds
        return (step + spec.decode_context_seconds * prompt) / spec.tokens_per_step
