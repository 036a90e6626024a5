"""One decision: estimate, cost, choose, and perhaps hold."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

from warmroute.core import Cycle, Endpoint, Leg, Picker, Wiring
from warmroute.core.fleet.pools import stages
from warmroute.core.prediction.estimate import Estimate
from warmroute.core.prediction.load import ModelGroup, ServerLoad, is_filler
from warmroute.core.prediction.tier_probe import restore_seconds
from warmroute.core.prediction.timing import SCALE_SAMPLES
from warmroute.plugins.default_policy import blind_ranks
from warmroute.plugins.default_policy.cost import Costs
from warmroute.plugins.default_policy.full_memory import lasting_match
from warmroute.plugins.default_policy.harm import expected_harm
from warmroute.plugins.default_policy.holding import Holding, give_way
from warmroute.plugins.default_policy.pairs import SPLIT_TOKENS, best_pairs
from warmroute.plugins.default_policy.pausing import Pausing
from warmroute.plugins.default_policy.priorities.plugin import Priorities
from warmroute.plugins.default_policy.sessions import Sessions
from warmroute.plugins.default_policy.simple import simple_prices
from warmroute.plugins.default_policy.tracker import Tracker
from warmroute.plugins.default_policy.weights import Weights

# A server that joins a working fleet fills its cache free of `miss` for this long. A guess: a
# few times the stay of a request.
NEWCOMER_SECONDS = 30.0
MOST_PLACEMENTS_WEIGHED = 12
# In a larger fleet, servers that the cache alone rules out are not costed, and so not explained.
MOST_SERVERS_ALWAYS_COSTED = 16
# In a larger fleet still, this many are costed of those with the best match, and of the rest.
MOST_SERVERS_SAMPLED = 64
# Sets of candidates whose roles are remembered: one for each model, in all but odd fleets.
MOST_CANDIDATE_LISTS = 64


class _Roles(NamedTuple):
    endpoints: Sequence[Endpoint]
    decoders: dict[Endpoint, ServerLoad]
    decoder_list: list[ServerLoad]
    prefillers: list[ServerLoad]
    encoders: list[Endpoint]

    def hosts(self, cycle: Cycle) -> list[ServerLoad]:
        """Those on which a session can live. A decoder keeps the prompts that it is handed, and
        computes the little that a warm turn adds, unless it cannot compute at all."""
        on_prefillers = cycle.must_split and cycle.may_split and self.prefillers
        return self.prefillers if on_prefillers else self.decoder_list

    def with_hosts(self, cycle: Cycle, hosts: Sequence[ServerLoad]) -> "_Roles":
        if self.hosts(cycle) is self.prefillers:
            return self._replace(prefillers=list(hosts))
        return self._replace(decoder_list=list(hosts))


class _Choice:
    """The placements that one decision looked at. It is kept for `explain`."""

    best: Estimate

    def __init__(self, costs: Costs) -> None:
        check = costs.estimator.group.check
        self.costs, self.error, self.mode = costs, check.error, check.mode
        self.servers: Sequence[ServerLoad] = ()
        self.prices: Sequence[float] = ()
        # With its price, the adapter's part of that, its harm and its lateness, in misses.
        self.weighed: list[tuple[Estimate, float, float, float, float]] = []
        self.total, self.harm, self.simple = inf, 0.0, False
        # Whether its session's cache, or the room for it, narrowed the choice.
        self.by_session = False


class Risk(Picker, type="risk-picker"):
    """Pick the placement with the fewest expected missed targets: the request's own, its
    neighbours' and those of later requests. A point of score from a scorer is worth one miss.

    With role labels, it also chooses whether to split a request, and between which servers.
    When its predictions prove wrong, it routes by prefix and load alone.
    """

    reads_targets = sees_peers = skims_peers = True

    class Params(Weights):
        pass

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._tracker = wiring.plugin(Tracker)
        self._sessions = wiring.plugin(Sessions)
        self._priorities = wiring.plugin(Priorities)
        self._holding, self._pausing = Holding(), Pausing()
        # With several profiles, it is for their handler to split requests.
        self._splits = len(wiring.profiles) == 1
        self._roles: dict[int, _Roles] = {}

    def pick(
        self, cycle: Cycle, endpoints: Sequence[Endpoint], totals: Sequence[float]
    ) -> Sequence[Endpoint]:
        request, tracker = cycle.request, self._tracker
        if not request.runs_model:
            return [min(endpoints, key=lambda e: (e.in_flight, cycle.rng.random()))]
        roles = self._roles.get(id(endpoints)) or self._sort_by_role(endpoints)
        group = roles.decoder_list[0].group
        filling = _short_of_their_share(group, cycle.now) if group.newcomers else ()
        estimator = tracker.estimator(cycle, group)
        turn = request.derived.get(self._sessions)
        # While sessions are being kept warm, their own account of each cache places them.
        if turn and not group.sessions.worth_keeping:
            estimator.match = lasting_match(cycle, estimator.match, tracker)
        is_traffic = cycle.first and not request.is_background
        costs = Costs(request, estimator, self.params, len(endpoints), filling, is_traffic)
        choice = cycle.data[self] = _Choice(costs)
        scores = dict(zip(endpoints, totals, strict=True)) if any(totals) else {}
        check, may_skip = group.check, not (scores or filling)
        if turn:
            anywhere = roles.hosts(cycle)
            estimator.restores = estimator.restores or restore_seconds(turn.session, anywhere)
            if (hosts := self._pausing.hosts(cycle, turn, estimator, anywhere)) is not anywhere:
                roles, may_skip = roles.with_hosts(cycle, hosts), False
                choice.by_session = True
        elif cycle.blind_ranks:
            anywhere = roles.hosts(cycle)
            if (hosts := blind_ranks.hosts(cycle, anywhere)) is not anywhere:
                roles, may_skip = roles.with_hosts(cycle, hosts), False
        if (request.is_background or self._priorities.is_in_use) and not turn:
            decoders, prefillers = self._priorities.narrow(
                cycle, estimator, roles.decoder_list, roles.prefillers
            )
            if decoders is not roles.decoder_list:
                roles, may_skip = (
                    roles._replace(decoder_list=decoders, prefillers=prefillers),
                    False,
                )
        if check.simple_share and cycle.rng.random() < check.simple_share:
            self._choose_simply(cycle, choice, roles, scores)
        else:
            may_skip = len(endpoints) > MOST_SERVERS_ALWAYS_COSTED and may_skip
            self._choose(cycle, choice, roles, scores, may_skip)
        best = choice.best
        if best.blocked and not request.is_background and self._priorities.runs_background:
            self._priorities.needs_slot(roles.decoder_list)
        if (
            request.ttft_target
            and not cycle.hold
            and (choice.harm or best.blocked or best.wait)
            and group.timing.samples >= SCALE_SAMPLES
            and check.allows_holding
        ):
            if choice.harm or best.blocked:
                rivals = [estimate.prefiller.endpoint for estimate, *_ in choice.weighed]
                self._holding.consider(cycle, costs, best, choice.harm, rivals)
            if best.wait and not (cycle.hold or best.blocked):
                give_way(cycle, costs, best)
        if best.prefiller is not best.decoder:
            cycle.prefill = best.prefiller.endpoint
        if roles.encoders and (items := tracker.tokens.of(cycle).media):
            cycle.encoders = sorted(roles.encoders, key=lambda e: e.in_flight)[:items]
        tracker.chose(cycle, best, choice.harm)
        return [best.decoder.endpoint]

    def explain(self, cycle: Cycle) -> Mapping[str, Mapping[str, object]]:
        """Those that their price alone ruled out have no estimate."""
        choice: _Choice | None = cycle.data.get(self)
        if choice is None:
            return {}
        priced = zip(choice.servers, choice.prices, strict=False)
        reasons: dict[str, dict[str, object]] = {
            server.endpoint.name: {"price_misses": price} for server, price in priced
        }
        if cycle.request.adapter:
            homes = set(choice.costs.adapter_homes)
            for server in choice.servers:
                reasons[server.endpoint.name]["adapter_loaded"] = server.endpoint in homes
        for estimate, price, slots, harm, late in choice.weighed:
            terms = {} if choice.simple else choice.costs.terms(estimate, slots)
            names = dict.fromkeys(
                (estimate.prefiller.endpoint.name, estimate.decoder.endpoint.name)
            )
            row = reasons.setdefault(" > ".join(names), {})
            row |= {
                "price_misses": price,
                "harm_misses": harm,
                "late_misses": late,
                **{f"{name}_term_misses": misses for name, misses in terms.items()},
                "ttft_ms": estimate.ttft * 1000,
                "wait_ms": estimate.wait * 1000,
                "prefill_ms": estimate.prefill * 1000,
                "step_ms": estimate.step * 1000,
                "blocked": estimate.blocked,
                "cost_misses": price + choice.costs.per_harm * harm + late,
            }
            if estimate is choice.best:
                row["mode"], row["prediction_error"] = choice.mode.value, choice.error
                row["chosen_by"] = "prefix and load" if choice.simple else "cost"
                if choice.by_session:
                    row["by_session"] = True
        return reasons

    def has_dropped(self, endpoint: Endpoint, adapter: str) -> bool:
        server = self._tracker.server(endpoint)
        return adapter in server.recent_adapters and server.has_on_disk(adapter)

    def on_send(self, leg: Leg) -> None:
        if self._holding.by_adapter:
            self._holding.adapter_sent(leg.cycle.request.adapter)

    def on_finish(self, leg: Leg) -> None:
        holding, now = self._holding, leg.finished_at or 0.0
        if leg.endpoint in holding.by_server:
            holding.streams_changed(self._tracker.server(leg.endpoint), now)
        if holding.by_adapter and (placement := self._tracker.placements.get(leg.endpoint)):
            has_room = len(placement.active) < leg.endpoint.metrics.max_adapters
            if has_room and leg.cycle.request.adapter not in placement.active:
                holding.slot_freed(leg.endpoint, now)

    def on_metrics(self, endpoint: Endpoint) -> None:
        if endpoint in self._holding.by_server and endpoint.scraped_at is not None:
            self._holding.streams_changed(self._tracker.server(endpoint), endpoint.scraped_at)

    def on_endpoint_reset(self, endpoint: Endpoint) -> None:
        self._roles.clear()
        self._holding.by_server.pop(endpoint, None)

    def _choose(
        self,
        cycle: Cycle,
        choice: _Choice,
        roles: _Roles,
        scores: Mapping[Endpoint, float],
        may_skip: bool,
    ) -> None:
        costs, servers = choice.costs, roles.decoder_list
        pairs: Sequence[tuple[float, Estimate]] = ()
        if roles.prefillers and cycle.may_split:
            transfer = self._tracker.transfer_seconds_per_token
            pairs = best_pairs(cycle, costs, roles.prefillers, servers, transfer)
            if pairs and (cycle.must_split or cycle.request.is_background):
                servers = []
        elif may_skip and not (servers := self._shortlist(cycle, choice, roles)):
            return
        prices = costs.prices(servers, cycle.now)
        if pairs:
            prices += [price for price, _ in pairs]
        if scores:
            hosts = (*servers, *(pair.decoder for _, pair in pairs))
            prices = [price - scores[s.endpoint] for price, s in zip(prices, hosts, strict=True)]
        self._weigh(cycle, choice, servers, prices, pairs)

    def _shortlist(self, cycle: Cycle, choice: _Choice, roles: _Roles) -> list[ServerLoad]:
        """In a large fleet, the servers worth costing. None, if the choice is already made."""
        costs, everyone = choice.costs, roles.decoder_list
        blocks, best = costs.estimator.match.blocks, costs.best_blocks
        holders = [roles.decoders[e] for e in blocks if blocks[e] == best and e in roles.decoders]
        if 0 < len(holders) <= MOST_SERVERS_ALWAYS_COSTED:
            runner_up = max(set(blocks.values()) - {best}, default=0)
            # No other server can cost less than its `miss` alone.
            floor = costs.miss_away_from_home(costs.estimator.new_tokens(runner_up))
            if floor > costs.per_step * costs.estimator.group.timing.speeds.step:
                self._weigh(cycle, choice, holders, costs.prices(holders, cycle.now), ())
                if choice.total <= floor:
                    return []
        if len(everyone) <= MOST_SERVERS_SAMPLED or cycle.request.adapter:
            return everyone
        # The best of so many is nearly as good as the best of all.
        sampled = (*holders[:1], *_sample(holders, cycle), *_sample(everyone, cycle))
        return list(dict.fromkeys(sampled))

    def _weigh(
        self,
        cycle: Cycle,
        choice: _Choice,
        servers: Sequence[ServerLoad],
        prices: list[float],
        pairs: Sequence[tuple[float, Estimate]],
    ) -> None:
        """Adds the risk, cheapest price first, until no other placement can win."""
        costs, now = choice.costs, cycle.now
        if self._priorities.is_in_use and not is_filler(cycle):
            for index, server in enumerate(servers):
                prices[index] -= costs.of_filler(server, now)
        choice.servers, choice.prices, choice.weighed, choice.total = servers, prices, [], inf
        # From a random place, so that ties do not all fall to one server.
        start = int(cycle.rng.random() * len(prices))
        order = [*range(start, len(prices)), *range(start)]
        order.sort(key=prices.__getitem__)
        for index in order[:MOST_PLACEMENTS_WEIGHED]:
            price = prices[index]
            if price >= choice.total:
                break
            if index < len(servers):
                estimate = costs.estimator.on(servers[index], now)
            else:
                estimate = pairs[index - len(servers)][1]
            may_harm = estimate.prefill > costs.harmless_seconds and estimate.prefiller.placed
            harm = expected_harm(estimate, now) if may_harm else 0.0
            late = costs.lateness(estimate, now) if cycle.request.ttft_target else 0.0
            slots = costs.slots(estimate) if costs.estimator.adapter else 0.0
            choice.weighed.append((estimate, price, slots, harm, late))
            if (total := price + costs.per_harm * harm + late) < choice.total:
                choice.best, choice.total, choice.harm = estimate, total, harm

    def _choose_simply(
        self, cycle: Cycle, choice: _Choice, roles: _Roles, scores: Mapping[Endpoint, float]
    ) -> None:
        """The pick still gets an estimate, so that the self-check sees the model recover."""
        costs = choice.costs

        def cheapest(servers: Sequence[ServerLoad]) -> tuple[float, ServerLoad]:
            prices = simple_prices(cycle, costs, servers)
            if scores:
                pairs = zip(prices, servers, strict=True)
                prices = [price - scores.get(s.endpoint, 0.0) for price, s in pairs]
            choice.servers, choice.prices = servers, prices
            return min(zip(prices, servers, strict=True), key=lambda p: (p[0], cycle.rng.random()))

        price, decoder = cheapest(roles.decoder_list)
        best = costs.estimator.on(decoder, cycle.now)
        prefillers = [each for each in roles.prefillers if each is not decoder]
        worth_splitting = cycle.must_split or best.new_tokens >= SPLIT_TOKENS
        if prefillers and cycle.may_split and worth_splitting:
            price, prefiller = cheapest(prefillers)
            best = costs.estimator.on(prefiller, cycle.now)
            best.decoder = decoder
        choice.best, choice.simple = best, True
        choice.weighed.append((best, price, 0.0, 0.0, 0.0))

    def _sort_by_role(self, endpoints: Sequence[Endpoint]) -> _Roles:
        """Kept for as long as the fleet hands over the same list."""

        def having(stage: str) -> list[Endpoint]:
            return [e for e in endpoints if stage in stages(e)]

        server = self._tracker.server
        decoders = having("decode") if self._splits else endpoints
        helping = self._splits and bool(decoders)
        # With no decode server left, a prefill server answers rather than nobody.
        answering = {e: server(e) for e in decoders or having("prefill") or endpoints}
        if len(self._roles) >= MOST_CANDIDATE_LISTS:
            self._roles.clear()
        roles = self._roles[id(endpoints)] = _Roles(
            endpoints,  # Keeping the list keeps its id from being used again.
            answering,
            list(answering.values()),
            [server(e) for e in having("prefill")] if helping else [],
            [e for e in endpoints if stages(e) == {"encode"}] if helping else [],
        )
        return roles


def _short_of_their_share(group: ModelGroup, now: float) -> list[ServerLoad]:
    """New servers have nothing cached, so they would never win while the old ones can cope."""
    ready = [server for server in group.newcomers if server.endpoint.healthy]
    for server in ready:
        if now >= server.endpoint.ready_at + NEWCOMER_SECONDS:
            del group.newcomers[server]
    if not ready:
        return []
    loads = [server.endpoint.in_flight for server in group.servers if server.endpoint.healthy]
    mean = sum(loads) / len(loads)
    return [s for s in ready if s in group.newcomers and s.endpoint.in_flight + 1 <= mean]


def _sample(servers: list[ServerLoad], cycle: Cycle) -> list[ServerLoad]:
    stride = -(-len(servers) // MOST_SERVERS_SAMPLED) or 1
    return servers[int(cycle.rng.random() * stride) :: stride]
