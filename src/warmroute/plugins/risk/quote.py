"""What a request would cost on each server, before harm and lateness."""

from collections.abc import Sequence

from warmroute.core import Cycle
from warmroute.plugins.producers.lora_placement import Placement, is_adapter
from warmroute.plugins.risk.prices import Prices
from warmroute.plugins.risk.server import Server
from warmroute.plugins.risk.tracker import STEPS_TO_FIRST_TOKEN, Tracker

# These constants were searched for, like the prices. Without targets, time is priced against
# stand-ins that scale with the hardware: so many steps of an empty server.
IMPLIED_TPOT_STEPS, IMPLIED_TTFT_STEPS = 8, 10
# Streams make up for a stall of this many steps without notice.
HARMLESS_STALL_STEPS = 16
# Guesses that leave capacity unchanged; they make copies contract when load falls. The first is
# the price of using a later copy of a prefix, as a share of the price of making one. The second
# is that of an adapter's slot, shared among the requests in it.
LATER_COPY, SHARED_SLOT = 0.25, 1.0

# Cost, a tie-breaker, the server that prefills, then in seconds: TTFT, the wait there, the
# prefill and a decode step there; whether it must wait for a slot; and the server that decodes.
# A plain tuple, because one is made for every server in every decision.
Quote = tuple[float, float, Server, float, float, float, float, bool, Server]


class Quoter:
    """For one decision."""

    __slots__ = (
        "adapter",
        "best_cached",
        "cycle",
        "least_work",
        "per_avoidable",
        "per_delay",
        "per_stall",
        "per_step",
        "prices",
        "prompt",
        "tracker",
    )

    def __init__(self, cycle: Cycle, tracker: Tracker, prices: Prices, fleet_size: int) -> None:
        self.cycle, self.tracker, self.prices = cycle, tracker, prices
        request, speed = cycle.request, tracker.speed.prices
        match = tracker.prefix.of(cycle)
        self.prompt = prompt = tracker.tokens.tokens(request).total
        self.adapter = request.model if is_adapter(cycle.candidates[0], request.model) else ""
        best = max(match.blocks.values(), default=0) * match.block_tokens
        self.best_cached = best = min(best, prompt)
        new = prompt - best
        self.least_work = new * (speed.prefill_tokens + speed.prefill_area * (best + new / 2))
        lengths = tracker.lengths[prompt.bit_length()]
        if cycle.now == request.arrived_at:
            tracker.arrived(
                prompt, self.least_work + lengths.mean * speed.context * prompt, match.deepest
            )
        # A copy of a popular prefix is paid for once and used by many. The discount is steep,
        # because copying the middling ones too would evict the rest.
        heat = tracker.popularity.share(match.deepest) * fleet_size * prices.spread if best else 0.0
        self.per_avoidable = prices.miss / tracker.mean_work / (1 + heat**4)
        tpot = request.tpot_target or IMPLIED_TPOT_STEPS * speed.steps
        self.per_step = prices.step / tpot
        self.per_delay = prices.delay / (request.ttft_target or IMPLIED_TTFT_STEPS * speed.steps)
        self.per_stall = 0.0 if request.tpot_target else prices.stall / (tpot * tracker.mean_answer)

    def quotes(self, servers: Sequence[Server]) -> list[Quote]:
        """For doing all of it on one server."""
        tracker, cycle, prompt, adapter = self.tracker, self.cycle, self.prompt, self.adapter
        per_step, per_delay, per_stall = self.per_step, self.per_delay, self.per_stall
        per_avoidable, least, best = self.per_avoidable, self.least_work, self.best_cached
        empty_step, per_context, per_token, per_area, load = tracker.speed.prices
        match = tracker.prefix.of(cycle)
        blocks, size, now, random = match.blocks, match.block_tokens, cycle.now, cycle.rng.random
        cold = prompt * (per_token + per_area * prompt / 2)
        cold_cost = per_avoidable * (cold - least)
        home = next((e for e, n in blocks.items() if n * size >= best), None)
        away = LATER_COPY * (per_avoidable + per_delay) * (cold - least)
        harmless = HARMLESS_STALL_STEPS * empty_step
        quotes = []
        for server in servers:
            endpoint = server.endpoint
            if endpoint not in blocks:
                work, cost = cold, cold_cost + away
            elif (cached := blocks[endpoint] * size) >= best:
                work, cost = least, 0.0 if endpoint is home else away
            else:
                work = cold - cached * (per_token + per_area * cached / 2)
                cost = per_avoidable * (work - least) + away
            context = server.context + server.foreign + prompt
            blocked = False
            if adapter:
                slot_cost, loads, blocked = self.slot(server, tracker.placements.get(endpoint))
                cost, work = cost + slot_cost, work + loads * load
            pace = server.pace.factor
            work *= pace
            wait = server.wait(now) if server.pending else 0.0
            step = (empty_step + per_context * context) * pace
            ttft = wait + work + step * STEPS_TO_FIRST_TOKEN
            cost += per_step * step + per_delay * ttft
            if work > harmless:
                cost += per_stall * (work - harmless) * endpoint.in_flight
            quotes.append((cost, random(), server, ttft, wait, work, step, blocked, server))
        return quotes

    def slot(self, server: Server, placement: Placement | None) -> tuple[float, bool, bool]:
        """The price of the adapter's slot, whether it must be loaded, and whether it must wait."""
        if placement is None:
            return self.prices.slot, True, False
        active, slots = placement.active, server.endpoint.metrics.max_adapters
        if sharing := active.get(self.adapter):
            waits = placement.waits(self.adapter, slots)
            return SHARED_SLOT / (1 + sharing) + waits * self.prices.blocked, False, waits
        loads = self.adapter not in placement.loaded
        if not 0 < slots <= len(active):
            return self.prices.slot, loads, False
        # Best where few adapters queue already, and one is about to finish.
        queued, soonest = len(active) - slots, min(*active.values(), 10)
        return self.prices.slot + self.prices.blocked + queued + soonest / 5, loads, True
