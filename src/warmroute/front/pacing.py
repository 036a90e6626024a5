"""Lets only so much of some work go on at once. Teams take turns, and each goes in order."""

import asyncio

from warmroute.core.api.shares import Shares


class Pacer:
    def __init__(self, capacity: int) -> None:
        self._shares = Shares(capacity)
        # The team that was served longest ago comes first.
        self._waiting: dict[str, dict[Ticket, None]] = {}

    def join(self, team: str, size: int = 1) -> "Ticket":
        """Work that is larger than the capacity runs when nothing else does."""
        ticket = Ticket(team, min(size, self._shares.capacity))
        self._waiting.setdefault(team, {})[ticket] = None
        self._admit()
        return ticket

    def leave(self, ticket: "Ticket") -> None:
        """Once, whether or not it has been admitted."""
        if ticket.admitted.is_set():
            self._shares.add(ticket.team, -ticket.size)
        else:
            self._stop_waiting(ticket)
        self._admit()

    def _admit(self) -> None:
        while True:
            firsts = (next(iter(tickets)) for tickets in self._waiting.values())
            ticket = next((t for t in firsts if self._shares.has_room(t.team, t.size)), None)
            if ticket is None:
                return
            self._stop_waiting(ticket)
            self._shares.add(ticket.team, ticket.size)
            ticket.admitted.set()

    def _stop_waiting(self, ticket: "Ticket") -> None:
        tickets = self._waiting.pop(ticket.team)
        del tickets[ticket]
        if tickets:
            self._waiting[ticket.team] = tickets


class Ticket:
    def __init__(self, team: str, size: int) -> None:
        self.team, self.size = team, size
        self.admitted = asyncio.Event()
