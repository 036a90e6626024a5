"""Named workloads, and the options that reshape any of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from random import Random
from typing import Any

from warmroute.workload import chats, generated, split, traces
from warmroute.workload.item import Item

# In requests, so that a burst is the same traffic at any rate.
BURST_CYCLE = 400


@dataclass(frozen=True)
class Workload:
    name: str
    # What makes its requests: a generator, or a recorded trace.
    generate: Callable[[Random], Iterator[Item]] | None = None
    trace: Sequence[Item] = ()
    random_start: bool = True
    ttft_target: float = 2.0
    tpot_target: float = 0.05
    # Shares by adapter; "" is the base model.
    adapters: Mapping[str, float] = field(default_factory=dict)
    # Half of the requests come at this many times the mean rate.
    burst: float = 1.0
    # After each this many requests, the adapters' shares are dealt anew. 0 is never.
    shift_every: int = 0
    # For reports: how much of its file was read, and what was skipped.
    reading: Mapping[str, Any] | None = None

    def items(self, count: int, seed: int, skip: int = 0) -> list[Item]:
        """At one request a second on average. Divide each time by the rate wanted."""
        rng = Random(f"items {seed}")
        if self.generate:
            stream = self.generate(rng)
        else:
            stream = traces.replay(self.trace, rng.randrange(len(self.trace)) * self.random_start)
        items = list(islice(stream, skip, skip + count))
        if self.burst != 1:
            items = [item._replace(at=_bunched(item.at, self.burst)) for item in items]
        if self.adapters:
            items = _with_adapters(items, self.adapters, seed)
        if self.adapters and self.shift_every:
            items = _shifted(
                items, [name for name in self.adapters if name], self.shift_every, seed
            )
        return items

    def has_conversations(self) -> bool:
        if self.generate:
            return next(self.generate(Random(0))).conversation is not None
        return 1 < len({item.conversation for item in self.trace}) < len(self.trace)


def adapter_names(count: int) -> list[str]:
    return [f"lora-{number}" for number in range(1, count + 1)]


BUILT_IN = {
    workload.name: workload
    for workload in (
        Workload("lora", generated.one_system_prompt, adapters=split.zipf(adapter_names(64), 1.0)),
        Workload("prefix", generated.shared_prefix),
        Workload("chat", generated.chat),
        Workload("uniform", generated.no_reuse),
    )
}


def from_trace(name: str, trace: Sequence[Item]) -> Workload:
    # Traces have prompts that take seconds to prefill even on an idle server.
    return Workload(name, trace=trace, ttft_target=5.0)


def from_chats(name: str, found: Sequence[chats.Chat]) -> Workload:
    """A data set has no times, so it is a workload that can be made at any rate."""
    return Workload(name, partial(chats.arrivals, [chats.item(each) for each in found]))


def with_conversations(trace: Sequence[Item]) -> list[Item]:
    """Most traces do not name them. A turn repeats the last turn's whole blocks, and is longer."""
    if any(item.conversation is not None for item in trace):
        return list(trace)
    # Each conversation's number and last prompt size, by that prompt's last whole block.
    open_ends: dict[int, tuple[int, int]] = {}
    linked = []
    for number, item in enumerate(trace):
        size, conversation = item.prompt_tokens, number
        for name, _ in reversed(item.segments):
            if name in open_ends and open_ends[name][1] < size:
                conversation = open_ends.pop(name)[0]
                break
        # One whole block alone is likely to be a system prompt that everyone shares.
        if len(item.segments) > 2:
            open_ends[item.segments[-2][0]] = conversation, size
        linked.append(item._replace(conversation=conversation))
    return linked


def _bunched(at: float, factor: float) -> float:
    cycle, within = divmod(at, BURST_CYCLE)
    half = BURST_CYCLE / 2
    fast, slow = min(within, half), max(within - half, 0)
    return cycle * BURST_CYCLE + fast / factor + slow * (2 - 1 / factor)


def _with_adapters(items: Sequence[Item], shares: Mapping[str, float], seed: int) -> list[Item]:
    owners = [(i.conversation,) if i.conversation is not None else n for n, i in enumerate(items)]
    distinct = dict.fromkeys(owners)
    names = split.deal(shares, len(distinct), Random(f"adapters {seed}"))
    dealt = dict(zip(distinct, names, strict=True))
    return [item._replace(adapter=dealt[owner]) for item, owner in zip(items, owners, strict=True)]


def _shifted(items: Sequence[Item], names: Sequence[str], every: int, seed: int) -> list[Item]:
    """A conversation keeps the adapter that it began with."""
    rng, renamed, shifted = Random(f"shifts {seed}"), dict[str, str](), []
    of_conversation: dict[int, str] = {}
    for place, item in enumerate(items):
        if place and place % every == 0:
            renamed = dict(zip(names, rng.sample(names, len(names)), strict=True))
        adapter = renamed.get(item.adapter, item.adapter)
        if item.conversation is not None:
            adapter = of_conversation.setdefault(item.conversation, adapter)
        shifted.append(item._replace(adapter=adapter))
    return shifted
