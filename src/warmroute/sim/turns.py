"""Sends a workload's requests. If clients wait, a chat's turn follows the answer before it."""

from collections import deque
from functools import partial

from warmroute.report.stats import Record
from warmroute.sim.call import Call
from warmroute.sim.world import World
from warmroute.workload.item import Item


class Turns:
    def __init__(self, world: World) -> None:
        self._world = world
        # By each request's place in the workload.
        self.records: dict[int, Record] = {}
        # For each conversation with an answer under way, the turns that have fallen due since.
        self.waiting: dict[int, deque[tuple[int, Item]]] = {}

    def fall_due(self, place: int, item: Item) -> None:
        if item.conversation in self.waiting:
            self.waiting[item.conversation].append((place, item))
        else:
            self._send(place, item)

    def _send(self, place: int, item: Item) -> None:
        call = Call(self._world, item)
        self.records[place] = call.record
        if self._world.clients.wait_for_answers and item.conversation is not None:
            self.waiting.setdefault(item.conversation, deque())
            call.on_end = partial(self._answered, item.conversation)
        call.flight.start(self._world.now)

    def _answered(self, conversation: int) -> None:
        if self.waiting[conversation]:
            self._send(*self.waiting[conversation].popleft())
        else:
            del self.waiting[conversation]
