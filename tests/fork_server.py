"""Starts `warmroute` as a fork of a process that has already imported it.

Imports take most of a short command's CPU. A fork is still a real process, with its own session,
environment, signals and exit status. But all forks have one hash seed and the same modules loaded,
so tests of replicas, or of what a command imports, need a new interpreter.
"""

import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module

PRELOADED = ("serve", "sidecar", "fleet", "demo", "bench", "compare", "plan")
MAX_MESSAGE_BYTES = 1 << 18


@contextmanager
def running():
    """Gives a function that starts a `Fork`."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [sys.executable, "-P", __file__]
    # It ends when our socket closes.
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.DEVNULL), ours:
        theirs.close()
        yield partial(Fork, ours)


class Fork:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, server, args, stdout, stderr, env, cwd):
        self.args, self.returncode = args, None
        # It carries two messages: the process id, and later the exit status.
        self._news, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        message = json.dumps([args, dict(env), os.path.abspath(cwd or ".")]).encode()
        with theirs:
            socket.send_fds(server, [message], [each.fileno() for each in (theirs, stdout, stderr)])
        self.pid = int(self._news.recv(32))

    def poll(self, timeout=0):
        if self.returncode is None:
            self._news.settimeout(timeout)
            with suppress(BlockingIOError, TimeoutError):
                self.returncode = int(self._news.recv(32))
                self._news.close()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _next_command(requests):
    """Returns only in a new process, with the message and files of the request for it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that the waiters leave no zombies.
    while True:
        message, files, _, _ = socket.recv_fds(requests, MAX_MESSAGE_BYTES, 3)
        if not message:
            sys.exit()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if pid := os.fork():
                _wait_and_report(pid, files[0])
            return message, files
        for each in files:
            os.close(each)


def _wait_and_report(pid, news):
    try:
        os.write(news, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def main():
    for name in PRELOADED:
        import_module(f"warmroute.cli.commands.{name}")
    gc.freeze()
    with socket.socket(fileno=os.dup(0)) as requests:
        message, (news, stdout, stderr) = _next_command(requests)
    args, env, cwd = json.loads(message)
    os.setsid()
    os.write(news, b"%d" % os.getpid())
    os.close(news)
    for number, each in enumerate((os.open(os.devnull, os.O_RDONLY), stdout, stderr)):
        os.dup2(each, number)
        os.close(each)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    # As `python -m` leaves them.
    sys.argv, sys.path = args[2:], [cwd, *sys.path]
    runpy.run_module(args[2], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
