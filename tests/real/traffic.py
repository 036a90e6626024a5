"""Steady streamed requests in the background, for tests that break things meanwhile."""

import json
import threading
import urllib.request
from collections import Counter
from contextlib import contextmanager
from itertools import count


@contextmanager
def steady(url, clients=6, tokens=10):
    """Gives (model server, error) for each request so far. The error is None for a whole reply."""
    results, stop, numbers = [], threading.Event(), count()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def client():
        while not stop.is_set() and len(results) < 100_000:
            body = {
                "model": "base",
                "prompt": f"{next(numbers)} ",
                "max_tokens": tokens,
                "stream": True,
            }
            data, server = json.dumps(body).encode(), None
            try:
                with opener.open(url + "/v1/completions", data, timeout=20) as reply:
                    server = reply.headers["x-warmroute-endpoint"]
                    results.append((server, None if b"[DONE]" in reply.read() else "cut short"))
            except Exception as error:
                results.append((server, repr(error)))
                stop.wait(0.1)

    threads = [threading.Thread(target=client) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield results
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def failures(results):
    return Counter(error for _, error in results if error)


def next_servers(program, results, many=60):
    """Who answers the next requests, after those under way."""
    start = len(results) + 12
    program.wait_until(lambda: len(results) >= start + many)
    return {server for server, _ in results[start:]}
