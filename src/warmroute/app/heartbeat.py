"""How the supervisor tells a frozen worker from a working one."""

import asyncio
import mmap
from dataclasses import dataclass, field

from warmroute.cluster.workers import WorkerInfo

BEAT_SECONDS = 0.25
# A guess: far above any pause of a working loop, since killing a worker cuts its streams.
FROZEN_SECONDS = 10.0
# A worker that starts may have a tokenizer to load.
START_SECONDS = 60.0


class Heartbeat:
    """One byte of shared memory. The worker's event loop sets it, and the supervisor clears it."""

    def __init__(self) -> None:
        self._shared = mmap.mmap(-1, 1)
        self._seconds_left = START_SECONDS

    def beat(self) -> None:
        """Goes on for as long as the running loop turns."""
        self._shared[0] = 1
        asyncio.get_running_loop().call_later(BEAT_SECONDS, self.beat)

    def expect_start(self) -> None:
        self._shared[0], self._seconds_left = 0, START_SECONDS

    def has_stopped(self, waited_seconds: float) -> bool:
        """It adds up waits and reads no clock, so that pausing the whole machine blames nobody."""
        if self._shared[0]:
            self._shared[0], self._seconds_left = 0, FROZEN_SECONDS
        else:
            self._seconds_left -= waited_seconds
        return self._seconds_left <= 0


@dataclass(frozen=True)
class Worker(WorkerInfo):
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
