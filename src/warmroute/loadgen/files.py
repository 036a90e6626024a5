"""Writes a report folder, with inference-perf's file names, and reads one back."""

import json
import math
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml

from warmroute.config.document import ConfigError, Problem, read_text
from warmroute.loadgen.request_spec import BenchError
from warmroute.loadgen.schema import BenchConfig
from warmroute.report import bench_diff, bench_run
from warmroute.report.bench import FORMAT_VERSION, Report
from warmroute.report.bench_verdict import Pair
from warmroute.report.results import Results
from warmroute.report.stages import Run

_SUFFIX = "_lifecycle_metrics.json"
_OURS = ("report.json", "report.html", "config.yaml")


def claim(folder: Path, prefix: str, force: bool) -> None:
    """Before the run, so that no measurement is lost to a bad path."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if _earlier(folder, prefix) and not force:
            raise BenchError(f"{folder} holds a report. Choose another --out, or add --force.")
        (probe := folder / f".{prefix}probe").touch()
        probe.unlink()
    except OSError as error:
        raise BenchError(f"cannot write to {folder}: {error.strerror}") from None


def write(folder: Path, config: BenchConfig, seed: int, report: Report, results: Results) -> None:
    prefix = config.storage.local_storage.report_file_prefix
    texts = {
        f"{name}{_SUFFIX}": json.dumps(part, indent=1)
        for name, part in _parts(config, report)
        if part
    }
    texts["report.json"] = json.dumps(report)
    texts["report.html"] = bench_run.html(Run(report))
    texts["config.yaml"] = _config_text(config, seed)
    try:
        for stale in _earlier(folder, prefix):  # Or an adapter of the last run would seem ours.
            stale.unlink()
        for name, text in texts.items():
            (folder / (prefix + name)).write_text(text, "utf-8", "backslashreplace")
        if config.report.request_lifecycle.per_request:
            with (folder / f"{prefix}per_request{_SUFFIX}").open("w") as file:
                file.writelines(_per_request(results))
    except OSError as error:
        raise BenchError(f"cannot write to {folder}: {error.strerror}") from None


def read(path: Path) -> Report:
    file = (
        next(iter(sorted(path.glob("*report.json"))), path / "report.json")
        if path.is_dir()
        else path
    )
    try:
        report: Report = json.loads(read_text(file, 1 << 30))
        if report["version"] > FORMAT_VERSION:
            raise ConfigError([Problem(str(file), 0, (), "was written by a newer warmroute")])
        # Showing it reads every part that is needed, so a damaged one is refused here.
        bench_run.html(run := Run(report))
        bench_diff.html(Pair(run, run), ["", ""])
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        raise ConfigError(
            [Problem(str(file), 0, (), "is not a report of warmroute bench")]
        ) from None
    return report


def file_name(adapter: str) -> str:
    """Different names give different files, all inside the folder."""
    escaped = quote(adapter, safe="", errors="surrogatepass").replace("_stage_", "%5Fstage_")
    if len(escaped) <= 120:
        return escaped
    return f"{escaped[:100]}-{sha256(escaped.encode()).hexdigest()[:16]}"


def _earlier(folder: Path, prefix: str) -> list[Path]:
    kinds = tuple(
        prefix + kind for kind in ("summary_", "stage_", "adapter_", "backend_", "per_request_")
    )
    return [
        path
        for path in folder.iterdir()
        if path.name in [prefix + name for name in _OURS]
        or (path.name.startswith(kinds) and path.name.endswith(_SUFFIX))
    ]


def _parts(config: BenchConfig, report: Report) -> Iterator[tuple[str, Any]]:
    wanted = config.report.request_lifecycle
    if wanted.summary:
        yield "summary", report["summary"]
    for number, stage in enumerate(report["stages"] if wanted.per_stage else ()):
        yield f"stage_{number}", stage
    for name, summary in report["adapters"].items():
        if wanted.per_adapter:
            yield f"adapter_{file_name(name)}", summary
        for number, stage in enumerate(
            report["adapter_stages"][name] if wanted.per_adapter_stage else ()
        ):
            yield f"adapter_{file_name(name)}_stage_{number}", stage
    for name, summary in report["backends"].items():
        yield f"backend_{file_name(name)}", summary


def _config_text(config: BenchConfig, seed: int) -> str:
    """Enough to repeat the run, without its secrets."""
    given = config.model_dump(mode="json", exclude_unset=True)
    given["server"].pop("api_key", None)
    given.get("tokenizer", {}).pop("token", None)
    given.get("api", {}).pop("headers", None)
    given.pop("storage", None)
    given.setdefault("load", {})["base_seed"] = seed
    return yaml.safe_dump({"version": 1} | given, sort_keys=False)


def _per_request(results: Results) -> Iterator[str]:
    """Prompts and answers are not kept, so `request` and `response` are null."""
    adapters, backends, causes = map(list, (results.adapters, results.backends, results.causes))
    rows = results.table()
    yield "["
    for index, values in enumerate(rows):
        row = {
            k: None if math.isnan(v) else v
            for k, v in zip(rows.dtype.names or (), values.tolist(), strict=True)
        }
        cause = causes[int(row["cause"] or 0)]
        info = {
            "stage": int(row["stage"] or 0),
            "lora_adapter": adapters[int(row["adapter"] or 0)],
            "backend": backends[int(row["backend"] or 0)] or None,
            "scheduled_time": row["planned"],
            "first_token_time": row["first_token"],
            "last_token_time": row["last_token"],
            "input_tokens": row["prompt_tokens"],
            "output_tokens": row["output_tokens"],
            "opening_tokens": row["opening_tokens"],
            "cached_tokens": row["cached_tokens"],
        }
        record = {
            "start_time": row["start"],
            "end_time": row["end"],
            "request": None,
            "response": None,
        }
        error = {"error_type": cause} if cause else None
        yield ("," if index else "") + "\n" + json.dumps(record | {"info": info, "error": error})
    yield "\n]\n"
