from collections.abc import Mapping, Sequence
from math import inf

from warmroute.core import Cycle, Endpoint, Leg, Picker, Wiring
from warmroute.plugins.default_policy.holding import ON_TIME, Holding
from warmroute.plugins.default_policy.pairs import pair_quotes
from warmroute.plugins.default_policy.prices import Prices
from warmroute.plugins.default_policy.quote import Quote, Quoter
from warmroute.plugins.default_policy.server import ServerLoad
from warmroute.plugins.default_policy.tracker import Tracker
from warmroute.plugins.filters.role import ROLE_LABEL, Decode, Encode, Prefill

# Placements that are weighed for harm. It bounds a decision's cost.
MOST_WEIGHED = 12
# Nothing is held on the strength of fewer timings than this.
SAMPLES_TO_HOLD = 30
# With fewer requests on target than this, the targets are out of reach and holding only delays.
ATTAINMENT_TO_HOLD = 0.3


class Risk(Picker, type="risk-picker"):
    """Pick the placement with the fewest expected missed targets: the request's own, its
    neighbours' and those of later requests. A point of score from a scorer is worth one miss.

    With role labels, it also chooses whether to split a request, and between which servers.
    """

    reads_targets = sees_peers = True

    class Params(Prices):
        pass

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._tracker = wiring.plugin(Tracker)
        self._holding = Holding(self.params)
        # With several profiles, it is for their handler to split requests.
        self._splits = len(wiring.profiles) == 1
        self._sorted_from: Sequence[Endpoint] = ()

    def pick(
        self, cycle: Cycle, endpoints: Sequence[Endpoint], totals: Sequence[float]
    ) -> Sequence[Endpoint]:
        request, tracker = cycle.request, self._tracker
        if not request.runs_model:
            return [min(endpoints, key=lambda e: (e.in_flight, cycle.rng.random()))]
        if endpoints is not self._sorted_from:
            self._sort_by_role(endpoints)
        quoter = Quoter(cycle, tracker, self.params, len(endpoints))
        # The decode servers, then the pairs.
        decoders, pairs = self._decoders, []
        if self._prefillers and cycle.may_split:
            pairs = pair_quotes(quoter, self._prefillers, decoders)
            decoders = [] if pairs and cycle.must_split else decoders
        prices = quoter.local_prices(decoders)
        if pairs:
            prices += [pair.price for pair in pairs]
        if any(totals):
            bonus = dict(zip(endpoints, totals, strict=True))
            hosts = (*decoders, *(pair.decoder for pair in pairs))
            prices = [price - bonus[s.endpoint] for price, s in zip(prices, hosts, strict=True)]
        chosen = self._weigh(quoter, decoders, pairs, prices)
        if (
            request.ttft_target
            and tracker.speed.samples >= SAMPLES_TO_HOLD
            and tracker.attainment > ATTAINMENT_TO_HOLD
        ):
            self._holding.consider(cycle, chosen.ttft, chosen.harm, chosen.blocked, quoter.adapter)
        if chosen.prefiller is not chosen.decoder:
            cycle.prefill = chosen.prefiller.endpoint
        if self._encoders and (items := tracker.tokens.of(cycle).media):
            cycle.encoders = sorted(self._encoders, key=lambda e: e.in_flight)[:items]
        return [chosen.decoder.endpoint]

    def explain(self, cycle: Cycle) -> Mapping[str, Mapping[str, object]]:
        """Those that their price alone ruled out have nothing else."""
        decoders, prices, weighed = cycle.data.get(self, ((), (), ()))
        priced = zip(decoders, prices, strict=False)
        reasons = {server.endpoint.name: {"price_misses": price} for server, price in priced}
        for quote in weighed:
            names = dict.fromkeys((quote.prefiller.endpoint.name, quote.decoder.endpoint.name))
            reasons[" > ".join(names)] = {
                "price_misses": quote.price,
                "harm_misses": quote.harm,
                "late_misses": quote.late,
                "ttft_ms": quote.ttft * 1000,
                "wait_ms": quote.wait * 1000,
                "prefill_ms": quote.work * 1000,
                "step_ms": quote.step * 1000,
                "blocked": quote.blocked,
            }
        return reasons

    def on_send(self, leg: Leg) -> None:
        if self._holding.by_adapter:
            self._holding.adapter_sent(leg.cycle.request.adapter)

    def on_finish(self, leg: Leg) -> None:
        if self._holding.by_adapter and (placed := self._tracker.placements.get(leg.endpoint)):
            has_room = len(placed.active) < leg.endpoint.metrics.max_adapters
            if has_room and leg.cycle.request.adapter not in placed.active:
                self._holding.slot_freed(leg.endpoint, leg.finished_at or 0.0)

    def on_endpoint_reset(self, endpoint: Endpoint) -> None:
        self._sorted_from = ()

    def _weigh(
        self, quoter: Quoter, decoders: list[ServerLoad], pairs: list[Quote], prices: list[float]
    ) -> Quote:
        """Add harm and lateness, cheapest price first, until no other can win."""
        cycle, request = quoter.cycle, quoter.cycle.request
        weighed: list[Quote] = []
        cycle.data[self] = decoders, prices, weighed
        # From a random place, so that ties do not all fall to one server.
        start = int(cycle.rng.random() * len(prices))
        order = [*range(start, len(prices)), *range(start)]
        order.sort(key=prices.__getitem__)
        lowest = inf
        for index in order[:MOST_WEIGHED]:
            price = prices[index]
            if price >= lowest:
                break
            if index < len(decoders):
                quote = quoter.quote(decoders[index], price)
            else:
                quote = pairs[index - len(decoders)]
            if request.ttft_target or request.tpot_target:
                price += self._risk(cycle, quote)
            weighed.append(quote)
            if price < lowest:
                lowest, chosen = price, quote
        return chosen

    def _risk(self, cycle: Cycle, quote: Quote) -> float:
        prices, request, server = self.params, cycle.request, quote.prefiller
        if server.stays and prices.harm:
            per_event = self._tracker.tokens_per_event
            quote.harm = server.harm(cycle.now, quote.wait, quote.work, quote.step, per_event)
        if request.ttft_target:
            targets = (cycle.now - request.arrived_at + quote.ttft) / request.ttft_target
            if targets > ON_TIME and not quote.blocked:
                quote.late = prices.late * min((targets - ON_TIME) / (1 - ON_TIME), 1.0)
            quote.late += prices.tail * max(0.0, targets - max(prices.longest_hold, 2.0))
        return prices.harm * quote.harm + quote.late

    def _sort_by_role(self, endpoints: Sequence[Endpoint]) -> None:
        """Kept for as long as the fleet hands over the same list."""

        def having(roles: frozenset[str | None]) -> list[Endpoint]:
            return [e for e in endpoints if e.labels.get(ROLE_LABEL) in roles]

        def servers(chosen: Sequence[Endpoint]) -> list[ServerLoad]:
            return [self._tracker.servers[e] for e in chosen]

        self._sorted_from = endpoints
        decoders = having(Decode.roles) if self._splits else endpoints
        helping = self._splits and bool(decoders)
        # With no decode server left, a prefill server answers rather than nobody.
        self._decoders = servers(decoders or having(Prefill.roles) or endpoints)
        self._prefillers = servers(having(Prefill.roles)) if helping else []
        self._encoders = having(Encode.roles - Prefill.roles) if helping else []
