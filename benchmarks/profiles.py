"""Fits the named engine profiles to measured GPU timings, and checks them on other measurements.

    python -m benchmarks.profiles check TIMINGS    the error in TPOT, on rows that no fit has seen
    python -m benchmarks.profiles fit TIMINGS      rewrites src/warmroute/sim/profiles/

TIMINGS is a folder of tables drawn from aiconfigurator, which are not in this repository:

    step_tokens.csv              profile, tokens in a step, and the whole model's matmul_ms,
                                 experts_ms, allreduce_ms and head_ms
    step_decode_attention.csv    profile, sequences, context_each, attention_ms
    step_prefill_attention.csv   profile, prompt_tokens, attention_ms
    serving.csv                  model, engine, precision, gpus, prompt_tokens, output_tokens,
                                 concurrency, tpot_ms

Kernel timings give the shape of a step's time. They leave out the engine's own work, for which
two more numbers are fitted to every other row of whole-server measurements.
"""

import csv
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import fmean, median
from typing import Any, NamedTuple

import click
import numpy as np

from warmroute.sim import profiles
from warmroute.sim.engine import Engine, Job
from warmroute.sim.spec import EngineSpec

SOURCE = (
    "Fitted by benchmarks/profiles.py to timings from ai-dynamo/aiconfigurator, commit"
    " 095f58a51c4ca8e61b66ec108d86f223f8d559ce (NVIDIA, Apache-2.0)."
)
# The step sizes at which the curve may turn. From the last on, every table is a line.
KNOTS = (1, 4, 16, 48, 128, 256, 512, 1024, 2048)
# vLLM takes 0.9 of an 80 GB card. The 3.6 GiB is what its activations and graphs then need for
# the KV sizes that llm-d published for the 70B (461,376 tokens) and the 32B (307,328) to result.
GPU_BYTES = (0.9 * 79.6 - 3.6) * (1 << 30)
# A measured point is run for this many requests a client. The first and last are not counted.
ROUNDS = 4


class Model(NamedTuple):
    name: str
    gpus: int
    parameters: float
    layers: int
    kv_heads: int
    # The profile whose fitted overheads it uses, if no whole server like it was measured.
    borrows: str = ""

    @property
    def kv_token_bytes(self) -> int:
        """A key and a value for each head of each layer, of 128 numbers in bf16."""
        return 2 * self.layers * self.kv_heads * 128 * 2


MODELS = {
    "llama8b-h100": Model("Llama 3.1 8B", 1, 8.03e9, 32, 8),
    "qwen32b-h100x2": Model("Qwen3 32B", 2, 32.8e9, 64, 8),
    "llama70b-h100x4": Model("Llama 3.1 70B", 4, 70.6e9, 80, 8, "qwen32b-h100x2"),
    "qwen30b-moe-h100": Model("Qwen3 30B-A3B", 1, 30.5e9, 48, 4, "llama8b-h100"),
    "llama8b-a100": Model("Llama 3.1 8B", 1, 8.03e9, 32, 8, "llama8b-h100"),
}
# The model and the engine, in serving.csv. The 8B was measured on no other.
MEASURED = {
    "llama8b-h100": ("meta-llama/Llama-3.1-8B-Instruct", "trtllm"),
    "qwen32b-h100x2": ("Qwen/Qwen3-32B", "vllm"),
}


class Overhead(NamedTuple):
    """What the kernel tables leave out."""

    step_seconds: float
    # Norms, activations and sampling, as a share of what a token's matrices take.
    token_share: float


class Served(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    clients: int
    tpot_seconds: float


def read_rows(file: Path, **wanted: str) -> list[dict[str, str]]:
    with file.open() as lines:
        return [row for row in csv.DictReader(lines) if wanted.items() <= row.items()]


def served(timings: Path, name: str, engine: str = "") -> list[Served]:
    """The whole-server measurements of a profile's model, in bf16 and on its GPUs."""
    model, usual = MEASURED[name]
    wanted = {"model": model, "precision": "unstated", "gpus": str(MODELS[name].gpus)}
    rows = read_rows(timings / "serving.csv", engine=engine or usual, **wanted)
    sizes = ("prompt_tokens", "output_tokens", "concurrency")
    return [Served._make([*(int(r[s]) for s in sizes), float(r["tpot_ms"]) / 1000]) for r in rows]


def for_fitting(rows: Sequence[Served]) -> Sequence[Served]:
    return rows[::2]


def held_out(rows: Sequence[Served]) -> Sequence[Served]:
    return rows[1::2]


def simulated_tpot(spec: EngineSpec, row: Served) -> float:
    """Clients that each send again at once. First answers are cut short to spread them out."""
    engine: Engine[int] = Engine(spec, Random(0))
    for client in range(row.clients):
        output = max(row.output_tokens * (client + 1) // row.clients, 2)
        engine.submit(Job(0, "", (), row.prompt_tokens, output), 0.0)
    first_at: dict[Job[int], float] = {}
    tpots: list[float] = []
    while len(tpots) < (ROUNDS - 2) * row.clients:
        now = engine.ends_at
        first, last = engine.complete()
        first_at.update(dict.fromkeys(first, now))
        for job in last:
            if job.owner:
                tpots.append((now - first_at[job]) / (row.output_tokens - 1))
            engine.submit(Job(job.owner + 1, "", (), row.prompt_tokens, row.output_tokens), now)
    return fmean(tpots)


def errors(spec: EngineSpec, rows: Sequence[Served]) -> list[float]:
    return [simulated_tpot(spec, row) / row.tpot_seconds - 1 for row in rows]


def _least_squares(terms: Sequence[Any], values: Any, scale: Any) -> list[float]:
    """The weights of the terms that make the errors smallest, each relative to its scale."""
    matrix = np.column_stack(np.broadcast_arrays(*terms)) / scale[:, None]
    sizes = np.abs(matrix).max(axis=0)
    return [float(w) for w in np.linalg.lstsq(matrix / sizes, values / scale)[0] / sizes]


def _columns(file: Path, name: str, *columns: str) -> Any:
    rows = read_rows(file, profile=name)
    return np.array([[float(row[c] or "nan") for row in rows] for c in columns])


def kernels(timings: Path, name: str) -> tuple[EngineSpec, float]:
    """The profile without overheads, and the seconds that a token's matrices take."""
    parts = ("tokens", "head_ms", "matmul_ms", "experts_ms", "allreduce_ms")
    tokens, head_ms, *rest = _columns(timings / "step_tokens.csv", name, *parts)
    seconds = sum(rest) / 1000
    # Each knot's term is 1 there, and falls to 0 at its neighbours.
    hats = [np.interp(tokens, KNOTS, row) for row in np.eye(len(KNOTS))[:-1]]
    base, token, *bend = _least_squares([1.0, tokens, *hats], seconds, seconds)
    if base < 0:  # A dense model's line goes through the origin, give or take the tables' noise.
        base, (token, *bend) = 0.0, _least_squares([tokens, *hats], seconds, seconds)

    head = head_ms[~np.isnan(head_ms)] / 1000
    head_base, head_each = _least_squares([1.0, tokens[~np.isnan(head_ms)]], head, head)

    parts_of_decode = ("sequences", "context_each", "attention_ms")
    count, each, ms = _columns(timings / "step_decode_attention.csv", name, *parts_of_decode)
    # Errors in attention matter as shares of the whole step.
    step = np.interp(count, tokens, seconds) + ms / 1000
    decode_base, sequence, context = _least_squares([1.0, count, count * each], ms / 1000, step)

    size, ms = _columns(
        timings / "step_prefill_attention.csv", name, "prompt_tokens", parts_of_decode[2]
    )
    step = base + token * np.maximum(size, KNOTS[-1]) + ms / 1000
    chunk, position = _least_squares([1.0, size * size / 2], ms / 1000, step)

    model = MODELS[name]
    spec = EngineSpec(
        step_seconds=base + head_base + decode_base,
        prefill_token_seconds=token,
        prefill_position_seconds=position,
        prefill_chunk_seconds=max(chunk, 0.0),
        decode_seconds=token + head_each + sequence,
        decode_context_seconds=context,
        cache_tokens=int((model.gpus * GPU_BYTES - 2 * model.parameters) / model.kv_token_bytes),
        bend=tuple(zip(KNOTS, [*bend, 0.0], strict=True)),
        gpus=model.gpus,
        kv_token_bytes=model.kv_token_bytes,
        cache_answers=True,
    )
    return spec, token


def with_overhead(spec: EngineSpec, token_seconds: float, overhead: Overhead) -> EngineSpec:
    extra = overhead.token_share * token_seconds
    return replace(
        spec,
        step_seconds=spec.step_seconds + overhead.step_seconds,
        prefill_token_seconds=spec.prefill_token_seconds + extra,
        decode_seconds=spec.decode_seconds + extra,
    )


def fit_overhead(spec: EngineSpec, token_seconds: float, rows: Sequence[Served]) -> Overhead:
    """Without noise, clients that wait make the same steps at any speed, so TPOT is linear."""
    bare, per_second, per_share = (
        np.array(errors(with_overhead(spec, token_seconds, Overhead(*unit)), rows))
        for unit in ((0, 0), (1, 0), (0, 1))
    )
    terms = [per_second - bare, per_share - bare]
    return Overhead(*_least_squares(terms, -bare, np.ones(len(rows))))


def fit_all(timings: Path) -> dict[str, str]:
    """Each profile's file."""
    overheads, files = {}, {}
    for name, model in MODELS.items():
        spec, token_seconds = kernels(timings, name)
        if not model.borrows:
            overheads[name] = fit_overhead(spec, token_seconds, for_fitting(served(timings, name)))
        spec = with_overhead(spec, token_seconds, overheads[model.borrows or name])
        files[name] = _file(spec, model)
    return files


def _file(spec: EngineSpec, model: Model) -> str:
    def rounded(seconds: float) -> float:
        return float(f"{seconds:.4g}")

    times = (name for name in vars(spec) if name.startswith(("step_", "prefill_", "decode_")))
    engine = {name: rounded(getattr(spec, name)) for name in times} | {
        "bend": [{"tokens": tokens, "seconds": rounded(seconds)} for tokens, seconds in spec.bend],
        "cache_tokens": spec.cache_tokens // 1024 * 1024,
        "kv_token_bytes": spec.kv_token_bytes,
        "gpus": spec.gpus,
        "cache_answers": spec.cache_answers,
    }
    source = SOURCE + (f" Its overheads are those of {model.borrows}." if model.borrows else "")
    content = {"version": 2, "model": model.name, "source": source, "engine": engine}
    return json.dumps(content, indent=1) + "\n"


@click.command(help=__doc__)
@click.argument("action", type=click.Choice(["check", "fit"]))
@click.argument("timings", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(action: str, timings: Path) -> None:
    if action == "fit":
        for name, text in fit_all(timings).items():
            Path(profiles.__file__).with_name(f"{name}.json").write_text(text)
    checks = [(name, MEASURED[name][1], held_out(served(timings, name))) for name in MEASURED]
    checks.append(("qwen32b-h100x2", "sglang", served(timings, "qwen32b-h100x2", "sglang")))
    print("| Profile | Measured on | Rows | Median error in TPOT | Range |\n|---|---|---|---|---|")
    for name, engine, rows in checks:
        found = errors(profiles.load(name), rows)
        spread = f"{min(found):+.0%} to {max(found):+.0%}"
        print(f"| `{name}` | {engine} | {len(rows)} | {median(map(abs, found)):.1%} | {spread} |")


if __name__ == "__main__":
    main()
