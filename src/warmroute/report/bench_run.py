"""Shows one load test: its conclusion, its tables and its page."""

from collections.abc import Iterator, Mapping

from warmroute.report import chart, noise, page, terms, turns, words
from warmroute.report.stages import PASS_PERCENT, TIMES, Group, Run, Stage
from warmroute.report.table import Bad, Table, milliseconds

LINES_DRAWN = 8
# The total, and then this many adapters or servers.
WORST_SHOWN = 10
# Of a table with a row for each adapter in each stage.
STAGE_ROWS_SHOWN = 20
TOO_SHORT = f"a stage needs {noise.SLICES * noise.LEAST_IN_SLICE} requests for that"
PASS_LINE = "The dashed line is the 90% that a load needs to pass."


def conclusion(run: Run) -> list[str]:
    stage = run.main_stage
    found = list(_of_sweep(run) if run.is_sweep else _of_stages(run))
    if stage.turns:
        found.insert(0, turns.sentence(stage.load, stage.turns))
    if stage.on_target is not None and stage.on_target < PASS_PERCENT:
        found.append(f"At {stage.load}, {why_missed(run, stage)}.")
    elif not run.is_sweep and (failing := [each.number for each in run.stages if each.failed]):
        total = Group(run.report["summary"])
        # Without targets, the opening sentence has counted the failures of its own stage.
        if run.targets or failing != [stage.number]:
            requests = words.count(total.count, "request")
            found.append(f"{total.failed:,} of {requests} failed, in {words.stages(failing)}.")
    if len(stage.adapters) > 1:
        found.append(_of_adapters(stage))
    return found


def why_missed(run: Run, stage: Stage) -> str:
    goodput = stage.summary["successes"]["goodput_metrics"]
    reasons = [f"{100 - stage.answered:.1f}% of requests failed"] * bool(stage.failed)
    for name, limit in run.targets.items():
        missed = stage.answered - goodput[f"{name}_attainment_percentage"]
        if missed >= 0.05:
            time = words.TARGET_NAMES[name]
            median = stage.seconds(time) if time in TIMES else None
            typical = "" if median is None else f" (the median was {milliseconds(median)} ms)"
            reasons.append(f"{missed:.1f}% missed {words.targets({name: limit})}{typical}")
    return words.listed(reasons or ["too few requests were on target"])


def tables(run: Run) -> Iterator[Table]:
    report, stage, staged = run.report, run.main_stage, len(run.stages) > 1
    if of_agents := [(f"{s.number}: {s.load}", s.turns) for s in run.stages if s.turns]:
        yield turns.table(of_agents)
    if staged:
        rows = [
            [f"{s.number}: {s.load}", words.number(s.sent_rate) if s.sent_rate else "-", *_cells(s)]
            for s in run.stages
        ]
        yield Table("By stage", ["stage", "sent /s", *_COLUMNS], rows)
    where = f"Stage {stage.number}, at {stage.load_in_words}. " * staged
    yield _worst_first("adapter", stage, stage.adapters, where)
    if staged and len(report["adapters"]) > 1:
        yield _by_adapter_and_stage(run)
    if backends := {name: Group(summary) for name, summary in report["backends"].items()}:
        where = "All stages together. " * staged
        yield _worst_first("backend", Group(report["summary"]), backends, where)
    if labels := report["summary"]["failures"]["by_label"]:
        rows = [
            [name, f"{of['count']:,}", "".join(of["messages"][:1])] for name, of in labels.items()
        ]
        yield Table("Failures", ["cause", "count", "example"], rows)


def html(run: Run) -> str:
    return page.page(
        "Load test",
        conclusion(run),
        page.warnings(run.notes),
        *(table.html() for table in tables(run)),
        page.charts(*_charts(run)),
        page.settings(run.settings()),
        page.terms((terms.SWEEP if run.is_sweep else {}) | terms.BENCH | terms.BENCH_COLUMNS),
    )


def load_axis(stage: Stage) -> str:
    return "requests a second" if stage.rate else f"{stage.sender}s"


def _of_sweep(run: Run) -> Iterator[str]:
    targets = words.targets(run.targets)
    if not run.capacity:
        yield run.why_no_capacity
        yield f"The targets were {targets}."
        return
    yield f"Capacity is {words.a_second(run.capacity)}, with 90% on target ({targets})."
    low, high = run.capacity_range()
    known = [f"passed at {words.number(low)}/s"] if low else []
    known += [f"failed at {words.number(high)}/s"] if high else []
    if known:
        yield f"By more than its noise, a stage {' and one '.join(known)}."
    else:
        yield "No stage passed or failed by more than its noise. Raise --duration."


def _of_stages(run: Run) -> Iterator[str]:
    stage = run.main_stage
    requests, median = words.count(stage.count, "request"), stage.seconds("latency")
    at = f"At {stage.load_in_words}"
    if stage.strayed:
        at += f" ({words.number(stage.sent_rate)} really sent)"
    if median is None:
        yield f"{at}, none of {requests} was answered."
        return
    if stage.on_target is None:
        yield (
            f"{at}, {stage.count - stage.failed:,} of {requests} were answered,"
            f" with a median latency of {milliseconds(median)} ms."
        )
        margin = stage.latency_margin()
        size = None if margin is None else f"{milliseconds(margin)} ms"
    else:
        targets = words.targets(run.targets)
        yield f"{at}, {stage.on_target:.1f}% of {requests} were on target ({targets})."
        margin = stage.on_target_margin()
        size = None if margin is None else f"{margin:.1f} points"
    yield f"Noise within the run is ±{size}." if size else f"Noise is not known: {TOO_SHORT}."
    if lower := [
        each.load
        for each in run.by_load.values()
        if each.size < stage.size and each.on_target is not None and each.on_target < PASS_PERCENT
    ]:
        yield f"Yet under 90% were on target at {words.listed(lower)}."
    if higher := [each for each in run.by_load.values() if each.size > stage.size]:
        yield (
            f"No higher load had 90% on target: at {higher[0].load_in_words},"
            f" it was {higher[0].on_target_cell}."
        )


def _of_adapters(stage: Stage) -> str:
    name, worst = next(iter(_ranked(stage.adapters).items()))
    among, requests = f"{len(stage.adapters):,} adapters", words.count(worst.count, "request")
    if worst.on_target is not None and worst.on_target < 100:
        below = sum((each.on_target or 0) < PASS_PERCENT for each in stage.adapters.values())
        return (
            f"The worst of {among} at {stage.load} is {name}, with {worst.on_target_cell} of"
            f" {requests} on target; {words.count(below, 'adapter')} fell below 90%."
        )
    if worst.failed:
        return f"The worst of {among} is {name}: {worst.failed:,} of its {requests} failed."
    slowest = milliseconds(worst.seconds("latency", "p99"))
    return f"The slowest of {among} is {name}, with a p99 latency of {slowest} ms in {requests}."


def _ranked(groups: Mapping[str, Group]) -> dict[str, Group]:
    return dict(sorted(groups.items(), key=lambda item: item[1].merit))


def _worst_first(kind: str, total: Group, groups: Mapping[str, Group], where: str) -> Table:
    rows = [
        [name, words.share(group.count, total.count), *_cells(group)]
        for name, group in [("(all)", total), *_ranked(groups).items()]
    ]
    caption = f"{where}The total, then the worst first."
    return Table(f"By {kind}", [kind, "share", *_COLUMNS], rows, caption, 1 + WORST_SHOWN)


def _by_adapter_and_stage(run: Run) -> Table:
    overall = {name: Group(summary) for name, summary in run.report["adapters"].items()}
    rows = [
        [name, f"{s.number}: {s.load}", words.share(group.count, s.count), *_cells(group)]
        for name in _ranked(overall)
        for s in run.stages
        if (group := s.adapters.get(name))
    ]
    columns, caption = ["adapter", "stage", "share", *_COLUMNS], "The worst adapters first."
    return Table("By adapter and stage", columns, rows, caption, STAGE_ROWS_SHOWN)


_COLUMNS = (
    *("on target", "ok", "failed"),
    *(f"{time} p50/p99 ms" for time in TIMES),
    *("out tok/s", "cached"),
)


def _cells(group: Group) -> list[str]:
    ok = group.summary["successes"]
    # Older reports lack the key. Their rates all include the start and the drain.
    mark = "" if group.summary.get("steady_seconds") else " (not steady)"
    times = ((group.seconds(time), group.seconds(time, "p99")) for time in TIMES)
    return [
        group.on_target_cell,
        f"{ok['count']:,}",
        Bad(f"{group.failed:,}") if group.failed else "0",
        *("-" if pair[0] is None else " / ".join(map(milliseconds, pair)) for pair in times),
        f"{ok['throughput']['output_tokens_per_sec']:,.0f}{mark}",
        "-" if group.cached_share is None else f"{group.cached_share:.0%}",
    ]


def _charts(run: Run) -> Iterator[str]:
    stage = run.main_stage
    if len(run.by_load) > 1:
        curve = {"all requests": run.on_target_curve()}
        yield chart.lines(
            "On target by load", load_axis(stage), "%", curve, PASS_PERCENT, PASS_LINE
        )
    drawn, caption = _ranked(stage.adapters), f"At {stage.load_in_words}."
    if len(drawn) >= LINES_DRAWN:
        caption += f" Only the total and the worst {LINES_DRAWN - 1} of {len(drawn):,} adapters."
    if len(drawn) > 1:
        drawn = {"(all)": stage} | dict(list(drawn.items())[: LINES_DRAWN - 1])
    for time in TIMES:
        lines = {name: group.curve(time) for name, group in drawn.items()}
        title = f"{time[0].upper()}{time[1:]} by percentile"
        yield chart.lines(title, "percentile", "ms", lines, caption=caption)
    timeline = {"all requests": [(x, y) for x, y in run.report["timeline"]]}
    yield chart.lines("p90 latency over the run", "seconds", "ms", timeline)
