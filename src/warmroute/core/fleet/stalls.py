"""Tells a server that has hung from one that is only slow.

Silence alone says little. A long step or an adapter's load stops an engine's tokens, counters and
gauges just as a hang does, and a good answer may show nothing for minutes. So there are two steps:

- A server is *quiet* when several requests have waited far longer than usual, and it has shown no
  work meanwhile. It then gets no new requests, which loses nothing if the guess is wrong.
- It has *hung* only when nothing that it was asked to do can explain the silence.

A server that works may still lose single requests. They are *forgotten* when the engine counts
fewer requests than it must have.

A stream's first token is no sign of work here: a stalled server may still give each request one.
"""

import math
from collections.abc import Sequence
from statistics import median

from warmroute.core.api.long_prompt import media_in
from warmroute.core.api.records import Endpoint, Leg, Metrics

# A request is overdue after this many times the longest recent wait, and never before the floor.
TIMES_USUAL_WAIT, MIN_OVERDUE_SECONDS = 3.0, 0.5
# One slow request says little about a server, unless its counters stand still for this long.
# A policy may send nothing more to a server that holds one.
OVERDUE_TO_SUSPECT, LONE_OVERDUE_SECONDS = 3, 2.0
# On a server that works, a request may take this long to reach the engine, as for its tokenizing.
FORGOTTEN_SECONDS = 5.0
# From quiet to hung. It outlasts a pause of the router's own.
MIN_QUIET_SECONDS = 0.5
# Streams may pause by themselves, as for a tool call, but not this many at one moment.
STREAMS_STOPPED_TOGETHER = 5

# Recent waits may all be of cached prompts. One that is not takes about 120 µs for each token of
# four bytes on a 70B model. On slower hardware, a thousand bytes take as long as an output token.
COLD_SECONDS_PER_BYTE, BYTES_PER_OUTPUT_TOKEN = 30e-6, 1000
# Attention doubles that cost in a prompt of about 100,000 tokens.
DOUBLING_BYTES = 400_000
# Engines compute up to 16,000 tokens in a step.
MAX_STEP_BYTES = 64_000
# Reading an adapter from disk stops the whole engine, and a step may read one for each slot.
# Guesses, on the long side.
ADAPTER_LOAD_SECONDS, MAX_LOADS_IN_STEP = 2.0, 4
# vLLM waits this long for an image that is given by its URL.
MEDIA_FETCH_SECONDS = 5.0
# Those are estimates, so a server gets this many times as long before it has hung.
WORK_MARGIN = 1.5

# Requests sent this soon after a silence began may be in the very step that causes it.
SAME_STEP_SECONDS = 0.1
# How late the router may hear of work: the longest usual wait for a scrape, and a tick.
NEWS_LAG_SECONDS = 1.25
# An answer reaches the router within this time of leaving the engine's count.
COUNT_INTERVAL_SECONDS = 0.25
# The weight of one answer in the usual times.
ANSWER_WEIGHT = 0.05
# A shorter answer's time is mostly that of its prompt.
MIN_TIMED_TOKENS = 8
# A stream's opening may have this many events without being under way.
OPENING_EVENTS = 2


# What is learned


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
    if (tokens := leg.output_tokens) >= MIN_TIMED_TOKENS:
        usual, each = health_state.token_seconds, (now - (first_at or leg.sent_at)) / tokens
        health_state.token_seconds = usual + (each - usual) * ANSWER_WEIGHT if usual else each
        if first_at is not None:
            mean = health_state.stream_token_seconds or each
            jitter = health_state.token_jitter_seconds
            health_state.token_jitter_seconds += (abs(each - mean) - jitter) * ANSWER_WEIGHT
            health_state.stream_token_seconds = mean + (each - mean) * ANSWER_WEIGHT


def listen(endpoint: Endpoint, now: float) -> None:
    """Note which of its streams have moved since the last call."""
    for leg in endpoint.legs:
        if (events := leg.progress.events) != leg.events_heard:
            if leg.events_heard or events > OPENING_EVENTS:
                endpoint.health.heard_at = now
            leg.events_heard, leg.heard_at = events, now
        elif leg.paused:
            leg.heard_at = now


def note_count(endpoint: Endpoint, now: float) -> None:
    """After a scrape that showed work. Any other may have the gauges of a step long past."""
    counts = endpoint.health.counts
    if not counts or now - counts[-1][0] >= COUNT_INTERVAL_SECONDS:
        counts.append((now, _held(endpoint.metrics)))


# Quiet and hung servers


def silent_seconds(leg: Leg, now: float) -> float:
    """For how long neither the leg nor its server has shown any work."""
    return now - _last_work_at(leg)


def overdue(endpoint: Endpoint, peers: Sequence[Endpoint], now: float) -> list[Leg]:
    legs = [leg for leg in endpoint.legs if leg.flight and not _waits_for_prefill(leg)]
    if not _has_counters(endpoint):
        # One that was silent already while the server worked is just a long answer.
        legs = [leg for leg in legs if leg.heard_at >= endpoint.health.heard_at - NEWS_LAG_SECONDS]
    if not legs:
        return []
    began_at = _silence_began_at(legs, now)
    # If every peer with work is silent too, the cause lies in the traffic or in the router.
    if not any(not peer.legs or peer.health.heard_at >= began_at for peer in peers):
        return []
    stream_limit, whole_limit = _limits(endpoint, peers, _step_seconds(endpoint, began_at))
    return [
        leg
        for leg in legs
        if silent_seconds(leg, now) >= (stream_limit if _streams(leg) else whole_limit)
    ]


def is_suspect(endpoint: Endpoint, late: Sequence[Leg], now: float) -> bool:
    """`late` are its overdue legs."""
    if len(late) >= OVERDUE_TO_SUSPECT or any(leg.on_trial for leg in late):
        return True
    return _has_counters(endpoint) and now - _silence_began_at(late, now) >= LONE_OVERDUE_SECONDS


def is_hung(endpoint: Endpoint, peers: Sequence[Endpoint], late: Sequence[Leg], now: float) -> bool:
    """For a quiet server. Counters that move have ended its silence before this is asked."""
    health_state, began_at = endpoint.health, _silence_began_at(late, now)
    if health_state.quiet_since is None or now - health_state.quiet_since < MIN_QUIET_SECONDS:
        return False
    if _has_counters(endpoint):
        return not _explains(endpoint, max(began_at, health_state.work_at), health_state.no_work_at)
    stopped = sum(leg.events_heard > MIN_TIMED_TOKENS and leg.heard_at == began_at for leg in late)
    answering = 0.0 if stopped >= STREAMS_STOPPED_TOGETHER else _answer_seconds(endpoint, peers)
    # Nothing shows which of its prompts are computed, so all of them may be part of the wait.
    computing = WORK_MARGIN * _prompt_seconds(endpoint, _unfinished_prompts(endpoint, began_at))
    return now - began_at >= answering + computing and not _explains(endpoint, began_at, now)


def may_be_computing(endpoint: Endpoint, now: float) -> bool:
    """Whether its prompts or an adapter may be what keeps it from answering anything at all."""
    heard_at = max(rank.health.heard_at for rank in endpoint.server.endpoints)
    sent = [leg.heard_at for rank in endpoint.server.endpoints for leg in rank.legs]
    began_at = max(heard_at, min([endpoint.health.loading_since, *sent]))
    return began_at <= now and _explains(endpoint, began_at, now, at_least=0.0)


def _explains(
    endpoint: Endpoint, began_at: float, until: float, at_least: float = MIN_OVERDUE_SECONDS
) -> bool:
    """Whether a sound engine may show no work for that time."""
    step_ends_at = began_at + max(at_least, WORK_MARGIN * _step_seconds(endpoint, began_at))
    # A load that the router asked for takes as long as it takes. A later one is no excuse.
    return until < step_ends_at or endpoint.health.loading_since <= step_ends_at


def _silence_began_at(legs: Sequence[Leg], now: float) -> float:
    return min((_last_work_at(leg) for leg in legs), default=now)


def _last_work_at(leg: Leg) -> float:
    ranks = leg.endpoint.server.endpoints if leg.is_blind else (leg.endpoint,)
    return max(leg.heard_at, *(rank.health.heard_at for rank in ranks))


# Forgotten requests


def is_short(endpoint: Endpoint) -> bool:
    """Whether its engine has lately counted fewer requests than it has now. A cheap first test."""
    counts = endpoint.health.counts
    return len(counts) == counts.maxlen and counts[1][1] < endpoint.in_flight


def forgotten(endpoint: Endpoint, peers: Sequence[Endpoint], now: float) -> list[Leg]:
    """For a server that `is_short`.

    vLLM's gauges miss what arrived during the last step, so this takes three scrapes. The first
    shows that a step ended after the legs had arrived. So the second must count them, if they are
    still open at the third.
    """
    (stepped_at, _), (_, held), _ = endpoint.health.counts
    expected = _expected(endpoint, stepped_at, NEWS_LAG_SECONDS)
    if held >= len(expected) or not _has_counters(endpoint):
        return []
    lost = (leg for leg in expected if now - leg.heard_at >= FORGOTTEN_SECONDS)
    return [leg for leg in lost if _is_late_itself(leg, peers, now)]


def seems_forgotten(leg: Leg, peers: Sequence[Endpoint], now: float) -> bool:
    """From one scrape, for a client that did not wait for more. It is only counted."""
    endpoint = leg.endpoint
    if not _has_counters(endpoint):
        return False
    expected = _expected(endpoint, endpoint.health.heard_at, MIN_OVERDUE_SECONDS)
    is_short = _held(endpoint.metrics) < len(expected)
    return is_short and leg in expected and _is_late_itself(leg, peers, now)


def _is_late_itself(leg: Leg, peers: Sequence[Endpoint], now: float) -> bool:
    stream_limit, whole_limit = _limits(leg.endpoint, peers, _prompt_seconds(leg.endpoint, [leg]))
    return now - leg.heard_at >= (stream_limit if _streams(leg) else whole_limit)


def _expected(endpoint: Endpoint, at: float, on_the_way_seconds: float) -> list[Leg]:
    """The open legs that had reached its engine by then."""
    return [
        leg
        for leg in endpoint.legs
        if leg.flight and leg.cycle.request.runs_model
        if not (leg.paused or leg.is_blind or _waits_for_prefill(leg))
        if (leg.first_token_at or leg.heard_at + on_the_way_seconds) <= at
    ]


def _held(metrics: Metrics) -> float:
    known = metrics.running is not None and metrics.waiting is not None
    return (metrics.running or 0) + (metrics.waiting or 0) if known else math.inf


# How long a sound engine may take


def _limits(endpoint: Endpoint, peers: Sequence[Endpoint], extra: float) -> tuple[float, float]:
    """The silence after which a stream is overdue, and a whole reply."""
    standings = [each.health for each in (endpoint, *peers)]

    def limit(waits: list[float]) -> float:
        usual = median([wait for wait in waits if wait] or [math.inf])
        return max(MIN_OVERDUE_SECONDS, TIMES_USUAL_WAIT * usual + extra)

    return limit([s.stream_wait for s in standings]), limit([s.whole_wait for s in standings])


def _step_seconds(endpoint: Endpoint, began_at: float) -> float:
    """From then until its next token, if none of the prompts that it had then was cached."""
    unfinished = _unfinished_prompts(endpoint, began_at)
    legs = [leg for leg in unfinished if leg.sent_at <= began_at + SAME_STEP_SECONDS]
    if not (legs and _has_counters(endpoint)):
        return _prompt_seconds(endpoint, legs)
    # A stream under way gets a token with each step. With none, a whole prompt may come first.
    flows = any(_flows(leg, began_at) for leg in endpoint.legs)
    first_prompt_bytes = 0 if flows else max(leg.cycle.request.size for leg in legs)
    return _prompt_seconds(endpoint, legs, first_prompt_bytes + MAX_STEP_BYTES)


def _prompt_seconds(endpoint: Endpoint, legs: Sequence[Leg], most_bytes: float = math.inf) -> float:
    requests = [leg.cycle.request for leg in legs]
    sizes = [request.size for request in requests]
    per_byte = max(COLD_SECONDS_PER_BYTE, endpoint.health.token_seconds / BYTES_PER_OUTPUT_TOKEN)
    per_byte *= 1 + max(sizes, default=0) / DOUBLING_BYTES
    adapters = {request.adapter for request in requests if request.adapter}
    has_media = any(media_in(prompt for request in requests for prompt in request.prompts))
    return (
        per_byte * min(sum(sizes), most_bytes)
        + ADAPTER_LOAD_SECONDS * min(len(adapters), MAX_LOADS_IN_STEP)
        + MEDIA_FETCH_SECONDS * has_media
    )


def _answer_seconds(endpoint: Endpoint, peers: Sequence[Endpoint]) -> float:
    """Until its longest answer must have ended. The others may all be queued behind that one."""
    answers = (leg.cycle.request for leg in endpoint.legs if leg.stage == "decode")
    tokens = max((r.max_output_tokens or math.inf for r in answers if r.generates), default=1)
    each = max(server.health.token_seconds for server in (endpoint, *peers))
    return TIMES_USUAL_WAIT * tokens * (each or math.inf)


def _unfinished_prompts(endpoint: Endpoint, at: float) -> list[Leg]:
    """Those of all its server's ranks, which may step together.

    A stream that had stopped earlier may have been preempted, and is then computed again.
    """
    return [leg for rank in endpoint.server.endpoints for leg in rank.legs if not _flows(leg, at)]


def _flows(leg: Leg, at: float) -> bool:
    """Whether it was a stream under way. Only its own router hears a remote leg's tokens."""
    has_begun = leg.first_token_at is not None and leg.first_token_at <= at + SAME_STEP_SECONDS
    return has_begun and (leg.remote or leg.heard_at >= at - NEWS_LAG_SECONDS)


def _has_counters(endpoint: Endpoint) -> bool:
    return endpoint.metrics.generated_tokens is not None and endpoint.scraped_at is not None


def _streams(leg: Leg) -> bool:
    return leg.cycle.request.stream and leg.stage == "decode"


def _waits_for_prefill(leg: Leg) -> bool:
    """Its silence may be the prefill server's."""
    return leg.stage == "decode" and leg.cycle.prefill is not None and leg.first_token_at is None
