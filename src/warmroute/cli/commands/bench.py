import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress

from warmroute.app import process
from warmroute.cli import common, output, provenance
from warmroute.cli.common import Between, Failed, show_warnings
from warmroute.cli.options import bench_flags, bench_inputs
from warmroute.config.document import ConfigError, Document, printable, read_text
from warmroute.loadgen import files, settings, tokens
from warmroute.loadgen.plan import Plan
from warmroute.loadgen.request_spec import BenchError
from warmroute.loadgen.runner import PROBE, WARM_UP, OnProgress, Runner
from warmroute.loadgen.schema import BenchConfig
from warmroute.report import bench, bench_diff, bench_run, recorded, table
from warmroute.report.bench_verdict import Pair
from warmroute.report.stages import Run

PATH = click.Path(path_type=Path)


@click.command(cls=common.ListCommand)
@click.argument("url", required=False)
@click.option(
    "-c",
    "--config-file",
    "--config_file",
    type=PATH,
    help="A load test's config, in inference-perf's format.",
)
@bench_flags.options
@click.option(
    "--fail-below",
    type=Between(0, 100),
    metavar="PERCENT",
    help="Exit with 1 if any adapter has less than this share of its requests on target.",
)
@click.option("--diff", nargs=2, type=PATH, help="Send nothing; show two reports side by side.")
@click.option("--html", type=PATH, help="With --diff, also write a page.")
@output.force_option
def command(
    config_file: Path | None,
    fail_below: float | None,
    diff: tuple[Path, Path] | None,
    html: Path | None,
    force: bool,
    **given: Any,
) -> None:
    """Send traffic to an OpenAI-compatible server at URL, and report on each adapter.

    Flags replace the matching parts of a config file.
    """
    if diff:
        if config_file or fail_below is not None or any(given.values()):
            raise click.UsageError("--diff sends nothing, and takes only --html and --force.")
        _diff(diff, html, force)
        return
    if html:
        raise click.UsageError("--html goes with --diff. A run writes its page into --out.")
    if not (given["url"] or config_file):
        raise click.UsageError("Name the server: warmroute bench URL, or -c FILE.")
    config = read_config(config_file, bench_flags.keys(given, bool(config_file)))
    process.prepare_to_serve(logging.ERROR)
    try:
        report = _run(config, _counter(config, strict=bool(given["tokenizer"])), force)
    except BenchError as error:
        raise Failed(str(error)) from None
    if report["stopped_by"]:
        sys.exit(130 if report["stopped_by"] == "interrupted" else 1)
    if not report["summary"]["successes"]["count"]:
        raise click.ClickException("every request failed")
    if fail_below is not None:
        _enforce(report, fail_below)


def read_config(file: Path | None, keys: dict[str, Any]) -> BenchConfig:
    document = Document(read_text(file), str(file)) if file else Document("", "flags")
    try:
        config = settings.read(document, keys)
    except ConfigError as error:
        raise (error if file else ConfigError(p._replace(line=0) for p in error.problems)) from None
    show_warnings(document.warnings)
    if not config.server.api_key and (key := bench_flags.key_from_environment()):
        config = config.model_copy(
            update={"server": config.server.model_copy(update={"api_key": key})}
        )
    return config


def _counter(config: BenchConfig, strict: bool) -> tokens.Counter:
    if name := config.tokenizer.pretrained_model_name_or_path:
        try:
            return tokens.load(name, config.tokenizer.token)
        except ValueError as error:
            if strict:
                raise Failed(f'cannot use the tokenizer "{name}": {error}') from None
            show_warnings([f'cannot use the tokenizer "{name}": {error}'])
    click.echo("Without a tokenizer, prompt lengths are estimates.", err=True)
    return tokens.Counter()


def _run(config: BenchConfig, counter: tokens.Counter, force: bool) -> bench.Report:
    config, stages, workload, data_sets, read, agents = bench_inputs.load(config)
    plan = Plan(config, counter, workload, lambda warning: show_warnings([warning]), data_sets)
    plan.agents = agents and bench_inputs.fitted(agents, plan)
    storage = config.storage.local_storage
    folder = Path(storage.path.replace("{timestamp}", time.strftime("%Y%m%d-%H%M%S")))
    files.claim(folder, storage.report_file_prefix, force)
    click.echo(f"Sending to {plan.target.url} with --seed {plan.seed}", err=True)
    setup = provenance.load_test(config, plan.target.url, plan.seed)
    with _progress() as on_progress:
        results = (runner := Runner(plan, on_progress)).run(stages)
    if not len(results.table()):
        if runner.too_long:
            raise BenchError("every request was longer than the context that the server lists")
        raise BenchError(f"stopped before any request was measured: {results.stopped_by}")
    wanted = config.report
    report = bench.build(results, wanted.request_lifecycle.percentiles, wanted.goodput.constraints)
    report |= {"setup": setup, "inputs": read}
    report |= {"over_context": runner.too_long, "saturation": runner.saturation}
    report["notes"] += [*runner.notes(), *recorded.notes_on_files(report)]
    run = Run(report)
    try:
        table.show(bench_run.conclusion(run), bench_run.tables(run))
        for note in run.notes:
            click.secho(printable(note), bold=True, err=True)
    finally:  # Even if `| head` took the conclusion and closed the pipe.
        files.write(folder, config, plan.seed, report, results)
    click.echo(f"Wrote {folder / (storage.report_file_prefix + 'report.html')} and JSON beside it.")
    return report


@contextmanager
def _progress() -> Iterator[OnProgress]:
    console = Console(stderr=True)
    bar = Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    )
    with bar:
        task = bar.add_task("")

        def show(stage: int, ended: int, failed: int, total: int) -> None:
            name = {WARM_UP: "warm-up", PROBE: "probe"}.get(stage, f"stage {stage}")
            of_total = f" of {total:,}" if total else ""
            words = f"{name}: {ended:,}{of_total} ended, {failed:,} failed"
            bar.update(task, description=words, completed=ended, total=total or None, refresh=True)

        yield show


def _enforce(report: bench.Report, percent: float) -> None:
    missed = []
    for name, summary in report["adapters"].items():
        ok = summary["successes"]
        good = ok["goodput_metrics"]["good_requests"] if report["targets"] else ok["count"]
        if (share := 100 * good / summary["load_summary"]["count"]) < percent:
            missed.append(f"{name!r} {share:.1f}%")
    if missed:
        raise click.ClickException(f"below {percent:g}% on target: {', '.join(missed)}")


def _diff(paths: tuple[Path, Path], html: Path | None, force: bool) -> None:
    pair = Pair(*map(Run, map(files.read, paths), bench_diff.short_names(*paths)))
    if html:
        output.check_writable(html, force)
        output.write(html, bench_diff.html(pair, [str(path) for path in paths]))
    table.show(pair.conclusion(), bench_diff.tables(pair))
    show_warnings(map(printable, pair.warnings()))
