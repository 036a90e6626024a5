"""Follows the ledger's events: keeps each server's state, and learns from every request."""

from typing import Self

from warmroute.core import Cycle, Endpoint, Leg, Outcome, Producer, Wiring
from warmroute.plugins.default_policy.lengths import Lengths
from warmroute.plugins.default_policy.popularity import Popularity
from warmroute.plugins.default_policy.server import PlacedRequest, ServerLoad
from warmroute.plugins.default_policy.speed import Speed, Work
from warmroute.plugins.prefix.source import ReadsBestPrefix
from warmroute.plugins.prefix.tokens import TokenEstimate
from warmroute.plugins.producers.lora_placement import LoraPlacement
from warmroute.plugins.producers.topology import Topology

# A first token waits for the step under way, on average half of it, and then takes its own.
STEPS_TO_FIRST_TOKEN = 1.5
# Every request is timed until the fit's memory is full, and a new server's first ones are too.
# After that a server is sampled this often at most, to save CPU.
EAGER_FLEET_SAMPLES, EAGER_SAMPLES, SAMPLE_SECONDS = 1000, 20, 0.1
# A stream that began late is still someone's answer. A guess.
WORTH_WHEN_LATE = 0.1
# A server that has had no work for this long is no longer trusted to differ. A guess.
FORGIVE_SECONDS = 30.0
# Requests that the running means cover.
MEMORY = 200
# Seconds a token within a host, rack, zone, region, and apart or unlabelled. Guesses.
FIRST_TRANSFER_GUESS = (2e-6, 5e-6, 10e-6, 10e-6, 10e-6)
SHORTEST_TIMED_TRANSFER = 1024


class Servers(dict[Endpoint, ServerLoad]):
    def __missing__(self, endpoint: Endpoint) -> ServerLoad:
        server = self[endpoint] = ServerLoad(endpoint)
        return server


class Tracker(Producer[Servers], type="speed-producer"):
    """Learn each server's prefill and decode speed, and the lengths of answers, from replies."""

    sees_peers = True

    class Params(ReadsBestPrefix):
        pass

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self.prefix = self.params.prefix_source(wiring)
        self.tokens = wiring.plugin(TokenEstimate)
        self.placements = wiring.plugin(LoraPlacement).placements
        self.topology = wiring.plugin(Topology)
        self.servers = Servers()
        self.speed = Speed()
        # By the bit length of the prompt's size.
        self.lengths = [Lengths() for _ in range(64)]
        self.popularity = Popularity()
        # Seconds to move a token's KV, by distance.
        self.transfer = list(FIRST_TRANSFER_GUESS)
        self.tokens_per_event = 1.0
        # Over recent requests, given the best cache hit on offer. They are amounts and not
        # seconds, which would be stale whenever the learned prices move.
        self.mean_prompt = self.mean_new = self.mean_area = self.mean_read = 1.0
        self.mean_answer = self.lengths[0].mean
        # The share of recent requests that met their targets.
        self.attainment = 1.0
        self._arrivals = 0

    def inherit(self, old: Self) -> None:
        self.servers, self.speed, self.lengths = old.servers, old.speed, old.lengths
        self.popularity, self.transfer, self._arrivals = old.popularity, old.transfer, old._arrivals
        self.tokens_per_event, self.attainment = old.tokens_per_event, old.attainment
        self.mean_prompt, self.mean_new = old.mean_prompt, old.mean_new
        self.mean_area, self.mean_read = old.mean_area, old.mean_read
        self.mean_answer = old.mean_answer

    def produce(self, cycle: Cycle) -> Servers:
        return self.servers

    def arrived(self, prompt: int, new: int, area: float, prefix: int) -> None:
        if (count := self._arrivals) < MEMORY:
            self._arrivals = count = count + 1
        self.mean_prompt += (prompt - self.mean_prompt) / count
        self.mean_new += (new - self.mean_new) / count
        self.mean_area += (area - self.mean_area) / count
        read = prompt * self.lengths[prompt.bit_length()].mean
        self.mean_read += (read - self.mean_read) / count
        self.popularity.count(prefix)

    def on_send(self, leg: Leg) -> None:
        cycle, endpoint, now = leg.cycle, leg.endpoint, leg.sent_at
        request = cycle.request
        if not request.runs_model or leg.stage == "encode":
            return
        server, prices = self.servers[endpoint], self.speed.prices
        blocks, _, block_tokens, _ = self.prefix.of(cycle)
        stay = cycle.data[leg] = PlacedRequest()
        stay.leg, stay.server, stay.mark, stay.alone = leg, server, None, False
        stay.prompt = prompt = self.tokens.tokens(request).total
        cached = min(blocks.get(endpoint, 0) * block_tokens, prompt)
        stay.new = new = prompt - cached
        stay.area = area = new * (cached + new / 2)
        stay.work = (new * prices.prefill_tokens + area * prices.prefill_area) * server.pace.factor
        stay.lengths = self.lengths[prompt.bit_length()]
        # A prefill leg has no tokens to be slow with, and its end shows when its prefill ended.
        stay.worth = 1.0 if leg.stage == "decode" else 0.0
        stay.tells = request.stream or leg.stage != "decode"
        if server.pending:
            server.wait(now)
        placement = self.placements.get(endpoint)
        blocked = bool(
            placement and placement.waits(request.adapter, endpoint.metrics.max_adapters)
        )
        eager = self.speed.samples < EAGER_FLEET_SAMPLES or server.pace.samples < EAGER_SAMPLES
        if not blocked and (eager or now >= server.sample_at):
            server.sample_at = now + SAMPLE_SECONDS
            stay.mark, stay.alone = server.mark(now), not server.pending
        if placement and placement.active.get(request.adapter) == 1:
            loads = request.adapter not in placement.loaded
            server.adapter_loads += loads
            stay.work += loads * prices.adapter_loads * server.pace.factor
        if cycle.prefill and leg.stage == "decode":
            server.host(stay, now)
        elif blocked:  # It waits for a slot, and others pass it.
            stay.worth *= WORTH_WHEN_LATE
            server.host(stay, now)
        else:
            server.add(stay, now)

    def on_first_token(self, leg: Leg) -> None:
        stay: PlacedRequest | None = leg.cycle.data.get(leg)
        if stay is None or leg.first_token_at is None:
            return
        server, now, request = stay.server, leg.first_token_at, leg.cycle.request
        if 0 < request.ttft_target < now - request.arrived_at:
            stay.worth = WORTH_WHEN_LATE
        if stay in server.pending:
            self._prefilled(stay, now)
        elif leg.cycle.prefill and not server.pending:
            self._transferred(stay, leg.cycle.prefill, now)
        if stay.mark:
            stay.mark = server.mark(now)

    def on_finish(self, leg: Leg) -> None:
        stay: PlacedRequest | None = leg.cycle.data.pop(leg, None)
        if stay is None or leg.finished_at is None:
            return
        server, now = stay.server, leg.finished_at
        if leg.outcome is Outcome.DONE and leg.stage == "prefill":
            leg.cycle.data[self, "prefilled at"] = now
            if stay in server.pending:
                self._prefilled(stay, now)
        elif leg.outcome is Outcome.DONE:
            if stay in server.pending:
                server.started(stay, now)
            self._learn(stay, now)
        elif leg.fault:  # Whatever it did quickly before it failed was not speed.
            server.pace.factor = max(server.pace.factor, 1.0)
        server.remove(stay, now)

    def on_metrics(self, endpoint: Endpoint) -> None:
        server, metrics = self.servers[endpoint], endpoint.metrics
        others = (metrics.running or 0) + (metrics.waiting or 0) - endpoint.in_flight
        # One either way is only the time that the scrape took.
        server.foreign += (max(0, others - 1) * self.mean_prompt - server.foreign) / 2

    def on_endpoint_reset(self, endpoint: Endpoint) -> None:
        self.servers.pop(endpoint, None)

    def _prefilled(self, stay: PlacedRequest, now: float) -> None:
        server = stay.server
        server.started(stay, now)
        # With other prefills before or beside it, its TTFT says little about its own.
        if stay.mark and stay.alone and not server.pending:
            work = server.work_since(stay.mark, STEPS_TO_FIRST_TOKEN, now)
            self._observe(server, work, now - stay.leg.sent_at)

    def _transferred(self, stay: PlacedRequest, source: Endpoint, now: float) -> None:
        server, speed = stay.server, self.speed.prices
        began_at = stay.leg.cycle.data.get((self, "prefilled at"), now)
        step = (speed.steps + speed.context * server.context) * server.pace.factor
        if stay.new >= SHORTEST_TIMED_TRANSFER and began_at < now:
            level = self.topology.distance(source, server.endpoint)
            seen = (now - began_at - STEPS_TO_FIRST_TOKEN * step) / stay.new
            # Towards the median, which a decode server's other delays do not move.
            self.transfer[level] *= 1.1 if seen > self.transfer[level] else 1 / 1.1

    def _learn(self, stay: PlacedRequest, now: float) -> None:
        leg, request = stay.leg, stay.leg.cycle.request
        events, first_at = leg.progress.events, leg.first_token_at
        tokens = leg.usage.output_tokens or round(events * self.tokens_per_event)
        if request.ttft_target or request.tpot_target:
            began_at = stay.starts_at if first_at is None else first_at
            late = 0 < request.ttft_target < began_at - request.arrived_at
            slow = 0 < request.tpot_target * (tokens - 1) < now - began_at
            self.attainment += (float(not (late or slow)) - self.attainment) / MEMORY
        if not stay.mark:
            return
        if tokens:
            stay.lengths.add(tokens)
            self.mean_answer += (tokens - self.mean_answer) / MEMORY
        if events > 16:
            self.tokens_per_event += (tokens / events - self.tokens_per_event) / 20
        if first_at is None and not request.stream:
            # Without usage its work is unknown, and a split one spent time elsewhere.
            if leg.cycle.prefill or (request.generates and not tokens):
                return
            steps = tokens + STEPS_TO_FIRST_TOKEN - 1
        elif first_at is not None and tokens > 8:
            steps = tokens - 1
        else:
            return
        if stay.server.pending:
            stay.server.wait(now)
        self._observe(
            stay.server, stay.server.work_since(stay.mark, steps, now), now - stay.mark[0]
        )

    def _observe(self, server: ServerLoad, work: Work, seconds: float) -> None:
        self.speed.observe(server.pace, work, seconds)
        if self.speed.samples % 32 == 0:
            for each in self.servers.values():
                # A server that was once found slow gets no work, and so no chance to disprove it.
                if not each.stays and server.sample_at - each.sample_at > FORGIVE_SECONDS:
                    each.pace.factor **= 0.8
            self.speed.rebase([each.pace for each in self.servers.values()])
