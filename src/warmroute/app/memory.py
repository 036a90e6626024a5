"""Memory settings for a process that serves requests. Call once it has started up."""

import ctypes
import gc
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune() -> None:
    # Requests leave no reference cycles, so frequent collections would find nothing.
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
    # glibc gives large buffers back at once, and the next long prompt faults them in again.
    with suppress(AttributeError, OSError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
