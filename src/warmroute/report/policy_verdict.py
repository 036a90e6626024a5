"""Which simulated policy did best, and whether its lead is beyond noise."""

import math
from collections.abc import Iterator, Sequence
from statistics import mean
from typing import Any, NamedTuple

from warmroute.report import noise, words
from warmroute.report.capacity import ATTAINMENT
from warmroute.report.steadiness import SCORED
from warmroute.report.table import milliseconds

Report = dict[str, Any]
Policy = dict[str, Any]

# The capacity search stops when it has the rate to within this share.
SEARCH_STEP = 0.04
# Seeds may happen to agree. A run of 3,000 turns varies by about this share.
LEAST_TURNS_LEAD = 0.02


class Lead(NamedTuple):
    """In capacity after a search. Otherwise in agents' turns a second, or in points on target."""

    gap: float
    # None with one seed.
    margin: float | None

    @property
    def is_clear(self) -> bool:
        return self.margin is not None and self.gap > self.margin


def searched(report: Report) -> bool:
    return report["policies"][0]["capacity"] is not None


def merit(policy: Policy) -> float | None:
    """A mean of only the seeds that gave a figure would flatter the policy."""
    values = _by_seed(policy)
    return None if None in values else float(mean(values))


def mean_seconds(policy: Policy, time: str, percentile: str) -> float | None:
    known = [value for run in policy["runs"] if (value := run[time][percentile]) is not None]
    return float(mean(known)) if known else None


def failed_share(points: Sequence[dict[str, Any]], requests: int) -> float:
    """The mean over these runs. A faster policy gives agents more turns that could fail."""
    shares = [
        p["failed"] / (p["turns"] or 1) if "turns" in p else p["lost"] / requests for p in points
    ]
    return float(mean(shares)) if shares else 0.0


def ranked(report: Report) -> list[Policy]:
    def place(policy: Policy) -> tuple[float, float, float]:
        value, tail = merit(policy), mean_seconds(policy, "ttft", "p99") or math.inf
        return 1 if value is None else -value, _failed(report, policy), tail

    return sorted(report["policies"], key=place)


def lead(report: Report, best: Policy, other: Policy) -> Lead:
    """Paired by seed, since in one seed both policies get the same requests."""
    gaps = [one - two for one, two in zip(_by_seed(best), _by_seed(other), strict=True)]
    if (margin := noise.margin(gaps)) is None:
        return Lead(mean(gaps), None)
    if searched(report):
        least = SEARCH_STEP * (merit(other) or 0)
    elif words.has_agents(report):
        least = LEAST_TURNS_LEAD * (merit(other) or 0)
    else:
        scored = int(report["requests"] * (SCORED[1] - SCORED[0])) * len(gaps)
        least = math.hypot(*(noise.least_margin(merit(p) or 0, scored) for p in (best, other)))
    return Lead(mean(gaps), max(margin, least))


def targets(report: Report) -> str:
    return words.targets({name: report[f"{name}_target"] for name in ("ttft", "tpot")})


def conclusion(report: Report) -> list[str]:
    known = [policy for policy in ranked(report) if merit(policy) is not None]
    if not known:
        found = ["No policy can be ranked: no search found a capacity. The warnings say why."]
    elif not merit(known[0]):
        found = list(_of_no_hope(report, known[0]))
    elif searched(report):
        found = list(_of_capacity(report, known))
    else:
        found = list((_of_agents if words.has_agents(report) else _of_rate)(report, known))
    if known and (safer := _failing_less(report, known)):
        failed, least = (words.number(100 * _failed(report, p), 2) for p in (known[0], safer[0]))
        found.append(
            f"At {words.load(report, report['rate'])}, {failed}% of requests failed under"
            f" {known[0]['name']}, and {least}% under {safer[0]['name']}."
        )
    if known and (others := [p["name"] for p in report["policies"] if merit(p) is None]):
        found.append(f"Not ranked, as no capacity was found: {words.listed(others)}.")
    servers = words.count(report["servers"], "server")
    if (ranks := report.get("ranks", 1)) > 1:
        servers += f" of {ranks} ranks"
    return [*found, f"Simulated: {report['workload']} on {servers}. Targets: {targets(report)}."]


def why_missed(report: Report, point: dict[str, Any]) -> str:
    """Of a run with under 90% on target."""
    reasons = [f"{words.count(point['failed'], 'request')} failed"] * bool(point["failed"])
    for name in ("ttft", "tpot"):
        if (p90 := point[name]["p90"]) and p90 > (target := report[f"{name}_target"]):
            reasons.append(
                f"p90 {name.upper()} is {milliseconds(p90)} ms, over its target of"
                f" {words.number(1000 * target, 6)} ms"
            )
    tail, p99 = report["tail_limit"], point["ttft"]["p99"]
    if tail and p99 and p99 > tail * report["ttft_target"]:
        limit = milliseconds(tail * report["ttft_target"])
        reasons.append(
            f"p99 TTFT is {milliseconds(p99)} ms, over the {limit} ms that --tail allows"
        )
    return words.listed(reasons or ["the misses of the two targets add up to over 10%"])


def lightest(policy: Policy) -> dict[str, Any]:
    points = [point for curve in (policy["runs"], *policy["curves"]) for point in curve]
    found: dict[str, Any] = min(points, key=lambda point: point["rate"])
    return found


def _by_seed(policy: Policy) -> list[Any]:
    # In a closed loop, a policy could put more on target just by finishing fewer turns.
    runs = (r["throughput"] if "turns" in r else 100 * r["attainment"] for r in policy["runs"])
    return policy["capacity"] or list(runs)


def _of_no_hope(report: Report, best: Policy) -> Iterator[str]:
    point = lightest(best)
    at, why = words.load(report, point["rate"]), why_missed(report, point)
    if searched(report):
        yield f"No policy meets the targets at any rate: even on a nearly idle fleet, {why}."
        if not point["failed"]:
            yield "Less load does not help, so loosen the target or choose a faster --engine."
    else:
        yield f"At {at}, no policy has any request on target: under {best['name']}, {why}."


def _of_capacity(report: Report, policies: list[Policy]) -> Iterator[str]:
    best, high = policies[0], merit(policies[0]) or 0
    unit = " agents" if words.has_agents(report) else "/s"
    if len(policies) == 1:
        yield f"{best['name']} has a capacity of {words.load(report, high)}."
        yield _noise_of_one(best, unit)
        return
    second, low = policies[1]["name"], merit(policies[1]) or 0
    if words.number(low) == words.number(high):
        yield f"{best['name']} and {second} tie, with a capacity of {words.load(report, high)}."
        return
    against = (
        f"{words.more_than(high, low)} the {words.number(low)} of {second}"
        if low
        else f"while {second} meets the targets at no rate"
    )
    verdict = _standing(report, policies)
    yield f"{best['name']} {verdict}: its capacity is {words.load(report, high)}, {against}."
    yield from _noise_of_lead(report, policies, unit)


def _of_agents(report: Report, policies: list[Policy]) -> Iterator[str]:
    best, high = policies[0], merit(policies[0]) or 0
    at, done = f"With {words.load(report, report['rate'])}", f"{words.number(high)} turns a second"
    tied = [p["name"] for p in policies if words.number(merit(p) or 0) == words.number(high)]
    if len(policies) == 1:
        yield f"{at}, {best['name']} finishes {done}."
        yield _noise_of_one(best, "/s")
    elif len(tied) > 1:
        yield f"{at}, {words.listed(tied)} tie, with {done}."
    else:
        second, low = policies[1]["name"], merit(policies[1])
        against = f"while {second} finishes none"
        if low:
            against = f"{words.more_than(high, low)} the {words.number(low)} of {second}"
        yield f"{at}, {best['name']} {_standing(report, policies)}: it finishes {done}, {against}."
        yield from _noise_of_lead(report, policies, "/s")
    if (share := mean(run["attainment"] for run in best["runs"])) < ATTAINMENT:
        yield f"Only {share:.0%} of its turns are on target."


def _of_rate(report: Report, policies: list[Policy]) -> Iterator[str]:
    best, high = policies[0], merit(policies[0]) or 0
    at = f"At {words.a_second(report['rate'])}"
    tied = [p["name"] for p in policies if f"{merit(p):.1f}" == f"{high:.1f}"]
    if len(policies) == 1:
        yield f"{at}, {best['name']} has {high:.1f}% of requests on target."
        yield _noise_of_one(best, " points")
    elif len(tied) > 1:
        yield f"{at}, {words.listed(tied)} tie, with {high:.1f}% of requests on target."
        yield "To tell them apart, leave out --rate and compare their capacities."
    else:
        yield (
            f"{at}, {best['name']} {_standing(report, policies)}: {high:.1f}% of requests are on"
            f" target, {high - (merit(policies[1]) or 0):.1f} points more than with"
            f" {policies[1]['name']}."
        )
        yield from _noise_of_lead(report, policies, " points")
    if high < 100 * ATTAINMENT:
        worst = min(best["runs"], key=lambda run: run["attainment"])
        yield f"No policy reaches 90%: under {best['name']}, {why_missed(report, worst)}."


def _failed(report: Report, policy: Policy) -> float:
    return failed_share(policy["runs"], report["requests"])


def _failing_less(report: Report, policies: list[Policy]) -> list[Policy]:
    """Than the first of them."""
    return [each for each in policies if _failed(report, each) < _failed(report, policies[0])]


def _standing(report: Report, policies: list[Policy]) -> str:
    if safer := _failing_less(report, policies):
        return f"is fastest, but fails more than {safer[0]['name']}"
    clear = all(lead(report, policies[0], other).is_clear for other in policies[1:])
    return "is best" if clear else "is ahead"


def _noise_of_one(policy: Policy, unit: str) -> str:
    values = _by_seed(policy)
    if (margin := noise.margin(values)) is None:
        return "With one seed, its noise cannot be known. Try --seeds 3."
    return f"Noise over {len(values)} seeds is ±{words.number(margin, 2)}{unit}."


def _noise_of_lead(report: Report, policies: list[Policy], unit: str) -> Iterator[str]:
    best, second, *rest = policies
    first, seeds = lead(report, best, second), len(report["seeds"])
    if first.margin is None:
        yield "With one seed, whether that is noise cannot be known. Try --seeds 3."
        return
    size = (
        f"{words.number(first.gap, 2)} ± {words.number(first.margin, 2)}{unit} over {seeds} seeds"
    )
    if first.is_clear:
        yield f"That is beyond noise: the lead is {size}."
    else:
        yield f"That is within noise: the lead is {size}. More --seeds may settle it."
    if close := [p["name"] for p in rest if not lead(report, best, p).is_clear]:
        yield f"Its lead over {words.listed(close)} is within noise."
