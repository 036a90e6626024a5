"""Chooses the peer, its weights and the batch sizes of each condition, on the development seed."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import yaml

from benchmarks.robustness.conditions import experiment
from warmroute.config.loader import preset_text
from warmroute.sim.experiment import PRECISION
from warmroute.sim.tuning import Space

TUNED = Path(__file__).parents[1] / "tuned"
SEED = 1
# Peers meet at the first size. A size further out is tried only if the one before it wins.
FIRST_BATCH, NEXT_BATCHES, FURTHER_BATCH = 1024, (512, 2048), {512: 256, 2048: 8192}
PRESETS = ("llm-d-recommended", "cache-aware", "llm-d", "lmetric", "dynamo")
ADAPTER_PRESETS = ("llm-d-lora", "cache-aware", "lmetric")
# These also run in a variant of a condition, against the condition's own winner.
VARIANT_PRESETS = ("cache-aware", "llm-d", "llm-d-recommended", "llm-d-lora")
ADAPTER_RATE_PER_SERVER = 10
# Our batch sizes meet a little above the peer's capacity. The rate moves if over 97% are on
# target with several sizes, or under half with every size.
FIRST_LEAD, RATE_STEP, MOST_ROUNDS = 1.05, 1.1, 4
EASY_MARGIN, SWAMPED_MARGIN = 0.07, -0.4


class Entry(NamedTuple):
    name: str
    config: str
    batch_tokens: int


class Contest:
    """Finds the entry of highest capacity. Most need only one run, at the leader's capacity."""

    def __init__(self, data, condition, guess):
        self._data, self._condition = data, condition
        self._guess, self._requests = guess, None
        self.leader, self.capacity = None, None
        # For each entry, the last rate that it ran at and its margin there.
        self.health_state = {}

    def enter(self, entries):
        """Every entry either fails at the leader's capacity, or has its own searched."""
        entries = [entry for entry in entries if entry not in self.health_state]
        while entries and not self.leader:
            self._search(entries.pop(0), self._guess, None)
        while entries:
            rate, points = self.capacity, {}
            for entry in entries:
                run = self._experiment(entry)
                points[entry] = run.attempt(entry.config, rate)
                self.health_state[entry] = rate, run.trial(points[entry]).margin
            entries = [entry for entry in entries if self.health_state[entry][1] >= 0]
            if entries:
                best = max(entries, key=self.health_state.get)
                entries.remove(best)
                self._search(best, rate, points[best])
            # Those that were level with it would only repeat their run.
            if self.capacity < rate * 1.01:
                break

    def vary_batch(self, entry):
        self.enter(entry._replace(batch_tokens=size) for size in (FIRST_BATCH, *NEXT_BATCHES))
        if self.leader and (size := FURTHER_BATCH.get(self.leader.batch_tokens)):
            self.enter([self.leader._replace(batch_tokens=size)])

    def ranked(self):
        return sorted(self.health_state, key=self.health_state.get, reverse=True)

    def _search(self, entry, guess, point):
        run = self._experiment(entry)
        step = {"step": PRECISION} if point else {}
        found, _ = run.capacity(entry.config, guess, at_guess=point, **step)
        print(f"  {entry.name}, {entry.batch_tokens}: {found}", file=sys.stderr, flush=True)
        self.health_state[entry] = found.rate or 0.0, 0.0
        if found.rate and found.rate > (self.capacity or 0):
            self.leader, self.capacity, self._requests = entry, found.rate, int(found.length)

    def _experiment(self, entry):
        run = experiment(self._data, self._condition, SEED, entry.batch_tokens)
        return replace(run, requests=self._requests or run.requests, ranking=True)

    def choice(self):
        if not self.leader:
            raise SystemExit(f"no entry has a capacity in {self._condition.name}")
        return {"batch_tokens": self.leader.batch_tokens, "capacity": float(f"{self.capacity:.4g}")}


def choose_peer(data, condition, plain):
    """`plain` is the choice of the workload's plain condition, if this is a variant of it."""
    peers = _peers(condition)
    if plain:
        others = {name: peers[name] for name in VARIANT_PRESETS if name in peers}
        peers = {plain["name"]: yaml.safe_dump(plain["config"])}
        peers |= {name: text for name, text in others.items() if name not in peers}
    # The ceiling allows any number of adapters, so it is no guess for them.
    guess = ADAPTER_RATE_PER_SERVER * condition.servers if condition.workload == "lora" else None
    contest = Contest(data, condition, guess)
    contest.enter(Entry(name, text, FIRST_BATCH) for name, text in peers.items())
    contest.vary_batch(contest.ranked()[0])
    if plain and contest.leader:
        # Other hardware may favour another size, and with it another peer.
        size = contest.leader.batch_tokens
        contest.enter(Entry(name, text, size) for name, text in peers.items())
    elif not plain:
        contest.enter(_neighbours(next(e for e in contest.ranked() if Space(e.config, "").knobs)))
    choice, winner = contest.choice(), contest.leader
    return {"name": winner.name, **choice, "config": yaml.safe_load(winner.config)}


def choose_batch(data, condition, tell_targets, peer):
    """The size with the most requests on target, at a rate that tells the sizes apart."""
    config, rate = preset_text("default"), peer["capacity"] * FIRST_LEAD

    def margin(size):
        run = experiment(data, condition, SEED, size, tell_targets)
        return run.trial(run.attempt(config, rate)).margin

    sizes = sorted((FIRST_BATCH, *NEXT_BATCHES), key=lambda size: size != peer["batch_tokens"])
    for _ in range(MOST_ROUNDS):
        margins = {size: margin(size) for size in sizes}
        further = FURTHER_BATCH.get(max(margins, key=margins.get))
        if further and further not in margins:
            margins[further] = margin(further)
        print(f"  at {rate:.3g}/s: {margins}", file=sys.stderr, flush=True)
        if len(easy := [size for size in margins if margins[size] > EASY_MARGIN]) > 1:
            sizes, rate = easy, rate * RATE_STEP
        elif max(margins.values()) < SWAMPED_MARGIN:
            rate /= RATE_STEP
        else:
            break
    return {"batch_tokens": max(margins, key=margins.get)}


def _peers(condition):
    """The presets, and what `warmroute tune` made of them on this workload or on conversations."""
    files = sorted(TUNED.glob(f"{condition.workload}-*-tuned.yaml"))
    files = files or sorted(TUNED.glob("conversation-*-tuned.yaml"))
    peers = {f.stem: f.read_text() for f in files if "-pd-" not in f.name}
    if condition.workload == "lora":
        return peers | {name: preset_text(name) for name in ADAPTER_PRESETS}
    return {name: preset_text(name) for name in PRESETS} | peers


def _neighbours(entry):
    """The config with each of its numbers in turn three times lower, and three times higher."""
    space = Space(entry.config, entry.name)
    for moved in space.knobs:
        for value in (max(moved.start / 3, moved.low), min(moved.start * 3, moved.high)):
            if value != moved.start:
                values = [round(value, 4) if knob is moved else knob.start for knob in space.knobs]
                yield entry._replace(name=f"{entry.name}, adjusted", config=space.text(values))
