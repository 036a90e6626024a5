"""Runs several workers, and replaces any that dies or freezes."""

import ctypes
import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NoReturn

from warmroute.app.errors import StartError, cannot_listen
from warmroute.app.heartbeat import Worker
from warmroute.config import ConfigError

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A worker that ends with this was given bad input, and so would its successor be.
_BAD_INPUT = 2
# The least time between two starts of one worker.
RESTART_SECONDS = 1.0
# The time between two looks at the workers.
_POLL_SECONDS = 0.1


def supervise(
    count: int, work: Callable[[Worker], None], host: str, ports: Mapping[str, int], bind: bool
) -> None:
    """`ports` are those that workers share, by flag. `bind` gives each a socket on the first."""
    for flag, port in ports.items():
        if not port:
            raise StartError(f"{flag} cannot be 0 with several workers")
        # Or we would share the port with another router without noticing.
        _listen(host, port, flag, shared=False).close()
    flag, port = next(iter(ports.items()))
    group = secrets.token_bytes(8)
    with tempfile.TemporaryDirectory(prefix="warmroute-") as folder:
        paths = [os.path.join(folder, str(number)) for number in range(count)]
        workers = [
            Worker(
                number,
                group,
                paths,
                socket.create_server(path, family=socket.AF_UNIX),
                _listen(host, port, flag, shared=True) if bind else None,
            )
            for number, path in enumerate(paths)
        ]
        sys.exit(_Supervisor(workers, work).run())


def _listen(host: str, port: int, flag: str, shared: bool) -> socket.socket:
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=4096, reuse_port=shared, dualstack_ipv6=both
        )
    except OSError as error:
        raise cannot_listen(host, port, flag, error) from None


class _Supervisor:
    def __init__(self, workers: list[Worker], work: Callable[[Worker], None]) -> None:
        self._workers, self._work = workers, work
        self._running: dict[int, tuple[Worker, float]] = {}
        self._stopping = False

    def run(self) -> int:
        for each in _STOP_SIGNALS:
            signal.signal(each, self._stop)
        signal.signal(signal.SIGHUP, self._pass_on)
        for worker in self._workers:
            self._start(worker)
        worst = 0
        while self._running:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                time.sleep(_POLL_SECONDS)
                self._kill_frozen()
                continue
            if pid not in self._running:  # As process 1 of a container, we inherit orphans.
                continue
            (worker, started_at), code = self._running.pop(pid), os.waitstatus_to_exitcode(status)
            if code == _BAD_INPUT:
                worst = code
                self._stop(signal.SIGINT)
            elif not self._stopping:
                log.warning("worker %d ended with status %d; starting another", worker.number, code)
                time.sleep(max(0.0, started_at + RESTART_SECONDS - time.monotonic()))
                self._start(worker)
        return worst

    def _kill_frozen(self) -> None:
        for pid, (worker, _) in self._running.items():
            if worker.heartbeat.has_stopped(_POLL_SECONDS):
                log.warning("worker %d is frozen; killing it", worker.number)
                os.kill(pid, signal.SIGKILL)
                worker.heartbeat.expect_start()  # One warning is enough, if it is slow to die.

    def _stop(self, number: int, _: object = None) -> None:
        self._stopping = True
        for worker in self._workers:
            if worker.clients:  # So that connections are refused once its worker stops accepting.
                worker.clients.close()
        self._pass_on(number)

    def _pass_on(self, number: int, _: object = None) -> None:
        for pid in self._running:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def _start(self, worker: Worker) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        if not self._stopping:
            worker.heartbeat.expect_start()
            self._running[os.fork() or self._become(worker)] = worker, time.monotonic()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    def _become(self, worker: Worker) -> NoReturn:
        code = 1
        try:
            # Ctrl-C would otherwise come twice, from the terminal and from the supervisor.
            os.setpgid(0, 0)
            with suppress(AttributeError, OSError):
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            for each in _STOP_SIGNALS:
                signal.signal(each, signal.SIG_DFL)
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
            for other in self._workers:
                if other is not worker and other.clients:
                    other.clients.close()
            if not worker.leads:  # The others would only repeat the leader's news.
                for name in ("fleet", "health"):
                    logging.getLogger(f"warmroute.core.{name}").setLevel(logging.ERROR)
            self._work(worker)
            code = 0
        except (StartError, ConfigError) as error:
            print(f"Error: {error}", file=sys.stderr, flush=True)
            code = _BAD_INPUT
        except Exception:
            log.exception("worker %d failed", worker.number)
        finally:
            logging.shutdown()  # Lets the last lines out.
            os._exit(code)
