"""Which of two load tests did better, and what makes them unlike."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from warmroute.report import turns, words
from warmroute.report.bench_run import TOO_SHORT, why_missed
from warmroute.report.stages import ALIKE, PASS_PERCENT, Run, Stage
from warmroute.report.table import milliseconds

# The keys of a config that shape the traffic. Rates and targets have warnings of their own.
_TRAFFIC = ("data.", "api.", "load.", "server.ignore_eos")
_NOT_TRAFFIC = ("load.stages", "load.sweep", "load.num_workers")


class _Lead(NamedTuple):
    # The first run's figure less the second's, with the sign turned so that more is better.
    gap: float
    margin: float | None
    # How the better run did, and then the margin with its unit.
    words: str
    margin_words: str

    @property
    def is_clear(self) -> bool:
        return self.margin is not None and abs(self.gap) > self.margin


@dataclass(frozen=True)
class Pair:
    first: Run
    second: Run

    @property
    def runs(self) -> tuple[Run, Run]:
        return self.first, self.second

    @property
    def same_targets(self) -> bool:
        return self.first.targets == self.second.targets

    @property
    def are_sweeps(self) -> bool:
        return self.first.is_sweep and self.second.is_sweep

    def at_equal_load(self) -> list[tuple[Stage, Stage]]:
        """From the lightest load up."""
        others = self.second.by_load
        return [(s, others[load]) for load, s in self.first.by_load.items() if load in others]

    def conclusion(self) -> list[str]:
        if self.are_sweeps and self.same_targets and None not in self._capacities():
            found = list(self._by_capacity())
        elif self.first.saturation and self.second.saturation:
            found = list(self._by_saturation())
        else:
            found = list(self._by_equal_load())
        if any(self._unlike_traffic()):
            found.append("The runs sent unlike traffic, which may explain any difference.")
        return found

    def warnings(self) -> Iterator[str]:
        if not self.same_targets:
            each = (f"{run.quoted} has {words.targets(run.targets)}" for run in self.runs)
            yield (
                f"The targets differ: {'; '.join(each)}."
                " Shares on target and capacities cannot be compared."
            )
        if self.first.is_sweep != self.second.is_sweep:
            yield "Only one of the runs is a sweep, so capacities cannot be compared."
        elif not self.are_sweeps and self.first.by_load.keys() != self.second.by_load.keys():
            each = (f"{run.quoted} ran at {words.listed(run.by_load)}" for run in self.runs)
            yield f"The loads differ: {'; '.join(each)}. Only equal loads are compared."
        yield from self._unlike_traffic()
        for run in self.runs:
            for stage in run.by_load.values():
                if stage.strayed:
                    sent = words.number(stage.sent_rate)
                    yield f"{run.quoted}: the stage at {stage.load} really sent {sent}/s."
            notes = [*run.notes, run.why_no_capacity]
            yield from (f"{run.quoted}: {note}" for note in notes if note)

    def _capacities(self) -> list[float | None]:
        return [run.capacity for run in self.runs]

    def _by_capacity(self) -> Iterator[str]:
        worse, better = sorted(self.runs, key=lambda run: run.capacity or 0)
        low, high = worse.capacity or 0, better.capacity or 0
        if not high:
            yield "Neither run is better: no rate was light enough to meet the targets."
        elif words.number(low) == words.number(high):
            yield f"Neither run is better: both have a capacity of {words.a_second(high)}."
        elif not low:
            yield (
                f"{better.quoted} is better: its capacity is {words.a_second(high)},"
                f" and {worse.quoted} met the targets at no rate."
            )
        else:
            passed, failed = better.capacity_range()[0], worse.capacity_range()[1]
            clear = bool(passed and failed and passed >= failed)
            yield (
                f"{better.quoted} {'is better' if clear else 'is ahead'}: its capacity is"
                f" {words.a_second(high)}, {words.more_than(high, low)} the {words.number(low)}"
                f" of {worse.quoted}."
            )
            if clear:
                yield (
                    f"That is beyond the noise within the runs: {better.quoted} clearly passed at"
                    f" {words.number(passed or 0)}/s, and {worse.quoted} clearly failed at"
                    f" {words.number(failed or 0)}/s."
                )
            else:
                yield self._unknown_noise() or (
                    f"That may be noise: at no rate did {better.quoted} clearly pass where"
                    f" {worse.quoted} clearly failed. Raise --duration."
                )
        for run in self.runs:
            if not run.capacity and (stage := run.main_stage):
                yield f"In {run.quoted}, even at {stage.load}, {why_missed(run, stage)}."

    def _by_saturation(self) -> Iterator[str]:
        worse, better = sorted(self.runs, key=lambda run: run.saturation)
        low, high = map(words.number, (worse.saturation, better.saturation))
        if low == high:
            yield f"Neither run is ahead: under a burst, both gave {high} answers a second."
        else:
            yield (
                f"{better.quoted} is ahead: under a burst it gave {high} answers a second,"
                f" {words.more_than(better.saturation, worse.saturation)} the {low} of"
                f" {worse.quoted}."
            )
        yield "With one burst each, whether that is noise cannot be known."

    def _by_equal_load(self) -> Iterator[str]:
        if not (shared := self.at_equal_load()):
            yield "The runs cannot be ranked: they have no load in common."
            return
        at, lead = f"At {shared[-1][0].load_in_words}", self._lead(*shared[-1])
        if not lead.gap:
            yield f"{at}, neither run is better: {lead.words}."
            return
        ahead, behind = self.runs if lead.gap > 0 else self.runs[::-1]
        verb = "is better than" if lead.is_clear else "is ahead of"
        yield f"{at}, {ahead.quoted} {verb} {behind.quoted}: {lead.words}."
        if lead.margin is None:
            yield self._unknown_noise() or f"Whether that is noise cannot be known: {TOO_SHORT}."
        elif lead.is_clear:
            yield (
                f"That is beyond the noise within the runs (±{lead.margin_words})."
                " One run of each cannot show how much runs vary."
            )
        else:
            yield f"That is within noise (±{lead.margin_words}), so it may be chance."
        for stages in shared[:-1]:
            if (other := self._lead(*stages)).is_clear and other.gap * lead.gap < 0:
                yield f"At {stages[0].load_in_words}, {behind.quoted} is better: {other.words}."

    def _lead(self, one: Stage, other: Stage) -> _Lead:
        """By the first of these that differs beyond noise: on target, failures, and latency.

        For agents, turns a second come first. If none does, by the first that differs at all.
        """
        leads = [_share_lead(one, other, "answered"), _latency_lead(one, other)]
        if self.same_targets and self.first.targets:
            leads.insert(0, _share_lead(one, other, "on_target"))
        if one.turns and other.turns:
            leads.insert(0, _turns_lead(one.turns, other.turns))
        differing = [lead for lead in leads if lead.gap] or leads[-1:]
        found = next((lead for lead in differing if lead.is_clear), differing[0])
        if found.gap * differing[0].gap < 0:
            return found._replace(words=f"{found.words}, and it trails otherwise only by noise")
        return found

    def _unknown_noise(self) -> str:
        if old := [run.quoted for run in self.runs if "slices" not in run.report]:
            return (
                "Whether that is noise cannot be known: an earlier warmroute, which did not"
                f" measure it, wrote {words.listed(old)}."
            )
        return ""

    def _unlike_traffic(self) -> Iterator[str]:
        if all("setup" in run.report for run in self.runs):
            one, other = (run.report["setup"]["config"] for run in self.runs)
            keys = [k for k in one | other if k.startswith(_TRAFFIC) and one.get(k) != other.get(k)]
            if keys := [key for key in keys if not key.startswith(_NOT_TRAFFIC)]:
                yield f"The traffic's settings differ: {words.listed(keys)}."
        for key, what in (("prompt_tokens", "prompts"), ("output_tokens", "answers")):
            means = [run.report["summary"]["successes"][key].get("mean") for run in self.runs]
            if all(means) and not math.isclose(means[0], means[1], rel_tol=ALIKE):
                each = (f"{m:,.0f} in {r.quoted}" for m, r in zip(means, self.runs, strict=True))
                yield f"The {what} differ in their mean number of tokens: {words.listed(each)}."
        if only := self.first.report["adapters"].keys() ^ self.second.report["adapters"].keys():
            adapters = words.count(len(only), "adapter")
            yield f"Only one of the runs has {adapters}, such as {min(only)}."


def _combined(one: float | None, other: float | None) -> float | None:
    return None if one is None or other is None else math.hypot(one, other)


def _share_lead(one: Stage, other: Stage, name: str) -> _Lead:
    shares = [round(getattr(stage, name), 1) for stage in (one, other)]
    margin = _combined(one.share_margin(name), other.share_margin(name))
    low, high = sorted(shares)
    said = (
        f"{high:.1f}% of requests were {name.replace('_', ' ')} against {low:.1f}%,"
        f" {high - low:.1f} points more"
    )
    if name == "on_target" and high < PASS_PERCENT:
        said += ", though neither reached 90%"
    return _Lead(shares[0] - shares[1], margin, said, f"{margin or 0:.1f} points")


def _turns_lead(one: turns.Turns, other: turns.Turns) -> _Lead:
    first, second = one["per_second"], other["per_second"]
    margin = _combined(turns.margin(one), turns.margin(other))
    low, high = map(words.number, sorted((first, second)))
    said = f"its agents finished {high} turns a second against {low}"
    gap = 0 if low == high else first - second
    return _Lead(gap, margin, said, f"{words.number(margin or 0, 2)} turns a second")


def _latency_lead(one: Stage, other: Stage) -> _Lead:
    first, second = one.seconds("latency"), other.seconds("latency")
    if first is None or second is None:
        return _Lead(0, None, "no request was answered", "")
    low, high = sorted((first, second))
    margin = _combined(one.latency_margin(), other.latency_margin())
    if milliseconds(low) == milliseconds(high):
        return _Lead(0, None, f"both have a median latency of {milliseconds(low)} ms", "")
    said = (
        f"its median latency is {milliseconds(low)} ms against {milliseconds(high)} ms,"
        f" {words.number(100 * (1 - low / high), 2)}% lower"
    )
    return _Lead(second - first, margin, said, f"{milliseconds(margin)} ms")
