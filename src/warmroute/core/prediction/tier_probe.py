"""What one session's turn shows about the tiers of its server."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from warmroute.core.api.records import Endpoint, Leg
from warmroute.core.prediction.load import ServerLoad
from warmroute.core.prediction.sessions.cache import Session
from warmroute.core.prediction.sessions.tiers import HIT_TIME_SHARE, MISS_TIME_SHARE

# Counts and times are rough, so this share of a session's tokens tells nothing.
NOISE_SHARE = 0.15


def restore_seconds(session: Session, servers: Sequence[ServerLoad]) -> dict[Endpoint, float]:
    """For its server, if that keeps some of its tokens, but no longer on the GPU."""
    context = session.context
    home = next((each for each in servers if context and each.sessions is context.cache), None)
    if context is None or home is None or home.tier_depth == 1:
        return {}
    end = home.sessions.tokens_ahead(context) + context.tokens
    tokens, group = min(max(end - home.gpu_tokens, 0.0), context.tokens), home.group
    return {home.endpoint: group.sessions.tiers.restore_time(group.timing.speeds, tokens)}


@dataclass(slots=True)
class Probe:
    """A turn whose session has lost tokens from the GPU. It finds them if a tier has them."""

    server: ServerLoad
    # Of the session's own tokens: what lay ahead of them in the cache, and how many there were.
    ahead: float
    own: float
    shared: int
    prompt: int
    # Whether it may have had to wait for memory.
    is_crowded: bool
    # If its first token was seen: the most and the least time that the engine spent on it. They
    # differ if it may have begun only when another answer ended and so freed memory.
    seconds: float | None = None
    least_seconds: float = 0.0

    @staticmethod
    def of(server: ServerLoad, session: Session, prompt: int) -> "Probe | None":
        """Before the server's cache counts the turn."""
        context, cache = session.context, server.sessions
        # Without its answer, which a tier may not take and a client may not send back.
        own = max(min(session.prompt_tokens, prompt) - session.shared_tokens, 0)
        if context is None or context.cache is not cache or not server.endpoint.kv.capacity_tokens:
            return None
        is_small = own < NOISE_SHARE * server.group.sessions.prompts.mean
        if is_small or (server.tier_depth == 1 and context.tokens >= own):
            return None
        ahead = cache.tokens_ahead(context)
        if ahead == inf or ahead + (1 - 2 * NOISE_SHARE) * own <= server.gpu_tokens:
            return None
        is_crowded = prompt > server.endpoint.kv.free_tokens
        return Probe(server, ahead, own, session.shared_tokens, prompt, is_crowded)

    def judge(self, leg: Leg) -> None:
        """Once it has been answered."""
        group, gpu_tokens = self.server.group, self.server.gpu_tokens
        tiers, speeds = group.sessions.tiers, group.timing.speeds
        on_gpu = min(max(gpu_tokens - self.ahead, 0.0), self.own)
        at_stake, history = self.own - on_gpu, self.shared + self.own
        growth = tiers.compute_time(speeds, history, max(self.prompt - history, 0))
        found = self._found(leg, on_gpu, growth)
        if found is None:
            tiers.learned_nothing((self.ahead + self.own) / gpu_tokens)
            return
        # A system prompt stays on the GPU, and may be longer than the session is known to share.
        beyond_shared = (group.sessions.shared_tokens + group.sessions.prompts.mean) / 2
        is_hit = found > on_gpu + NOISE_SHARE * self.own and self.shared + found > beyond_shared
        # Turns that overlap share their tokens but are each counted, so depths seem greater.
        if is_hit and not group.sessions.keeps_timetable:
            tiers.hit((self.ahead + found) / gpu_tokens)
        if found < (1 - NOISE_SHARE) * self.own:
            tiers.missed((self.ahead + found) / gpu_tokens)
        elif self.seconds == self.least_seconds:
            tiers.restore_seconds.add(max(self.seconds - growth, 1e-6) / at_stake)

    def _found(self, leg: Leg, on_gpu: float, growth_seconds: float) -> float | None:
        """How many of its own tokens it found, by the reply's count or else by its timing."""
        usage, group = leg.usage, self.server.group
        if usage.cached_tokens is not None and usage.prompt_tokens:
            cached = usage.cached_tokens / usage.prompt_tokens * self.prompt
            return min(max(cached - self.shared, 0.0), self.own)
        speeds, seconds = group.timing.speeds, self.seconds
        cold = group.sessions.tiers.compute_time(speeds, self.shared + on_gpu, self.own - on_gpu)
        if seconds is None:  # A whole reply has taken at least its steps besides.
            seconds = (leg.finished_at or 0.0) - leg.sent_at - leg.output_tokens * speeds.step
        if cold and seconds - growth_seconds < HIT_TIME_SHARE * cold:
            return self.own
        return on_gpu if 0 < MISS_TIME_SHARE * cold < self.least_seconds - growth_seconds else None
