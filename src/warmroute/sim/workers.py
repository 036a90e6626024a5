"""Processes that run simulations for a command."""

import gc
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

from warmroute.child_process import follow_parent
from warmroute.sim.experiment import Experiment

Prepare = Callable[[Experiment], None]


@contextmanager
def worker_pool(
    prepare: Prepare, base: Experiment, jobs: int | None
) -> Iterator[ProcessPoolExecutor]:
    """Each worker first calls `prepare` with `base`."""
    pool = ProcessPoolExecutor(jobs, initializer=_start, initargs=(prepare, base))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _start(prepare: Prepare, base: Experiment) -> None:
    follow_parent()
    gc.set_threshold(50_000, 20, 100)
    prepare(base)
