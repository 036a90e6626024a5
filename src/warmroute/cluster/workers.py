"""The sockets between the workers of one machine: a private one for each pair."""

import asyncio
import pickle
import secrets
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmroute.cluster.messages import Answered, Asked, Message, News

# A worker that lets this much pile up is stuck, and is cut off until it reads again.
MAX_UNSENT_BYTES = 32 << 20
ANSWER_TIMEOUT = 1.0


@dataclass(frozen=True)
class WorkerInfo:
    """What the supervisor gives a worker. Its sockets outlive it, so no connection is refused."""

    number: int
    # The same for all workers of one supervisor.
    group: bytes
    # Where each worker listens for the others, in a folder that only our user can open.
    paths: Sequence[str]
    inbox: socket.socket
    # For clients, if the front end can take a socket.
    clients: socket.socket | None

    @property
    def folder(self) -> Path:
        return Path(self.paths[0]).parent

    @property
    def leads(self) -> bool:
        """The leader alone discovers, checks and scrapes servers, and serves the metrics port."""
        return self.number == 0


class WorkerLinks:
    def __init__(self, worker: WorkerInfo, answer: Callable[[Any], object]) -> None:
        """`answer` replies to another worker's `ask`."""
        self.on_news: list[Callable[[News], None]] = []
        # Called with the number of a worker that has just connected.
        self.on_join: list[Callable[[int], None]] = []
        self._worker, self._answer = worker, answer
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._asked: dict[int, dict[int, asyncio.Future[Any]]] = {}
        self._tasks = [asyncio.create_task(self._dial(lower)) for lower in range(worker.number)]
        self._tasks.append(asyncio.create_task(self._listen()))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        for writer in self._writers.values():
            writer.close()

    def tell(self, message: Message, to: int | None = None) -> None:
        """To one worker, or else to all the others."""
        data = pickle.dumps(message)
        for number, writer in self._writers.items():
            if writer.transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
                writer.transport.abort()
            elif to in (None, number) and not writer.is_closing():
                writer.write(len(data).to_bytes(4) + data)

    async def ask(self, question: object) -> dict[int, Any]:
        """The answers of the other workers that give one in time, by their numbers."""
        loop, key = asyncio.get_running_loop(), secrets.randbits(64)
        answers = self._asked[key] = {number: loop.create_future() for number in self._writers}
        self.tell(Asked(key, question))
        try:
            if answers:
                await asyncio.wait(answers.values(), timeout=ANSWER_TIMEOUT)
        finally:
            del self._asked[key]
        return {number: answer.result() for number, answer in answers.items() if answer.done()}

    def _hear(self, sender: int, message: Message) -> None:
        match message:
            case Asked(key, question):
                self.tell(Answered(key, self._answer(question)), to=sender)
            case Answered(key, answer):
                if waiting := self._asked.get(key, {}).get(sender):
                    waiting.set_result(answer)
            case _:
                for listener in self.on_news:
                    listener(message)

    async def _listen(self) -> None:
        async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
                await self._converse(int.from_bytes(await reader.readexactly(4)), reader, writer)

        # Never closed, which would remove the path that our successor needs.
        self._server = await asyncio.start_unix_server(accept, sock=self._worker.inbox)

    async def _dial(self, number: int) -> None:
        while True:
            with suppress(asyncio.IncompleteReadError, OSError):
                reader, writer = await asyncio.open_unix_connection(self._worker.paths[number])
                writer.write(self._worker.number.to_bytes(4))
                await self._converse(number, reader, writer)
            await asyncio.sleep(0.05)

    async def _converse(
        self, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._writers[number] = writer
        try:
            for listener in self.on_join:
                listener(number)
            while True:
                size = int.from_bytes(await reader.readexactly(4))
                self._hear(number, pickle.loads(await reader.readexactly(size)))
        finally:
            writer.close()
            if self._writers.get(number) is writer:
                del self._writers[number]
