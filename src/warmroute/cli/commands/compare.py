import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from warmroute.cli import common, output, provenance
from warmroute.cli.options import inputs, scenario, scenario_flags
from warmroute.config.loader import preset_names
from warmroute.report import comparison, policy_verdict, table
from warmroute.sim.comparison import Comparison
from warmroute.sim.experiment import LEAST_REQUESTS, MOST_REQUESTS, Experiment

USUAL = ("default", "round-robin", "least-in-flight", "llm-d-lora", "cache-aware", "lmetric")

max_requests_option = click.option(
    "--max-requests",
    type=click.IntRange(LEAST_REQUESTS, 2_000_000),
    default=MOST_REQUESTS,
    help="A search lengthens its runs until they are steady, up to this many requests.",
)


@click.command(
    cls=common.ListCommand,
    epilog=f"Presets: {', '.join(preset_names())}. Without POLICIES: {', '.join(USUAL)}.",
)
@click.argument("policies", nargs=-1)
@scenario_flags.options
@max_requests_option
@click.option(
    "--seeds",
    type=click.IntRange(1, 100),
    default=2,
    help="Number of runs to average, each with its own seed.",
)
@click.option("--rate", type=common.Positive(), help="Run at this rate; search for no capacity.")
@click.option(
    "--tail", type=common.Positive(), help="Capacity also needs P99 TTFT within N targets."
)
@click.option("--html", type=click.Path(path_type=Path), help="Also write a page with charts.")
@output.force_option
def command(
    policies: Sequence[str],
    max_requests: int,
    seeds: int,
    rate: float | None,
    tail: float | None,
    html: Path | None,
    force: bool,
    jobs: int | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Compare routing policies on simulated servers.

    POLICIES are presets or config files; "all" stands for every preset that suits the fleet.
    Capacity is the highest rate at which 90% of requests meet both targets. For a workload of
    agents, it is the most agents; with --sessions, the policies are ranked by turns a second.
    """
    fitting = [name for name in preset_names() if name.startswith("pd-") == bool(given["prefill"])]
    usual = ["default", *fitting] if given["prefill"] else USUAL
    names = [n for p in policies or usual for n in (["default", *fitting] if p == "all" else [p])]
    texts = {name: scenario.policy_text(name) for name in names}
    base = replace(scenario.experiment(given), most_requests=max_requests)
    scenario.refuse_rate(base, rate)
    if tail and (flag := "--rate" if rate else given["sessions"] and "--sessions"):
        raise click.UsageError(f"--tail limits the search for capacity, which {flag} skips.")
    if html:
        output.check_writable(html, force)
    job = Comparison(
        base, texts, range(base.seed, base.seed + seeds), rate or given["sessions"], tail
    )
    with output.progress("simulating", job.steps) as step:
        report = job.run(jobs, step)
    report |= inputs.described(base.workload) | {"flags": provenance.flags()}
    if rate and base.workload.trace:
        report["sent_rates"] = _sent_rates(base, rate, job.seeds)
    try:
        if as_json:
            click.echo(json.dumps(report, indent=1))
        else:
            table.show(policy_verdict.conclusion(report), [comparison.table(report)])
    finally:  # Even if `| head` took the conclusion and closed the pipe.
        if html:
            output.write(html, comparison.html(report, provenance.made()))
    common.show_warnings(comparison.caveats(report))


def _sent_rates(base: Experiment, rate: float, seeds: Sequence[int]) -> list[float]:
    ends = (base.workload.items(base.requests, seed)[-1].at for seed in seeds)
    return [rate * (base.requests - 1) / end for end in ends]
