import json
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import click

from warmroute.cli import common, output
from warmroute.cli.commands.compare import max_requests_option
from warmroute.cli.options import inputs, scenario, scenario_flags
from warmroute.report import noise, words
from warmroute.report.comparison import capacity_cell
from warmroute.report.policy_verdict import SEARCH_STEP
from warmroute.report.table import Table
from warmroute.sim.tuning import NoCapacity, Search, Space, Tuned

FORMAT_VERSION = 1


@click.command(cls=common.ListCommand)
@click.argument("policy")
@scenario_flags.options
@max_requests_option
@click.option(
    "--trials", type=click.IntRange(1, 100_000), default=40, help="Number of settings to try."
)
@click.option(
    "--seeds",
    type=click.IntRange(1, 100),
    default=2,
    help="Number of new seeds on which the winner is checked.",
)
@click.option("-o", "--output", "file", type=click.Path(path_type=Path), default="tuned.yaml")
@output.force_option
def command(
    policy: str,
    max_requests: int,
    trials: int,
    seeds: int,
    file: Path,
    force: bool,
    jobs: int | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Search a config's weights and parameters for the highest simulated capacity.

    POLICY is a preset or a config file. The winner is checked on seeds that the search did not
    see; if it does no better there, the input is written out unchanged. With --sessions, the
    search is for the most turns a second.
    """
    common.require("optuna", "tune")
    text = scenario.policy_text(policy)
    space = Space(text, policy)
    if not space.knobs:
        raise common.Failed(f"{policy} has no weights or parameters to search")
    base = replace(scenario.experiment(given), most_requests=max_requests)
    output.check_writable(file, force)
    unseen = range(base.seed + 1, base.seed + 1 + seeds)
    with output.progress("searching", trials) as step:
        try:
            tuned = Search(base, text, space, trials, unseen, given["sessions"]).run(jobs, step)
        except NoCapacity as error:
            raise common.Failed(f"no capacity was found for {policy}: {error}") from None
    if tuned.notes:
        searches = f"{len(tuned.notes)} of {2 * seeds} searches on unseen seeds"
        common.show_warnings([f"no capacity was found in {searches}: {tuned.notes[0]}"])
    output.write(file, tuned.config)
    unit = "turns a second" if given["sessions"] else base.load_unit
    if as_json:
        head = {"version": FORMAT_VERSION, "simulated": True, "check_seeds": list(unseen)}
        head["unit"] = unit
        click.echo(json.dumps(head | asdict(tuned) | inputs.described(base.workload), indent=1))
        return
    rows = [[name, f"{old:g}", f"{new:g}"] for name, (old, new) in tuned.values.items()]
    figure = "capacity /s" if unit == words.REQUESTS_A_SECOND else unit
    rows.append([f"{figure}, unseen seeds", *map(capacity_cell, (tuned.before, tuned.after))])
    Table(f"Simulated: {policy} on {base.workload.name}", ["", "given", "best found"], rows).show()
    if tuned.improved:
        click.echo(f"Wrote the best found to {file}. {_noise(tuned)}")
    else:
        why = "the best found failed more" if tuned.fails_more else "the search did not beat it"
        click.echo(f"Wrote the input, since {why}, to {file}")


def _noise(tuned: Tuned) -> str:
    gains = [(new or 0) - (old or 0) for old, new in zip(tuned.before, tuned.after, strict=True)]
    if (margin := noise.margin(gains)) is None:
        return "With one seed, whether its lead is noise cannot be known. Try --seeds 3."
    # Seeds may happen to agree more closely than a capacity can be found.
    least = SEARCH_STEP * fmean(old or 0 for old in tuned.before)
    if fmean(gains) > max(margin, least):
        return "Its lead is beyond noise."
    return "Its lead is within noise. More --seeds may settle it."
