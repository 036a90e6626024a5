"""Does the work of one turn of the event loop stage by stage, rather than request by request.

A request runs through more code than the CPU's caches and branch predictor hold. One stage fits,
so its second and later runs in a row are much faster than its first. Nothing waits for a batch to
fill: a request that is alone in its turn goes through every stage at once.

This saves a fifth of a request's CPU under load (docs/benchmarks.md, "Speed tricks").
"""

import asyncio
import logging
from collections.abc import Callable

log = logging.getLogger(__name__)

Work = Callable[[], None]


class Stage:
    def __init__(self, turn: "LoopBatch") -> None:
        self._turn = turn
        self.waiting: list[tuple[Work, Work | None]] = []

    def add(self, work: Work, on_error: Work | None = None) -> None:
        """Anything may happen before `work` runs, such as its client leaving."""
        self.waiting.append((work, on_error))
        if not self._turn.is_due:
            self._turn.schedule()

    def run(self) -> None:
        waiting, self.waiting = self.waiting, []
        for work, on_error in waiting:
            try:
                work()
            except Exception:
                log.exception("a request met an internal error")
                if on_error:
                    asyncio.get_running_loop().call_soon(on_error)


class LoopBatch:
    def __init__(self) -> None:
        # In this order: what has ended gives back its load and its team's room before anything
        # new is placed, and is in the log before its client hears of it.
        self._stages = [Stage(self) for _ in range(5)]
        self.finishing, self.accounting, self.reading = self._stages[:3]
        self.placing, self.writing = self._stages[3:]
        self.is_due = False
        self._call_soon = asyncio.get_running_loop().call_soon

    def schedule(self) -> None:
        self.is_due = True
        self._call_soon(self._run)

    def _run(self) -> None:
        for stage in self._stages:
            if stage.waiting:
                stage.run()
        self.is_due = False
        for stage in self._stages:
            if stage.waiting:  # A later stage has given it work.
                self.schedule()
                break
