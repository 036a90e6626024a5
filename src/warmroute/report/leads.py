"""How far one stage of a load test is ahead of another at the same load, and by which figure."""

import math
from typing import NamedTuple

from warmroute.report import noise, turns, words
from warmroute.report.stages import PASS_PERCENT, Stage
from warmroute.report.table import milliseconds


class Lead(NamedTuple):
    # The first stage's figure less the second's, with the sign turned so that more is better.
    gap: float
    margin: float | None
    # How the better stage did, and then the margin with its unit.
    words: str
    margin_words: str
    # A smaller gap is no reason to doubt a clear lead of the other stage in a later figure.
    least_gap: float = 0.0
    is_speed: bool = True

    @property
    def is_clear(self) -> bool:
        return self.margin is not None and abs(self.gap) > self.margin


def deciding(one: Stage, other: Stage, by_targets: bool) -> Lead:
    """The first of these that differs beyond noise: on target, failures, and latency.

    For agents, turns a second come first. If none does, the first that differs at all.
    """
    leads = [_by_failures(one, other), _by_latency(one, other)]
    if by_targets:
        leads.insert(0, _by_targets(one, other))
    if one.turns and other.turns:
        leads.insert(0, _by_turns(one.turns, other.turns))
    differing = [lead for lead in leads if lead.gap] or leads[-1:]
    found = next((lead for lead in differing if lead.is_clear), differing[0])
    against = [lead for lead in differing[: differing.index(found)] if lead.gap * found.gap < 0]
    if weighty := [lead for lead in against if abs(lead.gap) > lead.least_gap]:
        return weighty[0]
    if against and found.is_speed and all(lead.is_speed for lead in against):
        return found._replace(words=f"{found.words}, and it trails otherwise only by noise")
    return found


def _combined(one: float | None, other: float | None) -> float | None:
    return None if one is None or other is None else math.hypot(one, other)


def _by_failures(one: Stage, other: Stage) -> Lead:
    """Slices do not give its margin, or an outage would excuse itself by coming in one piece."""
    margin = math.hypot(*(noise.least_margin(s.answered, s.count) for s in (one, other)))
    better, worse = sorted((one, other), key=lambda stage: -stage.answered)
    said = (
        f"{better.failed:,} of its {words.count(better.count, 'request')} failed, against"
        f" {worse.failed:,} of {worse.count:,} ({words.number(100 - worse.answered, 2)}%)"
    )
    gap = one.answered - other.answered
    return Lead(gap, margin, said, f"{margin:.1f} points", margin, is_speed=False)


def _by_targets(one: Stage, other: Stage) -> Lead:
    shares = [round(stage.on_target or 0, 1) for stage in (one, other)]
    margin = _combined(one.on_target_margin(), other.on_target_margin())
    low, high = sorted(shares)
    said = (
        f"{high:.1f}% of requests were on target against {low:.1f}%, {high - low:.1f} points more"
    )
    if high < PASS_PERCENT:
        said += ", though neither reached 90%"
    # Misses in one bunch widen the margin, but a lower median does not make up for them.
    least = math.hypot(*map(noise.least_margin, shares, (one.count, other.count)))
    return Lead(shares[0] - shares[1], margin, said, f"{margin or 0:.1f} points", least)


def _by_turns(one: turns.Turns, other: turns.Turns) -> Lead:
    first, second = one["per_second"], other["per_second"]
    margin = _combined(turns.margin(one), turns.margin(other))
    low, high = map(words.number, sorted((first, second)))
    said = f"its agents finished {high} turns a second against {low}"
    gap = 0 if low == high else first - second
    # The 95% margin of two counts of independent events.
    least = 1.96 * math.sqrt(first / one["seconds"] + second / other["seconds"])
    return Lead(gap, margin, said, f"{words.number(margin or 0, 2)} turns a second", least)


def _by_latency(one: Stage, other: Stage) -> Lead:
    first, second = one.seconds("latency"), other.seconds("latency")
    if first is None or second is None:
        return Lead(0, None, "no request was answered", "")
    low, high = sorted((first, second))
    margin = _combined(one.latency_margin(), other.latency_margin())
    if milliseconds(low) == milliseconds(high):
        return Lead(0, None, f"both have a median latency of {milliseconds(low)} ms", "")
    said = (
        f"its median latency is {milliseconds(low)} ms against {milliseconds(high)} ms,"
        f" {words.number(100 * (1 - low / high), 2)}% lower"
    )
    return Lead(second - first, margin, said, f"{milliseconds(margin)} ms")
