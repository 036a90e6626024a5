"""Turns a config into schedules: for each stage, when each request leaves and for which adapter."""

import collections
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmroute.loadgen import conversations, data
from warmroute.loadgen.conversations import Script, Seat, User
from warmroute.loadgen.datasets import DataSets
from warmroute.loadgen.request_spec import BenchError, RequestSpec, Slot, Source
from warmroute.loadgen.schema import MAX_STAGES, BenchConfig, Data, Stage
from warmroute.loadgen.target import Target, check_names, context_tokens
from warmroute.loadgen.tokens import Counter
from warmroute.loadgen.trace_turns import TraceUser
from warmroute.workload import split
from warmroute.workload.agents import RAMP_SECONDS, Agents, Session
from warmroute.workload.catalog import Workload
from warmroute.workload.item import Item
from warmroute.workload.words import Writer

# The shape of the gamma law for bursty gaps; 1 would be Poisson. Gaps vary three times as much.
BURSTY_SHAPE = 1 / 9
# Of real conversations in an open loop, unless the config says. As many as `shared_prefix` has.
DEFAULT_USERS = 100
# In a short stage, the agents have all started within this share of it.
RAMP_SHARE = 0.05


class Users:
    """Which requests of a stage are the turns of one user."""

    def __init__(self, owners: NDArray[np.int64], open_at: Callable[[int], User]) -> None:
        order = owners.argsort(kind="stable")
        same = owners[order[1:]] == owners[order[:-1]]
        # For each request, its user's next one. 0 is none.
        self.following = np.zeros(len(owners), np.int64)
        self.following[order[:-1][same]] = order[1:][same]
        self.firsts = np.sort(order[np.append(True, ~same)])
        # Makes the user whose first request this is.
        self.open = open_at

    def requests_from(self, index: int) -> Iterator[int]:
        yield index
        while index := int(self.following[index]):
            yield index


class Crowd(NamedTuple):
    """What a stage's agents do, and for how long."""

    replays: Iterator[Session]
    # For turns that name no adapter.
    base_model: str
    warmup_seconds: float
    seconds: float

    @property
    def ramp_seconds(self) -> float:
        """The agents start one after another, over this long."""
        return min(RAMP_SECONDS, RAMP_SHARE * (self.warmup_seconds + self.seconds))

    def window(self, start: float) -> tuple[float, float]:
        """When the measured part of a stage that starts then begins and ends."""
        return start + self.warmup_seconds, start + self.warmup_seconds + self.seconds


@dataclass(frozen=True)
class Schedule:
    stage: int
    # 0 if the stage ends at a time.
    count: int
    # Seconds from the stage's start; None in a closed loop.
    times: NDArray[np.float64] | None
    concurrency: int
    rate: float | None
    ask: Callable[[int], tuple[str, RequestSpec]]
    # With real conversations, these make the requests in place of `ask`.
    users: Users | None = None
    # And so do agents.
    crowd: Crowd | None = None

    @property
    def busy_clients(self) -> int:
        """In a closed loop. Clients beyond the requests, or the users, have nothing to send."""
        work = len(self.users.firsts) if self.users else self.count
        return self.concurrency if self.crowd else min(self.concurrency, work)


class Plan:
    """Stages are scheduled in turn, each going on where the last left off."""

    def __init__(
        self,
        config: BenchConfig,
        counter: Counter,
        workload: Workload | None,
        warn: Callable[[str], None],
        files: DataSets | None = None,
    ) -> None:
        self.config, self.counter, self.target = config, counter, Target(config)
        load = config.load
        # Not fixed by default: a second run would find its "random" prompts cached.
        self.seed = secrets.randbelow(10**9) if load.base_seed is None else load.base_seed
        listed, self._files = self.target.models(), files or DataSets()
        self.shares, self._warn = self._shares(workload, listed, warn), warn
        self.contexts = {name: context_tokens(name, listed or {}) for name in self.shares}
        self._workload = workload and replace(workload, adapters=self.shares)
        # Of a recording that keeps its adapters, the model for the requests that have none.
        self._recorded_base: str | None = None
        if workload and self._keeps_adapters(workload):
            base = min(self.shares.keys() - {item.adapter for item in workload.trace}, default="")
            named = [item._replace(adapter=item.adapter or base) for item in workload.trace]
            self._workload, self._recorded_base = replace(workload, trace=named), base
        shared = None if workload or load.type == "sessions" else self._source(config.data)
        own = {s.name: s.data for s in load.lora_traffic_split or load.traffic_split if s.data}
        self._sources: dict[str, Source | Script | None] = {
            name: self._source(own[name], name) if name in own else shared for name in self.shares
        }
        # For a sessions load. They are set once `contexts` says which of their turns fit.
        self.agents: Agents | None = None
        self._sent = 0
        self._ordinals = np.zeros(len(self.shares), np.int64)

    def schedule(self, number: int, stage: Stage, closed: bool = False) -> Schedule:
        """`closed` makes it a closed loop, whatever the load's type."""
        if self.agents:
            return self._of_agents(number, stage, self.agents)
        count, names, first = stage.count, list(self.shares), self._sent
        self._sent += count
        rng = np.random.default_rng([self.seed, first])
        closed = closed or self.config.load.type == "concurrent"
        sources, times = self._sources, None
        if self._workload:
            items = self._workload.items(count, self.seed, skip=first)
            sources = dict.fromkeys(names, data.from_items(items, first, self.seed, self.counter))
            places = {name: place for place, name in enumerate(names)}
            adapters = np.array([places[item.adapter] for item in items])
            times = None if closed else self._item_times(items, stage, rng)
        else:
            counts = list(split.counts(self.shares, count).values())
            adapters = rng.permutation(np.repeat(np.arange(len(names), dtype=np.int32), counts))
            times = None if closed else self._times(stage, rng)
        ordinals = self._next_ordinals(adapters)

        def ask(index: int) -> tuple[str, RequestSpec]:
            name = names[adapters[index]]
            source = sources[name]
            assert callable(source)
            return name, source(Slot(first + index, name, int(ordinals[index]), self.shares[name]))

        concurrency = stage.concurrency_level or 0 if closed else 0
        schedule = Schedule(number, count, times, concurrency, None if closed else stage.rate, ask)
        if self._workload and any(item.pause is not None for item in items):
            users = self._users_of_sessions(items, times)
        elif self._workload and self.config.load.real_answers:
            users = self._users_of_items(items, first)
        elif any(isinstance(each, Script) for each in sources.values()):
            users = self._users_of_scripts(schedule, adapters, ordinals, first)
        else:
            return schedule
        if len(users.firsts) < min(concurrency, count):
            self._warn(f"{len(users.firsts)} users cannot keep {concurrency} clients busy")
        return replace(schedule, users=users)

    def _of_agents(self, number: int, stage: Stage, agents: Agents) -> Schedule:
        assert stage.sessions and stage.duration
        shares = self.shares if self._recorded_base is None else None
        # Each stage has sessions of its own, which no server has cached.
        replays = agents.replays(self.seed * MAX_STAGES + number, shares)
        crowd = Crowd(replays, self._recorded_base or "", self.config.load.warmup, stage.duration)
        return Schedule(number, 0, None, stage.sessions, None, _no_request, crowd=crowd)

    def _source(self, given: Data, owner: str = "") -> Source | Script:
        make = data.script if self.config.load.waits_for_answers(given) else data.source
        return make(given, self.seed, self.counter, owner, self._files)

    def _users_of_items(self, items: Sequence[Item], first: int) -> Users:
        writer, think_time = Writer(self.seed, self.counter.words()), self.config.load.think_time

        def open_at(index: int) -> User:
            turns = conversations.from_items([items[i] for i in users.requests_from(index)], writer)
            return User(items[index].adapter, turns, (self.seed, first + index), think_time)

        users = Users(np.array([item.conversation for item in items]), open_at)
        return users

    def _users_of_sessions(self, items: Sequence[Item], times: NDArray[np.float64] | None) -> Users:
        writer = Writer(self.seed, self.counter.words())

        def open_at(index: int) -> User:
            places = list(users.requests_from(index))
            planned = None if times is None else times[places].tolist()
            return TraceUser([items[place] for place in places], planned, writer)

        users = Users(np.array([item.conversation for item in items]), open_at)
        return users

    def _users_of_scripts(
        self,
        schedule: Schedule,
        adapters: NDArray[np.int32],
        ordinals: NDArray[np.int64],
        first: int,
    ) -> Users:
        """Each adapter has its share of the users, who take its requests in turn."""
        load, names = self.config.load, list(self.shares)

        def count_of(name: str) -> int:
            if not isinstance(script := self._sources[name], Script):
                return schedule.count
            users = load.users or script.users or schedule.concurrency or DEFAULT_USERS
            return max(1, round(users * self.shares[name]))

        seats = ordinals % np.array([*map(count_of, names)])[adapters]

        def open_at(index: int) -> User:
            name = names[adapters[index]]
            if not isinstance(script := self._sources[name], Script):
                return User(name, conversations.single(schedule.ask(index)[1]), (self.seed, index))
            seat = Seat(first, name, int(seats[index]), count_of(name))
            fits = 0 if script.fits_tokens is None else script.fits_tokens or self.contexts[name]
            think_time = load.think_time or script.think_time
            return User(name, script.turns(seat), (self.seed, seat), think_time, fits)

        return Users(seats * len(names) + adapters, open_at)

    def _times(self, stage: Stage, rng: np.random.Generator) -> NDArray[np.float64]:
        """Exactly the stage's count within its length, as inference-perf has it."""
        count, arrivals = stage.count, self.config.load.arrivals
        shape = BURSTY_SHAPE if arrivals == "bursty" else 1.0
        gaps = np.ones(count) if arrivals == "even" else rng.gamma(shape, size=count) + 1e-12
        times: NDArray[np.float64] = (gaps.cumsum() - gaps) * (
            count / (stage.rate or 1) / gaps.sum()
        )
        return times

    def _item_times(
        self, items: Sequence[Item], stage: Stage, rng: np.random.Generator
    ) -> NDArray[np.float64]:
        if "arrivals" in self.config.load.model_fields_set:
            return self._times(stage, rng)
        times = np.array([item.at for item in items], np.float64)
        if self._workload and self._workload.trace and (span := times[-1] - times[0]):
            # This part of a trace may be far busier or quieter than the trace's mean.
            times *= (len(times) - 1) / span
        scaled: NDArray[np.float64] = (times - times[0]) / (stage.rate or 1)
        return scaled

    def _next_ordinals(self, adapters: NDArray[np.int32]) -> NDArray[np.int64]:
        """How many requests each one's adapter has had before it."""
        counts = np.bincount(adapters, minlength=len(self.shares))
        offsets = np.repeat(self._ordinals - (counts.cumsum() - counts), counts)
        ordinals = np.empty(len(adapters), np.int64)
        ordinals[adapters.argsort(kind="stable")] = np.arange(len(adapters)) + offsets
        self._ordinals += counts
        return ordinals

    def _keeps_adapters(self, workload: Workload) -> bool:
        """A recording names each request's adapter, unless a split is given to replace them."""
        load = self.config.load
        given = load.lora_traffic_split or load.traffic_split or load.zipf is not None
        return not given and any(item.adapter for item in workload.trace)

    def _shares(
        self,
        workload: Workload | None,
        listed: Mapping[str, Any] | None,
        warn: Callable[[str], None],
    ) -> Mapping[str, float]:
        load = self.config.load
        given = load.lora_traffic_split or load.traffic_split
        if given:
            shares = split.normalized([(share.name, share.split) for share in given])
        elif load.zipf is not None:
            adapters = [name for name, entry in (listed or {}).items() if entry.get("parent")]
            if not adapters:
                raise BenchError("a Zipf law needs adapters, and the server lists none")
            shares = split.zipf(adapters, load.zipf)
        elif workload and workload.adapters:
            shares = dict(workload.adapters)
        else:
            bases = (name for name, entry in (listed or {}).items() if not entry.get("parent"))
            if not (model := self.config.server.model_name or next(bases, "")):
                raise BenchError("the server lists no base model; name one with --model")
            trace = workload.trace if workload else ()
            seen = collections.Counter(item.adapter or model for item in trace)
            shares = {name: count / len(trace) for name, count in seen.items()} or {model: 1.0}
        if listed:
            check_names(shares, listed)
        else:
            warn("the server has no /v1/models, so model names were not checked")
        return shares


def _no_request(index: int) -> tuple[str, RequestSpec]:
    raise IndexError(index)
