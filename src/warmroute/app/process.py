"""Settings of a whole process that serves requests: its log, limits, signals and memory."""

import asyncio
import ctypes
import gc
import logging
import resource
import signal
import sys
from contextlib import suppress

from warmroute.observe.logs import LogHandler

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def prepare_to_serve(level: int = logging.INFO) -> None:
    layout = "%(asctime)s %(levelname)s %(message)s"
    logging.basicConfig(level=level, format=layout, handlers=[LogHandler()])
    # Python writes these two kinds straight to standard error, and would wait for a full pipe.
    logging.captureWarnings(True)
    sys.unraisablehook = _log_unraisable
    for chatty in ("httpx", "httpx2"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    # Each stream takes two descriptors, and the usual soft limit is 1,024.
    with suppress(ValueError, OSError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _log_unraisable(event: "sys.UnraisableHookArgs") -> None:
    logging.error("%s", event.err_msg or "an exception was ignored", exc_info=event.exc_value)


def stop_signals() -> asyncio.Queue[signal.Signals]:
    received: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for each in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(each, received.put_nowait, each)
    return received


def tune_memory() -> None:
    """Call it once the process has started up."""
    # Requests leave no reference cycles, so frequent collections would find nothing.
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
    # glibc gives large buffers back at once, and the next long prompt faults them in again.
    with suppress(AttributeError, OSError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
