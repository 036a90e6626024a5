"""What happened to one request, and the figures drawn from many."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class Record:
    arrived_at: float
    prompt_tokens: int
    output_tokens: int
    adapter: str = ""
    endpoint: str = ""
    first_token_at: float | None = None
    # None if it failed.
    finished_at: float | None = None
    cached_tokens: int = 0
    # Another server did its prefill.
    split: bool = False
    # Why the router turned it away.
    refusal: str = ""

    @property
    def ttft(self) -> float | None:
        return None if self.first_token_at is None else self.first_token_at - self.arrived_at

    @property
    def tpot(self) -> float | None:
        if self.first_token_at is None or self.finished_at is None or self.output_tokens < 2:
            return None
        return (self.finished_at - self.first_token_at) / (self.output_tokens - 1)

    def meets(self, ttft_target: float, tpot_target: float) -> bool:
        if self.finished_at is None or (ttft := self.ttft) is None:
            return False
        return ttft <= ttft_target and (self.tpot or 0.0) <= tpot_target


def percentile(ordered: Sequence[float], percent: float) -> float:
    """With linear interpolation. `ordered` is sorted and not empty."""
    index, part = divmod((len(ordered) - 1) * percent / 100, 1)
    low = ordered[int(index)]
    return low + part * (ordered[int(index) + 1] - low) if part else low


def spread(values: Sequence[float | None]) -> dict[str, float | None]:
    ordered = sorted(value for value in values if value is not None)
    return {f"p{p}": percentile(ordered, p) if ordered else None for p in (50, 90, 99)}
