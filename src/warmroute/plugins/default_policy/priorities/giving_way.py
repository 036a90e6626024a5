"""Which background requests must leave a server, because the others there need the room."""

from collections import Counter
from collections.abc import Iterator

from warmroute.core import Leg
from warmroute.core.prediction.adapter_slots import Placement
from warmroute.core.prediction.load import PlacedRequest
from warmroute.plugins.default_policy.priorities.room import ServerRoom
from warmroute.plugins.default_policy.priorities.targets import Aim

# Background work leaves once the others would use this share of a target even if no more of it
# were sent. That is seldom at a steady load, so little work is done twice. Searched.
TPOT_SHARE, TTFT_SHARE = 0.8, 0.5
# A prefill that is predicted to take this many TTFT targets is past help. The speed of long prompts
# may have been learned from short ones, so it is well above one.
HOPELESS_TARGETS = 2
# A request that has given way this often runs to its end, so that none is repeated for ever.
MOST_TIMES = 16
# After one has left, none starts there for this many tokens' times: the burst may go on.
CLOSED_TOKENS = 20


def relieve(room: ServerRoom, aim: Aim, now: float) -> Iterator[Leg]:
    """Gives each leg that it has stopped."""
    if room.server.has_only_filler or not _is_crowded(room, aim, now):
        return
    for leg in latest_first(room):
        if stop(room, leg, aim, now):
            yield leg
            if not _is_crowded(room, aim, now):
                return


def stop(room: ServerRoom, leg: Leg, aim: Aim, now: float) -> bool:
    answer_tokens = leg.output_tokens
    if leg.cycle.request.gave_way >= MOST_TIMES or not (leg.flight and leg.flight.give_way(now)):
        return False
    # The ledger has released its prompt. Its answer's memory would show only at the next scrape.
    room.server.kv.reserve(-answer_tokens)
    room.closed_until = now + CLOSED_TOKENS * room.tpot_target(aim)
    return True


def latest_first(room: ServerRoom) -> list[Leg]:
    """Those in prefill, and then the latest of the lowest priority: they have the least to lose."""
    prefilling = {placed.leg for placed in room.server.pending}

    def rank(leg: Leg) -> tuple[bool, int, float]:
        return leg not in prefilling, leg.cycle.request.priority, -leg.cycle.request.arrived_at

    return sorted(room.background, key=rank)


def slot_holders(room: ServerRoom, placement: Placement) -> list[Leg]:
    """The fewest background requests whose leaving would free an adapter slot."""
    counts = Counter(leg.cycle.request.adapter for leg in room.background)
    theirs = [name for name, count in counts.items() if placement.active.get(name) == count]
    adapter = min(theirs, key=counts.__getitem__, default=None)
    return [leg for leg in room.background if leg.cycle.request.adapter == adapter]


def _is_crowded(room: ServerRoom, aim: Aim, now: float) -> bool:
    server = room.server
    if server.kv.free_tokens < 0 or server.endpoint.in_flight > room.seats:
        return True
    # A prompt waits for the prefills ahead of it, and each of its steps reads all that runs there.
    if any(_is_getting_late(placed, now) for placed in server.pending):
        return True
    time_for_steps = 1 - room.others_prefill_share(aim, now)
    return server.step_seconds() > TPOT_SHARE * room.tpot_target(aim) * time_for_steps


def _is_getting_late(placed: PlacedRequest, now: float) -> bool:
    """Unless it would clearly be late on an empty server too."""
    target = placed.leg.cycle.request.ttft_target
    ttft = max(placed.first_token_at, now) - placed.leg.sent_at
    return placed.prefill < HOPELESS_TARGETS * target and ttft > TTFT_SHARE * target
