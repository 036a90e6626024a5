"""Routers and servers in a thread of their own, so that a test can drive a browser beside them."""

import asyncio
import threading
from contextlib import AsyncExitStack, contextmanager

import uvloop

from tests.harness import Lab

# The dashboard refreshes this often, and its windows shrink in proportion.
STEP_SECONDS = 0.15


class BackgroundLab:
    def __init__(self, loop):
        self._loop, self.lab = loop, Lab(AsyncExitStack())

    def start(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine):
        return self.start(coroutine).result(30)

    def call(self, function, *arguments):
        """In the routers' thread, which alone may touch them."""

        async def call():
            return function(*arguments)

        return self.run(call())

    @contextmanager
    def frozen(self):
        """Connections are accepted, but nothing runs."""
        thawed = threading.Event()
        self._loop.call_soon_threadsafe(thawed.wait, 30)
        try:
            yield
        finally:
            thawed.set()

    def close(self):
        self.run(self.lab.stack.aclose())


@contextmanager
def background_lab():
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    lab = BackgroundLab(loop)
    try:
        yield lab
    finally:
        lab.close()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
