"""One process's part of a stage of real conversations. A user's turns stay in one process."""

import asyncio
import heapq
import math
from collections.abc import Iterator
from time import monotonic

from warmroute.loadgen.conversations import User
from warmroute.loadgen.plan import Users
from warmroute.loadgen.tally import Count
from warmroute.loadgen.worker import Worker


class ChatWorker(Worker):
    async def _send_all(self, number: int, workers: int) -> None:
        users = self._schedule.users
        assert users
        firsts: list[int] = users.firsts[number::workers].tolist()
        await _sleep_until(self._start)
        async with asyncio.TaskGroup() as tasks:
            if (times := self._schedule.times) is None:
                waiting: list[tuple[int, User | None]] = [(index, None) for index in firsts]
                for _ in range(number, self._schedule.concurrency, workers):
                    tasks.create_task(self._serve_in_order(users, waiting))
            else:
                for first in firsts:
                    await _sleep_until(self._start + times[first])
                    plans = (self._start + float(times[i]) for i in users.requests_from(first))
                    tasks.create_task(self._keep_schedule(users.open(first), plans))

    async def _keep_schedule(self, user: User, plans: Iterator[float]) -> None:
        """An open loop: each turn leaves at its time, or as soon after that as the user can."""
        free_at = 0.0
        for planned in plans:
            self._tally[Count.HELD] += free_at > planned and user.has_set_time
            await _sleep_until(due := max(planned, free_at))
            free_at = await self._take_turn(user, due)

    async def _serve_in_order(self, users: Users, waiting: list[tuple[int, User | None]]) -> None:
        """A closed loop's client. As in inference-perf, it is busy while its user thinks."""
        while waiting:
            index, user = heapq.heappop(waiting)
            user = user or users.open(index)
            free_at = await self._take_turn(user, math.inf)
            if following := int(users.following[index]):
                await _sleep_until(free_at)
                heapq.heappush(waiting, (following, user))

    async def _take_turn(self, user: User, planned: float) -> float:
        """Gives the time at which the user is ready for the next."""
        call = await self._exchange(user.adapter, user.ask(), planned, user.token)
        self._tally[Count.TRIMMED] += user.was_trimmed
        if call.row.cause:
            self._tally[Count.FAILED_TURN] += 1
        else:
            user.hear(call.answer(), int(call.row.output_tokens))
            user.token = self._plan.target.session_token(call.reply_headers) or user.token
        return call.row.end + user.think_seconds()


async def _sleep_until(moment: float) -> None:
    # The loop's timers are in whole milliseconds.
    while (early := moment - monotonic()) > 0.0005:
        await asyncio.sleep(early)
