"""A real CPU tier: LMCache's, because vLLM's own offloading needs a GPU."""

import json

import pytest

from tests import processes
from tests.real import servers
from tests.real.test_agents import KV_TOKEN_BYTES

# Between a session's turns, the others' 560 tokens each fill the engine's own cache.
CACHE_TOKENS, SESSIONS = 2080, 5
ENVIRONMENT = {
    "PYTHONPATH": str(servers.REAL / "lmcache"),
    "LMCACHE_TRACK_USAGE": "false",
    # The default mode shares GPU memory between the processes.
    "LMCACHE_MP_TRANSFER_MODE": "engine_driven",
}


@pytest.fixture(scope="module")
def vllm():
    port = processes.free_port()
    flags = f"""
        --host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {processes.free_port()}
        --l1-size-gb 0.5 --no-l1-use-lazy --eviction-policy LRU --chunk-size 64
        --supported-transfer-mode engine_driven --disable-observability
    """.split()
    program = [servers.REAL / "vllm/bin/python", "-m", "lmcache.cli.main", "server"]
    transfer = {
        "kv_connector": "LMCacheMPConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "lmcache.mp.host": "tcp://127.0.0.1",
            "lmcache.mp.port": port,
        },
    }
    with processes.running([*program, *flags], servers.ENVIRONMENT | ENVIRONMENT) as tier:
        tier.wait_until(lambda: processes.listens(port), timeout=200)
        flags = ["--kv-transfer-config", json.dumps(transfer)]
        flags += ["--kv-cache-memory-bytes", CACHE_TOKENS * KV_TOKEN_BYTES]
        with servers.start_vllm(flags, ENVIRONMENT) as server:
            yield servers.ready(server)


def test_sessions_that_outgrow_the_engine_come_back_from_the_tier(vllm):
    chats = [
        [{"role": "user", "content": f"Agent {n}. " + "Count one two three. " * 105}]
        for n in range(SESSIONS)
    ]
    with processes.router([vllm.url]) as router:

        def turn(chat):
            body = {"model": servers.MODEL, "messages": chat, "max_tokens": 2}
            reply = json.loads(processes.fetch(router.url + "/v1/chat/completions", body, 300))
            answer = {"role": "assistant", "content": reply["choices"][0]["message"]["content"]}
            chat += [answer, {"role": "user", "content": "Go on."}]
            usage = reply["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]

        first, second = ([turn(chat) for chat in chats] for _ in range(2))
    assert max(first) < 0.1
    assert min(second) > 0.8
    page = processes.fetch(vllm.url + "/metrics")
    assert processes.metric(page, "vllm:external_prefix_cache_hits_total") > SESSIONS * 400
