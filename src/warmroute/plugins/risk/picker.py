from collections.abc import Mapping, Sequence
from math import inf

from warmroute.core import Cycle, Endpoint, Leg, Picker, Wiring
from warmroute.plugins.filters.role import ROLE_LABEL, Decode, Encode, Prefill
from warmroute.plugins.risk.holding import ON_TIME, Holding
from warmroute.plugins.risk.pairs import pair_quotes
from warmroute.plugins.risk.prices import Prices
from warmroute.plugins.risk.quote import Quote, Quoter
from warmroute.plugins.risk.server import Server
from warmroute.plugins.risk.tracker import Tracker

# Quotes that are weighed for harm, and kept for the record. It bounds a decision's cost.
SHORTLIST = 12
# Nothing is held on the strength of fewer timings than this.
SAMPLES_TO_HOLD = 30
# With fewer requests on target than this, the targets are out of reach and holding only delays.
ATTAINMENT_TO_HOLD = 0.3


class Risk(Picker, type="risk-picker"):
    """Pick the placement with the fewest expected missed targets: the request's own, its
    neighbours' and those of later requests. A point of score from a scorer is worth one miss.

    With role labels, it also chooses whether to split a request, and between which servers.
    """

    reads_targets = True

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
        quotes = quoter.quotes(self._decoders)
        if self._prefillers and cycle.may_split:
            pairs = pair_quotes(quoter, quoter.quotes(self._prefillers), quotes)
            quotes = pairs if pairs and cycle.must_split else quotes + pairs
        if any(totals):
            bonus = dict(zip(endpoints, totals, strict=True))
            quotes = [(quote[0] - bonus[quote[8].endpoint], *quote[1:]) for quote in quotes]
        quotes.sort()
        del quotes[SHORTLIST:]
        risks: list[tuple[float, float]] = []
        cycle.data[self] = quotes, risks
        index = (
            self._weigh(cycle, quotes, risks) if request.ttft_target or request.tpot_target else 0
        )
        _, _, prefiller, ttft, _, _, _, blocked, decoder = quotes[index]
        trusted = tracker.speed.samples >= SAMPLES_TO_HOLD
        if request.ttft_target and trusted and tracker.attainment > ATTAINMENT_TO_HOLD:
            self._holding.consider(cycle, ttft, risks[index][0], blocked, quoter.adapter)
        if prefiller is not decoder:
            cycle.prefill = prefiller.endpoint
        if self._encoders and (items := tracker.tokens.of(cycle).media):
            cycle.encoders = sorted(self._encoders, key=lambda e: e.in_flight)[:items]
        return [decoder.endpoint]

    def explain(self, cycle: Cycle) -> Mapping[str, Mapping[str, object]]:
        quotes, risks = cycle.data.get(self, ((), ()))
        reasons = {}
        for index, (cost, _, prefiller, ttft, wait, work, step, blocked, decoder) in enumerate(
            quotes
        ):
            # None where the price alone had already ruled it out.
            harm, late = risks[index] if index < len(risks) else (None, None)
            names = dict.fromkeys((prefiller.endpoint.name, decoder.endpoint.name))
            reasons[" > ".join(names)] = {
                "ttft_ms": ttft * 1000,
                "wait_ms": wait * 1000,
                "prefill_ms": work * 1000,
                "step_ms": step * 1000,
                "blocked": blocked,
                "price_misses": cost,
                "harm_misses": harm,
                "late_misses": late,
            }
        return reasons

    def on_send(self, leg: Leg) -> None:
        if self._holding.wants_slots:
            self._holding.adapter_sent(leg.cycle.request.model)

    def on_finish(self, leg: Leg) -> None:
        if self._holding.wants_slots and (placed := self._tracker.placements.get(leg.endpoint)):
            has_room = len(placed.active) < leg.endpoint.metrics.max_adapters
            if has_room and leg.cycle.request.model not in placed.active:
                self._holding.slot_freed(leg.endpoint, leg.finished_at or 0.0)

    def on_endpoint_reset(self, endpoint: Endpoint) -> None:
        self._sorted_from = ()

    def _weigh(
        self, cycle: Cycle, quotes: Sequence[Quote], risks: list[tuple[float, float]]
    ) -> int:
        """Add harm and lateness, cheapest quote first, until no other can win."""
        prices, request = self.params, cycle.request
        waited, per_event = cycle.now - request.arrived_at, self._tracker.tokens_per_event
        lowest, chosen = inf, 0
        for index, (cost, _, server, ttft, wait, work, step, blocked, _) in enumerate(quotes):
            if cost >= lowest:
                break
            harm = late = 0.0
            if server.stays and prices.harm:
                harm = server.harm(cycle.now, wait, work, step, per_event)
            if request.ttft_target:
                targets = (waited + ttft) / request.ttft_target
                if targets > ON_TIME and not blocked:
                    late = prices.late * min((targets - ON_TIME) / (1 - ON_TIME), 1.0)
                late += prices.tail * max(0.0, targets - max(prices.longest_hold, 2.0))
            risks.append((harm, late))
            if (cost := cost + prices.harm * harm + late) < lowest:
                lowest, chosen = cost, index
        return chosen

    def _sort_by_role(self, endpoints: Sequence[Endpoint]) -> None:
        """Kept for as long as the fleet hands over the same list."""

        def having(roles: frozenset[str | None]) -> list[Endpoint]:
            return [e for e in endpoints if e.labels.get(ROLE_LABEL) in roles]

        def servers(chosen: Sequence[Endpoint]) -> list[Server]:
            return [self._tracker.servers[e] for e in chosen]

        self._sorted_from = endpoints
        decoders = having(Decode.roles) if self._splits else endpoints
        helping = self._splits and bool(decoders)
        # With no decode server left, a prefill server answers rather than nobody.
        self._decoders = servers(decoders or having(Prefill.roles) or endpoints)
        self._prefillers = servers(having(Prefill.roles)) if helping else []
        self._encoders = having(Encode.roles - Prefill.roles) if helping else []
