"""A load test's whole report: as it is stored. `bench_run` and `bench_diff` show it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from warmroute.report import noise, turns, words
from warmroute.report.lifecycle import Summarizer, Summary, good, measures
from warmroute.report.results import BY_EVENTS, BY_TOKENIZER, Results, Rows
from warmroute.report.window import Window

FORMAT_VERSION = 1
# Sends later than this, at P99, mean that the client could not keep up.
LATE_SECONDS = 0.05
# How the note on a sweep's result starts. Stored reports are read by these words too.
CAPACITY_NOTE, NO_CAPACITY_NOTE = "Capacity: ", "No capacity was found: "
STOPPED_NOTE, LATE_NOTE = "Stopped early", "THE CLIENT WAS THE LIMIT"
UNSTEADY_NOTE = "No rate is steady"

Report = dict[str, Any]


def build(results: Results, percents: Sequence[float], limits: Mapping[Any, float]) -> Report:
    summarizer = Summarizer(results, percents, limits)
    of = summarizer.summary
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
        "slices": [_slices(results.table(), stage, limits) for stage in stages],
    }
    if results.windows:
        report["turns"] = [_turns(results, stage, summarizer.windows) for stage in stages]
    return report | {"notes": list(_notes(report, results))}


def _count(summary: Summary | None) -> int:
    return summary["load_summary"]["count"] if summary else 0


def _turns(results: Results, stage: int, windows: Mapping[int, Window]) -> turns.Turns | None:
    if not (window := windows.get(stage)):
        return None
    rows = results.table()
    # A run that was stopped in its warm-up has no window of its own.
    start = min(results.windows[stage][0], window.start)
    return turns.summarize(rows[rows["stage"] == stage], (start, window.end), window.start)


def _slices(rows: Rows, stage: int, limits: Mapping[Any, float]) -> dict[str, list[Any]] | None:
    """Figures of a stage's consecutive parts, whose spread shows its noise."""
    rows = rows[rows["stage"] == stage]
    if len(rows) < noise.SLICES * noise.LEAST_IN_SLICE:
        return None
    parts = np.array_split(rows[np.argsort(rows["planned"])], noise.SLICES)
    latencies = [measures(part, "request_latency")[part["cause"] == 0] for part in parts]
    return {
        "on_target": [100 * float(good(part, limits).mean()) for part in parts],
        "answered": [100 * float((part["cause"] == 0).mean()) for part in parts],
        "median_latency": [float(np.median(each)) if len(each) else None for each in latencies],
    }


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


def late_note(report: Report) -> str:
    """One for all the stages whose requests left late, with the figures of the worst."""
    loads = {n: stage["load_summary"] for n, stage in enumerate(report["stages"]) if stage}
    delays = {n: load["schedule_delay"]["p99"] for n, load in loads.items()}
    if not (late := [number for number, delay in delays.items() if delay > LATE_SECONDS]):
        return ""
    worst = max(late, key=delays.__getitem__)
    where = f"requests of stage {worst}" if len(late) > 1 else "requests"
    return (
        f"{LATE_NOTE} in {words.stages(late)}: {where} left {delays[worst] * 1000:,.0f} ms late at"
        " P99. The *_from_schedule figures include that. Add --workers, or cores."
    )


def _notes(report: Report, results: Results) -> Iterator[str]:
    if results.stopped_by:
        yield f"{STOPPED_NOTE} ({results.stopped_by}). Requests still open then are left out."
    if note := late_note(report):
        yield note
    if short := [
        n for n, each in enumerate(report["stages"]) if each and not each["steady_seconds"]
    ]:
        yield (
            f"{UNSTEADY_NOTE} in {words.stages(short)}, where the last request left too soon"
            " after the first answers. Send more requests."
        )
    counted_by = results.table()["counted_by"]
    for how, said in ((BY_TOKENIZER, "counted with the tokenizer"), (BY_EVENTS, "estimated")):
        if count := int((counted_by == how).sum()):
            yield f"{count:,} replies had no usage, so their tokens were {said}."
    if (found := results.capacity) and found.note:
        yield f"{NO_CAPACITY_NOTE}{found.note}."
    elif found:
        yield f"{CAPACITY_NOTE}{words.a_second(found.rate or 0)} with 90% on target."
