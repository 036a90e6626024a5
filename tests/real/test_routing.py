"""`warmroute serve` in front of two vLLM servers and llama.cpp. The last test kills a server."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests import processes
from tests.real import servers
from tests.real.servers import ADAPTERS, MODEL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def engines():
    with servers.vllm(2, servers.WITH_ADAPTERS) as pair, servers.llama_cpp("gguf") as llama:
        yield [*pair, llama]


@pytest.fixture
def router(engines):
    with processes.router([e.url for e in engines], "--name-endpoint") as program:
        program.api = openai.OpenAI(base_url=program.url + "/v1", api_key="-", max_retries=0)
        yield program


def chat(router, model, messages, max_tokens=4, **more):
    raw = router.api.chat.completions.with_raw_response.create(
        model=model, messages=messages, max_tokens=max_tokens, temperature=0, **more
    )
    return raw.headers["x-warmroute-endpoint"], raw.parse()


def test_engines_and_models_are_recognised(router):
    assert {model.id for model in router.api.models.list()} == {MODEL, "gguf", *ADAPTERS}
    router.wait_until(lambda: all(e["engine"] for e in router.endpoints()))
    assert [e["engine"] for e in router.endpoints()] == ["vllm", "vllm", "llama.cpp"]


@pytest.mark.parametrize("model", [MODEL, "gguf"])
def test_the_openai_client_calls_and_streams(router, model):
    assert "Paris" in chat(router, model, QUESTION, 10)[1].choices[0].message.content
    _, stream = chat(router, model, QUESTION, 10, stream=True)
    assert "Paris" in "".join(c.choices[0].delta.content or "" for c in stream if c.choices)


def test_the_other_routes(router):
    ask = {"model": MODEL, "temperature": 0}
    text = QUESTION[0]["content"]
    assert (
        "Paris" in router.api.responses.create(**ask, input=text, max_output_tokens=16).output_text
    )
    anthropic = ask | {"messages": QUESTION, "max_tokens": 10, "stream": True}
    assert b"Paris" in processes.fetch(router.url + "/v1/messages", anthropic)
    tokens = processes.fetch(router.url + "/tokenize", {"model": MODEL, "prompt": text})
    assert json.loads(tokens)["count"] == 7
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        chat(router, MODEL, [{"role": "user", "content": "a " * 3000}])


def test_follow_up_turns_hit_vllm_s_cache(router):
    def converse(number):
        messages, places, earlier = [], set(), 0
        for turn in range(3):
            line = f"Traveller {number} reached town {turn} and wrote a long letter home. "
            messages.append({"role": "user", "content": line * (4 if turn else 20)})
            place, answer = chat(router, MODEL, messages)
            assert answer.usage.prompt_tokens_details.cached_tokens >= earlier - earlier % 32
            earlier = answer.usage.prompt_tokens
            messages.append({"role": "assistant", "content": answer.choices[0].message.content})
            places.add(place)
        return places

    with ThreadPoolExecutor(4) as pool:
        places = list(pool.map(converse, range(4)))
    assert [len(each) for each in places] == [1] * 4
    assert len(set.union(*places)) == 2


def test_adapters_stay_together(router):
    def ask(adapter, turn):
        return chat(router, adapter, [{"role": "user", "content": f"{turn} is a number."}])[0]

    with ThreadPoolExecutor(3) as pool:
        rounds = [list(pool.map(ask, ADAPTERS, [turn] * 3)) for turn in range(5)]
    assert rounds == [rounds[0]] * 5
    assert len(set(rounds[0])) == 2


def test_killing_a_server_fails_no_request_that_had_not_begun_its_reply(router, engines):
    def ask(number):
        messages = [{"role": "user", "content": f"{number} sheep jumped the fence. " * 30}]
        return chat(router, MODEL, messages, 20)[0]

    with ThreadPoolExecutor(6) as pool:
        pending = [pool.submit(ask, number) for number in range(6)]
        router.wait_until(lambda: sum(e["in_flight"] for e in router.endpoints()) == 6)
        assert router.endpoints()[0]["in_flight"] > 0
        engines[0].kill()
        assert {each.result() for each in pending} == {engines[1].url.removeprefix("http://")}
    assert [e["in_flight"] for e in router.endpoints()] == [0, 0, 0]
