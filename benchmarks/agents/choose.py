"""Chooses the presets, the knees and the rivals' settings, on the development sessions."""

from statistics import geometric_mean

from benchmarks.agents import policies
from benchmarks.agents.conditions import SETUPS
from benchmarks.agents.measure import Run

SEED = 1
KEPT_PRESETS = 2
# Setups, and numbers of sessions a little past their knees, where presets differ most.
SCREENS = ((SETUPS[0], 24), (SETUPS[1], 48))
ON_TARGET_AT_KNEE = 0.9
# The presets differ by a few points, so the second is tried only if the first has this many.
NEAR_MISS = 0.86
# A search starts from this many sessions for each pause length, and moves by this factor.
FIRST_GUESS, BRACKET_STEP = {10: 18, 300: 34}, 1.2
# It ends when the knee is known to within this factor, or to one session.
PRECISION = 1.08
SEARCH_SECONDS = 1800
# A run lasts for as long as this many turns take at the knee.
TURNS = 1800
TUNING_LOAD = 2


def presets(results):
    def turns_per_second(name):
        runs = (Run(setup, sessions, SEARCH_SECONDS, SEED) for setup, sessions in SCREENS)
        policy = policies.preset(name)
        return geometric_mean(results.get(run, policy)["turns_per_second"] for run in runs)

    names = policies.PRESETS + policies.TUNED_PRESETS
    return sorted(names, key=turns_per_second, reverse=True)[:KEPT_PRESETS]


def knee(results, setup, preset_names):
    """The most sessions at which one of the presets has 90% of turns on target."""
    rates = {}

    def holds(sessions):
        for name in preset_names:
            figures = results.get(Run(setup, sessions, SEARCH_SECONDS, SEED), policies.preset(name))
            if figures["on_target"] >= ON_TARGET_AT_KNEE:
                rates[sessions] = figures["turns_per_second"]
                return True
            if figures["on_target"] < NEAR_MISS:
                break
        return False

    low = high = FIRST_GUESS[setup.pause_seconds]
    while holds(high):
        low, high = high, round(high * BRACKET_STEP)
    while not holds(low):
        if low == 1:
            raise SystemExit(f"{setup.name}: one session alone misses the targets")
        low, high = int(low / BRACKET_STEP), low
    while high > max(low * PRECISION, low + 1):
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return {"knee": low, "run_seconds": int(round(TURNS / rates[low], -2))}


def settings(results, setup, knee_sessions, run_seconds):
    """For each rival, those with which it makes the most turns."""
    run = Run(setup, TUNING_LOAD * knee_sessions, run_seconds, SEED)

    def best(name):
        def turns_per_second(each):
            return results.get(run, policies.rival(name, each, setup.spec()))["turns_per_second"]

        return dict(max(policies.SETTINGS[name], key=turns_per_second))

    return {name: best(name) for name in policies.SETTINGS}
