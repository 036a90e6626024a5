"""Follows the ledger's events: keeps each server's state, and learns from every request."""

from warmroute.core import Cycle, Endpoint, Leg, Outcome, Producer, Wiring
from warmroute.plugins.producers.lora_placement import LoraPlacement
from warmroute.plugins.producers.prefix import ReadsPrefix
from warmroute.plugins.producers.tokens import TokenEstimate
from warmroute.plugins.risk.lengths import Lengths
from warmroute.plugins.risk.server import Server, Stay
from warmroute.plugins.risk.speed import Speed, Work

# A first token waits for the step under way, on average half of it, and then takes its own.
STEPS_TO_FIRST_TOKEN = 1.5
# After its first samples, a server's speed is sampled this often at most, to save CPU.
EAGER_SAMPLES, SAMPLE_SECONDS = 20, 0.1
# A stream that began late is still someone's answer. A guess.
WORTH_WHEN_LATE = 0.1


class Servers(dict[Endpoint, Server]):
    def __missing__(self, endpoint: Endpoint) -> Server:
        server = self[endpoint] = Server(endpoint)
        return server


class Tracker(Producer[Servers], type="speed-producer"):
    """Learn each server's prefill and decode speed, and the lengths of answers, from replies."""

    class Params(ReadsPrefix):
        pass

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self.prefix = self.params.prefix_source(wiring)
        self.tokens = wiring.plugin(TokenEstimate)
        self.placements = wiring.plugin(LoraPlacement).placements
        self.servers = Servers()
        self.speed = Speed()
        # By the bit length of the prompt's size.
        self.lengths = [Lengths() for _ in range(64)]
        self.tokens_per_event = 1.0
        self.mean_prompt = 0.0
        # The share of recent requests that met their targets.
        self.attainment = 1.0
        self._sampled_at: dict[Server, float] = {}
        self._sent = 0

    def produce(self, cycle: Cycle) -> Servers:
        return self.servers

    def on_send(self, leg: Leg) -> None:
        cycle, endpoint, now = leg.cycle, leg.endpoint, leg.sent_at
        request = cycle.request
        if not request.runs_model:
            return
        server, prices = self.servers[endpoint], self.speed.prices
        blocks, _, block_tokens = self.prefix.of(cycle)
        stay = cycle.data[leg.endpoint, self] = Stay()
        stay.leg, stay.server, stay.worth, stay.mark = leg, server, 1.0, None
        stay.prompt = prompt = self.tokens.tokens(request).total
        cached = min(blocks.get(endpoint, 0) * block_tokens, prompt)
        stay.new = new = prompt - cached
        stay.area = area = new * (cached + new / 2)
        stay.work = (new * prices.prefill_tokens + area * prices.prefill_area) * server.pace.factor
        stay.lengths = self.lengths[prompt.bit_length()]
        self._sent += 1
        self.mean_prompt += (prompt - self.mean_prompt) / min(self._sent, 200)
        if server.pending:
            server.wait(now)
        blocked = loads = False
        if placement := self.placements.get(endpoint):
            active, slots = placement.active, endpoint.metrics.max_adapters
            loads = active.get(request.model) == 1 and request.model not in placement.loaded
            blocked = 0 < slots < len(active) and request.model in list(active)[slots:]
        eager = server.pace.samples < EAGER_SAMPLES
        if not blocked and (eager or now >= self._sampled_at.get(server, 0) + SAMPLE_SECONDS):
            self._sampled_at[server] = now
            stay.mark = server.mark(now)
        if loads:
            server.adapter_loads += 1
            stay.work += prices.adapter_loads * server.pace.factor
        server.add(stay, now)
        if blocked:  # It waits for a slot, and others pass it.
            server.started(stay, now)
            stay.worth = WORTH_WHEN_LATE
        elif request.stream and len(server.pending) > 1 and stay.mark:
            stay.mark = (-1.0, 0, 0, 0, 0)

    def on_first_token(self, leg: Leg) -> None:
        stay: Stay | None = leg.cycle.data.get((leg.endpoint, self))
        if stay is None or leg.first_token_at is None:
            return
        server, now, request = stay.server, leg.first_token_at, leg.cycle.request
        if stay in server.pending:
            server.started(stay, now)
        if 0 < request.ttft_target < now - request.arrived_at:
            stay.worth = WORTH_WHEN_LATE
        if stay.mark:
            if stay.mark[0] >= 0 and not server.pending:
                work = server.work_since(stay.mark, STEPS_TO_FIRST_TOKEN, now)
                self._observe(server, work, now - leg.sent_at)
            stay.mark = server.mark(now)

    def on_finish(self, leg: Leg) -> None:
        stay: Stay | None = leg.cycle.data.pop((leg.endpoint, self), None)
        if stay is None or leg.finished_at is None:
            return
        server, now = stay.server, leg.finished_at
        if leg.outcome is Outcome.DONE:
            if stay in server.pending:
                server.started(stay, now)
            self._learn(stay, now)
        server.remove(stay, now)

    def on_metrics(self, endpoint: Endpoint) -> None:
        server, metrics = self.servers[endpoint], endpoint.metrics
        others = (metrics.running or 0) + (metrics.waiting or 0) - endpoint.in_flight
        # One either way is only the time that the scrape took.
        server.foreign += (max(0, others - 1) * self.mean_prompt - server.foreign) / 2
        if metrics.kv_usage and server.context and not metrics.waiting:
            share = metrics.kv_usage / (server.context + server.foreign)
            server.kv_share += (share - server.kv_share) / 3

    def on_endpoint_reset(self, endpoint: Endpoint) -> None:
        if server := self.servers.pop(endpoint, None):
            self._sampled_at.pop(server, None)

    def _learn(self, stay: Stay, now: float) -> None:
        leg, request = stay.leg, stay.leg.cycle.request
        events, first_at = leg.progress.events, leg.first_token_at
        tokens = leg.usage.output_tokens or round(events * self.tokens_per_event)
        if request.ttft_target or request.tpot_target:
            began_at = stay.starts_at if first_at is None else first_at
            late = 0 < request.ttft_target < began_at - request.arrived_at
            slow = 0 < request.tpot_target * (tokens - 1) < now - began_at
            self.attainment += (float(not (late or slow)) - self.attainment) / 200
        if not stay.mark:
            return
        if tokens:
            stay.lengths.add(tokens)
        if events > 16:
            self.tokens_per_event += (tokens / events - self.tokens_per_event) / 20
        if first_at is None and not request.stream:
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

    def _observe(self, server: Server, work: Work, seconds: float) -> None:
        self.speed.observe(server.pace, work, seconds)
        if self.speed.samples % 32 == 0:
            self.speed.rebase([each.pace for each in self.servers.values()])
