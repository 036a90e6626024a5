"""Runs warmroute with one of its speed tricks switched off, to show what the trick saves.

Usage: python -m benchmarks.without TRICK serve ...
"""

import runpy
import sys

from warmroute.front.budget import HeldBody
from warmroute.front.response import Response
from warmroute.net import loop_batch
from warmroute.proxy import server
from warmroute.proxy.plain_relay import PlainRelay
from warmroute.wire.repeats import Repeats


def stages():
    """Each step of a request runs at once. Writes still leave together."""
    add = loop_batch.Stage.add

    def at_once(stage, work, on_error=None):
        if stage is stage._turn.writing:
            add(stage, work, on_error)
        else:
            work()

    loop_batch.Stage.add = at_once


def shortcut():
    Response.took_plain = lambda *_: False


def backlog():
    """The response hears of each plain event at once."""
    PlainRelay.__init__ = Response.defer = lambda *_: None


def repeats():
    """Every turn of a conversation is decoded whole."""
    Repeats.read = lambda *_: None


def copies():
    """A long body is read in pieces, and is copied to take its team's salt."""
    server.READ_BYTES = 256_000  # As the event loop reads by itself.
    HeldBody.pieces = lambda held: (held.data,)


TRICKS = {trick.__name__: trick for trick in (stages, shortcut, backlog, repeats, copies)}


def launcher(trick):
    return [sys.executable, "-m", "benchmarks.without", trick]


if __name__ == "__main__":
    TRICKS[sys.argv.pop(1)]()
    runpy.run_module("warmroute", run_name="__main__")
