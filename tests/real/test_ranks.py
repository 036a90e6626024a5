"""`warmroute serve` in front of one vLLM server with two data-parallel ranks."""

import json
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from random import Random

import pytest

from tests import processes
from tests.real import servers
from tests.real.servers import MODEL

SESSIONS, TURNS, BLOCK_TOKENS = 4, 3, 32
WORDS = [
    "river",
    "stone",
    "cloud",
    "apple",
    "window",
    "music",
    "garden",
    "letter",
    "winter",
    "bridge",
]


@pytest.fixture(scope="module")
def engine():
    with servers.start_vllm(["--data-parallel-size", "2"]) as server:
        # Each rank has an engine, a worker and an API process to start.
        yield servers.ready(server, timeout=900)


@pytest.fixture(scope="module")
def router(engine):
    with processes.router([engine.url], "--name-endpoint") as program:
        program.wait_until(lambda: sum(e["healthy"] for e in program.endpoints()) == 2)
        yield program


def by_rank(engine, counter):
    with urllib.request.urlopen(engine.url + "/metrics") as reply:
        page = reply.read().decode()
    return [float(re.search(rf'{counter}{{engine="{n}".*}} (.+)', page)[1]) for n in (0, 1)]


def ask(router, path, messages):
    """The rank that the router names, and the prompt's tokens and cached tokens."""
    body = json.dumps({"model": MODEL, "messages": messages, "max_tokens": 2}).encode()
    # The client's own choice would put every turn on one rank.
    headers = {"content-type": "application/json", "x-data-parallel-rank": "0"}
    with urllib.request.urlopen(urllib.request.Request(router.url + path, body, headers)) as reply:
        rank, usage = int(reply.headers["x-warmroute-endpoint"][-1]), json.load(reply)["usage"]
    if "prompt_tokens" in usage:
        return rank, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    cached = usage["cache_read_input_tokens"]
    return rank, usage["input_tokens"] + usage["cache_creation_input_tokens"] + cached, cached


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_sessions_keep_their_rank_and_their_cache(engine, router, path):
    def session(number):
        rng, messages, turns = Random(f"{path} {number}"), [], []
        for turn in range(TURNS):
            text = " ".join(rng.choices(WORDS, k=20 if turn else 300))
            messages.append({"role": "user", "content": text})
            turns.append(ask(router, path, messages))
            messages.append({"role": "assistant", "content": "Go on."})
        return turns

    before = by_rank(engine, "vllm:prompt_tokens_total")
    with ThreadPoolExecutor(SESSIONS) as pool:
        sessions = list(pool.map(session, range(SESSIONS)))
    print("rank, prompt tokens and cached tokens:", *sessions, sep="\n")
    for turns in sessions:
        assert len({rank for rank, _, _ in turns}) == 1
        for (_, last_prompt, _), (_, _, cached) in pairwise(turns):
            assert cached > last_prompt - BLOCK_TOKENS
    sent = [sum(p for turns in sessions for rank, p, _ in turns if rank == n) for n in (0, 1)]
    assert all(sent)
    # The engine's own counters show that each request ran where the router says.
    expected = [old + new for old, new in zip(before, sent, strict=True)]
    router.wait_until(lambda: by_rank(engine, "vllm:prompt_tokens_total") == expected)


def test_each_rank_has_a_cache_of_its_own_size(router):
    router.wait_until(lambda: all(e["cache_tokens"] for e in router.endpoints()))
    # 256 MiB, at 30 layers of 3 heads of 64 floats for keys and as many for values.
    tokens = (256 << 20) // (30 * 3 * 64 * 4 * 2)
    assert all(0 <= tokens - e["cache_tokens"] < 3 * BLOCK_TOKENS for e in router.endpoints())
