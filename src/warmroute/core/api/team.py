"""A team: what the clients that hold one of its keys may do."""

from dataclasses import dataclass, field
from urllib.parse import quote

# As the hosted APIs price them.
DEFAULT_CACHED_TOKEN_WEIGHT = 0.1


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
    # The digest of the key by which it was looked up.
    key_digest: bytes = field(default=b"", repr=False, compare=False, kw_only=True)
    # Whether it shares the engines' prefix cache with other teams, or the models of which it does.
    shares_cache: bool | frozenset[str] = False
    # What keeps its prompts apart in the cache otherwise. No other team can work it out.
    cache_salt: str = field(default="", repr=False)
    # What a cached prompt token counts for against `tokens_per_minute`.
    cached_token_weight: float = field(default=DEFAULT_CACHED_TOKEN_WEIGHT, kw_only=True)

    def shares_cache_of(self, model: object) -> bool:
        shares = self.shares_cache
        return shares if isinstance(shares, bool) else type(model) is str and model in shares

    def scoped(self, session: str) -> str:
        """A session's id, as no other team can spell it: a team's name has no colon."""
        return f"{quote(self.name)}:{session}"
