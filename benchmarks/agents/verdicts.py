"""The table of results, and whether they meet what we promise of the default policy."""

from typing import NamedTuple

from benchmarks.agents.conditions import SHORT_PAUSE_SECONDS, Condition
from benchmarks.agents.policies import ADMITTING

# With short pauses, by load: our turns over the best rival's without admission, and with it.
LEAST_GAINS = {2: (1.7, 1.1), 4: (1.4, 1.0)}
LEAST_TURNS, MOST_TTFT = 0.98, 1.05
MOST_CHANGE_WITHOUT_IDS = 0.05
MOST_LONG_WAIT = 1.5


class Row(NamedTuple):
    """One condition's figures. `rivals` has them by name."""

    condition: Condition
    sessions: int
    ours: dict
    without_ids: dict
    rivals: dict

    def values(self, figure, admitting=(False, True)):
        rivals = self.rivals.items()
        return [each[figure] for name, each in rivals if (name in ADMITTING) in admitting]

    def gain(self, admitting=(False, True)):
        return self.ours["turns_per_second"] / max(self.values("turns_per_second", admitting))


class Check(NamedTuple):
    holds: bool
    text: str


def table(rows):
    """A cell has turns a second, mean TTFT and the share on target."""
    heads = ["Condition", "Sessions", "Best preset", "Pin", "ThunderAgent", "Progress-TTL"]
    lines = []
    for row in rows:
        *presets, pin, thunder_agent, progress_ttl = row.rivals.values()
        preset = max(presets, key=lambda figures: figures["turns_per_second"])
        shown = (preset, pin, thunder_agent, progress_ttl, row.ours, row.without_ids)
        cells = map(cell, shown)
        lines.append([f"`{row.condition.name}`", str(row.sessions), *cells, f"{row.gain():.2f}"])
    return markdown([*heads, "Ours", "Ours, no ids", "Ours / best"], lines)


def cell(each):
    return f"{each['turns_per_second']:.2f}, {each['mean_ttft']:.1f} s, {each['on_target']:.0%}"


def markdown(heads, lines):
    return "\n".join(f"| {' | '.join(line)} |" for line in (heads, ["---"] * len(heads), *lines))


def verdicts(rows, promises=None):
    lines = []
    for promise, check in (promises or PROMISES).items():
        checks = [(row.condition.name, each) for row in rows for each in check(row)]
        failed = [f"  {name}: {each.text}" for name, each in checks if not each.holds]
        verdict = "FAILS" if failed else "HOLDS" if checks else "NOT MEASURED"
        lines += [f"{verdict} ({len(checks) - len(failed)} of {len(checks)}): {promise}", *failed]
    return "\n".join(lines)


def _gain(row):
    setup, load = row.condition.setup, row.condition.load
    if setup.pause_seconds == SHORT_PAUSE_SECONDS and not row.condition.chats_per_second:
        for admitting, least in zip((False, True), LEAST_GAINS.get(load, ()), strict=False):
            gain, kind = row.gain([admitting]), "with" if admitting else "without"
            yield Check(gain >= least, f"{gain:.2f} times the best {kind} admission, not {least}")


def _never_behind(row):
    yield Check(row.gain() >= LEAST_TURNS, f"{row.gain():.2f} times the most turns")
    ttft = row.ours["mean_ttft"] / min(row.values("mean_ttft"))
    yield Check(ttft <= MOST_TTFT, f"{ttft:.2f} times the lowest mean TTFT")


def _needs_no_ids(row):
    for figure in ("turns_per_second", "mean_ttft"):
        change = row.without_ids[figure] / row.ours[figure] - 1
        yield Check(abs(change) <= MOST_CHANGE_WITHOUT_IDS, f"{figure} {change:+.0%}")


def _no_timeouts(row):
    timeouts = row.ours["timeouts"] + row.without_ids["timeouts"]
    yield Check(not timeouts or all(row.values("timeouts")), f"{timeouts} in our two runs")


def _no_starving(row):
    ratio = row.ours["long_over_rest"]
    yield Check(ratio <= MOST_LONG_WAIT, f"{ratio:.2f} times")


def _chats_pass(row):
    if row.condition.chats_per_second:
        ours, best = row.ours["chats_on_target"], max(row.values("chats_on_target"))
        yield Check(ours >= best, f"{ours:.1%} against {best:.1%}")


PROMISES = {
    "With short pauses, far more turns than any rival at 2 and 4 times the knee": _gain,
    "Everywhere, at least 0.98 of the most turns, and within 5% of the lowest TTFT": _never_behind,
    "Without session ids, turns and mean TTFT are within 5%": _needs_no_ids,
    "No client times out, unless some do under every rival": _no_timeouts,
    "Prompts over 80k tokens wait at most 1.5 times as long as the rest": _no_starving,
    "Short chats are on target at least as often as under any rival": _chats_pass,
}
