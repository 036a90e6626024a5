"""The constants of a simulated server. The defaults model an 8B model in bf16 on one H100."""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class EngineSpec:
    # Reading 16 GB of weights.
    step_seconds: float = 6.5e-3
    # From the FLOP count: for each prefill token, and for each position before it.
    prefill_token_seconds: float = 26e-6
    prefill_position_seconds: float = 1e-9
    # For each prompt in a step. Calibration puts a request's fixed costs here.
    prefill_chunk_seconds: float = 0.0
    # For each decoding sequence, and for each token of its context (128 KiB at 3 TB/s).
    decode_seconds: float = 30e-6
    decode_context_seconds: float = 44e-9
    # About 54 GB.
    cache_tokens: int = 409_600
    block_tokens: int = 512
    batch_tokens: int = 8192
    max_sequences: int = 256
    # Both assumed.
    adapter_slots: int = 4
    adapter_load_seconds: float = 0.1
    # Divides every time above.
    speed: float = 1.0
    # Relative standard deviation of a step's time.
    noise: float = 0.0

    # What a step takes beyond the linear terms, as (tokens in the step, seconds), by rising tokens.
    # A dense model's small steps lie above the line, and those of a mixture of experts below it.
    bend: tuple[tuple[int, float], ...] = ()
    gpus: int = 1
    kv_token_bytes: int = 128 << 10
    # A step in which any adapter runs takes this much longer, as a share of its time. vLLM's pull
    # request 11267 measured about 0.5 for a 7B model on an A100.
    adapter_cost: float = 0.0
    # An answer's whole blocks stay in the prefix cache, like a prompt's.
    cache_answers: bool = False
    # Above 1 is speculative decoding: the mean number of tokens that a step gives a sequence.
    tokens_per_step: float = 1.0
    # vLLM's --stream-interval: after the first token, an event waits for this many.
    stream_interval: int = 1
    # Between the router and the engine's queue: the network, parsing, tokenizing.
    latency_seconds: float = 0.0
    # The load gauges change only when a step ends, and miss what arrived during it, as vLLM's do.
    late_gauges: bool = False
    # vLLM's --max-cpu-loras: the adapters that fit in host memory. 0 is all of them.
    host_adapters: int = 0
    # From disk into host memory, on top of `adapter_load_seconds`. Assumed: 100 MB at 500 MB/s.
    adapter_read_seconds: float = 0.2
    # The CPU tier, which holds copies of the GPU's blocks. 0 is none.
    host_cache_tokens: int = 0
    # From that tier to the GPU. llm-d measured this under agents' load, on two H100s.
    restore_bytes_per_second: float = 21e9
    # Whether the server's metrics show the tier.
    lists_host_cache: bool = True

    @property
    def kept_tokens(self) -> int:
        """The most that it can reuse. The CPU tier copies the GPU's blocks, so they do not add."""
        return max(self.cache_tokens, self.host_cache_tokens)

    @property
    def draft_tokens(self) -> int:
        """What each sequence puts forward in a step. Some are refused, so it exceeds the gain."""
        return math.ceil(self.tokens_per_step) if self.tokens_per_step > 1 else 0

    @property
    def sequence_seconds(self) -> float:
        """What a decoding sequence adds to a step. Drafts are checked as a prompt's tokens are."""
        return self.decode_seconds + self.draft_tokens * self.prefill_token_seconds

    @property
    def tokens_per_event(self) -> float:
        """The mean, after the first. An event holds whole steps."""
        return self.tokens_per_event_at(self.stream_interval)

    def tokens_per_event_at(self, asked_interval: int) -> float:
        """As in vLLM, a request can raise the server's stream interval, but not lower it."""
        interval = max(asked_interval, self.stream_interval)
        return math.ceil(interval / self.tokens_per_step) * self.tokens_per_step

    def prefill_seconds(self, start: int, count: int) -> float:
        position = start + count / 2
        each = self.prefill_token_seconds + self.prefill_position_seconds * position
        return self.prefill_chunk_seconds + count * each

    def full_rate(self, requests: Sequence[tuple[int, int, int]], tpot_target: float) -> float:
        """Requests a second, each of (cached, prompt, output) tokens, with every step on target.

        Such steps are large, so `bend` is left out.
        """
        seconds = 0.0
        for cached, prompt, output in requests:
            each_step = self.sequence_seconds + self.decode_context_seconds * (prompt + output / 2)
            steps = (output - 1) / self.tokens_per_step
            seconds += self.prefill_seconds(cached, prompt - cached) + steps * each_step
        useful = self.speed - self.step_seconds / (tpot_target * self.tokens_per_step)
        return max(useful, 0.0) * len(requests) / seconds

    def bend_seconds(self, step_tokens: int) -> float:
        """Linear between the points of `bend`, and level outside them."""
        if not (bend := self.bend):
            return 0.0
        after = bisect(bend, (step_tokens, math.inf))
        if after in (0, len(bend)):
            return bend[-1 if after else 0][1]
        (low, low_seconds), (high, high_seconds) = bend[after - 1], bend[after]
        return low_seconds + (high_seconds - low_seconds) * (step_tokens - low) / (high - low)
