"""A team: what the clients that hold one of its keys may do."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Team:
    name: str
    priority: int = 0
    # The names that its clients may ask for. None is every name.
    models: frozenset[str] | None = None
    # Latency targets in seconds; 0 leaves the router's own.
    ttft_target: float = 0.0
    tpot_target: float = 0.0
    # For all workers and replicas together; 0 for no limit.
    tokens_per_minute: int = 0
    max_open_requests: int = 0
