"""Figures for a group of requests, under inference-perf's keys. Times are in seconds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmroute.report.results import BY_SERVER, Gaps, Results, Rows
from warmroute.report.window import Window, steady_part

Floats = NDArray[np.float64]
Summary = dict[str, Any]


def measures(rows: Rows, name: str) -> Floats:
    """By the name of a goodput constraint; NaN where it is undefined."""
    with np.errstate(all="ignore"):
        if name == "ttft":
            values = rows["first_token"] - rows["start"]
        elif name in ("tpot", "itl"):  # A request's mean gap between tokens is its TPOT.
            span = rows["last_token"] - rows["first_token"]
            tokens = rows["output_tokens"] - rows["opening_tokens"]
            values = np.where(tokens > 0, span / tokens, np.nan)
        else:
            values = rows["end"] - rows["start"]
            if name == "ntpot":
                values = np.where(rows["output_tokens"] > 0, values / rows["output_tokens"], np.nan)
    result: Floats = values
    return result


def good(rows: Rows, limits: Mapping[Any, float]) -> NDArray[np.bool_]:
    """A failure is never good. An answer that came all at once has no TPOT to miss."""
    passes: NDArray[np.bool_] = rows["cause"] == 0
    at_once = rows["output_tokens"] == rows["opening_tokens"]
    for name, limit in limits.items():
        within = measures(rows, name) <= limit
        passes &= within | at_once if name in ("tpot", "itl") else within
    return passes


class Summarizer:
    def __init__(
        self, results: Results, percents: Sequence[float], limits: Mapping[Any, float]
    ) -> None:
        self._results, self._limits, self._all = results, limits, results.table()
        self._percents = sorted({*percents, 50, 90, 99})
        self._keys = ["median" if p == 50 else f"p{p:g}" for p in self._percents]
        # By the stage's number, for those that have any request.
        self.windows: dict[int, Window] = {}
        # How much of each request counts towards the rates.
        self._shares = np.zeros(len(self._all))
        for stage in map(int, np.unique(self._all["stage"])):
            rows = self._all[in_stage := self._all["stage"] == stage]
            self.windows[stage] = window = steady_part(rows, results.windows.get(stage))
            self._shares[in_stage] = window.shares(rows)

    def summary(
        self, stage: int | None = None, adapter: int | None = None, backend: int | None = None
    ) -> Summary | None:
        """None if the group has no requests."""
        wanted = {"stage": stage, "adapter": adapter, "backend": backend}
        chosen = np.ones(len(self._all), bool)
        for column, value in wanted.items():
            if value is not None:
                chosen &= self._all[column] == value
        if not chosen.any():
            return None
        rows = self._all if chosen.all() else self._all[chosen]
        gaps = Gaps()
        for key, each in self._results.gaps.items():
            if all(w in (None, k) for w, k in zip(wanted.values(), key, strict=True)):
                gaps.merge(each)
        # The whole run's or stage's, so that the rates of its adapters add up to its own.
        timed = self._all if stage is None else self._all[self._all["stage"] == stage]
        windows = list(self.windows.values()) if stage is None else [self.windows[stage]]
        seconds = sum(window.seconds for window in windows)
        return {
            "benchmark_time_seconds": float(timed["end"].max() - timed["start"].min()),
            "steady_seconds": seconds if all(window.is_steady for window in windows) else None,
            "load_summary": self._load(rows, stage, timed),
            "successes": self._successes(rows, gaps, self._shares[chosen] / seconds),
            "failures": self._failures(rows[rows["cause"] != 0]),
        }

    def _load(self, rows: Rows, stage: int | None, of_stage: Rows) -> Summary:
        load: Summary = {
            "count": len(rows),
            "schedule_delay": self._stat(rows["start"] - rows["planned"]),
        }
        if stage is not None:
            info, sending = self._results.stages[stage], float(np.ptp(of_stage["start"]))
            # The first request, or each client's first, took none of that time.
            later = len(of_stage) - (info.concurrency or 1)
            load["send_duration"] = sending
            load["requested_rate"] = info.rate
            load["achieved_rate"] = (
                later / sending * len(rows) / len(of_stage) if sending and later > 0 else None
            )
            if info.concurrency:
                load["concurrency"] = info.concurrency
        return load

    def _successes(self, rows: Rows, gaps: Gaps, per_second: Floats) -> Summary:
        """`per_second` is what each request adds to the rate of requests."""
        ok = rows["cause"] == 0
        prompt, output, cached = (rows[f"{n}_tokens"][ok] for n in ("prompt", "output", "cached"))
        sent, made, reused = float(prompt.sum()), float(output.sum()), float(np.nansum(cached))
        ttft, latency = measures(rows, "ttft")[ok], measures(rows, "request_latency")[ok]
        late = (rows["start"] - rows["planned"])[ok]
        known = bool(np.isfinite(cached).any())
        totals = {"total": sent, "cached": reused if known else None}
        totals["uncached"] = sent - reused if known else None
        read, written = (float(per_second[ok] @ tokens) for tokens in (prompt, output))
        summary: Summary = {
            "count": int(ok.sum()),
            "latency": {
                "request_latency": self._stat(latency),
                "time_to_first_token": self._stat(ttft),
                "time_per_output_token": self._stat(measures(rows, "tpot")[ok]),
                "inter_token_latency": self._gap_stat(gaps),
                "normalized_time_per_output_token": self._stat(measures(rows, "ntpot")[ok]),
                "request_latency_from_schedule": self._stat(latency + late),
                "time_to_first_token_from_schedule": self._stat(ttft + late),
            },
            "throughput": {
                "input_tokens_per_sec": read,
                "output_tokens_per_sec": written,
                "total_tokens_per_sec": read + written,
                "requests_per_sec": float(per_second[ok].sum()),
            },
            "prompt_tokens": (self._stat(prompt) or {}) | totals,
            "output_len": self._stat(output),
            "output_tokens": (self._stat(output) or {}) | {"total": made},
            "counted_by_client": int((rows["counted_by"][ok] != BY_SERVER).sum()),
            "request_size_bytes": self._stat(rows["request_bytes"][ok]),
        }
        if self._limits:
            summary["goodput_metrics"] = self._goodput(rows, per_second)
        return summary

    def _goodput(self, rows: Rows, per_second: Floats) -> Summary:
        passes = good(rows, self._limits)
        tokens = (rows["prompt_tokens"] + rows["output_tokens"])[passes]
        return {
            "good_requests": int(passes.sum()),
            "total_requests": len(rows),
            "goodput_percentage": 100 * float(passes.mean()),
            "request_goodput": float(per_second[passes].sum()),
            "token_goodput": float(per_second[passes] @ tokens),
        } | {
            f"{name}_attainment_percentage": 100 * float(good(rows, {name: limit}).mean())
            for name, limit in self._limits.items()
        }

    def _failures(self, rows: Rows) -> Summary:
        labels = {}
        for label, cause in self._results.causes.items():
            if len(hit := rows["adapter"][rows["cause"] == cause]):
                examples = (self._results.messages.get((cause, int(a)), ()) for a in np.unique(hit))
                messages = list(dict.fromkeys(m for each in examples for m in each))
                labels[label] = {"count": len(hit), "messages": messages[:10]}
        return {
            "count": len(rows),
            "request_latency": self._stat(rows["end"] - rows["start"]),
            "prompt_tokens": self._stat(rows["prompt_tokens"]),
            "by_label": labels,
        }

    def _stat(self, values: Floats) -> Summary | None:
        values = values[np.isfinite(values)]
        if not len(values):
            return None
        ends = {
            "mean": float(values.mean()),
            "min": float(values.min()),
            "max": float(values.max()),
        }
        return ends | dict(
            zip(self._keys, np.percentile(values, self._percents).tolist(), strict=True)
        )

    def _gap_stat(self, gaps: Gaps) -> Summary | None:
        if not gaps.bins:
            return None
        ends = {"mean": gaps.total / gaps.bins.total(), "min": gaps.low, "max": gaps.high}
        return ends | dict(zip(self._keys, gaps.percentiles(self._percents), strict=True))
