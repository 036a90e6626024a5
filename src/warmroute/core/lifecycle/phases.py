"""The phases of a request's lifecycle, and the moves between them.

A request arrives as NEW, and may be WAITING before it leaves, for one reason after another. It is
then SENT, which covers its encode and prefill legs too. Until the client has seen any of a reply, a
failure leads back to SENT on another server. After that it is REPLYING, and only a stream that can
be continued elsewhere goes back to SENT. Both ways back lead through WAITING if the next server
lacks the adapter, or if it is background work that has given way. Every request ends in OVER,
exactly once, whether it was answered, refused or cancelled.
"""

from enum import StrEnum


class Phase(StrEnum):
    NEW = "new"
    WAITING = "waiting"
    SENT = "sent"
    REPLYING = "replying"
    OVER = "over"


# Plain names, because reading a member from its enum is slow on the request path.
NEW, WAITING, SENT, REPLYING, OVER = Phase

MOVES = {
    NEW: {WAITING, SENT, OVER},
    WAITING: {WAITING, SENT, OVER},
    SENT: {WAITING, SENT, REPLYING, OVER},
    REPLYING: {WAITING, SENT, REPLYING, OVER},
    OVER: set[Phase](),
}


class IllegalMove(RuntimeError):
    """A front end reported something that cannot happen in the request's present phase."""

    def __init__(self, old: Phase, new: Phase) -> None:
        super().__init__(f'a request cannot go from "{old}" to "{new}"')
