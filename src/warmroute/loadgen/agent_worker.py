"""One process's part of a closed loop of agents. A slow answer delays the turn that follows it."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from time import monotonic

from warmroute.loadgen.call import TOO_LONG
from warmroute.loadgen.tally import Count
from warmroute.loadgen.transcript import Transcript
from warmroute.loadgen.worker import Worker
from warmroute.workload.agents import FIRST_RETRY_SECONDS, RETRIES, Session
from warmroute.workload.item import Item
from warmroute.workload.words import Writer


class AgentWorker(Worker):
    """When the stage's time is up, no turn is sent, and those that are open get their answers."""

    async def _send_all(self, number: int, workers: int) -> None:
        crowd, agents = self._schedule.crowd, self._schedule.concurrency
        assert crowd
        self._crowd, self._writer = crowd, Writer(self._plan.seed, self._plan.counter.words())
        self._measured_from, self._ends_at = crowd.window(self._start)
        ramp = crowd.ramp_seconds
        replays = islice(crowd.replays, number, None, workers)
        self._is_over = asyncio.Event()
        asyncio.get_running_loop().call_later(self._ends_at - monotonic(), self._is_over.set)
        async with asyncio.TaskGroup() as tasks:
            for agent in range(number, agents, workers):
                tasks.create_task(self._work(replays, self._start + ramp * agent / agents))

    async def _work(self, replays: Iterator[Session], starts_at: float) -> None:
        await self._wait_until(starts_at)
        while not self._is_over.is_set():
            await self._replay(next(replays), Transcript(self._writer))

    async def _replay(self, session: Session, transcript: Transcript) -> None:
        for pause, item, sub_agents in session.turns:
            await asyncio.gather(*(self._replay(each, transcript) for each in sub_agents))
            if not await self._take_turn(session, item, transcript, monotonic() + pause):
                return

    async def _take_turn(
        self, session: Session, item: Item, transcript: Transcript, due_at: float
    ) -> bool:
        """Whether the session goes on."""
        for retries in range(RETRIES + 1):
            await self._wait_until(due_at)
            if self._is_over.is_set():
                return False
            model, ask = item.adapter or self._crowd.base_model, transcript.ask(item, session.name)
            call = await self._exchange(model, ask, due_at)
            if not call.row.cause:
                transcript.hear(item, call.answer())
                return True
            if call.row.cause == TOO_LONG:
                return False
            due_at = call.row.end + FIRST_RETRY_SECONDS * 2**retries
        self._tally[Count.ABANDONED_SESSION] += 1
        return False

    async def _wait_until(self, moment: float) -> None:
        """Or until the stage is over."""
        with suppress(TimeoutError):
            async with asyncio.timeout(moment - monotonic()):
                await self._is_over.wait()
