"""What happened to one request, and the figures drawn from many."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import quantiles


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
    # In a closed loop: when it ended, answered or not. None if the run ended first.
    ended_at: float | None = None

    @property
    def has_failed(self) -> bool:
        return self.ended_at is not None and self.finished_at is None

    def waited(self, now: float) -> float:
        """For its first token, or until it failed, or so far."""
        return (self.first_token_at or self.ended_at or now) - self.arrived_at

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


def spread(values: Sequence[float | None]) -> dict[str, float | None]:
    known = [value for value in values if value is not None]
    # `quantiles` needs two values.
    cuts = quantiles(known, n=100, method="inclusive") if len(known) > 1 else known * 99
    return {f"p{p}": cuts[p - 1] if cuts else None for p in (50, 90, 99)}
