"""Replays llm-d's two published routing experiments in the simulator, beside their figures.

The setups are those of benchmarking/37-capacity and 73-capacity in llm-d/llm-d-kv-cache.
`published` runs their policies, `causes` changes one thing at a time in their approximate router,
and `default` runs ours. The figures in TIMINGS/routing_llm_d.csv are read for display only.

In the simulator, approximate routing collapses because of the queue scorer, and not the index. That
scorer gives 0 to the longest queue and 1 to the shortest, even if they differ by one request. With
equal weights, this moves a request away from its prefix, and the second copy evicts other prefixes.
The collapse remains with a precise index, and ends once the prefix outweighs the queue. The
published 32B experiment changed the weights together with the index.

Two things remain unexplained. With the 70B's published weights of 2, 1, 1, a full match cannot be
outscored, so it should not have collapsed; with 1, 1, 1 the replay comes close to its figures. And
with --late-gauges, which is closer to vLLM's reporting, the 32B only begins to collapse at the last
stage, and the 70B does not.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from random import Random
from statistics import median
from typing import Any, NamedTuple

import click
import yaml

from benchmarks.profiles import read_rows
from warmroute.config import load_text
from warmroute.config.loader import preset_text
from warmroute.report.stats import Record, spread
from warmroute.sim import profiles
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.world import Clients
from warmroute.workload.item import Item

SEEDS = (1, 2, 3)
ANSWER_TOKENS = 1000
# Every length in both experiments is a multiple of it, so smaller blocks would only be slower.
BLOCK_TOKENS = 200
# vLLM's default on an H100.
MAX_SEQUENCES = 1024
# Their index matched 256 blocks of 64 characters, and kept 31,250 such blocks for a server.
# Our smallest block is four of theirs.
INDEX_BLOCK_TOKENS, MATCHED_TOKENS = 64, 4096
THEIR_INDEX = {
    "autoTune": False,
    "maxPrefixTokensToMatch": MATCHED_TOKENS,
    "lruCapacityPerServer": 31_250 // 4,
}
EQUAL = (1, 1, 1)


@dataclass(frozen=True)
class Setup:
    name: str
    engine: str
    servers: int
    cache_tokens: int
    prefixes: int
    prefix_tokens: int
    questions: int
    question_tokens: int
    poisson: bool
    # Requests a second and seconds. The fleet drains after each.
    stages: Sequence[tuple[int, int]]
    # The name of the approximate policy in the published tables.
    approximate: str
    # Of the prefix, KV use and queue scorers.
    approximate_weights: tuple[int, int, int]
    precise_weights: tuple[int, int, int]
    shown_rates: Sequence[int]
    open_requests: int | None = None
    cache_answers: bool = True
    late_gauges: bool = False


LLAMA = Setup(
    name="llama70b-4x4",
    engine="llama70b-h100x4",
    servers=4,
    cache_tokens=461_376,
    prefixes=83,
    prefix_tokens=8000,
    questions=3,
    question_tokens=1000,
    poisson=False,
    stages=[
        *[(9, 30), (3, 210), (4, 180), (5, 120), (6, 120)],
        *[(8, 90), (10, 70), (12, 60), (15, 50), (20, 50)],
    ],
    approximate="default",
    approximate_weights=(2, 1, 1),
    precise_weights=(2, 1, 1),
    shown_rates=(3, 10, 15, 20),
)
QWEN = Setup(
    name="qwen32b-8x2",
    engine="qwen32b-h100x2",
    servers=8,
    cache_tokens=307_328,
    prefixes=150,
    prefix_tokens=6000,
    questions=5,
    question_tokens=1200,
    poisson=True,
    # Theirs goes on to 60 a second, with figures that hardly change.
    stages=[
        *[(15, 50), (3, 20), (10, 20), (15, 20), (20, 38)],
        *[(22, 34), (25, 30), (30, 25), (35, 21), (40, 38)],
    ],
    approximate="estimated",
    approximate_weights=(1, 1, 1),
    precise_weights=(3, 2, 2),
    shown_rates=(10, 25, 35, 40),
    # Inferred, not published. From 35 to 40 a second a stage doubles to 1,500 requests and takes
    # twice as long, yet random's P90 TTFT only goes from 92 to 101 s. So the client held the rest
    # back. Their longest queues and the KV size put its limit near this.
    open_requests=800,
)
SETUPS = (LLAMA, QWEN)


class Stage(NamedTuple):
    tokens_per_second: float
    ttft_p90: float
    hit_rate: float


def config(*plugins: dict[str, Any], weights: Sequence[int] = ()) -> str:
    """The first plugins are the weighted scorers."""
    used = [{"pluginRef": p["type"], "weight": w} for p, w in zip(plugins, weights, strict=False)]
    head = {"apiVersion": "llm-d.ai/v1alpha1", "kind": "EndpointPickerConfig"}
    profile = {"schedulingProfiles": [{"name": "default", "plugins": used}]} if used else {}
    return yaml.safe_dump(head | {"plugins": list(plugins)} | profile)


PREFIX = {"type": "prefix-cache-scorer"}
LOAD = ({"type": "kv-cache-utilization-scorer"}, {"type": "queue-scorer"})


def index(**parameters: Any) -> dict[str, Any]:
    return {"type": "approx-prefix-cache-producer", "parameters": parameters}


def approximate(weights: Sequence[int], **limits: Any) -> str:
    return config(PREFIX, *LOAD, index(**limits), weights=weights)


def precise(weights: Sequence[int]) -> str:
    source = "precise-prefix-cache-producer"
    scorer = PREFIX | {"parameters": {"prefixMatchInfoProducerName": source}}
    return config(scorer, *LOAD, {"type": source}, weights=weights)


def arrivals(setup: Setup, rate: int, seconds: int, rng: Random) -> list[float]:
    count = rate * seconds
    if setup.poisson:
        return sorted(rng.uniform(0, seconds) for _ in range(count))
    return [number / rate for number in range(count)]


def replay(setup: Setup, policy: str, seed: int) -> dict[int, Stage]:
    """By rate. Each stage goes round one shuffled list of the prompts, as inference-perf does."""
    rng = Random(seed)
    prompts = [
        [(p, setup.prefix_tokens), (setup.prefixes * (q + 1) + p, setup.question_tokens)]
        for p in range(setup.prefixes)
        for q in range(setup.questions)
    ]
    rng.shuffle(prompts)
    spec = replace(
        profiles.load(setup.engine),
        cache_tokens=setup.cache_tokens,
        block_tokens=BLOCK_TOKENS,
        max_sequences=MAX_SEQUENCES,
        cache_answers=setup.cache_answers,
        late_gauges=setup.late_gauges,
        noise=0.05,
    )
    # No usage, since vLLM does not report cached tokens unless told to. They would correct our
    # index's size. Each of the client's places for an open request is played by a conversation.
    clients = Clients(usage=False, wait_for_answers=True)
    fleet = Simulation(load_text(policy), [SimulatedServer(spec)] * setup.servers, clients, seed)
    found, limit = {}, setup.open_requests
    for rate, seconds in setup.stages:
        timed = zip(arrivals(setup, rate, seconds, rng), cycle(prompts))
        items = [
            Item(fleet.now + at, prompt, ANSWER_TOKENS, conversation=limit and number % limit)
            for number, (at, prompt) in enumerate(timed)
        ]
        found[rate] = summary(fleet.run(items, 1))
    return found


def summary(records: Sequence[Record]) -> Stage:
    ends = [r.finished_at for r in records if r.finished_at is not None]
    assert len(ends) == len(records), "a request was lost"
    return Stage(
        len(ends) * ANSWER_TOKENS / (max(ends) - records[0].arrived_at),
        spread([r.ttft or 0.0 for r in records])["p90"],
        sum(r.cached_tokens for r in records) / sum(r.prompt_tokens for r in records),
    )


def _cell(tokens_per_second: float, ttft: float) -> str:
    return f"{tokens_per_second:,.0f}, {ttft:.{0 if ttft >= 10 else 1 if ttft >= 1 else 2}f} s"


def _row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def _heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    _row(*columns)
    print("|---" * len(columns) + "|")


def _medians(runs: Sequence[dict[int, Stage]], rate: int) -> Stage:
    return Stage(*map(median, zip(*(run[rate] for run in runs), strict=True)))


def published(timings: Path) -> None:
    for setup in SETUPS:
        policies = {
            "random": config({"type": "random-picker"}),
            "load": config(*LOAD, weights=(1, 1)),
            setup.approximate: approximate(setup.approximate_weights, **THEIR_INDEX),
            "precise": precise(setup.precise_weights),
        }
        title = f"{setup.name}: output tokens a second and P90 TTFT, medians of {len(SEEDS)} seeds"
        _heading(title, "Policy", "", *(f"{rate} a second" for rate in setup.shown_rates))
        for name, policy in policies.items():
            rows = read_rows(timings / "routing_llm_d.csv", experiment=setup.name, policy=name)
            by_rate = {row["rate"]: row for row in rows}
            shown = [by_rate[f"{rate}.0"] for rate in setup.shown_rates]
            cells = [_cell(float(r["output_tokens_per_s"]), float(r["ttft_p90_s"])) for r in shown]
            _row("approximate" if name == setup.approximate else name, "published", *cells)
            runs = [replay(setup, policy, seed) for seed in SEEDS]
            _row("", "simulated", *(_cell(*_medians(runs, r)[:2]) for r in setup.shown_rates))


def _variants(setup: Setup) -> dict[str, tuple[Setup, str]]:
    equal = approximate(EQUAL, **THEIR_INDEX)
    # A prefix's questions and their answers take room in the cache beside it.
    footprint = setup.prefix_tokens + setup.questions * (setup.question_tokens + ANSWER_TOKENS)
    blocks = setup.cache_tokens // footprint * MATCHED_TOKENS // INDEX_BLOCK_TOKENS
    no_queue = config(PREFIX, LOAD[0], index(**THEIR_INDEX), weights=(1, 1))
    return {
        "Weights 1, 1, 1 and their index limits": (setup, equal),
        "Today's index limits": (setup, approximate(EQUAL)),
        "An index that forgets when the cache would": (
            setup,
            approximate(EQUAL, **THEIR_INDEX | {"lruCapacityPerServer": blocks}),
        ),
        "The precise index": (setup, precise(EQUAL)),
        "Answers are not cached": (replace(setup, cache_answers=False), equal),
        "Late gauges": (replace(setup, late_gauges=True), equal),
        "No queue scorer": (setup, no_queue),
        "The weights of their precise run": (
            setup,
            approximate(setup.precise_weights, **THEIR_INDEX),
        ),
    }


def _default_with(**limits: Any) -> str:
    document = yaml.safe_load(preset_text("default"))
    (producer,) = (p for p in document["plugins"] if p["type"] == index()["type"])
    producer["parameters"] |= limits
    return yaml.safe_dump(document)


def _defaults(setup: Setup) -> dict[str, tuple[Setup, str]]:
    return {
        "As shipped": (setup, _default_with()),
        "With late gauges": (replace(setup, late_gauges=True), _default_with()),
        "With an index that never forgets": (
            setup,
            _default_with(autoTune=False, lruCapacityPerServer=1_000_000),
        ),
        "With only 4,096 tokens matched": (
            setup,
            _default_with(maxPrefixTokensToMatch=MATCHED_TOKENS),
        ),
    }


def last_stages(title: str, variants: Callable[[Setup], dict[str, tuple[Setup, str]]]) -> None:
    columns = [f"{setup.name}, {setup.stages[-1][0]} a second" for setup in SETUPS]
    _heading(f"{title}: output tokens a second, P90 TTFT and share cached, one seed", "", *columns)
    for name in variants(LLAMA):
        ends = [replay(*variants(s)[name], SEEDS[0])[s.stages[-1][0]] for s in SETUPS]
        _row(name, *(f"{_cell(*end[:2])}, {end.hit_rate:.0%}" for end in ends))


@click.command(help=__doc__)
@click.argument("timings", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("parts", nargs=-1, type=click.Choice(["published", "causes", "default"]))
def main(timings: Path, parts: Sequence[str]) -> None:
    if not parts or "published" in parts:
        published(timings)
    if not parts or "causes" in parts:
        last_stages("One change from the first row", _variants)
    if not parts or "default" in parts:
        last_stages("The default policy", _defaults)


if __name__ == "__main__":
    main()
