"""Follows the ledger's events: keeps each server's load, and learns from every request."""

from collections.abc import Iterator, Sequence
from typing import Self

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Leg, Outcome, PluginMetric, Producer, Wiring
from warmroute.core.api.request import MOST_TOKENS
from warmroute.core.prediction.estimate import Estimate, Estimator
from warmroute.core.prediction.learning import Learner
from warmroute.core.prediction.load import ModelGroup, PlacedRequest, ServerLoad
from warmroute.core.prediction.self_check import SAMPLES_TO_TRUST, Mode
from warmroute.core.prediction.speeds import LearnsSpeeds
from warmroute.core.prediction.timing import SCALE_SAMPLES, TimingModel
from warmroute.plugins.prefix.source import ReadsBestPrefix
from warmroute.plugins.prefix.tokens import TokenEstimate
from warmroute.plugins.producers.lora_placement import LoraPlacement
from warmroute.plugins.producers.topology import Topology

# Far beyond any real request. It only keeps a peer's NaN or infinity out of running totals.
_MOST_SECONDS = 1e9

# What a process tells its peers of a placed request: `prompt`, `new`, `prefill`, `queue_seconds`.
PeerEstimate = tuple[int, int, float, float]


class Tracker(Producer[dict[Endpoint, ServerLoad]], LearnsSpeeds, type="speed-producer"):
    """Learn each server's prefill and decode speed, and the lengths of answers, from replies.

    It also compares the default policy's predictions with what then happens.
    """

    sees_peers = skims_peers = True

    class Params(ReadsBestPrefix):
        frozen_timing_factor: float | None = Field(
            None,
            ge=0.01,
            le=100,
            description="For tests: make every predicted time wrong by this factor, and stop"
            " learning after 300 timings.",
        )

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self.prefix = self.params.prefix_source(wiring)
        self.tokens = wiring.plugin(TokenEstimate)
        self.placements = wiring.plugin(LoraPlacement).placements
        self.servers: dict[Endpoint, ServerLoad] = {}
        self.groups = {}
        self._topology = wiring.plugin(Topology)
        self._learner = Learner()

    def inherit(self, old: Self) -> None:
        if old.params.frozen_timing_factor == self.params.frozen_timing_factor:
            self.servers, self.groups, self._learner = old.servers, old.groups, old._learner

    def produce(self, cycle: Cycle) -> dict[Endpoint, ServerLoad]:
        return self.servers

    # What the picker asks

    def server(self, endpoint: Endpoint) -> ServerLoad:
        server = self.servers.get(endpoint)
        if server is None:
            group = self._group_of(endpoint)
            server = self.servers[endpoint] = ServerLoad(endpoint, group)
            self._join(server, group)
        elif self.groups.get(endpoint.pool.name) is not server.group:
            self._leave(server)
            self._join(server, self._group_of(endpoint))
        return server

    def estimator(self, cycle: Cycle, group: ModelGroup) -> Estimator:
        request = cycle.request
        prompt = self.tokens.tokens(request).total + request.progress_tokens
        return Estimator(group, prompt, self.prefix.of(cycle), request.adapter, self.placements)

    def transfer_seconds_per_token(self, source: Endpoint, target: Endpoint) -> float:
        return self._learner.transfer_seconds[self._topology.distance(source, target)]

    def chose(self, cycle: Cycle, estimate: Estimate, harm: float) -> None:
        """The prediction to check, if the request is now sent."""
        cycle.data[self, "chosen"] = estimate, harm

    # What the ledger reports

    def on_send(self, leg: Leg) -> None:
        cycle, now = leg.cycle, leg.sent_at
        request = cycle.request
        if not request.runs_model or leg.stage == "encode":
            return
        server = self.server(leg.endpoint)
        group, speeds = server.group, server.group.timing.speeds
        estimate, harm = cycle.data.get((self, "chosen"), (None, 0.0))
        if estimate is None or estimate.prefiller is not server:
            estimate, harm = self._estimate_after_sending(leg, server), 0.0
        placed = cycle.data[leg] = PlacedRequest()
        placed.leg, placed.server = leg, server
        placed.prompt = prompt = self.tokens.tokens(request).total + request.progress_tokens
        placed.new = new = estimate.new_tokens
        placed.positions = new * (prompt - new / 2)
        placed.prefill = estimate.prefill
        placed.queue_seconds = estimate.prefill + estimate.batches * estimate.step
        placed.lengths = group.traffic.lengths(prompt)
        # A prefill leg has no tokens to be slow with, and its end shows when its prefill ended.
        placed.decodes = leg.stage == "decode"
        placed.tells = request.stream or leg.stage != "decode"
        checked = group.timing.samples >= SAMPLES_TO_TRUST and not cycle.prefill
        # A wait for a slot or for memory ends when answers do, which no timing model can tell.
        unknowable = estimate.blocked or prompt > server.kv.free_tokens
        placed.predicted_ttft = estimate.ttft if checked and not unknowable else 0.0
        placed.harm = harm if request.tpot_target else 0.0
        self._learner.sent(placed, estimate, now)
        if request.adapter:
            self._learner.adapter_sent(placed, estimate)
        # It delays nobody if its prompt is computed elsewhere, or while it waits for a slot.
        if (cycle.prefill and leg.stage == "decode") or estimate.blocked:
            server.host(placed, now)
        else:
            server.add(placed, now, now + speeds.latency)

    def on_first_token(self, leg: Leg) -> None:
        placed: PlacedRequest | None = leg.cycle.data.get(leg)
        if placed is None or leg.first_token_at is None:
            return
        server, now = placed.server, leg.first_token_at
        if placed in server.pending:
            server.started(placed, now)
            self._learner.prefilled(placed, now)
        elif leg.cycle.prefill and not server.pending:
            began_at = leg.cycle.data.get((self, "prefilled at"), now)
            distance = self._topology.distance(leg.cycle.prefill, leg.endpoint)
            self._learner.transferred(placed, distance, now - began_at)
        if placed.totals:
            placed.totals = server.totals(now)

    def on_finish(self, leg: Leg) -> None:
        placed: PlacedRequest | None = leg.cycle.data.pop(leg, None)
        if placed is None or leg.finished_at is None:
            return
        server, now = placed.server, leg.finished_at
        # Not sooner: harm shows when streams end, and until then would look like a false alarm.
        if placed.harm:
            server.group.check.expect_harm(placed.harm)
        if leg.outcome is not Outcome.DONE:
            self._learner.ended_early(placed, now)
        else:
            if was_pending := placed in server.pending:
                server.started(placed, now)
            server.pace.answered()
            if leg.stage == "decode":
                # A peer judges its own requests. Only those that we sample teach us anything.
                if placed.totals or not leg.remote:
                    self._learner.answered(placed, now)
            else:
                leg.cycle.data[self, "prefilled at"] = now
                if was_pending:
                    self._learner.prefilled(placed, now)
        if (adapter := leg.cycle.request.adapter) and leg.outcome is Outcome.DONE:
            server.recent_adapters.used(adapter)
        placed.watched = ()
        server.remove(placed, now)

    def share(self, leg: Leg) -> PeerEstimate | None:
        """What its peers would otherwise have to estimate again."""
        placed: PlacedRequest | None = leg.cycle.data.get(leg)
        return (placed.prompt, placed.new, placed.prefill, placed.queue_seconds) if placed else None

    def follow(self, leg: Leg, data: PeerEstimate) -> None:
        """It counts as load, but is never a sample."""
        placed, server, now = PlacedRequest(), self.server(leg.endpoint), leg.sent_at
        prompt, new, placed.prefill, placed.queue_seconds = checked_estimate(data)
        placed.leg, placed.server, placed.prompt, placed.new = leg, server, prompt, new
        placed.positions = new * (prompt - new / 2)
        placed.lengths = server.group.traffic.lengths(prompt)
        placed.decodes, placed.tells, placed.totals = True, leg.cycle.request.stream, None
        placed.harm = 0.0
        leg.cycle.data[leg] = placed
        server.add(placed, now, now + server.group.timing.speeds.latency)

    def skim(self, endpoint: Endpoint, data: PeerEstimate) -> None:
        server, (prompt, new, prefill, _) = self.server(endpoint), checked_estimate(data)
        server.pace.answered()
        server.count_past_prefill(prompt, new, prefill)

    def on_metrics(self, endpoint: Endpoint) -> None:
        if endpoint.scraped_at is not None:
            self.server(endpoint).scraped(endpoint.scraped_at)

    def on_endpoint_reset(self, endpoint: Endpoint) -> None:
        if server := self.servers.pop(endpoint, None):
            self._leave(server)

    def metrics(self, endpoints: Sequence[Endpoint]) -> Iterator[PluginMetric]:
        checks = {name: group.check for name, group in self.groups.items() if group.servers}
        yield PluginMetric(
            "warmroute_policy_error",
            "gauge",
            "Recent mean of |ln(outcome / prediction)|.",
            {(n, kind): e for n, check in checks.items() for kind, e in check.errors.items()},
            ("model_name", "prediction"),
        )
        yield PluginMetric(
            "warmroute_policy_mode",
            "gauge",
            "1 for the mode that the default policy is in.",
            {(n, mode.value): check.mode is mode for n, check in checks.items() for mode in Mode},
            ("model_name", "mode"),
        )
        yield PluginMetric(
            "warmroute_policy_harm_confirmed_ratio",
            "gauge",
            "The share of predicted TPOT misses that came true.",
            {(name,): check.harm_confirmed_share for name, check in checks.items()},
            ("model_name",),
        )

    def _estimate_after_sending(self, leg: Leg, server: ServerLoad) -> Estimate:
        """For a leg that another router or picker placed. Its adapter is already counted there."""
        estimator = self.estimator(leg.cycle, server.group)
        estimate = estimator.on(server, leg.sent_at)
        adapter, placement = leg.cycle.request.adapter, self.placements.get(leg.endpoint)
        if placement and placement.active.get(adapter) == 1 and adapter not in placement.loaded:
            estimate.loads_adapter = True
            estimate.prefill += estimator.load_seconds(server) * server.pace.prefill
        return estimate

    def _group_of(self, endpoint: Endpoint) -> ModelGroup:
        name = endpoint.pool.name
        if name not in self.groups:
            for unused in [each for each, group in self.groups.items() if not group.servers]:
                del self.groups[unused]
            self.groups[name] = ModelGroup(TimingModel(self.params.frozen_timing_factor))
        return self.groups[name]

    def _join(self, server: ServerLoad, group: ModelGroup) -> None:
        server.group, group.servers[server] = group, None
        if group.timing.samples >= SCALE_SAMPLES:
            group.newcomers[server] = None

    def _leave(self, server: ServerLoad) -> None:
        del server.group.servers[server]
        server.group.newcomers.pop(server, None)


def checked_estimate(told: PeerEstimate) -> PeerEstimate:
    """Raises ValueError or TypeError."""
    prompt, new, prefill, queue_seconds = told
    has_tokens = type(prompt) is int and 0 <= new <= prompt < MOST_TOKENS
    if not (has_tokens and 0.0 <= prefill <= queue_seconds < _MOST_SECONDS):
        raise ValueError
    return told
