"""One process's part of one stage."""

import asyncio
import gc
import math
import signal
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing.connection import Connection as Pipe
from time import monotonic

import uvloop

from warmroute.child_process import follow_parent
from warmroute.loadgen.call import TOO_LONG, Call
from warmroute.loadgen.plan import Plan, Schedule
from warmroute.loadgen.request_spec import RequestSpec
from warmroute.loadgen.tally import Count, Tally
from warmroute.net.client import IDLE_SECONDS, Failure
from warmroute.report.results import Gaps, Row

REPORT_SECONDS = 0.2
# Requests sent in a row before replies get a turn, when the client has fallen behind.
SENDS_IN_A_ROW = 16


class Worker:
    def __init__(self, plan: Plan, schedule: Schedule, start: float, pipe: Pipe) -> None:
        self._plan, self._schedule, self._start, self._pipe = plan, schedule, start, pipe
        self._measured_from = -math.inf
        self._open: dict[Call, None] = {}  # oldest first
        self._rows: list[Row] = []
        self._new_gaps: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._gaps: dict[tuple[str, str], Gaps] = defaultdict(Gaps)
        self._indexes: Iterator[int] = iter(())
        self._tally = Tally()
        self._awaited: dict[Call, asyncio.Future[None]] = {}

    def work(self, number: int, workers: int) -> None:
        """Sends lists of rows, then a tally and the gaps between tokens. Any message stops it."""
        follow_parent()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        gc.freeze()
        gc.set_threshold(20_000, 20, 100)
        uvloop.run(self._run(number, workers))

    async def _run(self, number: int, workers: int) -> None:
        self._origin = self._plan.target.connect()
        self._idle = asyncio.Event()
        sending = asyncio.create_task(self._send_all(number, workers))
        while not self._pipe.poll() and not sending.done():
            await asyncio.wait([sending], timeout=REPORT_SECONDS)
            self._tidy()
        if sending.done():
            sending.result()
        self._pipe.send(self._tally)
        self._pipe.send(dict(self._gaps))

    async def _send_all(self, number: int, workers: int) -> None:
        count, clients = self._schedule.count, self._schedule.concurrency
        await asyncio.sleep(max(0.0, self._start - monotonic()))
        if (times := self._schedule.times) is None:
            # Requests are dealt to clients, or a process with more clients would run out early.
            self._indexes = (i for i in range(count) if i % clients % workers == number)
            for _ in range(number, clients, workers):
                self._send_next()
        else:
            in_a_row = 0
            for index in range(number, count, workers):
                planned = self._start + float(times[index])
                in_a_row += 1
                while (early := planned - monotonic()) > 0.0005 or in_a_row > SENDS_IN_A_ROW:
                    in_a_row = 0
                    await asyncio.sleep(max(0.0, early))
                self._send(*self._schedule.ask(index), planned)
        while self._open:
            self._idle.clear()
            await self._idle.wait()

    def _send_next(self) -> None:
        if (index := next(self._indexes, None)) is not None:
            self._send(*self._schedule.ask(index), math.inf)

    def _send(
        self,
        adapter: str,
        ask: RequestSpec,
        planned: float,
        token: str = "",
        keeps_answer: bool = False,
    ) -> Call:
        plan, origin = self._plan, self._origin
        lines, body = plan.target.request(adapter, ask, token)
        now = monotonic()
        row = Row(self._schedule.stage, adapter, min(planned, now), now, len(body))
        forced, context = plan.target.forces_length, plan.contexts[adapter]
        call = plan.target.call_type(
            row, ask, forced, plan.counter, self._ended, context, keeps_answer
        )
        self._open[call] = None
        call.connection = origin.send(b"POST", plan.target.path, lines, body, call)
        origin.outbox.flush()
        return call

    async def _exchange(
        self, adapter: str, ask: RequestSpec, planned: float, token: str = ""
    ) -> Call:
        """Sends it, and waits until it has ended."""
        call = self._send(adapter, ask, planned, token, keeps_answer=True)
        self._awaited[call] = ended = asyncio.get_running_loop().create_future()
        await ended
        return call

    def _ended(self, call: Call) -> None:
        del self._open[call], call.connection
        if call.row.end >= self._measured_from:
            self._record(call)
        if (ended := self._awaited.pop(call, None)) is None:
            self._go_on(call)
        elif not ended.done():
            ended.set_result(None)

    def _record(self, call: Call) -> None:
        row = call.row
        if row.cause == TOO_LONG:
            self._tally[Count.TOO_LONG] += 1
        else:
            self._rows.append(row)
        if call.times and not row.cause:
            self._new_gaps[row.adapter, row.backend] += call.gaps()

    def _go_on(self, call: Call) -> None:
        if self._schedule.times is None:
            self._open[call] = None  # Stands in until the next is sent, so that we are not idle.
            asyncio.get_running_loop().call_soon(self._replace, call)
        elif not self._open:
            self._idle.set()

    def _replace(self, call: Call) -> None:
        """A turn later, when the finished request's connection is back in the pool."""
        del self._open[call]
        self._send_next()
        if not self._open:
            self._idle.set()

    def _tidy(self) -> None:
        now = monotonic()
        cutoff = now - self._plan.config.load.request_timeout
        for call in list(self._open):
            if call.row.start > cutoff:
                break
            if math.isnan(call.row.end):
                call.connection.abandon()
                call.on_failure(Failure.SILENT)
        self._origin.close_idle(now - IDLE_SECONDS)
        for key, gaps in self._new_gaps.items():
            self._gaps[key].add(gaps)
        self._new_gaps.clear()
        if self._rows:
            self._pipe.send(self._rows)
            self._rows = []
