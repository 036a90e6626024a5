"""Fits the engine model to one real server, from a few probes of known shape."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from warmroute.loadgen.plan import Plan
from warmroute.loadgen.request_spec import BenchError
from warmroute.loadgen.runner import Runner
from warmroute.loadgen.schema import BenchConfig, Data, Load, Stage
from warmroute.loadgen.schema_base import fixed
from warmroute.loadgen.target import Target
from warmroute.loadgen.tokens import Counter
from warmroute.report.lifecycle import Summarizer
from warmroute.sim.spec import EngineSpec
from warmroute.wire import engine_metrics

SHORT_PROMPT = 32
# One stall of this machine or the network can bunch up all of a short probe's tokens.
TRIES = 4


class Probe(NamedTuple):
    clients: int
    prompt_tokens: int
    output_tokens: int
    requests: int


class Timing(NamedTuple):
    probe: Probe
    # As the server counted them.
    prompt_tokens: float
    ttft: float
    step: float


def probes(longest_prompt: int, clients: int) -> list[Probe]:
    """Alone at four lengths, then batches of short and long contexts. The first only warms up."""
    lengths = [SHORT_PROMPT, *(max(SHORT_PROMPT, longest_prompt // n) for n in (6, 2, 1))]
    sizes = sorted({max(2, clients // 2), clients})
    return [
        Probe(clients, SHORT_PROMPT, 8, clients),
        *(Probe(1, length, 16, 3) for length in lengths),
        *(Probe(size, SHORT_PROMPT, 48, size) for size in sizes),
        Probe(clients, lengths[2], 48 + clients, clients),
    ]


def measure(
    config: BenchConfig, wanted: Sequence[Probe], on_probe: Callable[[], None]
) -> list[Timing]:
    timings = []
    for probe in wanted:
        tries = (_time(config, probe) for _ in range(TRIES))
        if not (timing := next(filter(None, tries), None)):
            raise BenchError(
                "the server does not stream a token at a time, so steps cannot be timed"
            )
        timings.append(timing)
        on_probe()
    return timings[1:]


def _time(config: BenchConfig, probe: Probe) -> Timing | None:
    """None if most tokens came together."""
    lengths = {
        "input_distribution": fixed(probe.prompt_tokens),
        "output_distribution": fixed(probe.output_tokens),
    }
    changes = {
        "load": Load(type="concurrent"),
        "data": Data.model_validate({"type": "random", **lengths}),
    }
    plan = Plan(config.model_copy(update=changes), Counter(), None, lambda _: None)
    stage = Stage(concurrency_level=probe.clients, num_requests=probe.requests)
    results = (runner := Runner(plan, lambda *_: None)).run([stage])
    if runner.too_long:
        raise BenchError(f"a probe with {probe.prompt_tokens} prompt tokens exceeds the context")
    summary = Summarizer(results, [], {}).summary()
    if results.stopped_by or not summary:
        raise BenchError(results.stopped_by)
    for cause, failure in summary["failures"]["by_label"].items():
        detail = " ".join([cause, *failure["messages"][:1]])
        raise BenchError(f"a probe with {probe.prompt_tokens} prompt tokens failed: {detail}")
    ok = summary["successes"]
    ttft, gaps = (ok["latency"][key] for key in ("time_to_first_token", "inter_token_latency"))
    if not (ttft and gaps and gaps["median"]):
        return None
    return Timing(probe, ok["prompt_tokens"]["mean"], ttft["median"], gaps["median"])


def fit(timings: Sequence[Timing], spec: EngineSpec) -> tuple[EngineSpec, float]:
    """The spec with its times replaced, and the worst relative error over the probes."""
    batches = [
        [1, t.probe.clients, t.probe.clients * (t.prompt_tokens + t.probe.output_tokens / 2)]
        for t in timings
    ]
    (step, sequence, context), step_error = _nonnegative(batches, [t.step for t in timings])
    alone = [t for t in timings if t.probe.clients == 1]
    prefills = [[1, t.prompt_tokens, t.prompt_tokens**2 / 2] for t in alone]
    (start, token, position), ttft_error = _nonnegative(prefills, [t.ttft for t in alone])
    fitted = replace(
        spec,
        step_seconds=max(step, 1e-6),
        decode_seconds=sequence,
        decode_context_seconds=context,
        prefill_chunk_seconds=max(0.0, start - step),
        prefill_token_seconds=token,
        prefill_position_seconds=position,
    )
    return fitted, max(step_error, ttft_error)


def with_reported_sizes(spec: EngineSpec, target: Target) -> tuple[EngineSpec, list[str]]:
    """Also gives the names of the sizes that the server's metrics do not tell."""
    metrics = engine_metrics.read(target.get("/metrics")[1])
    sizes = {
        "cache_tokens": metrics.cache_tokens,
        "block_tokens": metrics.block_tokens,
        "adapter_slots": metrics.max_adapters,
    }
    known: dict[str, Any] = {name: size for name, size in sizes.items() if size}
    return replace(spec, **known), [name for name in sizes if name not in known]


def _nonnegative(
    rows: Sequence[Sequence[float]], seconds: Sequence[float]
) -> tuple[list[float], float]:
    """Least squares on relative error. With three terms, every subset can simply be tried."""
    scaled = np.array(rows, float) / np.array(seconds)[:, None]
    best = (np.inf, np.zeros(3))
    for kept in (list(c) for size in (1, 2, 3) for c in combinations(range(3), size)):
        terms = np.zeros(3)
        terms[kept] = np.linalg.lstsq(scaled[:, kept], np.ones(len(scaled)), rcond=None)[0]
        if terms.min() >= 0 and (loss := ((scaled @ terms - 1) ** 2).sum()) < best[0]:
            best = loss, terms
    return best[1].tolist(), float(abs(scaled @ best[1] - 1).max())
