"""What a request would cost on each server, before harm and lateness."""

from collections.abc import Sequence
from math import inf

import msgspec

from warmroute.core import Cycle, Endpoint
from warmroute.plugins.default_policy.prices import Prices
from warmroute.plugins.default_policy.server import ServerLoad
from warmroute.plugins.default_policy.tracker import STEPS_TO_FIRST_TOKEN, Tracker

# These constants were searched for, like the prices. Without targets, time is priced against
# stand-ins that scale with the hardware: so many steps of an empty server.
IMPLIED_TPOT_STEPS, IMPLIED_TTFT_STEPS = 8, 10
# Streams make up for a stall of this many steps without notice.
HARMLESS_STALL_STEPS = 16
# Guesses that leave capacity unchanged; they make copies contract when load falls. The first is
# the price of using a later copy of a prefix, as a share of the price of making one. The second
# is that of an adapter's slot, shared among the requests in it.
LATER_COPY, SHARED_SLOT = 0.25, 1.0
# Likewise. It keeps an idle adapter where it is, even if loading one has seemed to cost nothing.
ADAPTER_LOAD = 0.5
# Guesses that matter under light load or short prompts, where a server that was timed a little
# faster would get every request. A sequence costs a step as much as this much context, and
# servers within this factor of the usual speed count as alike while they are empty.
SEQUENCE_TOKENS, ALIKE = 256, 1.25
# For pricing only, until the server has reported its own number.
GUESSED_SLOTS = 4


class Quote(msgspec.Struct, gc=False):
    """One placement, in misses and seconds. The wait, prefill and step are the prefiller's."""

    price: float
    prefiller: ServerLoad
    decoder: ServerLoad
    ttft: float
    wait: float
    work: float
    step: float
    # It would have to wait for an adapter slot.
    blocked: bool
    harm: float = 0.0
    late: float = 0.0


class Quoter:
    """For one decision."""

    __slots__ = (
        "_away",
        "_best",
        "_cold",
        "_least",
        "_per_avoidable",
        "_per_stall",
        "adapter",
        "cycle",
        "match",
        "mean_work",
        "per_delay",
        "per_step",
        "prices",
        "prompt",
        "tracker",
    )

    def __init__(self, cycle: Cycle, tracker: Tracker, prices: Prices, fleet_size: int) -> None:
        self.cycle, self.tracker, self.prices = cycle, tracker, prices
        request = cycle.request
        empty_step, per_context, per_token, per_area, _ = tracker.speed.prices
        self.match = blocks, _, size, deepest = tracker.prefix.of(cycle)
        self.prompt = prompt = tracker.tokens.tokens(request).total
        self.adapter = request.adapter
        # The prefill on a server with nothing cached, and on one with the best match.
        self._cold = prompt * (per_token + per_area * prompt / 2)
        self._best = best = max(blocks.values()) if blocks else 0
        new = prompt - best * size if prompt > best * size else 0
        area = new * (prompt - new / 2)
        self._least = least = new * per_token + area * per_area
        if cycle.first:
            tracker.arrived(prompt, new, area, deepest)
        # An average request's seconds. Never zero, even if every prompt has been empty.
        self.mean_work = 1e-9 + (
            tracker.mean_new * per_token
            + tracker.mean_area * per_area
            + tracker.mean_read * per_context
        )
        # A copy of a popular prefix is paid for once and used by many. The discount is steep,
        # because copying the middling ones too would evict the rest.
        heat = tracker.popularity.share(deepest) * fleet_size * prices.spread if best else 0.0
        self._per_avoidable = prices.miss / self.mean_work / (1 + heat**4)
        tpot = request.tpot_target or IMPLIED_TPOT_STEPS * empty_step
        self.per_step = prices.step / tpot
        self.per_delay = prices.delay / (request.ttft_target or IMPLIED_TTFT_STEPS * empty_step)
        self._per_stall = 0 if request.tpot_target else prices.stall / (tpot * tracker.mean_answer)
        self._away = LATER_COPY * (self._per_avoidable + self.per_delay) * (self._cold - least)

    def local_prices(self, servers: Sequence[ServerLoad]) -> list[float]:
        """For doing all of it on each. This loop is most of a decision's cost."""
        per_delay, per_stall, per_avoidable = self.per_delay, self._per_stall, self._per_avoidable
        cold, least, best, away = self._cold, self._least, self._best, self._away
        empty_step, per_context, _, _, load = self.tracker.speed.prices
        blocks, now, adapter = self.match.blocks, self.cycle.now, self.adapter
        # A step's length is priced for itself, and as part of the TTFT.
        per_second = self.per_step + per_delay * STEPS_TO_FIRST_TOKEN
        per_load = per_second * per_context
        empty = per_second * empty_step + per_load * self.prompt
        cold_price = per_avoidable * (cold - least) + away
        harmless = HARMLESS_STALL_STEPS * empty_step if per_stall else inf
        # The first to have had the prefix.
        for home in blocks:
            if blocks[home] == best:
                break
        found = []
        for server in servers:
            endpoint = server.endpoint
            if endpoint not in blocks:
                work, price = cold, cold_price
            elif blocks[endpoint] == best:
                work, price = least, 0.0 if endpoint is home else away
            else:
                work = self._work(endpoint)
                price = per_avoidable * (work - least) + away
            if adapter:
                slot_price, loads, _ = self.slot(server)
                price, work = price + slot_price + loads * ADAPTER_LOAD, work + loads * load
            pace = server.pace.factor
            context = server.context + server.foreign + SEQUENCE_TOKENS * endpoint.in_flight
            price += pace * per_load * context
            price += (empty + per_delay * work) * (1.0 if 1 / ALIKE < pace < ALIKE else pace)
            if server.pending:
                price += per_delay * server.wait(now)
            if work * pace > harmless:
                price += per_stall * (work * pace - harmless) * endpoint.in_flight
            found.append(price)
        return found

    def quote(self, server: ServerLoad, price: float) -> Quote:
        """The times behind one of those prices."""
        speed, pace = self.tracker.speed.prices, server.pace.factor
        work, blocked = self._work(server.endpoint), False
        if self.adapter:
            _, loads, blocked = self.slot(server)
            work += loads * speed.adapter_loads
        wait = server.wait(self.cycle.now) if server.pending else 0.0
        step = (
            speed.steps + speed.context * (server.context + server.foreign + self.prompt)
        ) * pace
        ttft = wait + work * pace + step * STEPS_TO_FIRST_TOKEN
        return Quote(price, server, server, ttft, wait, work * pace, step, blocked)

    def slot(self, server: ServerLoad) -> tuple[float, bool, bool]:
        """The price of the adapter's slot, whether it must be loaded, and whether it must wait."""
        placement = self.tracker.placements.get(server.endpoint)
        slots = server.endpoint.metrics.max_adapters
        if placement is None:
            return self.prices.slot / (slots or GUESSED_SLOTS), True, False
        active = placement.active
        if sharing := active.get(self.adapter):
            waits = placement.waits(self.adapter, slots)
            return SHARED_SLOT / (1 + sharing) + waits * self.prices.blocked, False, waits
        loads = self.adapter not in placement.loaded
        if not 0 < slots <= len(active):
            # Cheaper while there are others to spare, so that a hot adapter spreads in time.
            taken = min((len(active) + 1) / (slots or GUESSED_SLOTS), 1.0)
            # One that is still loaded pushes nothing out, however busy its neighbours are.
            return self.prices.slot * taken if loads else SHARED_SLOT, loads, False
        # Best where few adapters queue already, and one is about to finish.
        queued, soonest = len(active) - slots, min(*active.values(), 10)
        return self.prices.slot + self.prices.blocked + queued + soonest / 5, loads, True

    def _work(self, endpoint: Endpoint) -> float:
        if (blocks := self.match.blocks.get(endpoint, 0)) == self._best:
            return self._least
        speed, cached = self.tracker.speed.prices, blocks * self.match.block_tokens
        return self._cold - cached * (speed.prefill_tokens + speed.prefill_area * cached / 2)
