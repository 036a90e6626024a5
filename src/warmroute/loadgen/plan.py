"""Turns a config into schedules: for each stage, when each request leaves and for which adapter."""

import collections
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from warmroute.loadgen import data
from warmroute.loadgen.data import Ask, Slot, Source
from warmroute.loadgen.datasets import DataSets
from warmroute.loadgen.schema import BenchConfig, Stage
from warmroute.loadgen.target import BenchError, Target, check_names
from warmroute.loadgen.tokens import Counter
from warmroute.workload import split
from warmroute.workload.catalog import Workload
from warmroute.workload.item import Item

# The shape of the gamma law for bursty gaps; 1 would be Poisson. Gaps vary three times as much.
BURSTY_SHAPE = 1 / 9


@dataclass(frozen=True)
class Schedule:
    stage: int
    count: int
    # Seconds from the stage's start; None in a closed loop.
    times: NDArray[np.float64] | None
    concurrency: int
    rate: float | None
    ask: Callable[[int], tuple[str, Ask]]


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
        self.shares = self._shares(workload, warn)
        self._workload = workload and replace(workload, adapters=self.shares)
        if workload and self._keeps_adapters(workload):
            base = min(self.shares.keys() - {item.adapter for item in workload.trace}, default="")
            named = [item._replace(adapter=item.adapter or base) for item in workload.trace]
            self._workload = replace(workload, trace=named)
        shared = None if workload else data.source(config.data, self.seed, counter, "", files)
        own = {s.name: s.data for s in load.lora_traffic_split or load.traffic_split if s.data}
        self._sources: dict[str, Source | None] = {
            name: data.source(own[name], self.seed, counter, name, files) if name in own else shared
            for name in self.shares
        }
        self._sent = 0
        self._ordinals = np.zeros(len(self.shares), np.int64)

    def schedule(self, number: int, stage: Stage) -> Schedule:
        count, names, first = stage.count, list(self.shares), self._sent
        self._sent += count
        rng = np.random.default_rng([self.seed, first])
        closed = self.config.load.type == "concurrent"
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

        def ask(index: int) -> tuple[str, Ask]:
            name = names[adapters[index]]
            source = sources[name]
            assert source is not None
            return name, source(Slot(first + index, name, int(ordinals[index]), self.shares[name]))

        concurrency = stage.concurrency_level or 0 if closed else 0
        return Schedule(number, count, times, concurrency, None if closed else stage.rate, ask)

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
        self, workload: Workload | None, warn: Callable[[str], None]
    ) -> Mapping[str, float]:
        load, listed = self.config.load, self.target.models()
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
