"""Sends a workload's requests. If clients wait, a chat's turn follows the answer before it."""

from collections import deque
from functools import partial
from typing import NamedTuple

from warmroute.report.stats import Record
from warmroute.sim.call import Call
from warmroute.sim.world import World
from warmroute.workload.item import Item


class _Turn(NamedTuple):
    place: int
    item: Item
    due_at: float


class Turns:
    def __init__(self, world: World) -> None:
        self._world = world
        # By each request's place in the workload.
        self.records: dict[int, Record] = {}
        # For each conversation with a turn under way, the turns that have fallen due since.
        self.waiting: dict[int, deque[_Turn]] = {}
        # How long after it fell due each conversation's last turn ended. A turn that leaves this
        # much after its own time keeps its pause, however far the workload is stretched.
        self._lags: dict[int, float] = {}

    def fall_due(self, place: int, item: Item) -> None:
        turn, conversation = _Turn(place, item, self._world.now), item.conversation
        if conversation is None or (
            item.pause is None and not self._world.clients.wait_for_answers
        ):
            self._send(turn, None)
        elif conversation in self.waiting:
            self.waiting[conversation].append(turn)
        else:
            self.waiting[conversation] = deque()
            self._follow(turn, conversation)

    def _follow(self, turn: _Turn, conversation: int) -> None:
        lag = self._lags.pop(conversation, 0.0)
        if turn.item.pause and (seconds := turn.due_at + lag - self._world.now) > 0:
            self._world.later(seconds, partial(self._send, turn, conversation))
        else:
            self._send(turn, conversation)

    def _send(self, turn: _Turn, waiting_conversation: int | None) -> None:
        call = Call(self._world, turn.item)
        self.records[turn.place] = call.record
        if waiting_conversation is not None:
            call.on_end = partial(self._answered, waiting_conversation, turn.due_at)
        call.flight.start(self._world.now)

    def _answered(self, conversation: int, due_at: float) -> None:
        self._lags[conversation] = self._world.now - due_at
        if self.waiting[conversation]:
            self._follow(self.waiting[conversation].popleft(), conversation)
        else:
            del self.waiting[conversation]
