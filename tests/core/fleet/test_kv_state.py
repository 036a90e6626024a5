from math import inf

import pytest

from warmroute.core import Metrics
from warmroute.testing import Router, endpoint, request


def scrape(router, server, usage):
    metrics = Metrics(0, 0, usage, cache_tokens=10_000)
    router.dispatcher.fleet.observe(server, metrics, router.now)


def test_a_prompt_is_reserved_until_a_scrape_counts_it():
    router = Router([{"type": "risk-picker"}], [server := endpoint("a")])
    scrape(router, server, 0.25)
    kv = server.kv
    assert (kv.capacity_tokens, kv.used_tokens) == (10_000, 2500)
    assert kv.free_tokens == pytest.approx(7000)
    router.send(request("word" * 1000))
    assert kv.reserved_tokens >= 1000
    assert kv.free_tokens == pytest.approx(7000 - kv.reserved_tokens)
    scrape(router, server, 0.35)
    assert (kv.reserved_tokens, kv.free_tokens) == (0, pytest.approx(6000))
    scrape(router, server, None)
    assert kv.free_tokens == inf


def test_a_request_from_before_a_restart_frees_no_memory_after_it():
    router = Router([{"type": "risk-picker"}], [server := endpoint("a")])
    call = router.send(request("word" * 1000))
    router.dispatcher.ledger.endpoint_reset(server)
    scrape(router, server, 0.0)
    call.finish()
    assert server.kv.free_tokens == pytest.approx(9500)
