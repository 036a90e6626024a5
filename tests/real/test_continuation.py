"""Streams outlive real vLLM servers that are killed, stopped and restarted.

No test has two models under way at once. In a batch that mixes them, vLLM's CPU build sometimes
answers with the wrong weights, with no router in front of it.
"""

import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from urllib.parse import quote

import openai
import pytest

from tests import processes
from tests.real import servers
from tests.real.servers import ADAPTERS, MODEL
from warmroute.cli import admin_client

STORY = "Once upon a time, a lighthouse keeper"
QUESTION = [{"role": "user", "content": "Tell me a long story about a lighthouse keeper."}]
MODELS, APIS = (MODEL, ADAPTERS[0]), ("chat", "completion")
TOKENS = 40


class Pair:
    """Two servers behind a router."""

    def __init__(self, stack):
        self._stack = stack
        self.engines = list(stack.enter_context(servers.vllm(2, servers.WITH_ADAPTERS)))
        self.router = stack.enter_context(processes.router([e.url for e in self.engines]))
        self.names = [endpoint["name"] for endpoint in self.router.endpoints()]
        url = self.router.url + "/v1"
        self.api = openai.OpenAI(base_url=url, api_key="-", max_retries=0, timeout=300)
        self.wait_for_both()

    def wait_for_both(self):
        self.router.wait_until(
            lambda: all(e["healthy"] and e["engine"] for e in self.router.endpoints()), 120
        )

    def drain(self, index, *flags):
        command = ["drain", self.names[index], "--url", self.router.admin_url, *flags]
        subprocess.run([*processes.WARMROUTE, *command], check=True, timeout=300)

    def undrain_at_once(self, index):
        """In the time that the command takes to start, the open streams might end."""
        path = f"/admin/drains/{quote(self.names[index], safe='')}"
        admin_client.call(self.router.admin_url, path, "drained", "DELETE")

    def restart(self, index):
        old = self.engines[index]
        old.kill()
        started = servers.start_vllm(servers.WITH_ADAPTERS, port=int(old.url.rpartition(":")[2]))
        self.engines[index] = servers.ready(self._stack.enter_context(started))

    def ask(self, model, api, max_tokens=TOKENS, under_way=lambda: None):
        given = {"model": model, "max_tokens": max_tokens, "temperature": 0, "stream": True}
        given["stream_options"] = {"include_usage": True}
        if api == "chat":
            stream = self.api.chat.completions.create(messages=QUESTION, **given)
        else:
            stream = self.api.completions.create(prompt=STORY, **given)
        chunks = list(islice(stream, 4))
        under_way()
        chunks += stream
        choices, usage = [each for chunk in chunks for each in chunk.choices], chunks[-1].usage
        assert len({(chunk.id, chunk.created, chunk.model) for chunk in chunks}) == 1
        return {
            "text": "".join((c.delta.content or "") if api == "chat" else c.text for c in choices),
            "roles": sum(bool(c.delta.role) for c in choices if api == "chat"),
            "finish": [c.finish_reason for c in choices if c.finish_reason],
            "usage": (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens),
        }


@pytest.fixture(scope="module")
def pair():
    with ExitStack() as stack:
        yield Pair(stack)


@pytest.fixture(scope="module")
def uncut(pair):
    with ThreadPoolExecutor(len(APIS)) as pool:
        answers = {model: list(pool.map(partial(pair.ask, model), APIS)) for model in MODELS}
    assert len({answer["text"] for each in answers.values() for answer in each}) == 4
    return answers


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("victim", "how"), [(0, "SIGKILL"), (1, "SIGTERM")])
def test_a_stream_whose_server_dies_has_the_text_of_an_uncut_one(pair, uncut, victim, how, model):
    def continued():
        return pair.router.metric("warmroute_continuations_total", outcome="continued")

    before, all_under_way = continued(), threading.Barrier(len(APIS) + 1, timeout=120)
    pair.drain(1 - victim)
    engine = pair.engines[victim]
    try:
        with ThreadPoolExecutor(len(APIS)) as pool:
            answers = pool.map(partial(pair.ask, model, under_way=all_under_way.wait), APIS)
            all_under_way.wait()
            pair.undrain_at_once(1 - victim)
            if how == "SIGKILL":
                engine.kill()
            else:
                engine.process.send_signal(signal.SIGTERM)
            assert list(answers) == uncut[model]
        assert continued() - before == len(APIS)
    finally:
        pair.restart(victim)
        pair.wait_for_both()


def test_a_rolling_restart_under_load_shows_clients_no_error(pair):
    restarted, clients, most_requests = threading.Event(), 2, 2000
    expected = {api: pair.ask(MODEL, api, max_tokens=8) for api in APIS}
    interrupted = pair.router.metric("warmroute_continuations_total")

    def load(_):
        for count, api in enumerate(islice(cycle(APIS), most_requests), 1):
            assert pair.ask(MODEL, api, max_tokens=8) == expected[api]
            if restarted.is_set():
                return count
        raise AssertionError("the load ended before the restarts did")

    with ThreadPoolExecutor(clients) as pool:
        counts = pool.map(load, range(clients))
        try:
            for index in range(2):
                pair.drain(index)
                pair.engines[index].process.terminate()
                pair.engines[index].process.wait(60)
                pair.restart(index)
                pair.drain(index, "--undo")
                pair.wait_for_both()
        finally:
            restarted.set()
        answered = sum(counts)
    assert answered > len(APIS)
    assert pair.router.metric("warmroute_continuations_total") == interrupted
    print(f"{answered} streams were answered during the restarts, with no error")
