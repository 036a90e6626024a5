"""What each worker process of a command does first."""

from multiprocessing import parent_process
from signal import SIG_IGN, SIGINT, SIGKILL, raise_signal, signal
from threading import Thread


def follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end with it: if it is killed, it cannot stop its workers."""
    signal(SIGINT, SIG_IGN)
    Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := parent_process():
        parent.join()
        raise_signal(SIGKILL)
