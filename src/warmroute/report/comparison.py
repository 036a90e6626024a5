"""The report of `warmroute compare`, as a table and as a page."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import mean
from typing import Any

from warmroute.report import chart, page, recorded, terms, words
from warmroute.report import policy_verdict as verdict
from warmroute.report.capacity import ATTAINMENT
from warmroute.report.policy_verdict import Policy, Report
from warmroute.report.steadiness import Steadiness
from warmroute.report.table import Bad, Table, milliseconds

# Five times the chance variation of a Poisson stream over the default 3,000 requests.
RATE_TOLERANCE = 0.1
# So that some twenty misses decide whether a run of agents passes.
LEAST_TURNS = 200
_PASS_LINE = "The dashed line is the 90% that a rate needs to pass."


def table(report: Report) -> Table:
    policies, searched = verdict.ranked(report), verdict.searched(report)
    runs = [run for policy in policies for run in policy["runs"]]
    cells: dict[str, Callable[[Policy], str]] = {"policy": lambda policy: policy["name"]}
    has_agents = words.has_agents(report)
    if searched:
        column = "agents" if has_agents else "capacity /s"
        cells[column] = lambda policy: capacity_cell(policy["capacity"])
    elif has_agents:
        cells["turns /s"] = _turns
    else:
        cells["on target %"] = _on_target
    if len(policies) > 1:
        cells["difference"] = lambda policy: _difference(report, policies[0], policy)
    if has_agents:
        cells["turns /s"] = _turns
    cells |= {
        "on target %": _on_target,
        "TTFT p50/p90/p99 ms": lambda policy: _percentiles(policy, "ttft"),
        "TPOT p50/p90/p99 ms": lambda policy: _percentiles(policy, "tpot"),
        "hit rate": lambda policy: f"{mean(_each(policy, 'hit_rate')):.0%}",
        "adapter loads": lambda policy: f"{mean(_each(policy, 'adapter_loads')):,.0f}",
    }
    if any(run["split_share"] for run in runs):
        cells["split"] = lambda policy: f"{mean(_each(policy, 'split_share')):.0%}"
    seeds = words.count(len(report["seeds"]), "seed")
    if has_agents:
        cells |= _agent_cells(runs)
        if not any(run["adapter_loads"] for run in runs):
            del cells["adapter loads"]
        caption = f"{runs[0]['seconds']:,.0f} simulated seconds, {seeds}."
    else:
        caption = f"{report['requests']:,} requests, {seeds}."
        caption += f" Ceiling: {words.number(report['ceiling'])}/s."
    caption += (
        f" {'Other than capacity, figures' if searched else 'Figures'}"
        f" are at {words.short_load(report, report['rate'], 6)}."
    )
    if report.get("faults") or report.get("client_timeout"):
        caption += f" Faults: {'; '.join(report['faults']) or 'none'}."
        cells["lost"] = lambda policy: _with_range(_each(policy, "lost"), "{:,.0f}".format)
        cells["ejections"] = lambda policy: _with_range(
            list(map(len, _each(policy, "ejections"))), "{:,.0f}".format
        )
    rows = [[cell(policy) for cell in cells.values()] for policy in policies]
    return Table("By policy", list(cells), rows, caption)


def _agent_cells(runs: Sequence[dict[str, Any]]) -> dict[str, Callable[[Policy], str]]:
    cells: dict[str, Callable[[Policy], str]] = {
        "TTFT mean/max s": lambda policy: (
            f"{mean(_each(policy, 'mean_ttft')):,.1f} / {max(_each(policy, 'longest_ttft')):,.0f}"
        )
    }
    if any(run["timeouts"] for run in runs):
        cells["gave up"] = lambda policy: _with_range(_each(policy, "timeouts"), "{:,.0f}".format)
    if all(run["chat_attainment"] is not None for run in runs):
        cells["chats on target %"] = lambda p: f"{100 * mean(_each(p, 'chat_attainment')):.1f}"
    return cells


def _turns(policy: Policy) -> str:
    return _with_range(_each(policy, "throughput"), words.number)


def capacity_cell(by_seed: Sequence[float | None]) -> str:
    """A mean of only the seeds that gave a figure would flatter the policy."""
    known = [rate for rate in by_seed if rate is not None]
    return _with_range(known, words.number) if len(known) == len(by_seed) else "not found"


def caveats(report: Report) -> Iterator[str]:
    """Why a capacity is missing, which runs were too short to trust, and needless ejections."""
    hopeless, unsettled = {}, {}
    for policy in report["policies"]:
        name, point = policy["name"], verdict.lightest(policy)
        notes = zip(policy["capacity_requests"], policy["capacity_notes"], strict=True)
        if 0 in (policy["capacity"] or ()):
            at, why = words.short_load(report, point["rate"]), verdict.why_missed(report, point)
            hopeless[name] = f"at {at}, {why}"
        elif noted := [f"with {requests:,} requests, {note}" for requests, note in notes if note]:
            unsettled[name] = noted[0]
    yield from _once("no rate is light enough for", hopeless)
    yield from _once("no capacity was found for", unsettled)
    runs = [run for policy in report["policies"] for run in policy["runs"]]
    if words.has_agents(report):
        if (turns := min(run["turns"] for run in runs)) < LEAST_TURNS:
            yield f"a run scored only {words.count(turns, 'turn')}. Raise --duration."
    elif not verdict.searched(report):
        passed = (
            Steadiness(**run["steadiness"]) for run in runs if run["attainment"] >= ATTAINMENT
        )
        if doubt := next(filter(None, map(Steadiness.too_short, passed)), None):
            yield f"the fleet may not keep up this rate: {doubt.reason}. Raise --requests."
    sent = report.get("sent_rates", ())
    if any(abs(each / report["rate"] - 1) > RATE_TOLERANCE for each in sent):
        rates = ", ".join(f"{words.number(each)}/s" for each in sent)
        yield f"--rate is the trace's mean. The parts that the seeds chose came at {rates}"
    yield from _mistaken_ejections(report)


def _once(opening: str, details: Mapping[str, str]) -> Iterator[str]:
    """One warning for all these policies, with the first one's detail."""
    for name, detail in list(details.items())[:1]:
        whose = f"under {name}, " * (len(details) > 1)
        yield f"{opening} {words.listed(details)}: {whose}{detail}"


def html(report: Report, made: Mapping[str, str]) -> str:
    """`made` says when and by which version. The JSON has neither, so that it repeats exactly."""
    searched, shown = verdict.searched(report), table(report)
    settings = {"Targets": verdict.targets(report), "Seeds": words.setting(report["seeds"]), **made}
    settings |= recorded.flags(report) | recorded.files(report)
    columns = {k.capitalize(): v for k, v in terms.COMPARE_COLUMNS.items() if k in shown.columns}
    warnings = (caveat[0].upper() + caveat[1:] for caveat in caveats(report))
    return page.page(
        "Routing policies compared",
        verdict.conclusion(report),
        page.warnings([*warnings, *recorded.notes_on_files(report)]),
        shown.html(),
        page.charts(*(_search_charts(report) if searched else _rate_charts(report))),
        page.settings(settings),
        page.terms(_terms(report) | columns),
    )


def _terms(report: Report) -> dict[str, str]:
    if words.has_agents(report):
        return {
            name: text for name, text in terms.COMPARE.items() if name != "Ceiling"
        } | terms.AGENTS
    return (terms.SEARCH if verdict.searched(report) else {}) | terms.COMPARE


def _search_charts(report: Report) -> Iterator[str]:
    policies = verdict.ranked(report)

    def lines(value: Callable[[dict[str, Any]], float]) -> dict[str, chart.Line]:
        found: dict[str, chart.Line] = {}
        for policy in policies:
            by_rate = defaultdict(list)
            # One seed's search makes a clean curve; several, at unlike rates, a jagged one.
            for point in (*policy["curves"][0], policy["runs"][0]):
                by_rate[point["rate"]].append(value(point))
            found[policy["name"]] = [(rate, mean(by_rate[rate])) for rate in sorted(by_rate)]
        return found

    capacities = {policy["name"]: verdict.merit(policy) for policy in policies}
    if not any(capacities.values()):
        # Curves would lie flat on an axis, and the times are what show how far off a target is.
        yield from _rate_charts(report)
        return
    caption = "The dashed line is the ceiling." * bool(report["ceiling"])
    unit, by = (" agents", "agents") if words.has_agents(report) else ("/s", "rate")
    yield chart.bars("Capacity", unit, capacities, report["ceiling"], caption, "ceiling")
    rate, target = report.get("load_unit", words.REQUESTS_A_SECOND), 1000 * report["ttft_target"]
    on_target = lines(lambda point: 100 * point["attainment"])
    caption = f"The first seed only. {_PASS_LINE}"
    yield chart.lines(f"On target by {by}", rate, "%", on_target, 100 * ATTAINMENT, caption)
    longest = 5 * target
    caption = (
        f"The first seed only, cut off at {words.number(longest)} ms."
        " The dashed line is the TTFT target."
    )
    tails = lines(lambda point: min(1000 * (point["ttft"]["p99"] or longest), longest))
    yield chart.lines(f"p99 TTFT by {by}", rate, "ms", tails, target, caption)


def _rate_charts(report: Report) -> Iterator[str]:
    policies, at = verdict.ranked(report), f"At {words.load(report, report['rate'])}."
    if words.has_agents(report):
        turns = {policy["name"]: mean(_each(policy, "throughput")) for policy in policies}
        yield chart.bars("Turns a second", "/s", turns, caption=at)
    shares = {policy["name"]: 100 * mean(_each(policy, "attainment")) for policy in policies}
    yield chart.bars("On target", "%", shares, 100 * ATTAINMENT, f"{at} {_PASS_LINE}")
    for time in ("ttft", "tpot"):
        seconds = {policy["name"]: verdict.mean_seconds(policy, time, "p90") for policy in policies}
        times = {name: value and 1000 * value for name, value in seconds.items()}
        target = 1000 * report[f"{time}_target"]
        caption = f"{at} The dashed line is the target, {words.number(target, 6)} ms."
        yield chart.bars(f"p90 {time.upper()}", " ms", times, target, caption)
    hits = {policy["name"]: 100 * mean(_each(policy, "hit_rate")) for policy in policies}
    yield chart.bars("Hit rate", "%", hits, caption=at)


def _mistaken_ejections(report: Report) -> Iterator[str]:
    details = {}
    for policy in report["policies"]:
        points = [point for curve in (policy["runs"], *policy["curves"]) for point in curve]
        found = [(p["rate"], e) for p in points for e in p["ejections"] if e["mistaken"]]
        if found:
            rate, first = found[0]
            details[policy["name"]] = (
                f"{words.count(len(found), 'time')}, first {first['server']} at"
                f" {words.short_load(report, rate)} ({first['reason']})"
            )
    yield from _once("servers with no fault were ejected under", details)


def _each(policy: Policy, key: str) -> list[Any]:
    return [run[key] for run in policy["runs"]]


def _on_target(policy: Policy) -> str:
    shares = _each(policy, "attainment")
    cell = _with_range([100 * share for share in shares], "{:.1f}".format)
    return Bad(cell) if mean(shares) < ATTAINMENT else cell


def _difference(report: Report, best: Policy, policy: Policy) -> str:
    if policy is best or not verdict.merit(best) or verdict.merit(policy) is None:
        return "-"
    lead = verdict.lead(report, best, policy)
    if verdict.searched(report) or words.has_agents(report):
        size = words.change(verdict.merit(best), verdict.merit(policy))
    else:
        size = f"{words.signed(-lead.gap)} points"
    return size if lead.is_clear or lead.margin is None else f"{size}, within noise"


def _with_range(values: Sequence[float], form: Callable[[float], str]) -> str:
    low, middle, high = map(form, (min(values), mean(values), max(values)))
    return middle if low == high else f"{middle} ({low}-{high})"


def _percentiles(policy: Policy, time: str) -> str:
    means = (verdict.mean_seconds(policy, time, each) for each in ("p50", "p90", "p99"))
    return " / ".join(map(milliseconds, means))
