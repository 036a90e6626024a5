"""The report of `warmroute compare`, as a table and as a page."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from html import escape
from statistics import mean
from typing import Any

from warmroute.report import page
from warmroute.report.capacity import ATTAINMENT
from warmroute.report.steadiness import Steadiness
from warmroute.report.table import Table, milliseconds

Report = dict[str, Any]


def table(report: Report) -> Table:
    searched = report["policies"][0]["capacity"] is not None
    seeds = len(report["seeds"])
    title = (
        f"Simulated: {report['workload']} on {report['servers']} servers,"
        f" {report['requests']:,} requests, {seeds} seed{'s' * (seeds > 1)}."
        f" Targets: TTFT {report['ttft_target'] * 1000:g} ms,"
        f" TPOT {report['tpot_target'] * 1000:g} ms."
        f" Ceiling: {report['ceiling']:.3g}/s."
        f" {'Other than capacity, figures' if searched else 'Figures'} are at {report['rate']:g}/s."
    )
    columns = ["policy", "capacity /s", "on target %", "TTFT p50/p90/p99 ms", "TPOT p50/p90/p99 ms"]
    rows = []
    for policy in _ranked(report):
        runs = policy["runs"]
        rows.append(
            [
                policy["name"],
                capacity_cell(policy["capacity"] or [None]),
                _with_range([100 * run["attainment"] for run in runs], "{:.1f}"),
                _percentiles(runs, "ttft"),
                _percentiles(runs, "tpot"),
                f"{mean(run['hit_rate'] for run in runs):.0%}",
                f"{mean(run['adapter_loads'] for run in runs):,.0f}",
                f"{mean(run['split_share'] for run in runs):.0%}",
            ]
        )
    columns += ["hit rate", "adapter loads", "split"]
    any_split = any(run["split_share"] for policy in report["policies"] for run in policy["runs"])
    for row in (columns, *rows):
        if not any_split:
            del row[-1]
        if not searched:
            del row[1]
    if report.get("faults") or report.get("client_timeout"):
        title += f" Faults: {'; '.join(report['faults']) or 'none'}."
        columns += ["lost", "ejections"]
        for row, policy in zip(rows, _ranked(report), strict=True):
            row.append(_with_range([run["lost"] for run in policy["runs"]], "{:.0f}"))
            row.append(_with_range([len(run["ejections"]) for run in policy["runs"]], "{:.0f}"))
    return Table(title, columns, rows)


def capacity_cell(by_seed: Sequence[float | None]) -> str:
    """A mean of only the seeds that gave a figure would flatter the policy."""
    known = [rate for rate in by_seed if rate is not None]
    return _with_range(known, "{:.3g}") if len(known) == len(by_seed) else "not found"


def caveats(report: Report) -> Iterator[str]:
    """Why a capacity is missing, and which runs at a given rate were too short to trust."""
    for policy in report["policies"]:
        notes = zip(policy["capacity_requests"], policy["capacity_notes"], strict=True)
        for requests, note in [each for each in notes if each[1]][:1]:
            yield f"no capacity was found for {policy['name']}: with {requests:,} requests, {note}"
    if report["policies"][0]["capacity"] is None:
        runs = [run for policy in report["policies"] for run in policy["runs"]]
        passed = (
            Steadiness(**run["steadiness"]) for run in runs if run["attainment"] >= ATTAINMENT
        )
        if doubt := next(filter(None, map(Steadiness.too_short, passed)), None):
            yield f"the fleet may not keep up this rate: {doubt.reason}. Raise --requests."


def html(report: Report) -> str:
    def lines(value: Callable[[dict[str, Any]], float]) -> dict[str, page.Line]:
        found: dict[str, page.Line] = {}
        for policy in _ranked(report):
            by_rate = defaultdict(list)
            # One seed's search makes a clean curve; several, at unlike rates, a jagged one.
            for point in (*(policy["curves"] or [[]])[0], policy["runs"][0]):
                by_rate[point["rate"]].append(value(point))
            found[policy["name"]] = [(rate, mean(by_rate[rate])) for rate in sorted(by_rate)]
        return found

    rate, longest = "requests a second", 5 * report["ttft_target"]
    return page.page(
        "Routing policies compared",
        table(report).html(),
        *(f"<p>Warning: {escape(caveat)}</p>" for caveat in caveats(report)),
        page.chart(
            "Requests inside both targets, first seed",
            rate,
            "%",
            lines(lambda point: 100 * point["attainment"]),
            mark=90,
        ),
        page.chart(
            f"P99 TTFT, first seed, cut off at {longest:g} s",
            rate,
            "seconds",
            lines(lambda point: min(point["ttft"]["p99"] or longest, longest)),
            mark=report["ttft_target"],
        ),
    )


def _ranked(report: Report) -> list[dict[str, Any]]:
    def merit(policy: dict[str, Any]) -> float:
        values = policy["capacity"] or [run["attainment"] for run in policy["runs"]]
        return -1.0 if None in values else float(mean(values))

    return sorted(report["policies"], key=merit, reverse=True)


def _with_range(values: Sequence[float], form: str) -> str:
    low, middle, high = (form.format(v) for v in (min(values), mean(values), max(values)))
    return middle if low == high else f"{middle} ({low}-{high})"


def _percentiles(runs: Sequence[dict[str, Any]], name: str) -> str:
    columns = ([run[name][p] for run in runs if run[name][p] is not None] for p in runs[0][name])
    return " / ".join(milliseconds(mean(values) if values else None) for values in columns)
