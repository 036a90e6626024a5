"""The phases of a request's flight, and the moves between them.

A request arrives as NEW. It may wait before it leaves: AT_GATE while flow control finds the fleet
full, HELD while the policy finds that placing it later is better, and LOADING while its adapter is
loaded on the servers that were picked. It is then SENT, which covers its encode and prefill legs
too. Until the client has seen any of a reply, a failure leads back to SENT on another server. After
that it is REPLYING, and only a stream that can be continued elsewhere goes back to SENT. Both ways
back lead through LOADING if the next server lacks the adapter. Every flight ends in OVER, exactly
once, whether it was answered, refused or cancelled.
"""

from enum import StrEnum


class Phase(StrEnum):
    NEW = "new"
    AT_GATE = "at the gate"
    HELD = "held"
    LOADING = "waiting for its adapter"
    SENT = "sent"
    REPLYING = "replying"
    OVER = "over"


# Plain names, because reading a member from its enum is slow on the request path.
NEW, AT_GATE, HELD, LOADING, SENT, REPLYING, OVER = Phase

MOVES = {
    NEW: {AT_GATE, HELD, LOADING, SENT, OVER},
    AT_GATE: {HELD, LOADING, SENT, OVER},
    HELD: {HELD, LOADING, SENT, OVER},
    LOADING: {HELD, LOADING, SENT, OVER},
    SENT: {LOADING, SENT, REPLYING, OVER},
    REPLYING: {LOADING, REPLYING, SENT, OVER},
    OVER: set[Phase](),
}


class IllegalMove(RuntimeError):
    """A front end reported something that cannot happen in the flight's present phase."""

    def __init__(self, old: Phase, new: Phase) -> None:
        super().__init__(f'a flight cannot go from "{old}" to "{new}"')
