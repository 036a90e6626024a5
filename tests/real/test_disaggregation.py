"""A real vLLM prefill and decode pair over NIXL. The last test kills the prefill server."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests import processes
from tests.real import servers
from warmroute.config.loader import preset_text

CONFIG = preset_text("pd-decode-first").replace("nonCachedTokens: 1024", "nonCachedTokens: 64")


@pytest.fixture(scope="module")
def pair():
    with servers.start_nixl("kv_producer") as prefill, servers.start_nixl("kv_consumer") as decode:
        yield servers.ready(prefill), servers.ready(decode)


@contextmanager
def splitting(how, pair, folder, config=CONFIG):
    prefill, decode = (int(server.url.rpartition(":")[2]) for server in pair)
    with ExitStack() as stack:
        flags = ["--config-text", config]
        if how != "serve":
            port = processes.free_port()
            command = ["sidecar", "--port", port, "--vllm-port", decode, "--peers", pair[0].url]
            stack.enter_context(processes.running([*processes.WARMROUTE, *command]))
            decode, flags = port, flags + ["--connector", "sidecar"] * (how == "sidecar")
        entries = [
            {"address": "127.0.0.1", "port": port, "labels": {"llm-d.ai/role": role}}
            for role, port in (("prefill", prefill), ("decode", decode))
        ]
        (listing := folder / how).write_text(json.dumps({"endpoints": entries}))
        flags += ["--endpoints-file", listing]
        command = "epp" if how == "epp" else "serve"
        router = stack.enter_context(processes.router([], *flags, command=command))
        if how == "epp":
            router.url = stack.enter_context(processes.envoy(router.port)).url
        yield router


def ask(url, text, **more):
    messages = [{"role": "user", "content": text}]
    body = {"model": servers.MODEL, "messages": messages, "max_tokens": 12, "temperature": 0}
    return processes.fetch(url + "/v1/chat/completions", body | more)


def prompt_tokens(server, source):
    page = processes.fetch(server.url + "/metrics").decode()
    return float(re.search(rf'prompt_tokens_by_source_total\S+source="{source}"}} (\S+)', page)[1])


@pytest.mark.parametrize("how", ["serve", "sidecar", "epp"])
def test_a_long_prompt_is_transferred_and_a_short_one_is_not(pair, how, tmp_path):
    prefill, decode = pair
    text = f"Summarise: {f'The {how} sends each request to a warm server. ' * 30}"

    def counts():
        sources = (
            (prefill, "local_compute"),
            (decode, "local_compute"),
            (decode, "external_kv_transfer"),
        )
        return [prompt_tokens(*source) for source in sources]

    with splitting(how, pair, tmp_path) as router:
        before = counts()
        split = json.loads(ask(router.url, text, cache_salt=how))
        tokens = split["usage"]["prompt_tokens"]
        assert [new - old for new, old in zip(counts(), before, strict=True)] == [tokens, 0, tokens]

        before = counts()
        ask(router.url, "Hi")
        assert counts()[::2] == before[::2]

        longer = ask(
            router.url,
            text + text,
            cache_salt=how,
            stream=True,
            stream_options={"include_usage": True},
        )
        assert int(re.search(rb'"cached_tokens":(\d+)', longer)[1]) >= tokens - 64
    unsplit = json.loads(ask(decode.url, text, cache_salt=f"not {how}"))
    assert split["choices"][0]["message"] == unsplit["choices"][0]["message"]


def test_killing_the_prefill_server_fails_no_request(pair, tmp_path):
    with (
        splitting("serve", pair, tmp_path) as direct,
        splitting("sidecar", pair, tmp_path) as delegated,
        ThreadPoolExecutor(4) as pool,
    ):
        routers = [direct, delegated]
        pending = [
            pool.submit(ask, router.url, f"{number} sheep jumped the fence. " * 80)
            for number, router in enumerate(routers * 2)
        ]
        direct.wait_until(lambda: all(r.endpoints()[0]["in_flight"] == 2 for r in routers))
        pair[0].kill()
        answers = [each.result() for each in pending]
        answers += [ask(router.url, "And afterwards? " * 40) for router in routers]
    assert all(json.loads(answer)["choices"][0]["message"]["content"] for answer in answers)
