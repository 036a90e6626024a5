"""How full an endpoint's KV memory is."""

from math import inf

# The share of KV memory that running answers are about to grow into. A guess.
HEADROOM_SHARE = 0.05


class KvState:
    """The last scrape, and what has been reserved since. Memory of unknown size is never full."""

    def __init__(self) -> None:
        # What it keeps cached in all its tiers, if that is known to be more than `capacity_tokens`.
        self.tiered_tokens = 0
        self.scraped(0, None)

    def scraped(self, capacity_tokens: int, usage: float | None) -> None:
        """Reservations end here, since the engine now counts those requests itself."""
        # 0 if unknown.
        self.capacity_tokens = capacity_tokens
        # By running requests. Cached blocks that the engine may evict count as free.
        self.used_tokens = capacity_tokens * (usage or 0.0)
        # Negative when more has been released than reserved.
        self.reserved_tokens = 0.0
        # What a new prompt could take at once. It is stored, as every pick reads it of each server.
        self.free_tokens = inf
        if capacity_tokens and usage is not None:
            self.free_tokens = (1 - HEADROOM_SHARE - usage) * capacity_tokens

    def reserve(self, tokens: float) -> None:
        """For prompts that are sent or queued. A negative count releases them."""
        self.reserved_tokens += tokens
        self.free_tokens -= tokens
