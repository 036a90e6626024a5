"""Searches a config's weights and parameters for the highest capacity."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any

import yaml

from warmroute.config import load_text
from warmroute.config.document import Document
from warmroute.config.validate import fields
from warmroute.core import Scorer
from warmroute.report.capacity import ATTAINMENT
from warmroute.report.policy_verdict import failed_share
from warmroute.sim.comparison import (
    attempt_at,
    find_capacities,
    find_capacity,
    run_at,
    workers,
)
from warmroute.sim.experiment import Experiment, Point

WEIGHTS = (0.1, 30.0)
# Trials asked for at once. Fixed, so that the result does not depend on the number of cores.
BATCH = 4


class NoCapacity(Exception):
    """The given config has no capacity to improve on."""


@dataclass(frozen=True)
class Knob:
    """A number in the config. `holder[key]` sets it."""

    name: str
    holder: dict[str, Any]
    key: str
    start: float
    low: float
    high: float
    whole: bool = False


@dataclass(frozen=True)
class Tuned:
    config: str
    # False if the winner did no better on the unseen seeds, or failed more. `config` is the input.
    improved: bool
    values: dict[str, tuple[float, float]]
    # Capacities or turns a second, on the unseen seeds. For a None, `notes` say why.
    before: list[float | None]
    after: list[float | None]
    notes: list[str]
    # In each run of the search.
    requests: int
    # Whether the winner failed a larger share of its requests on the unseen seeds.
    fails_more: bool


class Space:
    """What can be searched in a config. It adds no plugin, and no parameter that llm-d lacks."""

    def __init__(self, text: str, name: str) -> None:
        plugins = {plugin.name: plugin for plugin in load_text(text, name).scheduler.plugins}
        self._root = copy.deepcopy(Document(text, name).data)
        self.knobs = [*self._weights(plugins), *self._parameters(plugins)]

    def text(self, values: Sequence[float]) -> str:
        for knob, value in zip(self.knobs, values, strict=True):
            knob.holder[knob.key] = round(value) if knob.whole else value
        return yaml.safe_dump(self._root, sort_keys=False)

    def _weights(self, plugins: dict[str, Any]) -> Iterator[Knob]:
        key = _key(self._root, "schedulingProfiles")
        if not self._root.get(key) and sum(isinstance(p, Scorer) for p in plugins.values()) > 1:
            steps = [{"pluginRef": name} for name, _ in self._declared()]
            self._root[key] = [{"name": "default", "plugins": steps}]
        for profile in self._root.get(key) or ():
            named = [
                (step[_key(step, "pluginRef")], step) for step in _get(profile, "plugins") or ()
            ]
            scorers = [
                (name, step) for name, step in named if isinstance(plugins[str(name)], Scorer)
            ]
            for index, (name, step) in enumerate(scorers if len(scorers) > 1 else ()):
                start = float(1 if (given := _get(step, "weight")) is None else given)
                label = f"{_get(profile, 'name')}[{index}] {name} weight"
                if start > 0:
                    low, high = min(WEIGHTS[0], start), max(WEIGHTS[1], start)
                    yield Knob(label, step, _key(step, "weight"), start, low, high)

    def _parameters(self, plugins: dict[str, Any]) -> Iterator[Knob]:
        for name, entry in self._declared():
            params = plugins[name].params
            given = _get(entry, "parameters") or {}
            for attribute, (alias, field) in zip(
                type(params).model_fields, fields(type(params)).items(), strict=True
            ):
                extra = field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}
                bounds: Any = extra.get("search")
                if not bounds or (extra.get("only_if_given") and _key(given, alias) not in given):
                    continue
                entry[_key(entry, "parameters")] = given
                start = getattr(params, attribute)
                low, high = min(bounds[0], start), max(bounds[1], start)
                whole = field.annotation is int
                yield Knob(f"{name} {alias}", given, _key(given, alias), start, low, high, whole)

    def _declared(self) -> list[tuple[str, dict[str, Any]]]:
        entries = _get(self._root, "plugins") or ()
        return [(str(_get(entry, "name") or _get(entry, "type")), entry) for entry in entries]


@dataclass(frozen=True)
class Search:
    base: Experiment
    text: str
    space: Space
    trials: int
    check_seeds: Sequence[int]
    # With it, the search is for the most turns a second from this many agents.
    sessions: int | None = None

    def run(self, jobs: int | None, on_trial: Callable[[], None]) -> Tuned:
        with workers(self.base, jobs) as pool:
            if self.sessions:
                return self._for_turns(pool, self.sessions, on_trial)
            seed, requests = self.base.seed, self.base.requests
            given = pool.submit(find_capacity, self.text, seed, requests, None).result().capacity
            if not given.rate:
                raise NoCapacity(f"with {given.length:,.0f} requests, {given.note}")
            requests = int(given.length)
            values, best = self._search(pool, given.rate, requests, on_trial)
            tuned = self.space.text(values)
            guesses = [(self.text, given.rate), (tuned, best)]
            checks = [find_capacities(pool, guesses, s, requests) for s in self.check_seeds]
            before, after = (
                [each.capacity.rate for each in side] for side in zip(*checks, strict=True)
            )
            # Failures are compared at one load, which the given config holds.
            loads = [(s, rate) for s, rate in zip(self.check_seeds, before, strict=True) if rate]
            of_given, of_tuned = (
                _points(pool, [(text, s, requests, rate) for s, rate in loads])
                for text in (self.text, tuned)
            )
        notes = [each.capacity.note for pair in checks for each in pair if each.capacity.note]
        fails_more = _fails_more(of_given, of_tuned, requests)
        return self._tuned(values, before, after, notes, requests, fails_more)

    def _tuned(
        self,
        values: Sequence[float],
        before: list[float | None],
        after: list[float | None],
        notes: list[str],
        requests: int,
        fails_more: bool,
    ) -> Tuned:
        established = None not in (*before, *after)
        is_faster = established and sum(filter(None, after)) > sum(filter(None, before))
        improved = is_faster and not fails_more
        changes = {k.name: (k.start, v) for k, v in zip(self.space.knobs, values, strict=True)}
        config = self.space.text(values) if improved else self.text
        return Tuned(config, improved, changes, before, after, notes, requests, fails_more)

    def _for_turns(
        self, pool: ProcessPoolExecutor, sessions: int, on_trial: Callable[[], None]
    ) -> Tuned:
        def points(runs: Iterable[tuple[str, int]]) -> list[Point]:
            return _points(pool, [(text, seed, requests, sessions) for text, seed in runs])

        def turns(runs: Iterable[tuple[str, int]]) -> list[float]:
            return [point.throughput for point in points(runs)]

        seed, requests = self.base.seed, self.base.requests
        best, (most,) = [knob.start for knob in self.space.knobs], turns([(self.text, seed)])
        for study, trials, drawn in self._batches():
            found = turns((self.space.text(values), seed) for values in drawn)
            for trial, values, each in zip(trials, drawn, found, strict=True):
                study.tell(trial, each)
                if each > most:
                    best, most = values, each
                on_trial()
        given, tuned = (
            points((text, seed) for seed in self.check_seeds)
            for text in (self.text, self.space.text(best))
        )
        before, after = ([point.throughput for point in side] for side in (given, tuned))
        fails_more = _fails_more(given, tuned, requests)
        return self._tuned(best, [*before], [*after], [], requests, fails_more)

    def _batches(self) -> Iterator[tuple[Any, list[Any], list[list[float]]]]:
        """The study, some of its trials, and the values that each of them drew."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(seed=self.base.seed, n_startup_trials=2 * BATCH)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for done in range(0, self.trials, BATCH):
            trials = [study.ask() for _ in range(min(BATCH, self.trials - done))]
            yield study, trials, [[_draw(t, knob) for knob in self.space.knobs] for t in trials]

    def _search(
        self,
        pool: ProcessPoolExecutor,
        capacity: float,
        requests: int,
        on_trial: Callable[[], None],
    ) -> tuple[list[float], float]:
        """One run a trial, just above the best capacity so far. Only a trial that holds that
        rate is worth a full search for its own capacity."""
        best, seed = [knob.start for knob in self.space.knobs], self.base.seed
        for study, trials, drawn in self._batches():
            texts, rate = [self.space.text(values) for values in drawn], capacity * 1.01
            attempts = [pool.submit(attempt_at, text, seed, requests, rate) for text in texts]
            points = [attempt.result() for attempt in attempts]
            searches = [
                pool.submit(find_capacity, text, seed, requests, rate * 1.04)
                if point and point.attainment >= ATTAINMENT
                else None
                for text, point in zip(texts, points, strict=True)
            ]
            for trial, values, point, search in zip(trials, drawn, points, searches, strict=True):
                found = search.result().capacity.rate if search else None
                study.tell(trial, found or _rough_capacity(point))
                if found and found > capacity:
                    best, capacity = values, found
                on_trial()
        return best, capacity


def _points(pool: ProcessPoolExecutor, runs: Iterable[tuple[str, int, int, float]]) -> list[Point]:
    futures = [pool.submit(run_at, *run) for run in runs]
    return [future.result() for future in futures]


def _fails_more(given: Sequence[Point], tuned: Sequence[Point], requests: int) -> bool:
    before, after = (failed_share([*map(asdict, side)], requests) for side in (given, tuned))
    return after > before


def _rough_capacity(point: Point | None) -> float:
    """Only to rank the losers for the sampler."""
    return point.rate / 1.01 * math.sqrt(min(point.attainment / ATTAINMENT, 1)) if point else 0.0


def _draw(trial: Any, knob: Knob) -> float:
    log = knob.low > 0 and knob.high / knob.low >= 10
    value: float = trial.suggest_float(knob.name, knob.low, knob.high, log=log)
    return round(value) if knob.whole else float(f"{value:.3g}")


def _key(mapping: dict[str, Any], name: str) -> str:
    """The name as this mapping spells it."""
    return next((key for key in mapping if key.lower() == name.lower()), name)


def _get(mapping: dict[str, Any], name: str) -> Any:
    return mapping.get(_key(mapping, name))
