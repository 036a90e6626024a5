"""What, other than the servers, could explain a difference between two load tests."""

import math
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from warmroute.report import words
from warmroute.report.stages import ALIKE, Group, Run, Stage

# The keys of a config that shape the traffic. Stages are compared by what they really sent.
_TRAFFIC = ("data.", "api.", "load.", "server.ignore_eos")
_NOT_TRAFFIC = ("load.stages", "load.sweep", "load.num_workers", "load.interval")
_SPLIT_KEYS = ("load.lora_traffic_split", "load.traffic_split")
# Cached shares that differ by less than this save about as much prefill. A guess.
ALIKE_CACHED = 0.05

Runs = tuple[Run, Run]


def of_stages(runs: Runs, stages: tuple[Stage, Stage]) -> Iterator[str]:
    """For stages at one load. Each difference is a sentence."""
    at = f"At {stages[0].load}"
    if cut := [run.quoted for run, stage in zip(runs, stages, strict=True) if stage.was_cut]:
        yield f"{at}, the slowest requests of {words.listed(cut)} may be missing."
    elif not are_as_long(*stages):
        lengths = _each(runs, [stage.length_in_words for stage in stages])
        yield f"{at}, the stages differ in length, so queues and caches grew unequally: {lengths}."
    rates = [stage.sent_rate for stage in stages]
    if any(stage.strayed for stage in stages) and not _alike(rates):
        sent = _each(runs, [f"{words.number(rate)}/s" for rate in rates])
        yield f"{at}, the rates that were really sent differ: {sent}."
    earlier = [run.requests_before(stage) for run, stage in zip(runs, stages, strict=True)]
    yield from _of_caches(runs, stages, same_history=_alike(earlier))
    yield from _of_traffic(runs, stages)


def of_sweeps(runs: Runs) -> Iterator[str]:
    """Their lengths may differ, since each lengthens its stages until they are steady."""
    totals = [Group(run.report["summary"]) for run in runs]
    yield from _of_caches(runs, totals, same_history=True)
    yield from _of_traffic(runs, totals)
    if runs[0].saturation:
        probe = (
            "load.sweep.num_requests",
            "load.sweep.timeout",
            "load.sweep.saturation_percentile",
        )
        if keys := [key for key in _unlike_keys(runs) if key in probe]:
            yield f"The bursts' settings differ: {words.listed(keys)}."


def are_as_long(one: Stage, other: Stage) -> bool:
    return not (one.was_cut or other.was_cut) and _alike([one.length, other.length])


def _of_caches(runs: Runs, groups: Sequence[Group], same_history: bool) -> Iterator[str]:
    """A run that starts cold has earned its hits, and that is how a good router wins."""
    if not all(group.answered for group in groups):
        return
    one, other = (group.cached_share for group in groups)
    if one is None or other is None:
        seeds = {run.setup.get("seed") for run in runs}
        same_seed = len(seeds) == 1 and None not in seeds
        if same_seed or all(run.prompts == "fixed" for run in runs):
            yield (
                "The runs share prompts, so one may have found them cached, and the server did not"
                " say. Make it report cached tokens, or send made-up prompts without --seed."
            )
    elif abs(one - other) > ALIKE_CACHED:
        warmer = runs[other > one]
        shares = _each(runs, [f"{share:.0%}" for share in (one, other)])
        if warmer.prompts != "new":
            yield (
                f"The cached share of the prompts differs, {shares}, and an earlier run may have"
                " warmed the cache. Made-up prompts without --seed rule that out."
            )
        elif not same_history:
            yield f"The cached share of the prompts differs, {shares}, after unlike earlier stages."


def _of_traffic(runs: Runs, groups: Sequence[Group]) -> Iterator[str]:
    unlike = (key for key in _unlike_keys(runs) if key.startswith(_TRAFFIC))
    if keys := [key for key in unlike if not key.startswith(_NOT_TRAFFIC)]:
        yield f"The traffic's settings differ: {words.listed(keys)}."
    for key, what in (("prompt_tokens", "prompts"), ("output_tokens", "answers")):
        means = [group.summary["successes"][key].get("mean") for group in groups]
        if all(means) and not _alike(means):
            sizes = _each(runs, [f"{mean:,.0f}" for mean in means])
            yield f"The {what} differ in their mean number of tokens: {sizes}."
    pairs = zip_longest(*map(_adapter_shares, runs), fillvalue=0.0)
    if not keys and sum(abs(one - other) for one, other in pairs) / 2 > ALIKE:
        counts = _each(runs, [words.count(len(run.report["adapters"]), "adapter") for run in runs])
        yield f"The requests are split differently: {counts}."


def _adapter_shares(run: Run) -> list[float]:
    """Without their names, since a model may be what is being compared."""
    counts = sorted((Group(each).count for each in run.report["adapters"].values()), reverse=True)
    total = sum(counts)
    return [count / total for count in counts]


def _unlike_keys(runs: Runs) -> list[str]:
    if not all(run.setup for run in runs):
        return []
    one, other = (_in_one_spelling(run.setup["config"]) for run in runs)
    return [key for key in one | other if one.get(key) != other.get(key)]


def _in_one_spelling(config: dict[str, Any]) -> dict[str, Any]:
    spelled = {key: value for key, value in config.items() if key not in _SPLIT_KEYS}
    # Both are open loops, whose gaps `load.arrivals` sets.
    if spelled.get("load.type") == "poisson":
        spelled["load.type"] = "constant"
    if split := [share for key in _SPLIT_KEYS for share in config.get(key, ()) if share["split"]]:
        total = math.fsum(share["split"] for share in split)
        spelled[_SPLIT_KEYS[0]] = {
            share["name"]: share | {"split": round(share["split"] / total, 6)} for share in split
        }
    return spelled


def _alike(values: Sequence[float]) -> bool:
    return math.isclose(values[0], values[1], rel_tol=ALIKE)


def _each(runs: Runs, figures: Sequence[str]) -> str:
    pairs = zip(figures, runs, strict=True)
    return words.listed(f"{figure} in {run.quoted}" for figure, run in pairs)
