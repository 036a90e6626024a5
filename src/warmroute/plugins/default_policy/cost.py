"""What an estimate is worth, in misses: one function a term.

A placement's cost is its *price*, which every server gets, plus its *risk*, which takes longer to
work out and is added only where it could change the choice.
"""

from collections.abc import Sequence
from math import inf

from warmroute.core import Endpoint, Request
from warmroute.core.prediction.estimate import Estimate, Estimator
from warmroute.core.prediction.load import ServerLoad, is_filler
from warmroute.core.prediction.timing import STEPS_TO_FIRST_TOKEN
from warmroute.plugins.default_policy.weights import Weights

# Delay is costed against this many TPOT targets, or the TTFT target if that is less. Otherwise a
# generous TTFT target would let queues grow that no target at all would not. Searched.
DELAY_UNIT_TPOTS = 10
# What `stall` is multiplied by, so that its default weighs as much as `harm`'s.
STALL_SCALE = 1 / 0.3
# A TTFT predicted within this share of its target is safe. Searched.
ON_TIME_SHARE = 0.95
# The discount for popular prefixes is steep, because copying middling ones evicts the rest.
SPREAD_EXPONENT = 4
# Using a later copy of a prefix costs this share of making one, so copies contract when load
# falls. A guess.
LATER_COPY_SHARE = 0.25
# A read from disk that another server would not need is costed as avoidable prefill is, up to
# this. It outweighs `blocked`, so the request waits for a slot where its adapter is in memory.
MOST_READ_MISSES = 10.0
# For costing only, until the server has reported its own number. It is vLLM's usual setting.
GUESSED_SLOTS = 4


class Costs:
    """For one decision. The `per_` rates are misses for each second."""

    def __init__(
        self,
        request: Request,
        estimator: Estimator,
        weights: Weights,
        fleet_size: int,
        filling: Sequence[ServerLoad],
        first: bool,
    ) -> None:
        """`filling` are new servers that lack their share. `first` counts it as traffic."""
        self.request, self.estimator, self.weights = request, estimator, weights
        self.filling = filling
        # For the record: the costed servers that had the adapter loaded.
        self.adapter_homes: list[Endpoint] = []
        speeds, traffic = estimator.group.timing.speeds, estimator.group.traffic
        self._speeds = speeds
        prompt, blocks, deepest = estimator.prompt, estimator.match.blocks, estimator.match.deepest
        # The first server to have had the longest match.
        self._home = home = max(blocks, key=blocks.__getitem__) if blocks else None
        self.best_blocks = best = blocks[home] if home else 0
        new = estimator.new_tokens(best)
        if first:
            traffic.arrived(prompt, new, deepest)
        mean_work = traffic.mean_work_seconds(speeds)
        # A copy of a popular prefix is paid for once and used by many.
        heat = traffic.popularity.share(deepest) * fleet_size * weights.spread if best else 0.0
        self._per_avoidable = weights.miss / mean_work / (1 + heat**SPREAD_EXPONENT)
        self.per_transfer = weights.transfer / mean_work
        tpot = request.tpot_target or estimator.group.implied_tpot
        self.per_step = weights.step / tpot
        ttft, unit = request.ttft_target, DELAY_UNIT_TPOTS * tpot
        self.per_delay = weights.delay / (ttft if 0 < ttft < unit else unit)
        if request.tpot_target:
            self.per_harm, harmless = weights.harm * estimator.group.check.harm_credit, 0.0
        else:  # With no target to miss, a pause shorter than one token's time is not weighed.
            self.per_harm, harmless = weights.stall * STALL_SCALE, tpot
        self.harmless_seconds = harmless if self.per_harm else inf
        self._least = speeds.prefill_seconds(prompt - new, new)
        saved = speeds.prefill_seconds(0, prompt - new) if best else 0.0
        self._away = LATER_COPY_SHARE * (self._per_avoidable + self.per_delay) * saved
        self.worth_waiting_for = estimator.worth_waiting_for() if estimator.adapter else ()

    # The terms of the price

    def terms(self, estimate: Estimate, slots: float) -> dict[str, float]:
        """Those that apply to it. `slots` is given, since adapters may have moved since."""
        terms = {
            "miss": self.miss(estimate.prefiller, estimate.new_tokens),
            "step": self.per_step * (estimate.decoder_step or estimate.step),
            "delay": self.per_delay * estimate.ttft,
        }
        if self.estimator.adapter:
            terms["slot"] = slots
        if estimate.prefiller is not estimate.decoder:
            terms["transfer"] = self.per_transfer * estimate.transfer
        return terms

    def of_filler(self, server: ServerLoad, now: float) -> float:
        """The part of a price that is due to lower priorities, which is taken off it.

        They fill whatever is left. Requests that avoided it would crowd onto a few servers.
        """
        step = server.step_seconds(server.filler_context) - server.step_seconds(0)
        wait = sum(each.prefill for each in server.pending if is_filler(each.leg.cycle))
        if wait:
            wait = min(wait, server.wait(now, now))
        return (
            self.per_step + self.per_delay * STEPS_TO_FIRST_TOKEN
        ) * step + self.per_delay * wait

    def slots(self, estimate: Estimate) -> float:
        return sum(self.slot(each)[0] for each in {estimate.prefiller, estimate.decoder})

    def miss(self, server: ServerLoad, new_tokens: int) -> float:
        """Prefill that the best match would have saved. Later requests lose that time."""
        if server.endpoint is self._home or server in self.filling:
            return 0.0
        return self.miss_away_from_home(new_tokens)

    def miss_away_from_home(self, new_tokens: int) -> float:
        speeds, prompt = self._speeds, self.estimator.prompt
        avoidable = speeds.prefill_seconds(prompt - new_tokens, new_tokens) - self._least
        return self._per_avoidable * avoidable + self._away

    def slot(self, server: ServerLoad) -> tuple[float, bool]:
        """What the adapter's place on a server costs, and whether it must be loaded."""
        estimator, weights, endpoint = self.estimator, self.weights, server.endpoint
        loads, blocked = estimator.adapter_state(endpoint)
        if not loads:
            self.adapter_homes.append(endpoint)
        placement, slots = estimator.placements.get(endpoint), endpoint.metrics.max_adapters
        active = placement.active if placement else {}
        if blocked and estimator.adapter not in active:
            # Best where few adapters queue already.
            cost = weights.slot + len(active) - slots
        elif loads:
            # Cheaper while there are others to spare, so that a hot adapter spreads in time.
            cost = weights.slot * min((len(active) + 1) / (slots or GUESSED_SLOTS), 1.0)
        else:  # One that is still loaded pushes nothing out, however busy its neighbours are.
            cost = 0.0
        if self.worth_waiting_for and loads and server.has_on_disk(estimator.adapter):
            cost += self.avoidable_read()
        return cost + blocked * weights.blocked, loads

    def avoidable_read(self) -> float:
        """A read from disk stalls its server, so each slot there is held for that much longer."""
        group = self.estimator.group
        mean_work = group.traffic.mean_work_seconds(self._speeds)
        return min(self.weights.miss * group.reads.seconds / mean_work, MOST_READ_MISSES)

    # The terms of the risk, besides harm

    def lateness(self, estimate: Estimate, now: float) -> float:
        """`late` and `tail`, for a request with a TTFT target."""
        request, weights = self.request, self.weights
        targets = (now - request.arrived_at + estimate.ttft) / request.ttft_target
        if targets <= ON_TIME_SHARE:
            return 0.0
        late = 0.0 if estimate.blocked else (targets - ON_TIME_SHARE) / (1 - ON_TIME_SHARE)
        return weights.late * min(late, 1.0) + weights.tail * max(targets - 1, 0.0)

    def prices(self, servers: Sequence[ServerLoad], now: float) -> list[float]:
        """The sum of `terms` for each, without making its estimate.

        This loop is most of a decision's cost, and docs/benchmarks.md shows what it saves. A test
        holds it equal to the plain way.
        """
        estimator, per_delay, home, filling = (
            self.estimator,
            self.per_delay,
            self._home,
            self.filling,
        )
        timing, prompt, blocks = estimator.group.timing, estimator.prompt, estimator.match.blocks
        speeds, adapter, restores = timing.speeds, estimator.adapter, estimator.restores
        per_context, latency = speeds.context_token, speeds.latency
        empty_step, arrives_at = speeds.step + per_context * prompt, now + latency
        # By matched blocks: `miss`, the cost of the prefill's time, and that of a second of step.
        by_match: dict[int, tuple[float, float, float]] = {}
        found, last, fixed = [], -1, per_delay * latency
        for server in servers:
            endpoint, pace = server.endpoint, server.pace
            if (matched := blocks[endpoint] if endpoint in blocks else 0) != last:  # noqa: SIM401
                if matched not in by_match:
                    new = estimator.new_tokens(matched)
                    steps = STEPS_TO_FIRST_TOKEN + new * timing.steps_per_prefill_token
                    by_match[matched] = (
                        self.miss_away_from_home(new),
                        per_delay * speeds.prefill_seconds(prompt - new, new),
                        self.per_step + per_delay * steps,
                    )
                miss, prefill, per_second = by_match[matched]
                last = matched
            step = empty_step * pace.rounded_decode + per_context * server.context * pace.decode
            price = fixed + prefill * pace.rounded_prefill + per_second * step
            if endpoint is not home and not (filling and server in filling):
                price += miss
            if prompt > server.kv.free_tokens:
                price += per_delay * max(server.wait(arrives_at, now), server.memory_wait(prompt))
            elif server.pending:
                price += per_delay * server.wait(arrives_at, now)
            if adapter:
                slot, loads = self.slot(server)
                price += slot
                if loads:
                    price += per_delay * estimator.load_seconds(server) * pace.rounded_prefill
            if restores:
                price += per_delay * restores.get(endpoint, 0.0)
            found.append(price)
        return found
