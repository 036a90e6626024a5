"""The report of `warmroute plan`, as sentences, a table and a page."""

from collections.abc import Iterator, Mapping
from typing import Any

from warmroute.report import chart, page, recorded, terms, words
from warmroute.report.table import Table, milliseconds

Report = dict[str, Any]


def sentences(report: Report) -> list[str]:
    found = list(_of_plan(report) if report["plan"] else _of_no_plan(report))
    return found + [f"Not {engine}: {why}." for engine, why in report["ruled_out"].items()]


def table(report: Report) -> Table | None:
    rows = []
    if plan := report["plan"]:
        rows.append(_row("plan", plan, plan["run"]))
        if plan["next_cheaper"]:
            rows.append(_row("next cheaper", plan, plan["next_cheaper"]))
    tiered = report.get("with_host_cache")
    if tiered and (run := tiered["run"] or tiered["next_cheaper"]):
        rows.append(_row("with a CPU tier", tiered, run))
    for key, name in (("other_designs", "other design"), ("other_policies", "")):
        for fleet in report[key]:
            rows.append(_row(name or fleet["policy"], fleet, fleet["run"] or fleet["next_cheaper"]))
    title = "Fleets"
    caption = (
        f"Simulated: {report['workload']} at {words.short_load(report, report['rate'], 4)},"
        f" with one seed. Targets: {_targets(report)}. Counts are without spares."
    )
    columns = ["fleet", "engine", "servers", "prefill", "batch", "slots", "simulated", "passes"]
    columns += ["on target %", "p90 TTFT ms", "p90 TPOT ms"]
    if not any(row[-1] for row in rows):
        return Table(title, columns, [row[:-1] for row in rows], caption) if rows else None
    return Table(title, [*columns, "cost an hour"], rows, caption)


def html(report: Report, made: Mapping[str, str]) -> str:
    priced = bool(report["plan"] and report["plan"]["cost_per_hour"])
    key, unit = ("cost_per_hour", "cost an hour") if priced else ("servers", "servers")
    lines: dict[str, list[tuple[float, float]]] = {}
    for fleet in (*report["curve"], *report["other_policies"]):
        if fleet[key]:
            lines.setdefault(fleet["policy"], []).append((fleet["rate"], fleet[key]))
    rows, load_unit = table(report), report.get("load_unit", words.REQUESTS_A_SECOND)
    settings = {"Targets": _targets(report), **made}
    settings |= recorded.flags(report) | recorded.files(report)
    return page.page(
        "Capacity plan",
        sentences(report),
        page.warnings(recorded.notes_on_files(report)),
        rows.html() if rows else "",
        chart.lines("Cost against load, with spares", load_unit, unit, lines),
        page.settings(settings),
        page.terms(terms.PLAN | (terms.AGENTS if words.has_agents(report) else {})),
    )


def _targets(report: Report) -> str:
    return words.targets({name: report[f"{name}_target"] for name in ("ttft", "tpot")})


def _of_plan(report: Report) -> Iterator[str]:
    plan = report["plan"]
    run, cheaper = plan["run"], plan["next_cheaper"]
    parts = [_engine(plan)]
    if plan["gpus"]:
        parts.append(words.count(plan["gpus"], "GPU"))
    if prefill := plan["prefill_servers"]:
        parts.append(f"{prefill} for prefill and {plan['servers'] - prefill} for decode")
    if plan["spares"]:
        parts.append(f"{plan['spares']} of the servers spare")
    if plan["cost_per_hour"]:
        parts.append(f"{plan['cost_per_hour']:,.2f} an hour")
    need = f"{_about(run)}{words.count(plan['servers'], 'server')}"
    yield f"{_load(report)} needs {need} ({', '.join(parts)})."
    slots = f" and {words.count(plan['adapter_slots'], 'adapter slot')}" * report["has_adapters"]
    yield f"Each server has a batch of {plan['batch_tokens']:,} tokens{slots}."
    if words.has_agents(report):
        yield (
            f"A turn waits {run['mean_ttft']:,.1f} s on average for its first token, and at most"
            f" {run['longest_ttft']:,.0f} s. {run['hit_rate']:.0%} of prompt tokens are cached."
        )
    if cheaper:
        fewer = words.count(cheaper["servers"], "server") + " in service" * bool(plan["spares"])
        yield f"With {fewer}, {_achieved(cheaper)}."
        yield from _of_limit(report, plan)
    else:
        yield "No fleet of this design is smaller, so it may have room for more traffic."
    if tiered := report.get("with_host_cache"):
        yield _of_host_cache(tiered, plan["servers"])
    for rival in report["other_policies"]:
        if rival["servers"]:
            more = rival["servers"] - plan["servers"]
            gap = f"{abs(more)} {'more' if more > 0 else 'fewer'}" if more else "the same"
            need = _about(rival["run"]) + words.count(rival["servers"], "server")
            yield f"{rival['policy']} would need {need}: {gap}."
        else:
            yield f"{rival['policy']} fails even with {rival['next_cheaper']['servers']} servers."
    if _about(run):
        advice = "Raise --max-requests to simulate more of the fleet."
        if words.has_agents(report):
            advice = "To check it, run compare with --sessions and --servers."
        yield f"This is scaled from a simulation of {run['simulated_servers']} servers. {advice}"


def _of_host_cache(fleet: dict[str, Any], servers_without: int) -> str:
    gigabytes = words.number(fleet["host_cache_bytes"] / 1e9, 3)
    tier = f"CPU tier of {fleet['host_cache_tokens']:,} tokens ({gigabytes} GB) on each server"
    if not fleet["servers"]:
        return f"A {tier} would not save a server."
    need = _about(fleet["run"]) + words.count(fleet["servers"], "server")
    return f"With a {tier}, it would need {need}: {servers_without - fleet['servers']} fewer."


def _of_no_plan(report: Report) -> Iterator[str]:
    yield f"{_load(report)}: no fleet was found that meets the targets."
    for fleet in report["other_designs"][:1]:
        run = fleet["next_cheaper"]
        yield f"Even with {run['servers']} servers ({_engine(fleet)}), {_achieved(run)}."
        yield from _of_limit(report, fleet)


def _of_limit(report: Report, fleet: dict[str, Any]) -> Iterator[str]:
    if not (limit := report.get("limit")):
        # Reports of earlier releases have only its name.
        if fleet["limit"]:
            yield f"The limit is {fleet['limit']}."
    elif limit["resources"]:
        first, *equals = limit["resources"]
        gain = _gain(report, limit)
        yield f"The limit is {first['name']}: with {first['change']}, {gain}. {first['remedy']}"
        for other in equals:
            yield f"It would do as well with {other['change']}. {other['remedy']}"
    else:
        yield "No one resource is the limit: none helps enough when it alone is relaxed."


def _gain(report: Report, limit: dict[str, Any]) -> str:
    servers = "about " * limit["scaled"] + words.count(limit["servers"], "server")
    if not (plan := report["plan"]):
        return f"it would need {servers}"
    if saved := plan["servers"] - limit["servers"]:
        money = plan["price"] and f", which saves {saved * plan['price']:,.2f} an hour"
        return f"it would need {servers}, {saved:,} fewer{money or ''}"
    load = words.load(report, limit["rate"])
    return f"it would still need {servers}, but they could carry {load}, which they cannot now"


def _engine(fleet: dict[str, Any]) -> str:
    name: str = fleet["engine"]
    return "at the recorded speeds" if name == recorded.ENGINE_NAME else name


def _load(report: Report) -> str:
    if words.has_agents(report):
        return f"Serving {words.load(report, report['rate'])} (workload {report['workload']})"
    rate, mean = words.number(report["rate"], 4), words.number(report["mean_rate"], 4)
    peak = f" (the peak; the mean is {mean})" if rate != mean else ""
    return f"{report['workload']} at {rate} requests a second{peak}"


def _achieved(run: dict[str, Any]) -> str:
    if run["attainment"] is None:
        return "the queues grow without end"
    doubt = f", but {run['doubt']}" if run["doubt"] else ""
    return f"{_about(run)}{run['attainment']:.0%} of requests would be on target{doubt}"


def _about(run: dict[str, Any]) -> str:
    return "about " if run["simulated_servers"] < run["servers"] else ""


def _row(name: str, fleet: dict[str, Any], run: dict[str, Any]) -> list[str]:
    ended = run["attainment"] is not None
    return [
        name,
        fleet["engine"],
        str(run["servers"]),
        str(run["prefill_servers"] or "-"),
        str(fleet["batch_tokens"]),
        str(fleet["adapter_slots"]),
        f"{run['simulated_servers']} of them" if _about(run) else "whole",
        "yes" if run is fleet["run"] else "no",
        f"{100 * run['attainment']:.1f}" if ended else "overloaded",
        *(milliseconds(run[kind]["p90"] if ended else None) for kind in ("ttft", "tpot")),
        f"{fleet['price'] * run['servers']:,.2f}" if fleet["price"] else "",
    ]
