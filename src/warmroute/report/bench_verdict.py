"""Which of two load tests did better, or why neither can be said to have."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from warmroute.report import leads, likeness, words
from warmroute.report.bench import UNSTEADY_NOTE
from warmroute.report.bench_run import TOO_SHORT, why_missed
from warmroute.report.leads import Lead
from warmroute.report.stages import PASS_PERCENT, Run, Stage, gravity

UNLIKE = "The runs cannot be ranked, because they were not alike."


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

    @cached_property
    def judged(self) -> tuple[Stage, Stage] | None:
        """The stages at the highest common load, among those of one length if there are any."""
        shared = self.at_equal_load()
        as_long = [stages for stages in shared if likeness.are_as_long(*stages)] or shared
        return as_long[-1] if as_long else None

    def conclusion(self) -> list[str]:
        searched = self.are_sweeps and self.same_targets
        if searched and all(run.capacity is not None for run in self.runs):
            unlike, verdict = likeness.of_sweeps(self.runs), self._by_capacity()
        elif self.first.saturation and self.second.saturation:
            unlike, verdict = likeness.of_sweeps(self.runs), self._by_saturation()
        elif not (stages := self.judged):
            return ["The runs cannot be ranked: they have no load in common."]
        elif searched and all((stage.on_target or 0) >= PASS_PERCENT for stage in stages):
            # Speed at a light load says nothing of capacity.
            unknown = words.listed(run.quoted for run in self.runs if run.capacity is None)
            return [
                f"The runs cannot be ranked: no capacity was found for {unknown}, and both passed"
                f" at {stages[0].load}, the highest load at which they can be compared."
            ]
        else:
            unlike, verdict = likeness.of_stages(self.runs, stages), self._by_equal_load(stages)
        if reasons := list(unlike):
            return [UNLIKE, *reasons, *self._failures()]
        return list(verdict)

    def warnings(self) -> Iterator[str]:
        """The gravest first, and none that the conclusion gives."""
        notes = sorted(dict.fromkeys([*self.first.notes, *self.second.notes]), key=gravity)
        if not any(stage.turns for stage in self.judged or ()):  # No other rate is compared.
            notes = [note for note in notes if not note.startswith(UNSTEADY_NOTE)]
        yield from (self._whose(note) for note in notes if gravity(note) < gravity(""))
        for run in self.runs:
            if strayed := [stage for stage in run.by_load.values() if stage.strayed]:
                each = (f"{words.number(stage.sent_rate)} of {stage.load}" for stage in strayed)
                yield f"{run.quoted} really sent {words.listed(each)}."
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
        if only := self.first.report["adapters"].keys() ^ self.second.report["adapters"].keys():
            adapters = words.count(len(only), "adapter")
            yield f"Only one of the runs has {adapters}, such as {min(only)}."
        missing = (run.why_no_capacity for run in self.runs if not run.report["stopped_by"])
        yield from map(self._whose, filter(None, dict.fromkeys(missing)))
        yield from (self._whose(note) for note in notes if gravity(note) == gravity(""))

    def _failures(self) -> Iterator[str]:
        for run, other in (self.runs, self.runs[::-1]):
            if more := _fails_more(run.stages, other.stages):
                yield f"{run.quoted} failed more: {more}."

    def _whose(self, note: str) -> str:
        names = [run.quoted for run in self.runs if note in (*run.notes, run.why_no_capacity)]
        return f"{words.listed(names)}: {note}"

    def _by_capacity(self) -> Iterator[str]:
        worse, better = sorted(self.runs, key=lambda run: run.capacity or 0)
        low, high = worse.capacity or 0, better.capacity or 0
        if not high:
            yield "Neither run is better: no rate was light enough to meet the targets."
        elif words.number(low) == words.number(high):
            yield f"Neither run is better: both have a capacity of {words.a_second(high)}."
        elif more := _fails_more(_up_to(better, low), _up_to(worse, low)):
            yield (
                f"Neither run is better: {better.quoted} has the higher capacity,"
                f" {words.a_second(high)} against {words.number(low)}, but at light loads {more}."
            )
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
        elif more := _fails_more(better.stages, worse.stages):
            yield (
                f"Neither run is ahead: under a burst {better.quoted} gave {high} answers a second"
                f" against {low}, but in its stages {more}."
            )
        else:
            yield (
                f"{better.quoted} is ahead: under a burst it gave {high} answers a second,"
                f" {words.more_than(better.saturation, worse.saturation)} the {low} of"
                f" {worse.quoted}."
            )
        yield "With one burst each, whether that is noise cannot be known."

    def _by_equal_load(self, stages: tuple[Stage, Stage]) -> Iterator[str]:
        at, lead = f"At {stages[0].load_in_words}", self._lead(stages)
        if not lead.gap:
            yield f"{at}, neither run is better: {lead.words}."
            return
        ahead, behind = self.runs if lead.gap > 0 else self.runs[::-1]
        alike = [each for each in self.at_equal_load() if likeness.are_as_long(*each)]
        if more := _undone(lead, [stages]):
            yield f"{at}, neither run is better: {ahead.quoted} is faster, but {more}."
            yield f"In {ahead.quoted}, {lead.words}."
            return
        if more := _undone(lead, alike):
            yield (
                f"Neither run is better: {ahead.quoted} is faster at {stages[0].load},"
                f" but over all common loads {more}."
            )
            yield f"In {ahead.quoted}, at that load, {lead.words}."
            return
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
        for lighter in alike[:-1]:
            other = self._lead(lighter)
            is_fair = not (_undone(other, [lighter]) or any(likeness.of_stages(self.runs, lighter)))
            if other.is_clear and other.gap * lead.gap < 0 and is_fair:
                yield f"At {lighter[0].load_in_words}, {behind.quoted} is better: {other.words}."

    def _lead(self, stages: tuple[Stage, Stage]) -> Lead:
        return leads.deciding(*stages, by_targets=self.same_targets and bool(self.first.targets))

    def _unknown_noise(self) -> str:
        if old := [run.quoted for run in self.runs if "slices" not in run.report]:
            return (
                "Whether that is noise cannot be known: an earlier warmroute, which did not"
                f" measure it, wrote {words.listed(old)}."
            )
        return ""


def _undone(lead: Lead, shared: Sequence[tuple[Stage, Stage]]) -> str:
    """How the run that has the lead failed more in these stages, if it did."""
    first, second = zip(*shared, strict=True)
    return _fails_more(first, second) if lead.gap > 0 else _fails_more(second, first)


def _fails_more(ours: Sequence[Stage], theirs: Sequence[Stage]) -> str:
    """In words, or empty. Failing is never fast, so no margin of noise excuses it."""
    (failed, sent), (other_failed, other_sent) = (
        (sum(stage.failed for stage in stages), sum(stage.count for stage in stages))
        for stages in (ours, theirs)
    )
    if failed * other_sent <= other_failed * sent:
        return ""
    return (
        f"{failed:,} of its {words.count(sent, 'request')} failed,"
        f" against {other_failed:,} of {other_sent:,}"
    )


def _up_to(run: Run, rate: float) -> list[Stage]:
    """Or its lightest stage. Failures above a capacity are the overload that a sweep looks for."""
    stages = list(run.by_load.values())
    return [stage for stage in stages if stage.size <= rate] or stages[:1]
