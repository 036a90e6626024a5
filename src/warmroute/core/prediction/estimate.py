"""What would happen to a request on a server, in seconds. Nothing here says what is better."""

from collections import Counter
from collections.abc import Mapping
from itertools import islice

import msgspec

from warmroute.core.api.cache_match import ESTIMATED, CacheMatch
from warmroute.core.api.records import Endpoint
from warmroute.core.prediction.adapter_slots import Placement
from warmroute.core.prediction.load import ModelGroup, ServerLoad
from warmroute.core.prediction.timing import STEPS_TO_FIRST_TOKEN

# A slot with this many requests in it may never become free, so it is not worth waiting for to
# save a read. A guess.
LASTING_SLOT_REQUESTS = 3
# An adapter with this many requests running on one server is popular: it may spread by load alone,
# since many will share the read. Any engine batches fewer with ease.
POPULAR_ADAPTER_REQUESTS = 8
_NO_RESTORES: Mapping[Endpoint, float] = {}


class Estimate(msgspec.Struct, gc=False):
    """One placement. If it is split, `wait` to `loads_adapter` are about the prefill server."""

    prefiller: ServerLoad
    decoder: ServerLoad
    ttft: float
    # For earlier prefills or for KV memory, and for a restore from a slower tier.
    wait: float
    # The engine's time for the prompt and for any adapter load, which other streams lose.
    prefill: float
    # The decode steps that the engine takes in between, as a count.
    batches: float
    # One decode step, with this request in it.
    step: float
    new_tokens: int
    loads_adapter: bool
    # It would have to wait for an adapter slot, for a time that nobody can tell.
    blocked: bool
    transfer: float = 0.0
    # If it is split: a step on the server that decodes.
    decoder_step: float = 0.0


class Estimator:
    """For one request."""

    __slots__ = ("adapter", "group", "match", "placements", "prompt", "restores")

    def __init__(
        self,
        group: ModelGroup,
        prompt: int,
        match: CacheMatch,
        adapter: str,
        placements: dict[Endpoint, Placement],
    ) -> None:
        self.group, self.prompt, self.match = group, prompt, match
        self.adapter, self.placements = adapter, placements
        # Seconds to bring matched tokens back from a slower tier. Other streams go on meanwhile.
        self.restores: Mapping[Endpoint, float] = _NO_RESTORES
        if match.tiers:
            self._cost_tiers(match, match.tiers)

    def _cost_tiers(self, match: CacheMatch, tiers: Mapping[str, Mapping[Endpoint, int]]) -> None:
        """A match in a slower tier saves the whole prefill, and costs its restore."""
        slow: Counter[Endpoint] = Counter()
        for tier in tiers.keys() - {"gpu", ESTIMATED}:
            slow.update(tiers[tier])
        if slow:
            time, speeds = self.group.sessions.tiers.restore_time, self.group.timing.speeds
            self.restores = {endpoint: time(speeds, tokens) for endpoint, tokens in slow.items()}
            self.match = match._replace(blocks=match.held_blocks)

    def new_tokens(self, blocks: int) -> int:
        """What is left to prefill on a server that has this many of the prompt's blocks."""
        new = self.prompt - self.match.tokens(blocks)
        return new if new > 0 else 0

    def on(self, server: ServerLoad, now: float) -> Estimate:
        timing, pace, prompt = self.group.timing, server.pace, self.prompt
        speeds = timing.speeds
        new = self.new_tokens(self.match.blocks.get(server.endpoint, 0))
        loads, blocked = self.adapter_state(server.endpoint) if self.adapter else (False, False)
        prefill = speeds.prefill_seconds(prompt - new, new)
        if loads:
            prefill += self.load_seconds(server)
        prefill *= pace.rounded_prefill
        step = (speeds.step + speeds.context_token * prompt) * pace.rounded_decode
        step += speeds.context_token * server.context * pace.decode
        wait = server.wait(now + speeds.latency, now) if server.pending else 0.0
        if prompt > server.kv.free_tokens:
            wait = max(wait, server.memory_wait(prompt))
        if self.restores:
            wait += self.restores.get(server.endpoint, 0.0)
        batches = new * timing.steps_per_prefill_token
        ttft = speeds.latency + wait + prefill + step * (STEPS_TO_FIRST_TOKEN + batches)
        return Estimate(server, server, ttft, wait, prefill, batches, step, new, loads, blocked)

    def load_seconds(self, server: ServerLoad) -> float:
        """To bring the adapter into a slot there, at the usual pace."""
        read = server.has_on_disk(self.adapter) * self.group.reads.seconds
        return self.group.timing.speeds.adapter_load + read

    def worth_waiting_for(self) -> list[ServerLoad]:
        """The servers that are worth waiting for, because they would save a read from disk.

        None, if the adapter is popular: whether it spreads is then a matter of load alone.
        """
        if not self.group.reads.seconds:
            return []
        homes = []
        for server in self.group.servers:
            if server.has_on_disk(self.adapter):
                continue
            endpoint = server.endpoint
            active = placement.active if (placement := self.placements.get(endpoint)) else {}
            if self.adapter_state(endpoint)[1]:
                at_work = islice(active.values(), endpoint.metrics.max_adapters)
                if min(at_work) >= LASTING_SLOT_REQUESTS:
                    continue
            elif active.get(self.adapter, 0) >= POPULAR_ADAPTER_REQUESTS:
                return []
            homes.append(server)
        return homes

    def adapter_state(self, endpoint: Endpoint) -> tuple[bool, bool]:
        """Whether the adapter must be loaded there, and whether it must wait for a slot."""
        placement, slots = self.placements.get(endpoint), endpoint.metrics.max_adapters
        if placement is None:
            return True, False
        if self.adapter in placement.active:
            return False, placement.waits(self.adapter, slots)
        return self.adapter not in placement.loaded, 0 < slots <= len(placement.active)
