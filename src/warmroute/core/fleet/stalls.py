"""Tells a server that has hung or stalled from one that is only slow.

A server is *quiet* when several of its requests have waited far longer than requests do on its
peers, and it has shown no work meanwhile. It then gets no new requests. If the silence lasts, and
its own counters do not move either, it is *hung*.

A server that works may still lose single requests. One is *forgotten* when it is overdue, and the
engine has all the while counted fewer requests than it was sent.

A stream's first token is no sign of work here: a stalled server may still give each request one.
"""

import math
from collections.abc import Sequence
from statistics import median

from warmroute.core.api.records import Endpoint, Leg
from warmroute.core.api.request import Request

# A request is overdue after this many times the longest recent wait, and never before the floor.
TIMES_USUAL_WAIT, MIN_OVERDUE_SECONDS = 3.0, 0.5
# Reading an adapter from disk stops the whole engine. A guess, on the long side.
ADAPTER_LOAD_SECONDS = 2.0
# Recent waits may all be of cached prompts. One that is not stops the engine's tokens for a step:
# up to 16,000 tokens of four bytes, at about 120 µs each for a 70B model.
COLD_SECONDS_PER_BYTE, MAX_STEP_BYTES = 30e-6, 64_000
# Requests sent this soon after a silence began may be in the very step that causes it.
SAME_STEP_SECONDS = 0.1
# One slow request says little about a server, unless it is very slow.
OVERDUE_TO_SUSPECT, LONE_OVERDUE_SECONDS = 3, 5.0
# From quiet to hung. It outlasts a pause of the router's own.
MIN_QUIET_SECONDS = 0.5
# A reply that is not streamed is silent however well it goes. Without counters to tell, the
# server gets this much longer.
UNVERIFIED_QUIET_SECONDS = 30.0
# The weight of one answer in the usual wait and size.
ANSWER_WEIGHT = 0.05
# A stream's opening may have this many events without being under way.
OPENING_EVENTS = 2


def learn_wait(leg: Leg, now: float) -> None:
    """From an answered leg. A wait rises at once and falls slowly, so it follows the longest."""
    health_state, first_at = leg.endpoint.health, leg.first_token_at
    if first_at is None:
        usual, wait = health_state.whole_wait, now - leg.sent_at
        health_state.whole_wait = max(wait, usual + (wait - usual) * ANSWER_WEIGHT)
    else:
        between_events = (now - first_at) / (leg.progress.events or 1)
        usual, wait = health_state.stream_wait, max(first_at - leg.sent_at, between_events)
        health_state.stream_wait = max(wait, usual + (wait - usual) * ANSWER_WEIGHT)
    size, mean = leg.cycle.request.size, health_state.mean_request_bytes
    health_state.mean_request_bytes = mean + (size - mean) * ANSWER_WEIGHT if mean else size


def listen(endpoint: Endpoint, now: float) -> None:
    """Note which of its streams have moved since the last call."""
    for leg in endpoint.legs:
        if (events := leg.progress.events) != leg.events_heard:
            if leg.events_heard or events > OPENING_EVENTS:
                endpoint.health.heard_at = now
            leg.events_heard, leg.heard_at = events, now
        elif leg.paused:
            leg.heard_at = now


def count_held(endpoint: Endpoint, now: float) -> None:
    """After a scrape. Requests in transit leave the engine short too, but not at every scrape."""
    health_state, metrics = endpoint.health, endpoint.metrics
    known = None not in (metrics.running, metrics.waiting, metrics.generated_tokens)
    held = (metrics.running or 0) + (metrics.waiting or 0)
    if known and held < endpoint.in_flight and held < len(_expected(endpoint)):
        health_state.short_since = min(health_state.short_since, now)
    else:
        health_state.short_since = math.inf


def silent_seconds(leg: Leg, now: float) -> float:
    """For how long neither the leg nor its server has shown any work."""
    return now - max(leg.heard_at, leg.endpoint.health.heard_at)


def overdue(endpoint: Endpoint, peers: Sequence[Endpoint], now: float) -> list[Leg]:
    legs = [leg for leg in endpoint.legs if leg.flight and not _waits_for_prefill(leg)]
    if not legs:
        return []
    began_at = now - max(silent_seconds(leg, now) for leg in legs)
    # If every peer with work is silent too, the cause lies in the traffic or in the router.
    if not any(not peer.legs or peer.health.heard_at >= began_at for peer in peers):
        return []
    in_step = [
        leg.cycle.request
        for leg in endpoint.legs
        if leg.sent_at <= began_at + SAME_STEP_SECONDS
        # A prompt that has only just been computed has held up the others too.
        if leg.first_token_at is None or leg.first_token_at > began_at + SAME_STEP_SECONDS
    ]
    stream_limit, whole_limit = _limits(endpoint, peers, in_step)
    return [
        leg
        for leg in legs
        if silent_seconds(leg, now) >= (stream_limit if streams(leg) else whole_limit)
    ]


def is_forgotten(leg: Leg, peers: Sequence[Endpoint], now: float, for_seconds: float) -> bool:
    """`for_seconds` is how long it must have been silent while its engine was short."""
    endpoint = leg.endpoint
    if endpoint.scraped_at is None or leg.paused or _waits_for_prefill(leg):
        return False
    # A long step stops the engine's counts too, so it must have shown work meanwhile.
    works = endpoint.health.heard_at > leg.heard_at + MIN_OVERDUE_SECONDS
    if not works or now - max(leg.heard_at, endpoint.health.short_since) < for_seconds:
        return False
    stream_limit, whole_limit = _limits(endpoint, peers, [leg.cycle.request])
    return now - leg.heard_at >= (stream_limit if streams(leg) else whole_limit)


def is_suspect(late: Sequence[Leg], now: float) -> bool:
    """`late` are a server's overdue legs."""
    return len(late) >= OVERDUE_TO_SUSPECT or any(
        leg.on_trial or silent_seconds(leg, now) >= LONE_OVERDUE_SECONDS for leg in late
    )


def is_hung(endpoint: Endpoint, late: Sequence[Leg], now: float) -> bool:
    """For a quiet server. Counters that move have ended its silence before this is asked."""
    health_state, metrics = endpoint.health, endpoint.metrics
    quiet_seconds = now - (now if health_state.quiet_since is None else health_state.quiet_since)
    if quiet_seconds < MIN_QUIET_SECONDS:
        return False
    has_counters = metrics.generated_tokens is not None and endpoint.scraped_at is not None
    if has_counters:
        began_at = now - max(silent_seconds(leg, now) for leg in late)
        return health_state.no_work_at >= began_at + MIN_OVERDUE_SECONDS
    would_show = any(streams(leg) or leg.on_trial for leg in late)
    return would_show or quiet_seconds >= UNVERIFIED_QUIET_SECONDS


def streams(leg: Leg) -> bool:
    return leg.cycle.request.stream and leg.stage == "decode"


def _limits(
    endpoint: Endpoint, peers: Sequence[Endpoint], in_step: Sequence[Request]
) -> tuple[float, float]:
    """The silence after which a stream is overdue, and a whole reply, given the step's prompts."""
    standings = [each.health for each in (endpoint, *peers)]
    usual_bytes = max(1.0, *(health_state.mean_request_bytes for health_state in standings))
    sizes = [request.size / usual_bytes for request in in_step]
    extra = ADAPTER_LOAD_SECONDS * any(request.adapter for request in in_step)
    if endpoint.metrics.running != 0:
        cold_bytes = sum(request.size for request in in_step)
        # A stream gets a token with each step. With none, nothing shows until the prompt is done.
        if any(leg.first_token_at is not None for leg in endpoint.legs):
            cold_bytes = min(cold_bytes, MAX_STEP_BYTES)
        extra += COLD_SECONDS_PER_BYTE * cold_bytes
        # It may be deep in a long prompt, whose cost grows with the square of its length.
        sizes = [max(size, size * size) for size in sizes]
    times = TIMES_USUAL_WAIT * max(1.0, sum(sizes))

    def limit(waits: list[float]) -> float:
        known = [wait for wait in waits if wait]
        return max(MIN_OVERDUE_SECONDS, times * median(known)) + extra if known else math.inf

    return limit([s.stream_wait for s in standings]), limit([s.whole_wait for s in standings])


def _expected(endpoint: Endpoint) -> list[Leg]:
    """The legs that its engine should be holding."""
    return [
        leg
        for leg in endpoint.legs
        if leg.flight and leg.cycle.request.runs_model
        if not (leg.paused or _waits_for_prefill(leg))
    ]


def _waits_for_prefill(leg: Leg) -> bool:
    """Its silence may be the prefill server's."""
    return leg.stage == "decode" and leg.cycle.prefill is not None and leg.first_token_at is None
