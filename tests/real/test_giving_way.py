"""Background answers on real vLLM that are stopped for an interactive request, and go on later."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from operator import itemgetter

import openai
import pytest

from tests import processes
from tests.real import servers
from tests.real.servers import MODEL
from tests.real.test_continuation import APIS, QUESTION, STORY

TOKENS = 60
TEAMS = [{"name": "batch", "keys": ["batch"], "priority": -1}, {"name": "chat", "keys": ["chat"]}]
# With room for one request, the other must give way however fast this machine is.
ONE_AT_A_TIME = """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
featureGates: [flowControl]
plugins:
- type: risk-picker
- type: concurrency-detector
  parameters: {maxConcurrency: 1}
flowControl:
  saturationDetector: {pluginRef: concurrency-detector}
"""


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    teams = tmp_path_factory.mktemp("teams") / "teams.json"
    teams.write_text(json.dumps({"version": 2, "teams": TEAMS}))
    flags = "--teams-file", teams, "--config-text", ONE_AT_A_TIME
    with ExitStack() as stack:
        (engine,) = stack.enter_context(servers.vllm(1))
        router = stack.enter_context(processes.router([engine.url], *flags))
        router.engine_url = engine.url
        yield router.wait_until(lambda: router.endpoints()[0]["engine"])


def ask(router, team, api, stream, max_tokens=TOKENS):
    given = {"model": MODEL, "max_tokens": max_tokens, "temperature": 0, "stream": stream}
    given |= {"stream_options": {"include_usage": True}} if stream else {}
    url = router.url + "/v1"
    with openai.OpenAI(base_url=url, api_key=team, max_retries=0, timeout=300) as client:
        if api == "chat":
            reply = client.chat.completions.create(messages=QUESTION, **given)
        else:
            reply = client.completions.create(prompt=STORY, **given)
        chunks = list(reply) if stream else [reply]
    choices, usage = [each for chunk in chunks for each in chunk.choices], chunks[-1].usage
    assert len({chunk.id for chunk in chunks}) == 1
    if api == "chat":
        parts = [(each.delta if stream else each.message).content or "" for each in choices]
    else:
        parts = [each.text for each in choices]
    finish = [each.finish_reason for each in choices if each.finish_reason]
    return "".join(parts), finish, usage.prompt_tokens, usage.completion_tokens


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("api", APIS)
def test_an_answer_that_gave_way_has_the_text_of_one_that_did_not(router, api, stream):
    def gave_way():
        """Of the latest background request, once it is in the log."""
        router.wait_until(lambda: latest()["outcome"] == "done")
        return latest()["gave_way"]

    def latest():
        requests = json.loads(processes.fetch(router.admin_url + "/debug/requests"))["requests"]
        return max((each for each in requests if each["team"] == "batch"), key=itemgetter("time"))

    def generated():
        page = processes.fetch(router.engine_url + "/metrics")
        return processes.metric(page, "vllm:generation_tokens_total")

    undisturbed = ask(router, "batch", api, stream)
    assert gave_way() == 0 and undisturbed[-1] == TOKENS
    before = generated()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask, router, "batch", api, stream)
        router.wait_until(lambda: generated() >= before + TOKENS // 4, 120)
        ask(router, "chat", api, False, max_tokens=1)
        assert not answer.done()
        assert answer.result() == undisturbed
    assert gave_way() == 1
    # A stream goes on from where it was, and the engine stops when the router hangs up.
    done_twice = generated() - before - TOKENS
    assert done_twice < TOKENS // 4 if stream else TOKENS // 4 <= done_twice < TOKENS
    assert not router.metric("warmroute_retries_total")
