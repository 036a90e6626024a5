"""Reads a load test's report, new or stored, one stage at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from warmroute.report import noise, recorded, words
from warmroute.report.bench import (
    CAPACITY_NOTE,
    LATE_NOTE,
    NO_CAPACITY_NOTE,
    STOPPED_NOTE,
    Report,
    late_note,
)
from warmroute.report.capacity import ATTAINMENT
from warmroute.report.chart import Line
from warmroute.report.lifecycle import Summary
from warmroute.report.table import Bad
from warmroute.report.turns import Turns

PASS_PERCENT = 100 * ATTAINMENT
TIMES = {
    "TTFT": "time_to_first_token",
    "TPOT": "time_per_output_token",
    "latency": "request_latency",
}
# Rates or sizes that differ by less than this share are taken to be alike.
ALIKE = 0.1


@dataclass(frozen=True)
class Group:
    """Some requests: those of a stage, an adapter or a server."""

    summary: Summary

    @property
    def count(self) -> int:
        return int(self.summary["load_summary"]["count"])

    @property
    def failed(self) -> int:
        return int(self.summary["failures"]["count"])

    @property
    def answered(self) -> float:
        """In percent."""
        return 100 * (1 - self.failed / self.count)

    @property
    def on_target(self) -> float | None:
        """In percent; None without targets."""
        goodput = self.summary["successes"].get("goodput_metrics")
        return float(goodput["goodput_percentage"]) if goodput else None

    @property
    def on_target_cell(self) -> str:
        if (percent := self.on_target) is None:
            return "-"
        return (Bad if percent < PASS_PERCENT else str)(f"{percent:.1f}%")

    @property
    def cached_share(self) -> float | None:
        """Of the prompt tokens. None if the server did not say."""
        prompts = self.summary["successes"]["prompt_tokens"]
        return None if prompts["cached"] is None else prompts["cached"] / (prompts["total"] or 1)

    @property
    def merit(self) -> tuple[float, float]:
        """Sorts the worst first."""
        share = self.answered if self.on_target is None else self.on_target
        return share, -(self.seconds("latency", "p99") or 0)

    def seconds(self, time: str, percentile: str = "median") -> float | None:
        stat = self.summary["successes"]["latency"][TIMES[time]]
        return float(stat[percentile]) if stat else None

    def curve(self, time: str) -> Line:
        """Milliseconds by percentile."""
        stat = self.summary["successes"]["latency"][TIMES[time]] or {}
        named = {"p50" if key == "median" else key: value for key, value in stat.items()}
        return sorted((float(key[1:]), 1000 * v) for key, v in named.items() if key.startswith("p"))


@dataclass(frozen=True)
class Stage(Group):
    number: int
    # None if the stage was too short, or the report is older than they are.
    slices: dict[str, list[Any]] | None
    adapters: dict[str, Group]
    # None unless its clients were agents.
    turns: Turns | None = None
    # The run was stopped in it, so it lacks the requests that were slow to end.
    was_cut: bool = False

    @property
    def rate(self) -> float:
        """0 in a closed loop."""
        return float(self.summary["load_summary"]["requested_rate"] or 0)

    @property
    def sent_rate(self) -> float:
        return float(self.summary["load_summary"]["achieved_rate"] or 0)

    @property
    def size(self) -> float:
        """The rate, or the number of clients."""
        return self.rate or float(self.summary["load_summary"]["concurrency"])

    @property
    def load(self) -> str:
        """Two stages with the same text had the same load."""
        return f"{words.number(self.rate)}/s" if self.rate else self.load_in_words

    @property
    def load_in_words(self) -> str:
        return words.a_second(self.rate) if self.rate else words.count(int(self.size), self.sender)

    @property
    def sender(self) -> str:
        return "agent" if self.turns else "client"

    @property
    def length(self) -> float:
        """In requests. Agents send more to a faster server, so theirs is in seconds."""
        if self.turns:
            return float(self.turns["seconds"])
        return self.count

    @property
    def length_in_words(self) -> str:
        return f"{words.number(self.length)} {'seconds' if self.turns else 'requests'}"

    @property
    def strayed(self) -> bool:
        """Whether it sent at another rate, by more than random arrivals explain."""
        if not (self.rate and self.sent_rate):
            return False
        return abs(self.sent_rate / self.rate - 1) > max(ALIKE, 3 / math.sqrt(self.count))

    def on_target_margin(self) -> float | None:
        """In points."""
        if not self.slices or (margin := noise.margin(self.slices["on_target"])) is None:
            return None
        return max(margin, noise.least_margin(self.on_target or 0, self.count))

    def latency_margin(self) -> float | None:
        """Of the median, in seconds."""
        medians = self.slices["median_latency"] if self.slices else []
        return noise.margin([median for median in medians if median is not None])


def gravity(note: str) -> int:
    """Sorts first the notes that put every figure in doubt."""
    gravest = (STOPPED_NOTE, LATE_NOTE)
    return next((n for n, start in enumerate(gravest) if note.startswith(start)), len(gravest))


class Run:
    def __init__(self, report: Report, name: str = "") -> None:
        self.report, self.name = report, name
        # For sentences, where a name such as after would read as a word.
        self.quoted = f'"{name}"'
        self.targets: dict[str, float] = report["targets"]
        self.capacity: float | None = report["capacity"]
        # Answers a second, from a sweep without targets; otherwise 0.
        self.saturation = float(report.get("saturation") or 0)
        self.stages = list(self._stages())
        # A sweep may try a rate again for longer, and then the later stage counts.
        self.by_load = {s.load: s for s in sorted(self.stages, key=lambda stage: stage.size)}
        # Empty in the oldest reports.
        self.setup: dict[str, Any] = report.get("setup") or {}
        # "new", "seeded" or "fixed": whether an earlier run can have sent them.
        self.prompts: str = self.setup.get("prompts", "seeded")
        self.notes = self._notes()
        self.why_no_capacity = self._why_no_capacity()
        self.is_sweep = self.capacity is not None or bool(self.why_no_capacity)

    @property
    def main_stage(self) -> Stage:
        """The highest load that passed, or else the lightest. Without targets, the highest."""
        stages = list(self.by_load.values())
        if not self.targets:
            return stages[-1]
        passed = [stage for stage in stages if (stage.on_target or 0) >= PASS_PERCENT]
        passed = [stage for stage in passed if stage.size <= (self.capacity or math.inf)]
        return passed[-1] if passed else stages[0]

    def capacity_range(self) -> tuple[float | None, float | None]:
        """The nearest rates at which a stage passed, and failed, by more than its noise."""
        passed, failed = [], []
        for stage in self.by_load.values():
            if self.capacity and (margin := stage.on_target_margin()) is not None:
                lead = (stage.on_target or 0) - PASS_PERCENT
                if lead >= margin and stage.rate <= self.capacity:
                    passed.append(stage.rate)
                elif lead < -margin and stage.rate >= self.capacity:
                    failed.append(stage.rate)
        return max(passed, default=None), min(failed, default=None)

    def requests_before(self, stage: Stage) -> int:
        return sum(each.count for each in self.stages if each.number < stage.number)

    def on_target_curve(self) -> Line:
        return [(s.size, s.on_target) for s in self.by_load.values() if s.on_target is not None]

    def settings(self) -> dict[str, str]:
        shown = {"Targets": words.targets(self.targets)}
        if not (setup := self.setup):
            return shown | {"URL, date, seed and others": "not recorded in this report"}
        return shown | {
            "URL": str(setup["url"]),
            "Started": str(setup["started_at"]),
            "Seed": str(setup["seed"]),
            "warmroute": str(setup["warmroute"]),
            **{key: words.setting(value) for key, value in setup["config"].items()},
            **recorded.files(self.report),
        }

    def _notes(self) -> list[str]:
        """The gravest first. The note on lateness is made anew, as older reports have many."""
        left_out = (CAPACITY_NOTE, NO_CAPACITY_NOTE, LATE_NOTE)
        notes = [note for note in self.report["notes"] if not note.startswith(left_out)]
        return sorted(filter(None, dict.fromkeys([*notes, late_note(self.report)])), key=gravity)

    def _why_no_capacity(self) -> str:
        searched = self.targets and any(
            k.startswith("load.sweep") for k in self.setup.get("config", ())
        )
        if searched and self.capacity is None and self.report["stopped_by"]:
            return f"{NO_CAPACITY_NOTE}the sweep did not finish."
        return "".join(note for note in self.report["notes"] if note.startswith(NO_CAPACITY_NOTE))

    def _stages(self) -> Iterator[Stage]:
        slices, adapters = self.report.get("slices"), self.report["adapter_stages"]
        for number, summary in enumerate(self.report["stages"]):
            if summary:
                own = {name: Group(each[number]) for name, each in adapters.items() if each[number]}
                turns = self.report["turns"][number] if "turns" in self.report else None
                cut = bool(self.report["stopped_by"]) and number == len(self.report["stages"]) - 1
                yield Stage(summary, number, slices[number] if slices else None, own, turns, cut)
