"""How many running streams a prefill would push past their TPOT target.

A stream's budget is its target for each token. An ordinary step takes less, so the stream gains
on its budget, and a prefill makes it lose. It misses if it ends while it is behind. When it will
end is unknown, so the chance comes from the lengths of recent answers.
"""

from bisect import bisect
from itertools import islice

from warmroute.core.prediction.estimate import Estimate
from warmroute.core.prediction.load import PlacedRequest
from warmroute.core.prediction.traffic import COARSE_EVENT_TOKENS

# The chance that later prefills make a stream miss, if this one takes all the time that it has to
# spare before `max_tokens`. With 0, every stream is pushed to the brink at no cost. Searched.
SPENT_SLACK_CHANCE = 0.5
MOST_STREAMS_SAMPLED = 16


def expected_harm(estimate: Estimate, now: float) -> float:
    """In misses."""
    server, step, prefill = estimate.prefiller, estimate.step, estimate.prefill
    group = server.group
    speeds, event_tokens = group.timing.speeds, group.traffic.event_size.tokens
    # What each step is longer by while this prefill lasts.
    pause = prefill / estimate.batches if estimate.batches > 1 else prefill
    begins_at = now + speeds.latency + estimate.wait
    steps_first = speeds.latency / step + max(estimate.wait - server.pending_prefill, 0.0) / step
    stride = -(-len(server.placed) // MOST_STREAMS_SAMPLED)
    harm = 0.0
    for placed in islice(reversed(server.placed), 0, None, stride):
        leg = placed.leg
        gain = (leg.cycle.request.tpot_target or group.implied_tpot) - step
        if gain <= 0 or not placed.decodes or leg.cycle.request.is_background:
            continue
        # By the time that this prefill begins: the tokens made, and the time lost to others.
        if leg.first_token_at is None and leg.cycle.prefill and placed.tells:
            continue  # Its prompt is still elsewhere, and its tokens are not being timed yet.
        if leg.first_token_at is None or leg.remote or event_tokens > COARSE_EVENT_TOKENS:
            lost = server.prefill_seconds - placed.stalled_before
            made = max(1.0, (begins_at - placed.first_token_at - lost) / step)
        else:
            made = leg.progress.events * event_tokens + steps_first
            lost = begins_at - leg.first_token_at - made * step
        # It misses because of this prefill if its length is between these two.
        longest = (lost + prefill) / gain
        if longest <= made:
            continue
        ahead = made * gain - lost
        if ahead >= 0:
            if pause <= gain:
                continue
            shortest = made + ahead / (pause - gain)
        else:
            shortest = lost / gain
            if pause < gain:
                longest = min(longest, made - ahead / (gain - pause))
        if shortest < longest:
            harm += _miss_chance(placed, made, shortest, longest)
    return harm * stride


def _miss_chance(placed: PlacedRequest, made: float, shortest: float, longest: float) -> float:
    lengths, limit = placed.lengths.ordered, placed.leg.cycle.request.max_output_tokens
    ended = bisect(lengths, made)
    left, below = len(lengths) - ended + 1, bisect(lengths, shortest, ended)
    by_ending = (bisect(lengths, longest, below) - below) / left
    if not limit:
        return by_ending
    if limit <= shortest:
        return 0.0
    at_limit = placed.server.group.traffic.share_at_limit
    if limit <= longest:
        return 1 - (1 - at_limit) * (below - ended) / left
    # One that runs to its limit outlasts this prefill, but has less time left for later ones.
    by_later_ones = SPENT_SLACK_CHANCE * (longest - shortest) / (limit - shortest)
    return at_limit * by_later_ones + (1 - at_limit) * by_ending
