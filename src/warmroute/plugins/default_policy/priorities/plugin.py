"""Follows the requests of each priority, and tells admission and the picker where room is."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Self

from warmroute.core import Cycle, Endpoint, Hold, Leg, Producer, Wiring
from warmroute.core.admission.flow_control import POLICY_SECONDS
from warmroute.core.admission.queues import BandRules, FlowRules
from warmroute.core.admission.throttle import seconds_per_token
from warmroute.core.api.hold import BACKGROUND
from warmroute.core.fleet.pools import stages
from warmroute.core.prediction.estimate import Estimate, Estimator
from warmroute.core.prediction.load import FILLS_ROOM, PlacedRequest, ServerLoad, is_filler
from warmroute.plugins.default_policy.harm import expected_harm
from warmroute.plugins.default_policy.pairs import SPLIT_TOKENS
from warmroute.plugins.default_policy.priorities import giving_way
from warmroute.plugins.default_policy.priorities.room import ServerRoom
from warmroute.plugins.default_policy.priorities.targets import Aim, Targets
from warmroute.plugins.default_policy.tracker import Tracker
from warmroute.plugins.flow.orderings import Fcfs
from warmroute.plugins.flow.static_limit import StaticLimit
from warmroute.plugins.flow.token_fairness import TokenFairness

# For each model and priority, as in llm-d's flow control. The router's buffer bounds their bytes.
MOST_WAITING = 5000
# How long a request may have waited, and go on waiting, while no server of its model is healthy.
NO_SERVER_SECONDS = 60.0
# The misses among other streams that a background prefill may risk, for each second that it takes.
# That doubles whenever it has been passed over for so many seconds, so none waits for ever.
HARM_A_SECOND, DOUBLING_SECONDS, MOST_DOUBLINGS = 0.1, 2.0, 30
# It waits for a server with its prefix this many times as long as computing that again would take.
CACHE_PATIENCE = 4
# If it has been passed over this long for lack of memory, one server keeps room for it. That lapses
# this long after its latest try.
KEEP_ROOM_AFTER_SECONDS, KEEP_ROOM_SECONDS = 5.0, 1.0
# For this long after a priority has had to wait, it goes only to the servers that have room for it.
FULL_SECONDS = 2.0
# In a larger fleet, only so many of the servers with room are weighed, the emptiest first.
MOST_SERVERS_WEIGHED = 16


@dataclass(slots=True, eq=False)
class _Tries:
    first_at: float


class Priorities(Producer[None], type="priority-producer"):
    """Give lower priorities the room that the higher ones leave, by the servers' learned speeds.

    Requests below priority 0 are background work, which gives way when the others need the room.
    """

    sees_peers = skims_peers = True

    def setup(self, wiring: Wiring) -> None:
        self._tracker = wiring.plugin(Tracker)
        self._fairness = TokenFairness(self.name, TokenFairness.Params())
        self._fairness.setup(wiring)
        band = BandRules(self._fairness, Fcfs(self.name, self.params), MOST_WAITING, inf, inf)
        limit = StaticLimit(self.name, StaticLimit.Params())
        self.rules = FlowRules(limit, {}, band, band, inf, inf, NO_SERVER_SECONDS)
        # Whether any request has been background work, or has had to wait for its priority.
        self.is_in_use = False
        self._rooms: dict[Endpoint, ServerRoom] = {}
        # Those with background work of this process, and those of them that are to free a slot.
        self._busy: dict[ServerRoom, None] = {}
        self._short_of_slots: dict[ServerRoom, None] = {}
        # By pool. Only servers add names.
        self._targets: defaultdict[str, Targets] = defaultdict(Targets)
        self.gave_way: Counter[str] = Counter()
        self._stages: dict[str, tuple[Sequence[Endpoint], Sequence[Sequence[Endpoint]]]] = {}
        # The latest priority from 0 up that found no room, and until when the pool counts as full.
        self._full: dict[str, tuple[int, float]] = {}

    def inherit(self, old: Self) -> None:
        self._fairness.inherit(old._fairness)
        self.is_in_use = old.is_in_use
        self._targets, self.gave_way = old._targets, old.gave_way
        if old._tracker.servers is self._tracker.servers:
            self._rooms, self._busy = old._rooms, old._busy

    def produce(self, cycle: Cycle) -> None:
        return None

    # What admission asks

    @property
    def runs_background(self) -> bool:
        return bool(self._busy)

    def running_by_pool(self) -> Counter[str]:
        return Counter(leg.endpoint.pool.name for room in self._busy for leg in room.background)

    def has_room(self, priority: int, endpoints: Sequence[Endpoint], now: float) -> bool:
        """A fleet with servers that only prefill needs room on one of those too."""
        aim = self._targets[endpoints[0].pool.name].above(priority, now)
        takes = ServerRoom.takes_background if priority < 0 else ServerRoom.takes_lower
        has_room = all(
            any(takes(self._room(each), aim, now) for each in alike)
            for alike in self._by_stage(endpoints)
            if alike
        )
        if priority >= 0 and not has_room:
            self.is_in_use = True
            self._full[endpoints[0].pool.name] = priority, now + FULL_SECONDS
        return has_room

    def relieve(self, now: float) -> None:
        while self._short_of_slots:
            room = self._short_of_slots.popitem()[0]
            for leg in self._slot_holders(room):
                self._stop(room, leg, now)
        for room in list(self._busy):
            for leg in giving_way.relieve(room, self._aim(room.server, now), now):
                self.gave_way[leg.endpoint.pool.name] += 1

    def stop_one(self, endpoints: Sequence[Endpoint], now: float) -> None:
        rooms = self._busy_among(endpoints)
        for room in sorted(rooms, key=lambda room: -room.server.endpoint.in_flight):
            if any(self._stop(room, leg, now) for leg in giving_way.latest_first(room)):
                return

    # What the picker asks

    def narrow(
        self,
        cycle: Cycle,
        estimator: Estimator,
        decoders: list[ServerLoad],
        prefillers: list[ServerLoad],
    ) -> tuple[list[ServerLoad], list[ServerLoad]]:
        """Those with room for the request. Without any, background work is held, and gets all.

        Background work that is given prefill servers is to be split, since they are there for it.
        """
        request, now = cycle.request, cycle.now
        if not request.is_background:
            pool = decoders[0].endpoint.pool.name
            priority, until = self._full.get(pool, (0, 0.0))
            if request.priority > priority or now >= until:
                return decoders, prefillers
            cycle.data[FILLS_ROOM] = True
            aim = self._targets[pool].above(request.priority, now)
            roomy = [each for each in decoders if self._room(each.endpoint).takes_lower(aim, now)]
            return roomy or decoders, prefillers
        is_worth_it = cycle.must_split or estimator.prompt >= SPLIT_TOKENS
        splits = bool(prefillers and cycle.may_split and is_worth_it)
        helpers = self._hosts(cycle, estimator, prefillers) if splits else []
        if (helpers or not splits) and (
            hosts := self._hosts(cycle, estimator, decoders, not splits)
        ):
            return hosts, helpers
        cycle.hold = Hold(now + POLICY_SECONDS, BACKGROUND)
        return decoders, prefillers

    def _hosts(
        self,
        cycle: Cycle,
        estimator: Estimator,
        servers: Sequence[ServerLoad],
        prefills: bool = True,
    ) -> list[ServerLoad]:
        """Those of `servers` that have room for this background request."""
        now, prompt, aim = cycle.now, estimator.prompt, self._aim(servers[0], cycle.now)
        tries: _Tries = cycle.request.derived.setdefault(self, _Tries(now))
        tried_seconds = now - tries.first_at
        rooms = [self._room(server.endpoint) for server in servers]
        rooms = [room for room in rooms if now >= room.kept_until or room.kept_for is tries]
        if tried_seconds > KEEP_ROOM_AFTER_SECONDS and not any(r.has_memory(prompt) for r in rooms):
            _keep_room(rooms, tries, now)
        blocks = estimator.match.blocks
        best = max(blocks.get(server.endpoint, 0) for server in servers)
        rooms = [room for room in rooms if room.takes_background(aim, now, prompt)]
        rooms.sort(key=lambda r: (-blocks.get(r.server.endpoint, 0), r.server.context))
        estimates = (estimator.on(room.server, now) for room in rooms[:MOST_SERVERS_WEIGHED])
        return [
            estimate.decoder
            for estimate in estimates
            if self._leaves_a_slot(estimate, estimator.adapter, aim)
            and (
                not prefills
                or _is_worth_its_miss(estimate, estimator.new_tokens(best), tried_seconds)
            )
            and (not prefills or _is_harmless(estimate, tried_seconds, now))
        ]

    def needs_slot(self, servers: Sequence[ServerLoad]) -> None:
        """Another request finds no adapter slot on these. Background work is to free one."""
        rooms = self._busy_among(server.endpoint for server in servers)
        counts = {room: count for room in rooms if (count := len(self._slot_holders(room)))}
        if counts:
            self._short_of_slots[min(counts, key=counts.__getitem__)] = None

    # What the ledger reports

    def on_send(self, leg: Leg) -> None:
        placed: PlacedRequest | None = leg.cycle.data.get(leg)
        if placed is None:
            return
        request, server, now = leg.cycle.request, placed.server, leg.sent_at
        self._targets[leg.endpoint.pool.name].saw(request, server.group.timing.speeds.step, now)
        self.is_in_use |= request.is_background
        if not self._rooms:  # No request has had to ask for room.
            return
        room = self._room(leg.endpoint)
        if not leg.remote:
            self._fairness.on_send(leg)
        if not request.is_background:
            if leg.prefills:
                room.prefilled_for_others(placed.prefill, self._aim(server, now), now)
        elif not leg.remote:
            room.background[leg] = self._busy[room] = None
            leg.cycle.data[self, leg] = room
            if room.kept_for is request.derived.get(self):
                room.kept_until = 0.0

    def on_finish(self, leg: Leg) -> None:
        if not self._rooms:
            return
        self._fairness.on_finish(leg)
        request = leg.cycle.request
        if room := leg.cycle.data.pop((self, leg), None):
            del room.background[leg]
            if not room.background:
                self._busy.pop(room, None)
        elif request.tpot_target and not is_filler(leg.cycle) and leg.endpoint in self._rooms:
            tpot = seconds_per_token(leg, leg.finished_at or 0.0)
            if tpot is not None and self._rooms[leg.endpoint].server.filler_context:
                self._targets[leg.endpoint.pool.name].answered(tpot > request.tpot_target)

    def on_metrics(self, endpoint: Endpoint) -> None:
        if (room := self._rooms.get(endpoint)) and endpoint.scraped_at is not None:
            placement, slots = self._tracker.placements.get(endpoint), endpoint.metrics.max_adapters
            room.scraped(
                0 < slots < len(placement.active if placement else ()), endpoint.scraped_at
            )

    def on_endpoint_reset(self, endpoint: Endpoint) -> None:
        if room := self._rooms.pop(endpoint, None):
            self._busy.pop(room, None)

    def _by_stage(self, endpoints: Sequence[Endpoint]) -> Sequence[Sequence[Endpoint]]:
        """Kept for as long as the pool hands over the same list."""
        pool = endpoints[0].pool.name
        if pool not in self._stages or self._stages[pool][0] is not endpoints:
            decoders = [each for each in endpoints if "decode" in stages(each)]
            prefillers = [each for each in endpoints if stages(each) == {"prefill"}]
            self._stages[pool] = endpoints, (decoders, prefillers)
        return self._stages[pool][1]

    def _room(self, endpoint: Endpoint) -> ServerRoom:
        server = self._tracker.server(endpoint)
        return self._rooms.get(endpoint) or self._rooms.setdefault(endpoint, ServerRoom(server))

    def _busy_among(self, endpoints: Iterable[Endpoint]) -> list[ServerRoom]:
        return [room for room in map(self._rooms.get, endpoints) if room and room.background]

    def _aim(self, server: ServerLoad, now: float) -> Aim:
        return self._targets[server.endpoint.pool.name].above(-1, now)

    def _stop(self, room: ServerRoom, leg: Leg, now: float) -> bool:
        is_stopped = giving_way.stop(room, leg, self._aim(room.server, now), now)
        self.gave_way[leg.endpoint.pool.name] += is_stopped
        return is_stopped

    def _slot_holders(self, room: ServerRoom) -> list[Leg]:
        placement = self._tracker.placements.get(room.server.endpoint)
        return giving_way.slot_holders(room, placement) if placement else []

    def _leaves_a_slot(self, estimate: Estimate, adapter: str, aim: Aim) -> bool:
        """It does not take the last one from the others, unless the server has only one."""
        endpoint = estimate.decoder.endpoint
        placement = self._tracker.placements.get(endpoint)
        if estimate.blocked or not (adapter and placement and aim.is_contested):
            return not estimate.blocked
        taken = len(placement.active)
        return adapter in placement.active or not 0 < taken == endpoint.metrics.max_adapters - 1


def _keep_room(rooms: Sequence[ServerRoom], tries: _Tries, now: float) -> None:
    """Or smaller requests would take each bit of memory as it comes free."""
    if rooms:
        room = max(rooms, key=lambda r: (r.kept_for is tries, r.server.kv.free_tokens))
        room.kept_for, room.kept_until = tries, now + KEEP_ROOM_SECONDS


def _is_worth_its_miss(estimate: Estimate, least_new_tokens: int, tried_seconds: float) -> bool:
    avoidable = estimate.prefill * (1 - (least_new_tokens + 1) / (estimate.new_tokens + 1))
    return avoidable <= estimate.step + tried_seconds / CACHE_PATIENCE


def _is_harmless(estimate: Estimate, tried_seconds: float, now: float) -> bool:
    allowed = HARM_A_SECOND * 2 ** min(tried_seconds / DOUBLING_SECONDS, MOST_DOUBLINGS)
    return (
        not estimate.prefiller.placed or expected_harm(estimate, now) <= allowed * estimate.prefill
    )
