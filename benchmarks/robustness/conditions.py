"""The conditions: a workload, a fleet, and the way that its servers stream.

A suffix says what differs from the plain condition: the model or GPU, the tokens in each stream
event (1, 4, 48), streams without usage, speculative decoding, a fixed latency in every TTFT, a
scored cold start, the fleet's size, slow adapter loads, or 99% on target in place of 90%.
"""

import gzip
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path

from warmroute.cli.commands import compare
from warmroute.cli.options import scenario
from warmroute.report.capacity import ATTAINMENT
from warmroute.sim.experiment import Experiment
from warmroute.workload import catalog, traces

TRACES = {
    "conversation": "traces/conversation_trace.jsonl",
    "synthetic": "traces/synthetic_trace.jsonl",
    "agent": "more-traces/coding_agent.jsonl.gz",
    "azure-code": "more-traces/azure_2023_code.csv",
    "azure-conversation": "more-traces/azure_2023_conv.csv",
    "reasoning": "more-traces/reasoning_sampled.csv",
}


@dataclass(frozen=True)
class Condition:
    name: str
    workload: str
    # Enough for most runs near capacity to be steady.
    requests: int
    # More flags of `warmroute compare`.
    flags: str = ""
    engines: tuple[str, ...] = ("llama8b-h100",)
    servers: int = 4
    # It takes its peer and its batch sizes from this other condition.
    like: str = ""
    adapter_load_seconds: float | None = None
    allowed_misses: float = 1 - ATTAINMENT
    # The first fifth of a run, which is otherwise not scored, must be on target too.
    cold: bool = False
    # The policy is also run with its timing model frozen and wrong.
    frozen: bool = False
    # A search that needs runs of more than this many times `requests` gives no figure.
    most_stretch: int = 8


# As many adapters for each slot as the `lora` workload has on eight servers.
_LORA = "--adapters 32"
# Its halves differ so much that a choice made on one does not hold on the other.
_WHOLE_SYNTHETIC = 4000
_H100, _A100, _70B = ("llama8b-h100",), ("llama8b-a100",), ("llama70b-h100x4",)
_PREFIX = Condition("prefix", "prefix", 5500)
# Slower servers hold fewer requests at once, so their runs are steady sooner.
_PREFIX_A100 = Condition("prefix-a100", "prefix", 3000, engines=_A100)
_CONVERSATION = Condition("conversation", "conversation", 2000)


def _like(source, suffix, flags="", **changes):
    return replace(source, name=f"{source.name}-{suffix}", flags=flags, like=source.name, **changes)


_ALL = (
    replace(_CONVERSATION, frozen=True),
    Condition("synthetic", "synthetic", _WHOLE_SYNTHETIC, frozen=True),
    replace(_PREFIX, frozen=True),
    Condition("lora", "lora", 3000, _LORA, frozen=True),
    # Its sessions do not fit in the caches of four servers.
    Condition("agent", "agent", 1200, servers=8),
    Condition("azure-code", "azure-code", 4400, frozen=True),
    Condition("azure-conversation", "azure-conversation", 7500, servers=2),
    Condition("reasoning", "reasoning", 8000, servers=2),
    Condition("conversation-70b", "conversation", 2000, engines=_70B),
    Condition("synthetic-32b", "synthetic", _WHOLE_SYNTHETIC, engines=("qwen32b-h100x2",)),
    Condition("conversation-moe", "conversation", 2000, engines=("qwen30b-moe-h100",)),
    _PREFIX_A100,
    Condition("conversation-mixed", "conversation", 2000, engines=_H100 + _A100),
    _like(_PREFIX_A100, "1-no-usage", "--no-usage"),
    _like(_PREFIX, "4-no-usage", "--tokens-per-event 4 --no-usage"),
    _like(_CONVERSATION, "4", "--tokens-per-event 4"),
    _like(_PREFIX, "48", "--tokens-per-event 48"),
    _like(_PREFIX_A100, "48-no-usage", "--tokens-per-event 48 --no-usage"),
    _like(_CONVERSATION, "speculative", "--speculate 2.5"),
    _like(_PREFIX_A100, "200-ms", "--latency-ms 200"),
    _like(_PREFIX_A100, "cold", cold=True),
    _like(_CONVERSATION, "2-servers", servers=2),
    Condition("lora-1-s-loads", "lora", 2000, _LORA, adapter_load_seconds=1.0),
    Condition("lora-99", "lora", 3000, _LORA, allowed_misses=0.01),
    # The slowest servers, so that a steady run of 64 takes the fewest requests.
    Condition(
        "conversation-64-servers", "conversation", 8000, engines=_70B, servers=64, most_stretch=2
    ),
)
CONDITIONS = {condition.name: condition for condition in _ALL}


@dataclass(frozen=True)
class Judged(Experiment):
    """An experiment that passes or fails by its condition's rule."""

    condition: Condition = _ALL[0]
    # Its runs only rank choices on equal requests, so a drift between their halves is let pass.
    ranking: bool = False

    def on_target(self, point):
        if self.condition.cold:
            return min(point.attainment, point.steadiness.warm_up)
        return point.attainment

    def trial(self, point, tail=None):
        if point:
            missed = (1 - self.on_target(point)) * (1 - ATTAINMENT) / self.condition.allowed_misses
            point = replace(point, attainment=max(1 - missed, 0.0))
        trial = super().trial(point, tail)
        if self.ranking and trial.doubt and not point.steadiness.too_short():
            return trial._replace(doubt=None)
        return trial


def experiment(data, condition, seed, batch_tokens, tell_targets=True, requests=None):
    is_trace = condition.workload in TRACES
    flags = ["--servers", condition.servers, "--batch-tokens", batch_tokens, "--seed", seed]
    flags += [word for engine in condition.engines for word in ("--engine", engine)]
    flags += ["--workload", "uniform" if is_trace else condition.workload, *condition.flags.split()]
    base = scenario.experiment(compare.command.make_context("", list(map(str, flags))).params)
    if is_trace:
        base = replace(base, workload=_trace(Path(data, TRACES[condition.workload])))
    if seconds := condition.adapter_load_seconds:
        slow = [
            replace(s, spec=replace(s.spec, adapter_load_seconds=seconds)) for s in base.servers
        ]
        base = replace(base, servers=slow)
    return replace(
        Judged(**{field.name: getattr(base, field.name) for field in fields(base)}),
        condition=condition,
        tell_targets=tell_targets,
        requests=requests or condition.requests,
        most_requests=condition.most_stretch * condition.requests,
    )


@cache
def _trace(path):
    raw = path.read_bytes()
    text = (gzip.decompress(raw) if path.suffix == ".gz" else raw).decode()
    return catalog.from_trace(path.name, traces.parse(text))
