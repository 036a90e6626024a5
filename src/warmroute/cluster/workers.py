"""The workers of one machine. Each pair has a private socket, for ledger events.

The first worker also leads: it alone discovers, checks and scrapes the servers, tells the others
what it finds, and gathers their metrics.
"""

from __future__ import annotations

import asyncio
import pickle
import secrets
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from warmroute.core import Endpoint, Metrics
from warmroute.core.objectives import Objectives

if TYPE_CHECKING:
    from warmroute.app.runtime import Runtime

# A worker that lets this much pile up is stuck, and is cut off until it reads again.
MAX_UNSENT_BYTES = 32 << 20
ANSWER_TIMEOUT = 1.0


@dataclass(frozen=True)
class Seat:
    """What the supervisor gives a worker. Its sockets outlive it, so no connection is refused."""

    number: int
    # The same for all workers of one supervisor.
    crew: bytes
    # Where each worker listens for the others, in a folder that only our user can open.
    paths: Sequence[str]
    inbox: socket.socket
    # For clients, if the front end can take a socket.
    clients: socket.socket | None


class Crew:
    def __init__(self, runtime: Runtime, seat: Seat) -> None:
        self.leads = seat.number == 0
        self._runtime, self._fleet, self._seat = runtime, runtime.fleet, seat
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._asked: dict[int, dict[int, asyncio.Future[Any]]] = {}
        self._tasks = [asyncio.create_task(self._dial(lower)) for lower in range(seat.number)]
        self._tasks.append(asyncio.create_task(self._listen()))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        for writer in self._writers.values():
            writer.close()

    def send_events(self, message: bytes) -> None:
        self._tell("events", message)

    async def ask(self, question: str, detail: str) -> dict[int, Any]:
        """The answers of the other workers that give one in time."""
        loop, key = asyncio.get_running_loop(), secrets.randbits(64)
        answers = self._asked[key] = {number: loop.create_future() for number in self._writers}
        self._tell("question", key, question, detail)
        try:
            if answers:
                await asyncio.wait(answers.values(), timeout=ANSWER_TIMEOUT)
        finally:
            del self._asked[key]
        return {number: answer.result() for number, answer in answers.items() if answer.done()}

    # The leader's findings, which take effect here and in every other worker

    def tell_endpoints(self, to: int | None = None) -> None:
        self._tell("endpoints", [e.anew() for e in self._fleet.endpoints.values()], to=to)

    def tell_objectives(self, to: int | None = None) -> None:
        self._tell("objectives", self._runtime.dispatcher.objectives, to=to)

    def passed_check(self, endpoint: Endpoint, now: float) -> None:
        self._everywhere("passed_check", endpoint, now)

    def eject(self, endpoint: Endpoint, trouble: str, cache_lost: bool = False) -> None:
        self._everywhere("eject", endpoint, trouble, cache_lost)

    def set_models(self, endpoint: Endpoint, models: Mapping[str, Mapping[str, Any]]) -> None:
        self._everywhere("set_models", endpoint, models)

    def observe(self, endpoint: Endpoint, metrics: Metrics, now: float, due_at: float) -> None:
        self._everywhere("observe", endpoint, metrics, now, due_at)

    def _everywhere(self, method: str, endpoint: Endpoint, *args: object) -> None:
        getattr(self._fleet, method)(endpoint, *args)
        self._tell("found", method, endpoint.id, *args)

    def _brief(self, number: int) -> None:
        """Bring a worker that has just started up to date."""
        self.tell_objectives(number)
        if self._runtime.synced.is_set():
            self.tell_endpoints(number)
        for e in self._fleet.endpoints.values():
            if e.models is not None:
                self._tell("found", "set_models", e.id, e.models, to=number)
            if e.scraped_at is not None:
                scrape = replace(e.metrics), e.scraped_at, e.scrape_due_at
                self._tell("found", "observe", e.id, *scrape, to=number)
            if e.healthy:
                self._tell("found", "passed_check", e.id, e.ready_at, to=number)

    # The sockets

    def _tell(self, *message: object, to: int | None = None) -> None:
        data = pickle.dumps(message)
        for number, writer in self._writers.items():
            if writer.transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
                writer.transport.abort()
            elif to in (None, number) and not writer.is_closing():
                writer.write(len(data).to_bytes(4) + data)

    def _hear(self, sender: int, kind: str, *content: Any) -> None:
        runtime = self._runtime
        if kind == "events" and runtime.peers:
            runtime.peers.receive(content[0])
        elif kind == "found" and (endpoint := self._fleet.endpoints.get(content[1])):
            getattr(self._fleet, content[0])(endpoint, *content[2:])
        elif kind == "endpoints":
            runtime.set_endpoints(content[0])
        elif kind == "objectives":
            objectives: Objectives = content[0]
            runtime.dispatcher.objectives = objectives
        elif kind == "question":
            self._tell("answer", content[0], runtime.answer(*content[1:]), to=sender)
        elif kind == "answer" and (answer := self._asked.get(content[0], {}).get(sender)):
            answer.set_result(content[1])

    async def _listen(self) -> None:
        async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
                await self._converse(int.from_bytes(await reader.readexactly(4)), reader, writer)

        # Never closed, which would remove the path that our successor needs.
        self._server = await asyncio.start_unix_server(accept, sock=self._seat.inbox)

    async def _dial(self, number: int) -> None:
        while True:
            with suppress(asyncio.IncompleteReadError, OSError):
                reader, writer = await asyncio.open_unix_connection(self._seat.paths[number])
                writer.write(self._seat.number.to_bytes(4))
                await self._converse(number, reader, writer)
            await asyncio.sleep(0.05)

    async def _converse(
        self, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._writers[number] = writer
        try:
            if self.leads:
                self._brief(number)
            while True:
                size = int.from_bytes(await reader.readexactly(4))
                self._hear(number, *pickle.loads(await reader.readexactly(size)))
        finally:
            writer.close()
            if self._writers.get(number) is writer:
                del self._writers[number]
