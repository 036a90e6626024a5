"""Shows two load tests side by side. Figures meet only at equal load, and are never pooled."""

import math
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from warmroute.report import chart, page, terms, words
from warmroute.report.bench_run import PASS_LINE, STAGE_ROWS_SHOWN, WORST_SHOWN, load_axis
from warmroute.report.bench_verdict import Pair
from warmroute.report.stages import PASS_PERCENT, TIMES, Group, Stage
from warmroute.report.table import Table, milliseconds


def short_names(first: PurePath, second: PurePath) -> tuple[str, str]:
    """Two paths without the parts that both start or end with."""
    one, other = first.parts or (".",), second.parts or (".",)
    if one == other:
        return f"{one[-1]} (1)", f"{one[-1]} (2)"
    while min(len(one), len(other)) > 1 and one[0] == other[0]:
        one, other = one[1:], other[1:]
    while min(len(one), len(other)) > 1 and one[-1] == other[-1]:
        one, other = one[:-1], other[:-1]
    return str(PurePath(*one)), str(PurePath(*other))


def tables(pair: Pair) -> Iterator[Table]:
    key = f"A is {pair.first.quoted}, and B is {pair.second.quoted}. A difference is B against A."
    if pair.are_sweeps:
        rates = [run.capacity for run in pair.runs]
        cells = ["not found" if rate is None else words.number(rate) for rate in rates]
        row = ["capacity /s", *cells, words.change(*rates) if pair.same_targets else "-"]
        yield Table("Capacity", ["", "A", "B", "difference"], [row], key)
    if judged := pair.judged:
        yield _in_detail(pair, *judged, key)
    loads = sorted((pair.first.by_load | pair.second.by_load).values(), key=lambda s: s.size)
    if len(loads) > 1:
        rows = [
            [s.load, *_brief(pair, *(run.by_load.get(s.load) for run in pair.runs))] for s in loads
        ]
        caption = f"{key} A dash means that the run has no figure at that load."
        yield Table("By load", ["load", *_brief_columns(pair)], rows, caption)
    if judged and len(judged[0].adapters | judged[1].adapters) > 1:
        yield from _by_adapter(pair, judged)


def html(pair: Pair, paths: Sequence[str]) -> str:
    one, other = ({"Report": p} | run.settings() for p, run in zip(paths, pair.runs, strict=True))
    common = {name: value for name, value in one.items() if other.get(name) == value}
    own = (
        page.settings({k: v for k, v in values.items() if k not in common}, f"{letter}: {run.name}")
        for letter, run, values in zip("AB", pair.runs, (one, other), strict=True)
    )
    return page.page(
        "Two load tests compared",
        pair.conclusion(),
        page.warnings(pair.warnings()),
        *(table.html() for table in tables(pair)),
        page.charts(*_charts(pair)),
        page.charts(*own),
        page.settings(common, "Settings of both") if common else "",
        page.terms((terms.SWEEP if pair.are_sweeps else {}) | terms.BENCH),
    )


def _in_detail(pair: Pair, one: Stage, other: Stage, key: str) -> Table:
    rows = [["on target", *_on_target(pair, one, other)]] if _has_targets(pair) else []
    failed = [100 - stage.answered for stage in (one, other)]
    difference = f"{words.signed(failed[1] - failed[0])} points"
    rows.append(["failed", *(f"{percent:.1f}%" for percent in failed), difference])
    for time in TIMES:
        for name, percentile in (("p50", "median"), ("p99", "p99")):
            rows.append([f"{time} {name} ms", *_times(one, other, time, percentile)])
    cached = (stage.cached_share for stage in (one, other))
    rows.append(["cached", *("-" if share is None else f"{share:.0%}" for share in cached), "-"])
    rows.append(["requests", f"{one.count:,}", f"{other.count:,}", "-"])
    return Table(f"At {one.load_in_words}", ["", "A", "B", "difference"], rows, key)


def _by_adapter(pair: Pair, judged: tuple[Stage, Stage]) -> Iterator[Table]:
    columns = ["A / B share", *_brief_columns(pair)]
    order = "first those for which B does worst against A."
    rows = [["(all)", "100% / 100%", *_brief(pair, *judged)], *_adapter_rows(pair, *judged)]
    caption = f"At {judged[0].load_in_words}. The total, then {order}"
    yield Table("By adapter", ["adapter", *columns], rows, caption, 1 + WORST_SHOWN)
    rows = [
        [name, one.load, *cells]
        for one, other in pair.at_equal_load()[::-1]
        if one is not judged[0]
        for name, *cells in _adapter_rows(pair, one, other)
    ]
    if rows:
        title, caption = "By adapter, at other loads", f"At each load, {order}"
        yield Table(title, ["adapter", "load", *columns], rows, caption, STAGE_ROWS_SHOWN)


def _adapter_rows(pair: Pair, one: Stage, other: Stage) -> Iterator[list[str]]:
    def harm(name: str) -> tuple[float, float]:
        """Sorts first the adapter for which B did worst against A."""
        before, after = one.adapters.get(name), other.adapters.get(name)
        if not (before and after):
            return math.inf, 0
        lost = after.merit[0] - before.merit[0] if pair.same_targets else 0
        return lost, (before.seconds("latency") or 0) / (after.seconds("latency") or math.inf)

    for name in sorted(one.adapters | other.adapters, key=harm):
        shares = (
            words.share(stage.adapters[name].count, stage.count) if name in stage.adapters else "-"
            for stage in (one, other)
        )
        groups = one.adapters.get(name), other.adapters.get(name)
        yield [name, " / ".join(shares), *_brief(pair, *groups)]


def _has_targets(pair: Pair) -> bool:
    return bool(pair.first.targets or pair.second.targets)


def _brief_columns(pair: Pair) -> list[str]:
    shares = ["A on target", "B on target", "difference"] * _has_targets(pair)
    return [*shares, "A latency p50 ms", "B latency p50 ms", "difference", "A / B failed"]


def _brief(pair: Pair, one: Group | None, other: Group | None) -> list[str]:
    shares = _on_target(pair, one, other) * _has_targets(pair)
    failed = " / ".join(f"{group.failed:,}" if group else "-" for group in (one, other))
    return [*shares, *_times(one, other, "latency", "median"), failed]


def _on_target(pair: Pair, one: Group | None, other: Group | None) -> list[str]:
    cells = [group.on_target_cell if group else "-" for group in (one, other)]
    if not (one and other and pair.same_targets):
        return [*cells, "-"]
    return [*cells, f"{words.signed((other.on_target or 0) - (one.on_target or 0))} points"]


def _times(one: Group | None, other: Group | None, time: str, percentile: str) -> list[str]:
    seconds = [group.seconds(time, percentile) if group else None for group in (one, other)]
    return [*map(milliseconds, seconds), words.change(*seconds)]


def _charts(pair: Pair) -> Iterator[str]:
    axes = {load_axis(stage) for run in pair.runs for stage in run.stages}
    if len(axes) == 1 and any(len(run.by_load) > 1 for run in pair.runs):
        (axis,) = axes
        if pair.same_targets:
            lines = {run.name: run.on_target_curve() for run in pair.runs}
            yield chart.lines("On target by load", axis, "%", lines, PASS_PERCENT, PASS_LINE)
        lines = {
            run.name: [
                (s.size, 1000 * t) for s in run.by_load.values() if (t := s.seconds("latency"))
            ]
            for run in pair.runs
        }
        yield chart.lines("Median latency by load", axis, "ms", lines)
    if stages := pair.judged:
        for time in TIMES:
            lines = {run.name: s.curve(time) for run, s in zip(pair.runs, stages, strict=True)}
            title = f"{time[0].upper()}{time[1:]} by percentile"
            caption = f"All adapters together, at {stages[0].load_in_words}."
            yield chart.lines(title, "percentile", "ms", lines, caption=caption)
    timelines = {run.name: [(x, y) for x, y in run.report["timeline"]] for run in pair.runs}
    if pair.first.by_load.keys() == pair.second.by_load.keys():
        yield chart.lines("p90 latency over the run", "seconds", "ms", timelines)
