"""Runs a plan's stages in worker processes, and gathers what they measure."""

import math
import multiprocessing
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import cast

from warmroute.loadgen.agent_worker import AgentWorker
from warmroute.loadgen.chat_worker import ChatWorker
from warmroute.loadgen.plan import Plan, Schedule
from warmroute.loadgen.request_spec import BenchError
from warmroute.loadgen.schema import MAX_REQUESTS, Stage, Sweep
from warmroute.loadgen.sweep import find_capacity, probe, saturation, stages_up_to
from warmroute.loadgen.tally import Count, Tally, notes
from warmroute.loadgen.worker import Worker
from warmroute.report.results import Results, Rows, StageInfo

# Stages that are left out of the report.
WARM_UP, PROBE = -1, -2
# One process keeps well ahead of this many stream events a second, or of a request for each ten.
EVENTS_PER_WORKER, EVENTS_PER_REQUEST = 20_000, 10

# The stage's number, requests ended, of those failed, and the stage's total if it has one.
OnProgress = Callable[[int, int, int, int], None]


class _Stopped(Exception):
    pass


class Runner:
    def __init__(self, plan: Plan, on_progress: OnProgress) -> None:
        self.results = Results()
        self._plan, self._load, self._on_progress = plan, plan.config.load, on_progress
        # Requests a second, from a sweep without targets.
        self.saturation: float | None = None
        self._tallies: dict[int, Tally] = defaultdict(Tally)

    @property
    def too_long(self) -> int:
        """Requests past the listed context, which `results` leaves out."""
        return sum(tally[Count.TOO_LONG] for tally in self._tallies.values())

    def notes(self) -> list[str]:
        found = list(notes(self._tallies))
        if self.saturation:
            found.append(
                f"Under a burst, the server gave {self.saturation:,.1f} answers a second, and the"
                " stages rise to that. To search for its capacity, give latency targets."
            )
        return found

    def run(self, stages: list[Stage]) -> Results:
        """Ctrl-C or SIGTERM ends it early, with what was measured."""
        earlier = {s: signal.signal(s, self._interrupt) for s in (signal.SIGINT, signal.SIGTERM)}
        try:
            with suppress(_Stopped):
                self._warm_up(stages[0] if stages else Stage(rate=1))
                sweep, targets = self._load.sweep, self._plan.config.report.goodput.constraints
                if sweep and targets:
                    guess = stages[0].rate or 1.0 if stages else 1.0
                    self.results.capacity = find_capacity(self._rows_of, guess, sweep, targets)
                else:
                    for stage in self._up_to_saturation(sweep) if sweep else stages:
                        self._stage(stage)
        except BenchError as error:
            self.results.stopped_by = str(error)
        finally:
            for each, handler in earlier.items():
                signal.signal(each, handler)
        return self.results

    def _interrupt(self, *_: object) -> None:
        self.results.stopped_by = "interrupted"

    def _warm_up(self, first: Stage) -> None:
        # Agents warm up within each stage, since it is their own sessions that must be cached.
        if (seconds := self._load.warmup) and not self._plan.agents:
            # A closed loop has no rate, so it warms up with one request a second from each client.
            count = math.ceil(seconds * (first.concurrency_level or first.rate or 1))
            stage = first.model_copy(update={"num_requests": min(count, MAX_REQUESTS)})
            self._run(self._plan.schedule(WARM_UP, stage), Results())

    def _up_to_saturation(self, sweep: Sweep) -> list[Stage]:
        burst = Results()
        self._run(self._plan.schedule(PROBE, probe(sweep), closed=True), burst, sweep.timeout)
        self.saturation = saturation(burst.table(), sweep)
        if not self.saturation:
            causes = ", ".join(filter(None, burst.causes))
            hint = f"Failures: {causes}." if causes else "Raise load.sweep.timeout."
            raise BenchError(f"the sweep's probe got under two answers. {hint}")
        self._pause()
        return stages_up_to(self.saturation, sweep)

    def _rows_of(self, stage: Stage) -> Rows:
        self._stage(stage)
        rows = self.results.table()
        in_stage: Rows = rows[rows["stage"] == len(self.results.stages) - 1]
        if not len(in_stage):
            raise BenchError("every request of a stage was longer than the listed context")
        return in_stage

    def _pause(self) -> None:
        resume_at = time.monotonic() + self._load.interval
        while time.monotonic() < resume_at and not self.results.stopped_by:
            time.sleep(0.02)

    def _stage(self, stage: Stage) -> None:
        if number := len(self.results.stages):
            self._pause()
        if self.results.stopped_by:
            raise _Stopped
        schedule = self._plan.schedule(number, stage)
        self.results.stages.append(StageInfo(schedule.rate, schedule.busy_clients))
        self._run(schedule, self.results)

    def _run(self, schedule: Schedule, into: Results, seconds: float = math.inf) -> None:
        # Forked, so that workers start at once and share the schedule and any dataset.
        context, count = multiprocessing.get_context("fork"), self._workers(schedule)
        start = time.monotonic() + 0.05 + 0.02 * count
        kind = AgentWorker if schedule.crowd else ChatWorker if schedule.users else Worker
        if crowd := schedule.crowd:
            warm_at, ends_at = crowd.window(start)
            into.windows[schedule.stage] = max(warm_at, start + crowd.ramp_seconds), ends_at
        pipes, processes = [], []
        for number in range(count):
            ours, theirs = context.Pipe()
            worker = kind(self._plan, schedule, start, theirs)
            processes.append(context.Process(target=worker.work, args=(number, count), daemon=True))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        try:
            self._gather(schedule, pipes, into, start + seconds)
        finally:
            for process in processes:
                process.kill()
                process.join()
        if window := into.windows.get(schedule.stage):  # It may have been cut short.
            into.windows[schedule.stage] = window[0], min(window[1], time.monotonic())
        if self.results.stopped_by:
            raise _Stopped

    def _gather(
        self, schedule: Schedule, pipes: list[Connection], into: Results, until: float
    ) -> None:
        ended = failed = 0
        told = False
        while pipes:
            self._on_progress(schedule.stage, ended, failed, schedule.count)
            if (self.results.stopped_by or time.monotonic() > until) and not told:
                told = True
                for pipe in pipes:
                    with suppress(OSError):
                        pipe.send(None)
            for pipe in cast(list[Connection], wait(pipes, timeout=0.1)):
                try:
                    message = pipe.recv()
                except (EOFError, OSError):
                    raise BenchError("a worker process died") from None
                if isinstance(message, Tally):
                    if into is self.results:
                        self._tallies[schedule.stage].update(message)
                elif isinstance(message, dict):
                    pipes.remove(pipe)
                    into.add_gaps(schedule.stage, message)
                else:
                    ended += len(message)
                    failed += sum(1 for row in message if row.cause)
                    into.add(message)

    def _workers(self, schedule: Schedule) -> int:
        most = schedule.concurrency or schedule.count
        if users := schedule.users:
            most = min(most, len(users.firsts))
        if self._load.num_workers is not None:
            return min(max(self._load.num_workers, 1), most)
        if users:
            answers = [users.open(i).ask().output_tokens for i in users.firsts[:20].tolist()]
        else:
            answers = [schedule.ask(i)[1].output_tokens for i in range(min(schedule.count, 20))]
        tokens = sum(answers) / len(answers) if answers and self._plan.target.streaming else 0
        # In a closed loop, take each client for a fast stream.
        events = (schedule.rate or 0) * (tokens + EVENTS_PER_REQUEST) + schedule.concurrency * 100
        return min(math.ceil(events / EVENTS_PER_WORKER), len(os.sched_getaffinity(0)), most)
