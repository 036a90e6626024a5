"""Runs an engine on the real clock and hands out its tokens as they fall due."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

from warmroute.sim.engine import Engine, Job
from warmroute.sim.stream import tokens_sent


class Listener:
    """Owns a job. `on_tokens` gets the numbers of the tokens in each new event."""

    def __init__(self, on_tokens: Callable[[list[range]], None] | None) -> None:
        self.on_tokens = on_tokens
        self.delivered = self.events = 0
        # As its request asked.
        self.stream_interval = 1
        self.finished = asyncio.Event()


class Runner:
    def __init__(self, engine: Engine[Listener]) -> None:
        self.engine = engine
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    async def run(self, job: Job[Listener]) -> None:
        """Until the last token. Cancelling it frees the engine."""
        self.engine.submit(job, self._catch_up())
        self._schedule()
        try:
            await job.owner.finished.wait()
        except asyncio.CancelledError:
            job.owner.on_tokens = None
            self.engine.abort(job, self._catch_up())
            self._schedule()
            raise

    def _catch_up(self) -> float:
        """The engine keeps its own timeline, so a late timer delays tokens but slows nothing."""
        engine, now = self.engine, monotonic()
        while engine.ends_at <= now:
            for job in engine.complete()[1]:
                self._deliver(job)
                job.owner.finished.set()
        return now

    def _tick(self) -> None:
        self._timer_at = math.inf
        self.engine.sync(self._catch_up())
        for job in self.engine.running:
            self._deliver(job)
        self._schedule()

    def _deliver(self, job: Job[Listener]) -> None:
        listener = job.owner
        if not listener.on_tokens:
            return
        per_event = self.engine.spec.tokens_per_event_at(listener.stream_interval)
        sent, events = tokens_sent(job, per_event), []
        while listener.delivered < sent:
            end = min(1 + int(listener.events * per_event), sent)
            events.append(range(listener.delivered, end))
            listener.delivered, listener.events = end, listener.events + 1
        if events:
            listener.on_tokens(events)

    def _schedule(self) -> None:
        now = monotonic()
        due = self.engine.next_step_at(now)
        if due < self._timer_at:
            if self._timer:
                self._timer.cancel()
            # The loop's timers are in whole milliseconds, and an early one would spin.
            self._timer = asyncio.get_running_loop().call_later(due - now + 0.001, self._tick)
            self._timer_at = due
