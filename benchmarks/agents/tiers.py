"""The conditions with a CPU tier, their table, and what we promise in them.

Ours runs under each thing that servers may tell of their tiers. The rivals are told everything.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from benchmarks.agents.conditions import SETUPS
from benchmarks.agents.measure import Run
from benchmarks.agents.rivals import SessionPin
from benchmarks.agents.verdicts import LEAST_TURNS, Check, markdown

# Its knee is also how many sessions of the mean size its GPU caches hold.
WITHOUT_TIER = SETUPS[0]
GPU_CACHES = (2, 4, 10)
# Sessions, as a multiple of those that the tiers hold.
LOADS = {"fits": 0.8, "twice": 2}
# The unscored first fifth of a run has to cover every session's first prefill, which takes the
# fleet a little under a second.
SECONDS_PER_SESSION = 8
LEAST_GAIN_OVER_PIN = 1.15


class Told(NamedTuple):
    listed: bool
    cached_tokens: bool

    @property
    def name(self):
        size = "listed" if self.listed else "unlisted"
        return size if self.cached_tokens else f"{size}, no counts"


EVERYTHING = Told(True, True)
VARIANTS = (EVERYTHING, Told(True, False), Told(False, True), Told(False, False))


@dataclass(frozen=True)
class Condition:
    gpu_caches: int
    load: str

    @property
    def name(self):
        return f"tier{self.gpu_caches}-{self.load}"

    def setup(self, told=EVERYTHING):
        tokens = self.gpu_caches * WITHOUT_TIER.spec().cache_tokens
        return replace(
            WITHOUT_TIER,
            name=f"tier{self.gpu_caches}, {told.name}",
            tuned_like=WITHOUT_TIER.name,
            engine_changes=(("host_cache_tokens", tokens), ("lists_host_cache", told.listed)),
            cached_tokens=told.cached_tokens,
        )

    def sessions(self, knee):
        return round(LOADS[self.load] * self.gpu_caches * knee)

    def run(self, choices, seed, told=EVERYTHING):
        chosen = choices[WITHOUT_TIER.name]
        sessions = self.sessions(chosen["knee"])
        seconds = max(chosen["run_seconds"], SECONDS_PER_SESSION * sessions)
        return Run(self.setup(told), sessions, seconds, seed)


CONDITIONS = [Condition(size, load) for size in GPU_CACHES for load in LOADS]


class Row(NamedTuple):
    """Turns a second: ours in the order of VARIANTS, and the rivals' by name."""

    condition: Condition
    sessions: int
    ours: list
    rivals: dict


def table(rows):
    heads = ["Condition", "Sessions", "Best preset", "Pin", "ThunderAgent", "Progress-TTL"]
    lines = []
    for row in rows:
        *presets, pin, thunder_agent, progress_ttl = row.rivals.values()
        rates = (max(presets), pin, thunder_agent, progress_ttl, *row.ours)
        lines.append([f"`{row.condition.name}`", str(row.sessions), *(f"{r:.2f}" for r in rates)])
    return markdown([*heads, *(f"Ours, {told.name}" for told in VARIANTS)], lines)


def with_free_pulls(run):
    return run._replace(
        setup=replace(run.setup, name=f"{run.setup.name}, pooled", pools_tiers=True)
    )


def _over(row, rival_rate, least):
    for told, rate in zip(VARIANTS, row.ours, strict=True):
        yield Check(rate >= least * rival_rate, f"{told.name}: {rate / rival_rate:.2f} times")


def _never_behind(row):
    return _over(row, max(row.rivals.values()), LEAST_TURNS)


def _beats_the_pin(row):
    if row.condition.load == "twice":
        yield from _over(row, row.rivals[SessionPin.type], LEAST_GAIN_OVER_PIN)


PROMISES = {
    "With a CPU tier, at least 0.98 of the most turns, whatever the servers tell": _never_behind,
    "At twice the sessions that the tier holds, at least 1.15 times the pin's": _beats_the_pin,
}
