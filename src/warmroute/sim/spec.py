"""The constants of a simulated server. The defaults model an 8B model in bf16 on one H100."""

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

    def prefill_seconds(self, start: int, count: int) -> float:
        position = start + count / 2
        each = self.prefill_token_seconds + self.prefill_position_seconds * position
        return self.prefill_chunk_seconds + count * each
