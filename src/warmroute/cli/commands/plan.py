import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from warmroute.cli import common, output, provenance
from warmroute.cli.options import inputs, recording, scenario, scenario_flags
from warmroute.config.document import printable
from warmroute.report import plan
from warmroute.sim.agent_experiment import AgentExperiment
from warmroute.sim.experiment import LEAST_REQUESTS, Experiment
from warmroute.sim.planner import agents
from warmroute.sim.planner.choice import Question, answer
from warmroute.sim.planner.summary import summary
from warmroute.sim.planner.traffic import levelled
from warmroute.sim.planner.trial import Design
from warmroute.workload.catalog import Workload

RIVALS = ("round-robin", "llm-d")
# About ten seconds a run, and five for a scale model, which keeps a plan near a minute.
MOST_REQUESTS = 20_000
MOST_RATE = 1_000_000
# The flags of `compare` that describe a fleet. Here the search decides them.
_ONE_SERVER = {
    "servers": 1,
    "speeds": (),
    "prefill": 0,
    "racks": 1,
    "die_at": (),
    "join_at": (),
    "fault_texts": (),
}


@click.command()
@click.argument("policy", default="default")
@click.option(
    "--rate",
    type=common.Between(0.001, MOST_RATE),
    help="Mean requests a second.  [default: the trace's own]",
)
@click.option(
    "--peak-seconds",
    type=common.Positive(),
    help="Plan for a trace's busiest window of this length.  [default: 300]",
)
@click.option(
    "--spares",
    type=click.IntRange(0, 1000),
    default=0,
    help="Servers to add for failures and rollouts. A split fleet gets this many in each role.",
)
@click.option(
    "--price",
    "prices",
    type=common.Between(0.0001, 1e9),
    multiple=True,
    help="What a server costs for an hour. Give one for each --engine, in the same order.",
)
@click.option(
    "--disaggregate/--no-disaggregate",
    default=None,
    help="Split prefill from decode, or do not.  [default: whichever is cheaper]",
)
@click.option(
    "--against",
    multiple=True,
    default=RIVALS,
    metavar="POLICY",
    help='Also size the fleet under this policy. Repeat it for several; "none" skips them.',
)
@click.option(
    "--find-limit/--no-find-limit",
    default=True,
    help="Relax each resource in turn, to find the one that limits the fleet.",
)
@scenario_flags.traffic_options
@scenario_flags.rack_speed_option
@scenario_flags.noise_option
@scenario_flags.engine_options
@scenario_flags.run_options
@click.option(
    "--max-requests",
    type=click.IntRange(LEAST_REQUESTS, 2_000_000),
    default=MOST_REQUESTS,
    help="A fleet whose steady run needs more requests than this is simulated as a scale model.",
)
@click.option(
    "--html", type=click.Path(path_type=Path), help="Also write a page with cost against load."
)
@output.force_option
def command(
    policy: str,
    rate: float | None,
    peak_seconds: float | None,
    spares: int,
    prices: Sequence[float],
    disaggregate: bool | None,
    against: Sequence[str],
    find_limit: bool,
    max_requests: int,
    html: Path | None,
    force: bool,
    jobs: int | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Find the cheapest fleet that keeps 90% of requests within both targets.

    POLICY is a preset or a config file. Each --engine is a candidate for the whole fleet. The
    search chooses --batch-tokens and --adapter-slots unless they are given. The exit status is 1
    if no fleet meets the targets.
    """
    base, designs = _designs(policy, prices, given)
    scenario.refuse_rate(base, rate)
    if not isinstance(base, AgentExperiment):
        search, mean_rate = answer, _mean_rate(base.workload, rate, peak_seconds)
        workload, peak_factor = levelled(base.workload, peak_seconds or 300)
    elif given["sessions"]:
        search, mean_rate, workload, peak_factor = (
            agents.answer,
            given["sessions"],
            base.workload,
            1,
        )
    else:
        raise click.UsageError("--sessions is needed: for how many agents?")
    if html:
        output.check_writable(html, force)
    question = Question(
        replace(base, workload=workload, most_requests=max_requests),
        mean_rate * peak_factor,
        designs,
        {name: scenario.policy_text(name) for name in against if name not in ("none", policy)},
        spares,
        choose_batch=given["batch_tokens"] is None,
        choose_slots=given["adapter_slots"] is None,
        split=_split(designs[0], disaggregate),
        curve=html is not None,
        try_host_cache=given["host_cache_tokens"] is None,
        find_limit=find_limit,
    )
    with output.progress("planning", question.steps) as step:
        report = summary(question, search(question, jobs, step), mean_rate)
    report |= inputs.described(base.workload) | {"flags": provenance.flags()}
    try:
        _show(report, as_json)
    finally:  # Even if `| head` took the conclusion and closed the pipe.
        if html:
            output.write(html, plan.html(report, {"Policy": policy} | provenance.made()))
    if not report["plan"]:
        raise SystemExit(1)


def _mean_rate(workload: Workload, rate: float | None, peak_seconds: float | None) -> float:
    trace = workload.trace
    if not (rate or trace):
        raise click.UsageError(f'--rate is needed: "{workload.name}" has no rate of its own.')
    if peak_seconds and not trace:
        common.show_warnings(["--peak-seconds has no effect without a trace; see --burst"])
    if trace and not (workload.reading or {}).get("whole_file", True):
        part = f"the first {trace[-1].at / 3600:.3g} hours of the trace"
        common.show_warnings([f"this plan is for {part}, and a later peak may be higher"])
    return rate or (len(trace) - 1) / trace[-1].at


def _show(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(report, indent=1))
        return
    click.echo("\n".join(printable(line, 1000) for line in plan.sentences(report)))
    if table := plan.table(report):
        click.echo()
        table.show()


def _designs(
    policy: str, prices: Sequence[float], given: dict[str, Any]
) -> tuple[Experiment, list[Design]]:
    count = len(given["engine"]) or 1
    if len(prices) != count and (prices or count > 1):
        raise click.UsageError("Give one --price for each --engine, in the same order.")
    if len(set(given["engine"])) < len(given["engine"]):
        raise click.UsageError("Give each --engine once.")
    fleet = _ONE_SERVER | {"servers": count, "ranks": 1, "cross_rack_gbps": given["rack_gbps"]}
    base, text = (
        scenario.experiment(given | fleet, wants_whole_trace=True),
        scenario.policy_text(policy),
    )
    names = given["engine"] or [recording.engine_name(given["workload"])]
    costs: Sequence[float | None] = prices or (None,)
    return base, [
        Design(name, server, price, policy, text)
        for name, server, price in zip(names, base.servers, costs, strict=True)
    ]


def _split(design: Design, asked: bool | None) -> bool | None:
    """The default policy serves either kind of fleet. Any other serves one."""
    if "risk-picker" in design.plugin_types:
        return asked
    splits = "prefill-filter" in design.plugin_types
    if asked not in (None, splits):
        does = "always splits" if splits else "cannot split"
        raise common.Failed(f"the policy {design.policy} {does} prefill from decode")
    return splits
