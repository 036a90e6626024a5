"""Runs a cycle: the handler picks profiles, and each profile filters, scores and picks."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from warmroute.core.admission.priorities import PriorityPolicy
from warmroute.core.admission.queues import FlowRules
from warmroute.core.api.flow_plugins import Detector
from warmroute.core.api.plugin import Filter, Picker, Plugin, ProfileHandler, Scorer, Screener
from warmroute.core.api.records import Cycle, Endpoint, ProfileResult
from warmroute.core.api.request import Refusal, Request

log = logging.getLogger(__name__)


class Stopwatch(Protocol):
    """Times the plugins of a cycle now and then, for the metrics."""

    # The first cycle from then on is to be timed.
    due_at: float

    def start(self, now: float) -> None: ...

    def lap(self, plugin: Plugin, point: str) -> None:
        """The plugin has just returned. `point` is llm-d's name for what it was asked."""


@dataclass(slots=True)
class Profile:
    filters: Sequence[Filter]
    scorers: Sequence[tuple[Scorer, float]]
    picker: Picker

    def run(self, cycle: Cycle, watch: Stopwatch | None = None) -> ProfileResult:
        result = ProfileResult(self.picker)
        endpoints = cycle.candidates
        plugin: Plugin = self.picker
        try:
            for plugin in self.filters:
                kept = plugin.filter(cycle, endpoints)
                if watch:
                    watch.lap(plugin, "Filter")
                result.filtered.append((plugin.name, endpoints, kept))
                if not kept:
                    return result
                endpoints = kept
            result.survivors = endpoints
            count = len(endpoints)
            totals = [0.0] * count
            shared = 0.0
            for plugin, weight in self.scorers:
                scores = plugin.score(cycle, endpoints)
                if watch:
                    watch.lap(plugin, "Scorer")
                if len(scores) != count:
                    raise ValueError(f"gave {len(scores)} scores for {count} endpoints")
                result.scored.append((plugin.name, weight, scores))
                # The conditions clamp to 0..1, and NaN to 0. Most scorers rate all endpoints
                # alike most of the time, and finding that out is cheaper than adding.
                first = scores[0]
                if scores.count(first) == count:
                    shared += weight * (first if 0.0 <= first <= 1.0 else first > 1.0)
                else:
                    totals = [
                        total + weight * (s if 0.0 <= s <= 1.0 else s > 1.0)
                        for total, s in zip(totals, scores)  # noqa: B905
                    ]
            result.totals = [total + shared for total in totals] if shared else totals
            plugin = self.picker
            result.picks = plugin.pick(cycle, endpoints, result.totals)
            if watch:
                watch.lap(plugin, "Picker")
        except Refusal:
            raise
        except Exception as error:
            raise _failure(plugin) from error
        return result


@dataclass(slots=True)
class Scheduler:
    handler: ProfileHandler
    profiles: Mapping[str, Profile]
    # Every plugin of the config, each after those that it depends on.
    plugins: Sequence[Plugin]
    # Without one, no request is shed.
    detector: Detector | None = None
    # Without them, flow control is off.
    flow_rules: FlowRules | None = None
    stopwatch: Stopwatch | None = None
    priority_policy: PriorityPolicy | None = field(init=False)
    _on_arrival: list[Plugin] = field(init=False)
    _screeners: list[Screener] = field(init=False)
    _on_admit: list[Plugin] = field(init=False)
    _on_picked: list[Plugin] = field(init=False)

    def __post_init__(self) -> None:
        policies = (p for p in self.plugins if isinstance(p, PriorityPolicy))
        self.priority_policy = next(policies, None)
        self._on_arrival = [p for p in self.plugins if type(p).on_arrival is not Plugin.on_arrival]
        self._screeners = [p for p in self.plugins if isinstance(p, Screener)]
        self._on_admit = [p for p in self.plugins if type(p).on_admit is not Plugin.on_admit]
        self._on_picked = [p for p in self.plugins if type(p).on_picked is not Plugin.on_picked]

    def announce(self, request: Request) -> None:
        for plugin in self._on_arrival:
            try:
                plugin.on_arrival(request)
            except Exception:
                log.exception("plugin %s failed", plugin.name)

    def has_dropped(self, endpoint: Endpoint, adapter: str) -> bool:
        """See `Picker.has_dropped`. A picker that fails has no say."""
        for profile in self.profiles.values():
            try:
                if profile.picker.has_dropped(endpoint, adapter):
                    return True
            except Exception:
                log.exception("plugin %s failed", profile.picker.name)
        return False

    def schedule(self, cycle: Cycle) -> Sequence[Endpoint]:
        """The primary profile's picks, never empty."""
        results, watch = cycle.results, None
        if self.stopwatch and cycle.now >= self.stopwatch.due_at:
            watch = self.stopwatch
            watch.start(cycle.now)
        plugin: Plugin = self.handler
        try:
            for plugin in self._screeners:
                cycle.candidates = plugin.screen(cycle)
                if watch:
                    watch.lap(plugin, "Screener")
            if self._on_admit and cycle.first:
                for plugin in self._on_admit:
                    plugin.on_admit(cycle)
                    if watch:
                        watch.lap(plugin, "Admission")
            plugin = self.handler
            while names := self.handler.next_profiles(cycle):
                if watch:
                    watch.lap(plugin, "ProfilePicker")
                for name in names:
                    if name in results:
                        raise ValueError(f'asked for profile "{name}" twice')
                    results[name] = self.profiles[name].run(cycle, watch)
            cycle.primary = self.handler.primary(cycle)
            primary = results[cycle.primary]
            if watch:
                watch.lap(plugin, "ProcessProfilesResults")
            for plugin in self._on_picked:
                plugin.on_picked(cycle)
                if watch:
                    watch.lap(plugin, "PreRequest")
        except Refusal:
            raise
        except Exception as error:
            raise _failure(plugin) from error
        if not primary.picks:
            emptied = not primary.survivors
            culprit = primary.filtered[-1][0] if emptied else "the picker"
            message = f'No server passed {culprit} in profile "{cycle.primary}".'
            raise Refusal(429, "no_eligible_endpoint", message, "rejected-saturated")
        return primary.picks


def _failure(plugin: Plugin) -> Refusal:
    log.exception("plugin %s failed", plugin.name)
    return Refusal(500, "plugin_failed", f'Routing plugin "{plugin.name}" failed.')
