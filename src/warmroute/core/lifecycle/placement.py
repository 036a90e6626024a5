"""Chooses the servers for one attempt, and reserves them before anything is sent."""

from collections.abc import Sequence

from warmroute.core.api.records import Cycle, Endpoint, Leg
from warmroute.core.api.request import Refusal, Request
from warmroute.core.fleet.failed_turns import elsewhere
from warmroute.core.fleet.parties import party_of
from warmroute.core.lifecycle.dispatcher import Dispatcher


def choose(
    dispatcher: Dispatcher,
    request: Request,
    candidates: Sequence[Endpoint],
    now: float,
    *,
    first: bool,
    may_split: bool,
    may_load_elsewhere: bool,
) -> tuple[Cycle, Endpoint | Refusal]:
    """The decision, and the server that it picked to answer or why there is none."""
    health, scheduler = dispatcher.fleet.health, dispatcher.scheduler
    offered = elsewhere(request.failed_on, candidates) if request.failed_on else candidates
    offered = health.narrow(offered, party_of(request), now) if health.wary_of else offered
    if request.catalog_name and (adapters := dispatcher.adapters):
        offered = adapters.offer(request, offered, may_load_elsewhere, scheduler.has_dropped)
    while True:
        cycle = Cycle(request, offered, now, dispatcher.rng)
        cycle.may_split = may_split and request.generates and not request.split_obstacle
        cycle.must_split = not dispatcher.handoff.local_fallback
        cycle.first, cycle.blind_ranks = first, dispatcher.fleet.blind_ranks(request)
        try:
            return cycle, scheduler.schedule(cycle)[0]
        except Refusal as refusal:
            if offered is candidates or refusal.code != "no_eligible_endpoint":
                return cycle, refusal
        # The config's filters accept only servers that would have been passed by.
        offered = candidates


def reserve(dispatcher: Dispatcher, cycle: Cycle, pick: Endpoint) -> Sequence[Leg]:
    """The attempt's legs, decode first. The next decision already sees their load."""
    leg = Leg(cycle, cycle.primary, pick)
    helpers = _helper_legs(leg) if cycle.prefill or cycle.encoders else ()
    dispatcher.ledger.sent(leg)
    for helper in reversed(helpers):
        dispatcher.ledger.sent(helper)
    return (leg, *helpers)


def _helper_legs(leg: Leg) -> list[Leg]:
    """The encode and prefill legs that the plan calls for, in the order of execution. A server
    does not hand work to itself."""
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
