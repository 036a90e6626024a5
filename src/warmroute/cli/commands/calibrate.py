import logging
from pathlib import Path
from typing import Any

import click

from warmroute.app import process
from warmroute.cli import common, output
from warmroute.cli.commands.bench import read_config
from warmroute.cli.options import bench_flags
from warmroute.loadgen import calibration
from warmroute.loadgen.request_spec import BenchError
from warmroute.loadgen.target import Target
from warmroute.report.table import Table
from warmroute.sim import spec_file
from warmroute.sim.spec import EngineSpec

LONGEST_PROMPT = 16_384
POOR_FIT = 0.2


@click.command()
@click.argument("url")
@bench_flags.server_options
@click.option(
    "--longest-prompt",
    type=click.IntRange(128, 1_000_000),
    help=f"Longest prompt, in tokens.  [default: half the model's limit, up to {LONGEST_PROMPT}]",
)
@click.option(
    "--max-sequences",
    type=click.IntRange(2, 4096),
    default=256,
    help="The engine's limit on requests in a batch.",
)
@click.option(
    "--batch-tokens",
    type=click.IntRange(2),
    default=8192,
    help="The engine's limit on tokens in a batch.",
)
@click.option("-o", "--output", "file", type=click.Path(path_type=Path), default="engine.json")
@click.option("--json", "as_json", is_flag=True, help="Print the file in place of the table.")
@output.force_option
def command(
    longest_prompt: int | None,
    max_sequences: int,
    batch_tokens: int,
    file: Path,
    as_json: bool,
    force: bool,
    **given: Any,
) -> None:
    """Fit the simulator's engine model to one idle server, for `--engine`.

    URL is the server itself, not a router in front of several.
    """
    if batch_tokens < max_sequences:
        raise click.UsageError("--batch-tokens cannot be below --max-sequences.")
    unused_stage = {"load.stages": [{"rate": 1, "duration": 1}], "api.streaming": True}
    config = read_config(None, bench_flags.server_keys(given) | unused_stage)
    output.check_writable(file, force)
    process.prepare_to_serve(logging.ERROR)
    try:
        target = Target(config)
        listed = target.models() or {}
        model = config.server.model_name or next(iter(listed), "")
        limits = [
            e["max_model_len"] for e in listed.values() if type(e.get("max_model_len")) is int
        ]
        spec = EngineSpec(max_sequences=max_sequences, batch_tokens=batch_tokens)
        longest = longest_prompt or min([2 * LONGEST_PROMPT, *limits] if limits else [2048]) // 2
        # The long batch must fit the cache, or it would measure preemption.
        room = calibration.with_reported_sizes(spec, target)[0].cache_tokens // (longest // 2 + 100)
        probes = calibration.probes(longest, max(2, min(max_sequences, 16, room)))
        with output.progress("probing", len(probes)) as step:
            timings = calibration.measure(config, probes, step)
        spec, unknown = calibration.with_reported_sizes(spec, target)
    except BenchError as error:
        raise common.Failed(str(error)) from None
    spec, error_share = calibration.fit(timings, spec)
    if unknown:
        common.show_warnings(
            [f"the server does not report {', '.join(unknown)}: defaults are kept"]
        )
    if error_share > POOR_FIT:
        common.show_warnings([f"a probe is {error_share:.0%} off the fit. Was the server idle?"])
    output.write(file, text := spec_file.dumps(spec, model, error_share))
    if as_json:
        click.echo(text, nl=False)
        return
    rows = [[name, f"{value:.4g}"] for name, value in spec_file.calibrated(spec).items()]
    Table(
        f"Wrote {file}. The worst probe is {error_share:.0%} off.", ["constant", "value"], rows
    ).show()
