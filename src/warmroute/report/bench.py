"""A load test's whole report: built once, then shown as tables and as a page."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

from warmroute.report import page
from warmroute.report.lifecycle import Summarizer, Summary, measures
from warmroute.report.results import BY_EVENTS, BY_TOKENIZER, Results
from warmroute.report.table import Table, milliseconds

FORMAT_VERSION = 1
# Sends later than this, at P99, mean that the client could not keep up.
LATE_SECONDS = 0.05
LINES_DRAWN = 8

Report = dict[str, Any]


def build(results: Results, percents: Sequence[float], limits: Mapping[Any, float]) -> Report:
    of = Summarizer(results, percents, limits).summary
    stages = range(len(results.stages))
    adapters = {name: of(adapter=n) for name, n in results.adapters.items()}
    by_traffic = sorted(adapters, key=lambda name: (-_count(adapters[name]), name))
    report = {
        "version": FORMAT_VERSION,
        "targets": dict(limits),
        "stopped_by": results.stopped_by,
        "capacity": results.capacity and results.capacity.rate,
        "summary": of(),
        "stages": [of(stage=stage) for stage in stages],
        "adapters": {name: adapters[name] for name in by_traffic},
        "adapter_stages": {
            name: [of(stage, results.adapters[name]) for stage in stages] for name in by_traffic
        },
        "backends": {name: of(backend=n) for name, n in sorted(results.backends.items()) if name},
        "timeline": _timeline(results),
    }
    return report | {"notes": list(_notes(report, results))}


def tables(report: Report) -> list[Table]:
    groups = [("adapter", report["adapters"] | {"(all)": report["summary"]})]
    if len(report["stages"]) > 1:
        groups.insert(
            0, ("stage", {_stage_name(n, s): s for n, s in enumerate(report["stages"]) if s})
        )
    if report["backends"]:
        groups.insert(0, ("backend", report["backends"]))
    found = [
        Table(f"By {kind}", [kind, *_COLUMNS], [[name, *_cells(s)] for name, s in group.items()])
        for kind, group in groups
    ]
    if labels := report["summary"]["failures"]["by_label"]:
        rows = [
            [name, str(of["count"]), "".join(of["messages"][:1])] for name, of in labels.items()
        ]
        found.insert(0, Table("Failures", ["cause", "count", "example"], rows))
    return found


def side_by_side(reports: Mapping[str, Report]) -> Table:
    names = dict.fromkeys(name for report in reports.values() for name in report["adapters"])
    rows = []
    for name in (*names, None):
        for run, report in reports.items():
            if summary := report["summary"] if name is None else report["adapters"].get(name):
                rows.append(["(all)" if name is None else name, run, *_cells(summary)])
    return Table("By adapter", ["adapter", "run", *_COLUMNS], rows)


def html(reports: Mapping[str, Report]) -> str:
    """One run by adapter, or several against each other."""
    (first, *others) = reports.values()
    shown = [side_by_side(reports)] if others else tables(first)[::-1]
    groups = {run: r["summary"] for run, r in reports.items()} if others else first["adapters"]
    groups = dict(list(groups.items())[:LINES_DRAWN])
    notes = dict.fromkeys(note for report in reports.values() for note in report["notes"])
    parts = [f"<p><strong>{escape(note)}</strong></p>" for note in notes]
    parts += [table.html() for table in shown]
    for title, key in (
        ("TTFT", "time_to_first_token"),
        ("TPOT", "time_per_output_token"),
        ("Latency", "request_latency"),
    ):
        lines = {name: _curve(s["successes"]["latency"][key]) for name, s in groups.items()}
        parts.append(page.chart(f"{title} by percentile", "percentile", "ms", lines))
    timelines = {run: [(x, y) for x, y in r["timeline"]] for run, r in reports.items()}
    parts.append(page.chart("P90 latency over the run", "seconds", "ms", timelines))
    if len(first["stages"]) > 1 and first["targets"]:
        lines = {run: _goodput_curve(report) for run, report in reports.items()}
        parts.append(page.chart("On target by rate", "requests a second", "%", lines, mark=90))
    return page.page("Load test", *parts)


_COLUMNS = (
    "ok",
    "failed",
    "TTFT p50/p99 ms",
    "TPOT p50/p99 ms",
    "latency p50/p99 ms",
    "out tok/s",
    "cached",
    "on target",
)


def _cells(summary: Summary) -> list[str]:
    ok = summary["successes"]
    prompts, goodput = ok["prompt_tokens"], ok.get("goodput_metrics")
    stats = (
        ok["latency"][k]
        for k in ("time_to_first_token", "time_per_output_token", "request_latency")
    )
    return [
        f"{ok['count']:,}",
        f"{summary['failures']['count']:,}",
        *(f"{milliseconds(s['median'])} / {milliseconds(s['p99'])}" if s else "-" for s in stats),
        f"{ok['throughput']['output_tokens_per_sec']:,.0f}",
        "-" if prompts["cached"] is None else f"{prompts['cached'] / (prompts['total'] or 1):.0%}",
        f"{goodput['goodput_percentage']:.1f}%" if goodput else "-",
    ]


def _count(summary: Summary | None) -> int:
    return summary["load_summary"]["count"] if summary else 0


def _stage_name(number: int, summary: Summary) -> str:
    load = summary["load_summary"]
    rate = load["requested_rate"]
    return f"{number}: {rate:.3g}/s" if rate else f"{number}: {load['concurrency']} clients"


def _curve(stat: Summary | None) -> page.Line:
    named = {"p50" if key == "median" else key: value for key, value in (stat or {}).items()}
    return sorted((float(key[1:]), 1000 * v) for key, v in named.items() if key.startswith("p"))


def _goodput_curve(report: Report) -> page.Line:
    return sorted(
        (rate, goodput["goodput_percentage"])
        for stage in filter(None, report["stages"])
        if (rate := stage["load_summary"]["requested_rate"])
        and (goodput := stage["successes"].get("goodput_metrics"))
    )


def _timeline(results: Results) -> list[tuple[float, float]]:
    rows = results.table()
    ok = rows["cause"] == 0
    if not ok.any():
        return []
    times, latency = (
        (rows["start"] - rows["start"].min())[ok],
        measures(rows, "request_latency")[ok],
    )
    width = float(times.max()) / min(60, 1 + len(times) // 10) or 1.0
    slices = (times / width * 0.999999).astype(int)
    return [
        ((int(n) + 0.5) * width, 1000 * float(np.percentile(latency[slices == n], 90)))
        for n in np.unique(slices)
    ]


def _notes(report: Report, results: Results) -> Iterator[str]:
    if results.stopped_by:
        yield f"Stopped early ({results.stopped_by}). Requests still open then are left out."
    for number, stage in enumerate(report["stages"]):
        if stage and (late := stage["load_summary"]["schedule_delay"]["p99"]) > LATE_SECONDS:
            load = stage["load_summary"]
            yield (
                f"THE CLIENT WAS THE LIMIT in stage {number}: "
                f"it sent {load['achieved_rate'] or 0:.4g}"
                f" of {load['requested_rate'] or 0:.4g} requests a second,"
                f" {late * 1000:,.0f} ms late at"
                " P99. The *_from_schedule figures include that. Add --workers, or cores."
            )
    counted_by = results.table()["counted_by"]
    for how, words in ((BY_TOKENIZER, "counted with the tokenizer"), (BY_EVENTS, "estimated")):
        if count := int((counted_by == how).sum()):
            yield f"{count:,} replies had no usage, so their tokens were {words}."
    if (found := results.capacity) and found.note:
        yield f"No capacity was found: {found.note}."
    elif found:
        yield f"Capacity: {found.rate:.3g} requests a second with 90% on target."
