"""The number of servers that each model and role should have, for an autoscaler to act on.

Demand is counted where requests arrive, so it does not depend on what the present fleet can take.
A request costs one count. The rest is worked out once a tick. Background work is no demand.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import ceil, inf
from statistics import fmean
from typing import NamedTuple

import msgspec

from warmroute.core.api.records import Endpoint, servers_of
from warmroute.core.api.request import Refusal, Request
from warmroute.core.autoscaling import closed_loop, sizing
from warmroute.core.autoscaling.arrivals import Arrivals, Count, Mean
from warmroute.core.autoscaling.closed_loop import Agents, Census
from warmroute.core.autoscaling.sizing import Aim, RequestCost
from warmroute.core.fleet.fleet import Fleet
from warmroute.core.fleet.pools import role_of, stages

TICK_SECONDS = 1.0
STARTUP_SECONDS, UTILIZATION = 120.0, 0.7
MAX_MODELS, MAX_ROLES, MAX_NAMES = 256, 16, 10_000
# A new router finds and checks its servers within this time. Until then it has seen only some.
FINDING_SECONDS = 7.0

# Times are in start-up times, since that is what a wrong removal costs. Chosen on simulated days.
# With an instant start, means would have too few requests in them.
SHORTEST_STARTUP_SECONDS = 10.0
# The memory of the present rate and costs, and of the older rate that shows the trend.
SHORT_MEMORY, LONG_MEMORY = 0.25, 1.0
# The number stays for this long after it was last needed, and then falls by a step this often.
HOLD, FALL_EVERY = 1.0, 0.125
# A step down is one server, or this share of a larger fleet.
STEP_SHARE = 0.2
# Of the TPOT target: the most that an empty step is taken to be, if only overload has been seen.
# A guess. If it is too low, the fleet still grows, and the step is then measured.
UNSEEN_STEP_SHARE = 0.25
# Of the cache hits that removed servers gave, the share that is computed again before the other
# servers are warm. A guess: a shared prefix is warm after one request, and a chat after each one's.
RECOMPUTED_SHARE = 0.5
# What waits is to be worked off in a start-up time, with at most this share of servers more.
MOST_CATCH_UP_SHARE = 0.1

# Going by queues. These two are the thresholds of llm-d's guide to KEDA, for each server.
QUEUED_A_SERVER, RUNNING_A_SERVER = 1.0, 16.0
# A smaller share of refusals is no sign of a full fleet.
REFUSED_SHARE = 0.01
# Of a queue's recent mean. One that is shorter than this is on its way out.
DRAINING_SHARE = 0.75
# A queue says that there are too few servers, but little about how many are missing.
MOST_QUEUE_GROWTH = 2.0


class Learned(NamedTuple):
    """What a policy knows about a model."""

    cost: RequestCost
    # By server name: how many times longer than the median it takes to decode, and to prefill.
    paces: Mapping[str, tuple[float, float]]
    agents: Agents | None = None
    # If not, only the number and the size of its agents are of use.
    is_trusted: bool = True


class Report(msgspec.Struct, array_like=True):
    """What a router tells its peers after each tick."""

    # By base model; "" for requests that name none that is known.
    counts: dict[str, Count]
    # The requests that wait in the router.
    waiting: int
    # A model, a role and the sender's own number for them.
    desired: list[tuple[str, str, int]]
    # Those of `waiting` whose group of servers is known.
    waiting_by_group: dict[str, int] = {}
    # Those of them that wait for room in a cache.
    paused_by_group: dict[str, int] = {}


@dataclass
class _RolePool:
    """The servers of one model and role. It is remembered when they have all gone."""

    stages: set[str]
    desired: int
    needed_at: float
    running: Mean
    queued: Mean
    # Sizing is in these, which are ranks. Only `desired` is in servers.
    ready: list[Endpoint] = field(default_factory=list)
    ranks_a_server: int = 1
    cache_tokens: float = 0.0
    # The most requests that a server ran at once during the latest queue, and whether that lasts.
    full_at: float = inf
    is_full: bool = False
    # The queue is well below its recent mean, so the servers at hand are working it off.
    is_draining: bool = False
    # When the speeds last accounted for the queue, or there was none.
    explained_at: float = inf


@dataclass
class _Model:
    arrivals: Arrivals
    # One for each field of a `RequestCost`.
    cost_means: list[Mean]
    pools: dict[str, _RolePool] = field(default_factory=dict)
    learned: Learned | None = None
    # An empty step, as last learned while nothing queued. 0 is unknown.
    calm_step_seconds: float = 0.0
    agents: Agents | None = None
    census: Census | None = None

    def learn(self, learned: Learned | None, seconds: float) -> None:
        self.agents = learned.agents if learned else None
        learned = learned if learned and learned.is_trusted else None
        if learned:
            cost = learned.cost._replace(step_seconds=self._believed(learned.cost.step_seconds))
            for mean, value in zip(self.cost_means, cost, strict=True):
                mean.add(value, seconds)
            learned = learned._replace(cost=RequestCost(*(each.value for each in self.cost_means)))
        self.learned = learned

    def count_agents(self, paused: int, seconds: float, startup_seconds: float) -> None:
        if not (agents := self.agents):
            self.census = None
        elif self.census:
            self.census.tick(agents, paused, seconds)
        else:
            self.census = Census(
                agents.turns_sent, SHORT_MEMORY * startup_seconds, LONG_MEMORY * startup_seconds
            )

    def _believed(self, step_seconds: float) -> float:
        """Under overload every step is long, so its fixed part is lost in the error of the rest."""
        if not any(pool.is_full for pool in self.pools.values()):
            self.calm_step_seconds = step_seconds
        guess = UNSEEN_STEP_SHARE * self.arrivals.targets()[1]
        return min(step_seconds, self.calm_step_seconds or guess or inf)


class Demand:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._models: dict[str, _Model] = {}
        # By each name that a server has listed. Clients cannot add to it.
        self._by_name: dict[str, Arrivals] = {}
        # Each server's list of models as last read.
        self._lists: dict[Endpoint, object] = {}
        self._peers: dict[str, Report] = {}
        self._own: dict[tuple[str, str], int] = {}
        self._ticked_at: float | None = None
        self._began_at = inf
        # The latest tick's, until it is sent.
        self.report: Report | None = None
        self.configure(STARTUP_SECONDS, UTILIZATION)

    def configure(self, startup_seconds: float, utilization: float) -> None:
        """Before the first request."""
        self._ahead_seconds, self._utilization = startup_seconds, utilization
        self._startup = max(startup_seconds, SHORTEST_STARTUP_SECONDS)
        self._unknown = self._new_arrivals()

    def arrived(self, request: Request) -> None:
        if request.runs_model and not request.is_background:
            count = self._arrivals_of(request).own
            count.arrived += 1
            count.ttft_target, count.tpot_target = request.ttft_target, request.tpot_target

    def refused(self, request: Request, refusal: Refusal) -> None:
        if request.runs_model and refusal.status in (429, 503) and not request.is_background:
            self._arrivals_of(request).own.refused += 1

    def _arrivals_of(self, request: Request) -> Arrivals:
        """A model with no server left is no `base_model`, and may be written as base:adapter."""
        found = self._by_name.get(request.base_model or request.model)
        return found or self._by_name.get(request.model.rpartition(":")[0], self._unknown)

    def hear(self, peer: str, report: Report) -> None:
        self._peers[peer] = report
        for name, count in report.counts.items():
            self._by_name.get(name, self._unknown).hear(count)

    def forget(self, peer: str) -> None:
        self._peers.pop(peer, None)

    def desired(self) -> dict[tuple[str, str], int]:
        """By model and role. It is the highest that any router found, so that all say the same.

        ("", "") asks for a first server, when there is none to say what the requests are for.
        """
        found = dict(self._own)
        for report in self._peers.values():
            for model, role, count in report.desired[: MAX_MODELS * MAX_ROLES]:
                found[model, role] = max(found.get((model, role), 0), count)
        return found

    def tick(
        self,
        now: float,
        waiting: int,
        learned: Mapping[str, Learned],
        waiting_by_group: Mapping[str, int] | None = None,
        paused_by_group: Mapping[str, int] | None = None,
    ) -> None:
        """Call it every `TICK_SECONDS`, with the number of requests that wait in this router."""
        self._find_pools(now)
        seconds = TICK_SECONDS if self._ticked_at is None else now - self._ticked_at
        if seconds <= 0:
            return
        self._ticked_at, self._began_at = now, min(self._began_at, now)
        flows = {"": self._unknown} | {name: each.arrivals for name, each in self._models.items()}
        counts = {name: each.tick(now, seconds) for name, each in flows.items()}
        all_waiting = waiting + sum(max(report.waiting, 0) for report in self._peers.values())
        own_groups = dict(waiting_by_group or {})
        by_group = sum(
            (Counter(each.waiting_by_group) for each in self._peers.values()), Counter(own_groups)
        )
        own_paused = dict(paused_by_group or {})
        paused = sum(
            (Counter(each.paused_by_group) for each in self._peers.values()), Counter(own_paused)
        )
        unplaced = max(all_waiting - sum(by_group[name] for name in self._models if name), 0)
        all_rates = sum(each.rate.value for each in flows.values())
        self._own = {}
        for name, model in self._models.items():
            if any(pool.ready for pool in model.pools.values()):
                model.learn(learned.get(name), seconds)
            model.count_agents(paused[name], seconds, self._startup)
            # Of those that wait for no known model, each is given its share of the arrivals.
            share = model.arrivals.rate.value / all_rates if all_rates else 0.0
            in_routers = (by_group[name] if name else 0) + unplaced * share
            for role, pool in model.pools.items():
                _measure(pool, model.arrivals, in_routers, seconds)
                if now - self._began_at < FINDING_SECONDS:
                    pool.desired = max(pool.desired, len(servers_of(pool.ready)))
                self._decide(model, pool, now)
                self._own[name, role] = pool.desired
        # Servers that are listed but not yet checked leave no series, so the autoscaler holds.
        if not self._fleet.endpoints:
            if all_waiting or now - self._unknown.last_at < HOLD * self._startup:
                self._own["", ""] = 1
            elif not self._models and now - self._began_at >= HOLD * self._startup:
                self._own["", ""] = 0
        told = {name: count for name, count in counts.items() if count.arrived or count.refused}
        desired = [(*key, count) for key, count in self._own.items()]
        self.report = Report(told, waiting, desired, own_groups, own_paused)

    # Which pools there are

    def _new_arrivals(self) -> Arrivals:
        return Arrivals(SHORT_MEMORY * self._startup, LONG_MEMORY * self._startup)

    def _find_pools(self, now: float) -> None:
        found: dict[tuple[str, str], list[Endpoint]] = {}
        for name in list(self._models):
            if self._fleet.pools.counted_as(name) not in ("", name):  # It is now another's alias.
                del self._models[name]
                self._lists = {}
        before, self._lists = self._lists, {e: e.models for e in self._fleet.healthy}
        for endpoint, listed in self._lists.items():
            if endpoint.pool.name not in self._models or before.get(endpoint) is not listed:
                self._read_list(endpoint)
            found.setdefault((endpoint.pool.name, role_of(endpoint)), []).append(endpoint)
        if not any(name == "" for name, _ in found):  # Their lists were only late, or they left.
            self._models.pop("", None)
        for name, model in self._models.items():
            for role, pool in model.pools.items():
                pool.ready = found.pop((name, role), [])
        for (name, role), ready in found.items():
            if name in self._models and len(pools := self._models[name].pools) < MAX_ROLES:
                running, queued = (Mean(SHORT_MEMORY * self._startup) for _ in range(2))
                # It starts from the fleet as it is, so that a router's restart removes nothing.
                pools[role] = _RolePool(
                    stages(ready[0]), len(servers_of(ready)), now, running, queued, ready
                )

    def _read_list(self, endpoint: Endpoint) -> None:
        base = endpoint.pool.name
        if base not in self._models and len(self._models) < MAX_MODELS:
            means = [Mean(SHORT_MEMORY * self._startup) for _ in RequestCost._fields]
            self._models[base] = _Model(self._new_arrivals() if base else self._unknown, means)
        if base and base in self._models:
            arrivals = self._by_name[base] = self._models[base].arrivals
            if len(self._by_name) < MAX_NAMES:
                aliases = (endpoint.models or {}).keys() - self._models.keys()
                self._by_name |= dict.fromkeys(aliases, arrivals)

    # How many servers each needs

    def _decide(self, model: _Model, pool: _RolePool, now: float) -> None:
        is_idle = now - model.arrivals.last_at > HOLD * self._startup
        if is_idle and not any(each.in_flight for each in pool.ready) and pool.queued.value < 0.5:
            needed = after_removal = 0.0
        elif model.census and not model.census.is_ready:
            needed = after_removal = max(pool.desired, 1) * pool.ranks_a_server
        elif model.learned and pool.stages & {"prefill", "decode"}:
            needed = self._by_speeds(model, model.learned, pool, 0.0)
            lost_share = RECOMPUTED_SHARE * _step(pool.desired) / max(pool.desired, 1)
            after_removal = self._by_speeds(model, model.learned, pool, lost_share)
            # The speeds know nothing of adapter slots, or of a limit on an engine's sequences.
            if needed > len(pool.ready) or not pool.is_full:
                pool.explained_at = now
            elif now - pool.explained_at > self._startup and not pool.is_draining:
                needed = max(needed, self._by_queues(model.arrivals, pool))
            needed = max(needed, 1.0)
        else:
            needed = max(self._by_queues(model.arrivals, pool), _by_memory(model, pool), 1.0)
            after_removal = needed
        needed, after_removal = needed / pool.ranks_a_server, after_removal / pool.ranks_a_server
        fewer = max(pool.desired - _step(pool.desired), ceil(needed), ceil(after_removal))
        if fewer >= pool.desired:
            pool.desired, pool.needed_at = max(pool.desired, ceil(needed)), now
        elif now - pool.needed_at >= HOLD * self._startup:
            pool.desired, pool.needed_at = fewer, now - (HOLD - FALL_EVERY) * self._startup

    def _by_speeds(
        self, model: _Model, learned: Learned, pool: _RolePool, lost_share: float
    ) -> float:
        """`lost_share` of the cache hits are taken to be misses."""
        rate = model.arrivals.forecast(self._ahead_seconds)
        decodes = "decode" in pool.stages
        share, prefills = _share_of_work(model, pool), _prefills(model, pool)
        paces = [learned.paces.get(each.name, (1.0, 1.0)) for each in pool.ready] or [(1.0, 1.0)]
        decode_pace, prefill_pace = (1 / fmean(1 / each[i] for each in paces) for i in (0, 1))
        aim = Aim(*model.arrivals.targets(), self._utilization)

        def here(cost: RequestCost, lost_share: float) -> RequestCost:
            prefill = (cost.prefill_seconds + lost_share * cost.cached_seconds) * prefill_pace
            return cost._replace(
                prefill_seconds=prefill if prefills else 0.0,
                decode_seconds=cost.decode_seconds * decode_pace,
                step_seconds=learned.cost.step_seconds * decode_pace,
            )

        def for_rate(rate: float, cost: RequestCost) -> float:
            if decodes:
                return sizing.for_decode(rate * share, cost, aim, pool.cache_tokens)
            return sizing.for_prefill(rate * share, cost, aim)

        # Sessions keep their cache on the servers that compute their prompts.
        if (agents := model.agents) and (census := model.census) and prefills:
            # A session that moves is computed again only once, so that loss is left out.
            agents = agents._replace(turn_cost=here(agents.turn_cost, 0.0))
            its_aim = aim if decodes else aim._replace(tpot=0.0)
            count = census.count(agents.pause_seconds) * share
            needed = closed_loop.servers_for(count, agents, its_aim, pool.cache_tokens)
            if agents.other_cost:
                other_rate = max(rate - census.turn_rate, 0.0)
                needed += for_rate(other_rate, here(agents.other_cost, lost_share))
            return needed
        rate += min(pool.queued.value / self._startup, MOST_CATCH_UP_SHARE * rate)
        return for_rate(rate, here(learned.cost, lost_share))

    def _by_queues(self, arrivals: Arrivals, pool: _RolePool) -> float:
        """Grow in proportion to what waits or is refused. Without either, never grow."""
        servers, running = len(pool.ready), pool.running.value
        if not (servers and running):
            return 1.0
        if not pool.is_full:
            return min(running / min(RUNNING_A_SERVER, self._utilization * pool.full_at), servers)
        refused = arrivals.refusals.value / (arrivals.rate.value or inf)
        growth = (1 + pool.queued.value / running) / max(1 - refused, 1 / MOST_QUEUE_GROWTH)
        return servers * min(growth, MOST_QUEUE_GROWTH)


def _measure(
    pool: _RolePool, arrivals: Arrivals, waiting_in_routers: float, seconds: float
) -> None:
    """The ledger counts the requests of all routers, and a scrape says which of them wait."""
    in_engines = in_flight = 0.0
    for each in pool.ready:
        background = sum(leg.cycle.request.is_background for leg in each.legs)
        in_flight += each.in_flight - background
        # As many as wait behind background work would have a place without it.
        in_engines += max((each.metrics.waiting or 0) - background, 0)
    pool.running.add(max(in_flight - in_engines, 0), seconds)
    pool.queued.add(in_engines + waiting_in_routers, seconds)
    pool.is_draining = in_engines + waiting_in_routers < DRAINING_SHARE * pool.queued.value
    if servers := servers_of(pool.ready).values():
        # Whole, so that a number of servers is the same after a trip through ranks.
        pool.ranks_a_server = round(fmean(len(server.endpoints) for server in servers))
    if sizes := [each.metrics.cache_tokens for each in pool.ready if each.metrics.cache_tokens]:
        pool.cache_tokens = fmean(sizes)
    refuses = arrivals.refusals.value > REFUSED_SHARE * arrivals.rate.value
    is_full = refuses or pool.queued.value > QUEUED_A_SERVER * len(pool.ready)
    if is_full and pool.ready:
        each_runs = pool.running.value / len(pool.ready)
        pool.full_at = max(each_runs, pool.full_at if pool.is_full else 1.0)
    pool.is_full = is_full and bool(pool.ready)


def _by_memory(model: _Model, pool: _RolePool) -> float:
    """A few agents make no queue until their caches collapse, so queues alone would shrink it."""
    if not (model.agents and model.census and _prefills(model, pool)):
        return 0.0
    servers = model.census.servers_by_memory(model.agents, pool.cache_tokens)
    return servers * _share_of_work(model, pool)


def _share_of_work(model: _Model, pool: _RolePool) -> float:
    """Roles that do the same work, such as "decode" and "both", keep their proportions."""
    alike = [each for each in model.pools.values() if _work_of(each) == _work_of(pool)]
    return max(len(pool.ready), 1) / sum(max(len(each.ready), 1) for each in alike)


def _prefills(model: _Model, pool: _RolePool) -> bool:
    is_split = any(_work_of(each) == "prefill" for each in model.pools.values())
    return _work_of(pool) == ("prefill" if is_split else "decode")


def _work_of(pool: _RolePool) -> str:
    return next((stage for stage in ("decode", "prefill") if stage in pool.stages), "encode")


def _step(servers: int) -> int:
    return max(int(STEP_SHARE * servers), 1)
