"""Turns replies into samples for the timing model, and into outcomes for the self-check."""

from itertools import islice
from statistics import fmean

from warmroute.core.prediction.estimate import Estimate
from warmroute.core.prediction.load import PlacedRequest, ServerLoad, Totals
from warmroute.core.prediction.self_check import SAMPLES_TO_TRUST
from warmroute.core.prediction.timing import (
    BATCH_TOKENS_RANGE,
    FIT_BATCH_SAMPLES,
    FIT_MEMORY_SAMPLES,
    STEPS_TO_FIRST_TOKEN,
    Work,
)
from warmroute.core.prediction.traffic import COARSE_EVENT_TOKENS

# Added to a TTFT and its prediction before they are compared. Smaller errors change no choice.
TTFT_TOLERANCE_STEPS = 4
# A server that has had no work for this long is no longer trusted to differ. A guess.
FORGIVE_SECONDS = 30.0
# The batch size is learned from prefills of at least this size, by watching so many streams.
SHORTEST_WATCHED_PREFILL_TOKENS, MOST_STREAMS_WATCHED = 2048, 8
# A stream whose client left after this many times its expected duration had stalled. A guess.
STALLED_FACTOR = 4
# Every request is timed until the fit's memory is full, and a new server's first ones are too.
# After that a server is sampled this often at most, to save CPU.
EAGER_SERVER_SAMPLES, SAMPLE_EVERY_SECONDS = 20, 0.5
# A TTFT is a sample only if other prefills can explain no more than this share of it.
OVERLAP_SHARE = 0.2
# A shorter answer says too little about a step.
SHORTEST_TIMED_ANSWER_TOKENS = 8
# A server with a standing queue has full batches if prefill takes this share of its time. A guess.
FULL_BATCHES_SHARE = 0.3
# Seconds a token within a host, rack, zone, region, and apart or unlabelled. Guesses.
FIRST_TRANSFER_SECONDS = (2e-6, 5e-6, 10e-6, 10e-6, 10e-6)
# Each transfer of at least this size moves its estimate by this factor, towards the median.
SHORTEST_TIMED_TRANSFER_TOKENS, TRANSFER_STEP_FACTOR = 1024, 1.1


class Learner:
    def __init__(self) -> None:
        # To move one token's KV, by distance.
        self.transfer_seconds = list(FIRST_TRANSFER_SECONDS)

    def sent(self, placed: PlacedRequest, estimate: Estimate, now: float) -> None:
        """Before the server counts it. Decides whether it is a sample."""
        server = placed.server
        placed.totals, placed.watched = None, ()
        eager = (
            server.group.timing.samples < FIT_MEMORY_SAMPLES
            or server.pace.samples < EAGER_SERVER_SAMPLES
        )
        if estimate.blocked or placed.leg.is_blind or not (eager or now >= server.sample_at):
            return
        server.sample_at = now + SAMPLE_EVERY_SECONDS
        placed.totals, placed.overlap = (
            server.totals(now),
            max(server.pending_prefill, estimate.wait),
        )
        if placed.new >= SHORTEST_WATCHED_PREFILL_TOKENS:
            oldest = (each.leg for each in islice(server.placed, MOST_STREAMS_WATCHED))
            streams = (leg for leg in oldest if leg.first_token_at is not None and not leg.remote)
            placed.watched = [(leg, leg.progress.events) for leg in streams]

    def adapter_sent(self, placed: PlacedRequest, estimate: Estimate) -> None:
        """After `sent`. Counts the load of its adapter, and decides whether to time it."""
        server, adapter = placed.server, placed.leg.cycle.request.adapter
        speeds, placed.load_sample = server.group.timing.speeds, None
        if estimate.loads_adapter:
            read = server.has_on_disk(adapter) * server.group.reads.seconds
            server.adapter_loads += 1 + read / speeds.adapter_load
            if not (estimate.blocked or estimate.wait or server.pending):
                prefill = speeds.prefill_seconds(placed.prompt - placed.new, placed.new)
                steps = STEPS_TO_FIRST_TOKEN + estimate.batches
                rest = speeds.latency + prefill * server.pace.prefill + steps * estimate.step
                placed.load_sample = server.recent_adapters.band(adapter), rest
        server.recent_adapters.used(adapter)

    def prefilled(self, placed: PlacedRequest, now: float) -> None:
        server, seconds = placed.server, now - placed.leg.sent_at
        if placed.leg.cycle.request.adapter and placed.load_sample:
            band, rest = placed.load_sample
            server.group.reads.observe(band, (seconds - rest) / server.pace.prefill)
        timing, start = server.group.timing, placed.totals
        if start is None:
            return
        if placed.predicted_ttft:
            tolerance = TTFT_TOLERANCE_STEPS * timing.speeds.step
            server.group.check.compare(
                "ttft", placed.predicted_ttft + tolerance, seconds + tolerance
            )
        # With other prefills before or beside it, its TTFT says little about its own.
        if placed.overlap + server.pending_prefill > OVERLAP_SHARE * seconds:
            return
        if events := [leg.progress.events - old for leg, old in placed.watched if not leg.outcome]:
            event_tokens = server.group.traffic.event_size.tokens
            made = fmean(events) * event_tokens
            before = timing.speeds.latency / server.step_seconds() + STEPS_TO_FIRST_TOKEN
            # More than the smallest batches explain means that it waited for something else.
            if made - before <= placed.new / BATCH_TOKENS_RANGE[0] + event_tokens:
                timing.observe_batches(placed.new, made - before)
        steps = STEPS_TO_FIRST_TOKEN + placed.new * timing.steps_per_prefill_token
        _observe(server, start, server.work_since(start, steps, 1, now), seconds)

    def transferred(self, placed: PlacedRequest, distance: int, seconds: float) -> None:
        """`seconds` is from the end of its prefill to its first token."""
        if placed.new >= SHORTEST_TIMED_TRANSFER_TOKENS and seconds > 0:
            server = placed.server
            other = (
                STEPS_TO_FIRST_TOKEN * server.step_seconds() + server.group.timing.speeds.latency
            )
            # Towards the median, which a decode server's other delays do not move.
            slower = (seconds - other) / placed.new > self.transfer_seconds[distance]
            self.transfer_seconds[distance] *= TRANSFER_STEP_FACTOR ** (1 if slower else -1)

    def answered(self, placed: PlacedRequest, now: float) -> None:
        leg, server, start = placed.leg, placed.server, placed.totals
        request, group, usage = leg.cycle.request, server.group, leg.usage
        tokens = leg.estimated_tokens = _answer_tokens(placed, now)
        if (request.ttft_target or request.tpot_target) and not request.is_background:
            _judge_targets(placed, tokens, now)
        if start is None:
            return
        if usage.cached_tokens is not None and usage.prompt_tokens and not leg.cycle.prefill:
            missed_share = max(1 - usage.cached_tokens / usage.prompt_tokens, 0.0)
            group.check.compare_prefill(placed.new, missed_share * placed.prompt)
        if tokens and request.is_background:
            group.traffic.background_answers.add(tokens + request.progress_tokens)
        elif tokens:
            group.traffic.answered(placed.lengths, tokens, request.max_output_tokens)
        if leg.first_token_at is None and not request.stream:
            # Without usage its work is unknown, and a split one spent time elsewhere.
            if leg.cycle.prefill or (request.generates and not tokens):
                return
            steps, latencies = tokens + STEPS_TO_FIRST_TOKEN - 1, 1
        elif leg.first_token_at is not None and tokens > SHORTEST_TIMED_ANSWER_TOKENS:
            steps, latencies = tokens - 1, 0
        else:
            return
        if server.pending:
            server.wait(now, now)
        work, seconds = server.work_since(start, steps, latencies, now), now - start.at
        if not latencies and seconds / steps < leg.read_interval < seconds:
            seconds -= leg.read_interval / 2  # On average, its end waited that long to be read.
        if server.pending and server.prefilling_since <= start.at and not latencies:
            # Each of its steps had a full batch, unless the prompts waited for memory or a slot.
            prefill = work.prefill_tokens * group.timing.speeds.prefill_token * server.pace.prefill
            if prefill > FULL_BATCHES_SHARE * seconds:
                group.timing.observe_batches(work.prefill_tokens, steps)
        if tokens > SHORTEST_TIMED_ANSWER_TOKENS:
            group.traffic.tpots.add(seconds / steps)
        if group.timing.samples >= SAMPLES_TO_TRUST:
            group.check.compare("tpot", group.timing.seconds(server.pace, work), seconds)
        _observe(server, start, work, seconds)

    def ended_early(self, placed: PlacedRequest, now: float) -> None:
        """Whatever a server did quickly before it failed or stalled was not speed."""
        leg, group = placed.leg, placed.server.group
        tokens = (leg.progress.events + 1) * group.traffic.event_size.tokens
        expected = tokens * max(group.traffic.tpots.mean, placed.server.step_seconds())
        began_at = leg.first_token_at
        if leg.fault or (began_at is not None and now - began_at > STALLED_FACTOR * expected):
            placed.server.pace.failed()


def _answer_tokens(placed: PlacedRequest, now: float) -> int:
    """From usage, or else from the stream's events and the server's generation counter."""
    leg, start, event_size = placed.leg, placed.totals, placed.server.group.traffic.event_size
    events, measured = leg.progress.events, float(leg.usage.output_tokens or 0)
    if start and events and leg.first_token_at is not None:
        if not measured and (counted := placed.server.tokens_since(start, now)):
            measured = counted + 1
        if measured > SHORTEST_TIMED_ANSWER_TOKENS:
            event_size.add(measured, events)
    if leg.usage.output_tokens:
        return leg.usage.output_tokens
    by_counter = measured and event_size.tokens > COARSE_EVENT_TOKENS
    tokens = round(measured if by_counter else events * event_size.tokens)
    return min(tokens, leg.cycle.request.max_output_tokens or tokens)


def _judge_targets(placed: PlacedRequest, tokens: int, now: float) -> None:
    request, server = placed.leg.cycle.request, placed.server
    began_at = placed.leg.first_token_at or placed.first_token_at
    late = 0 < request.ttft_target < began_at - request.arrived_at
    budget = request.tpot_target * (tokens - 1)
    slow = 0 < budget < now - began_at
    paused = server.prefill_seconds - placed.stalled_before
    server.group.check.finished(not (late or slow), slow and now - began_at - paused <= budget)


def _observe(server: ServerLoad, start: Totals, work: Work, seconds: float) -> None:
    group = server.group
    group.timing.observe(server.pace, work, seconds)
    group.engine_fit.observe(server.pace, work, server.sequences_since(start), seconds)
    group.update_implied_tpot()
    # Seldom enough in a large fleet that this loop costs a request no more than in a small one.
    if group.timing.frozen or group.timing.samples % max(FIT_BATCH_SAMPLES, len(group.servers)):
        return
    for each in group.servers:
        # A server that was once found slow gets no work, and so no chance to disprove it.
        if not each.placed and server.sample_at - each.sample_at > FORGIVE_SECONDS:
            each.pace.forgive()
    group.timing.rebase(each.pace for each in group.servers)
