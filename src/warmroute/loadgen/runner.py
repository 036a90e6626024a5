"""Runs a plan's stages in worker processes, and gathers what they measure."""

import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import cast

from warmroute.loadgen.plan import Plan, Schedule
from warmroute.loadgen.schema import MAX_REQUESTS, Stage
from warmroute.loadgen.sweep import find_capacity
from warmroute.loadgen.target import BenchError
from warmroute.loadgen.worker import work
from warmroute.report.results import Results, Rows, StageInfo

WARM_UP = -1
# One process keeps well ahead of this many stream events a second, or of a request for each ten.
EVENTS_PER_WORKER, EVENTS_PER_REQUEST = 20_000, 10

# The stage's number, requests ended, of those failed, and the stage's total.
OnProgress = Callable[[int, int, int, int], None]


class _Stopped(Exception):
    pass


class Runner:
    def __init__(self, plan: Plan, on_progress: OnProgress) -> None:
        self.results = Results()
        self._plan, self._load, self._on_progress = plan, plan.config.load, on_progress

    def run(self, stages: list[Stage]) -> Results:
        """Ctrl-C or SIGTERM ends it early, with what was measured."""
        earlier = {s: signal.signal(s, self._interrupt) for s in (signal.SIGINT, signal.SIGTERM)}
        try:
            with suppress(_Stopped):
                self._warm_up(stages[0] if stages else Stage(rate=1))
                if sweep := self._load.sweep:
                    guess = stages[0].rate or 1.0 if stages else 1.0
                    targets = self._plan.config.report.goodput.constraints
                    self.results.capacity = find_capacity(self._rows_of, guess, sweep, targets)
                else:
                    for stage in stages:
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
        if seconds := self._load.warmup:
            # A closed loop has no rate, so it warms up with one request a second from each client.
            count = math.ceil(seconds * (first.concurrency_level or first.rate or 1))
            stage = first.model_copy(update={"num_requests": min(count, MAX_REQUESTS)})
            self._run(self._plan.schedule(WARM_UP, stage))

    def _rows_of(self, stage: Stage) -> Rows:
        self._stage(stage)
        rows = self.results.table()
        in_stage: Rows = rows[rows["stage"] == len(self.results.stages) - 1]
        return in_stage

    def _stage(self, stage: Stage) -> None:
        number = len(self.results.stages)
        resume_at = time.monotonic() + (self._load.interval if number else 0)
        while time.monotonic() < resume_at and not self.results.stopped_by:
            time.sleep(0.02)
        if self.results.stopped_by:
            raise _Stopped
        schedule = self._plan.schedule(number, stage)
        self.results.stages.append(StageInfo(schedule.rate, schedule.concurrency))
        self._run(schedule)

    def _run(self, schedule: Schedule) -> None:
        # Forked, so that workers start at once and share the schedule and any dataset.
        context, count = multiprocessing.get_context("fork"), self._workers(schedule)
        start = time.monotonic() + 0.05 + 0.02 * count
        pipes, processes = [], []
        for number in range(count):
            ours, theirs = context.Pipe()
            arguments = (self._plan, schedule, number, count, start, theirs)
            processes.append(context.Process(target=work, args=arguments, daemon=True))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        try:
            self._gather(schedule, pipes)
        finally:
            for process in processes:
                process.kill()
                process.join()
        if self.results.stopped_by:
            raise _Stopped

    def _gather(self, schedule: Schedule, pipes: list[Connection]) -> None:
        ended = failed = 0
        told = False
        while pipes:
            self._on_progress(schedule.stage, ended, failed, schedule.count)
            if self.results.stopped_by and not told:
                told = True
                for pipe in pipes:
                    with suppress(OSError):
                        pipe.send(None)
            for pipe in cast(list[Connection], wait(pipes, timeout=0.1)):
                try:
                    message = pipe.recv()
                except (EOFError, OSError):
                    raise BenchError("a worker process died") from None
                if isinstance(message, dict):
                    pipes.remove(pipe)
                    if schedule.stage != WARM_UP:
                        self.results.add_gaps(schedule.stage, message)
                    continue
                ended += len(message)
                failed += sum(1 for row in message if row.cause)
                if schedule.stage != WARM_UP:
                    self.results.add(message)

    def _workers(self, schedule: Schedule) -> int:
        most = schedule.concurrency or schedule.count
        if self._load.num_workers is not None:
            return min(max(self._load.num_workers, 1), most)
        answers = [schedule.ask(i)[1].output_tokens for i in range(min(schedule.count, 20))]
        tokens = sum(answers) / len(answers) if self._plan.target.streaming else 0
        # In a closed loop, take each client for a fast stream.
        events = (schedule.rate or 0) * (tokens + EVENTS_PER_REQUEST) + schedule.concurrency * 100
        return min(math.ceil(events / EVENTS_PER_WORKER), len(os.sched_getaffinity(0)), most)
