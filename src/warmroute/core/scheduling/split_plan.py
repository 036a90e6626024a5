"""The encode and prefill legs that a cycle's plan calls for."""

from warmroute.core.api.records import Cycle, Endpoint, Leg


def helper_legs(leg: Leg) -> list[Leg]:
    """In the order of execution. A server does not hand work to itself."""
    cycle = leg.cycle
    if not cycle.may_split or cycle.prefill is leg.endpoint:
        cycle.prefill = None
    reader = cycle.prefill or leg.endpoint
    cycle.encoders = [e for e in cycle.encoders if e is not reader and cycle.may_split]
    stages = [("encode", e) for e in cycle.encoders]
    if cycle.prefill:
        stages.append(("prefill", cycle.prefill))
    return [Leg(cycle, _profile_of(cycle, e), e, stage) for stage, e in stages]


def _profile_of(cycle: Cycle, helper: Endpoint) -> str:
    others = (
        name for name, r in cycle.results.items() if name != cycle.primary and helper in r.picks
    )
    return next(others, "")
