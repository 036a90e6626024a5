"""The official clients against real vLLM, and each kind of request both split and whole."""

import io
import json
import math
import struct
import wave
from contextlib import ExitStack

import anthropic
import openai
import pytest

from tests import processes
from tests.real import servers
from tests.real.test_disaggregation import CONFIG, prompt_tokens, splitting
from warmroute.config.loader import preset_text

PREFIX = "/team/models"
TOOL_FLAGS = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
STORE = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
# Five servers start at once, on as few as two cores.
START_SECONDS = 1200
HI = [{"role": "user", "content": "Hi"}]
COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "paint", "strict": True, "parameters": COLOUR}}


@pytest.fixture(scope="module")
def engines():
    starting = {
        "prefill": servers.start_nixl("kv_producer", TOOL_FLAGS, STORE),
        "decode": servers.start_nixl("kv_consumer", TOOL_FLAGS, STORE),
        **{name: servers.start_other(name) for name in ("embedder", "reranker", "whisper")},
    }
    with ExitStack() as stack:
        started = {name: stack.enter_context(each) for name, each in starting.items()}
        yield {name: servers.ready(each, START_SECONDS) for name, each in started.items()}


def under_prefix(text):
    text = text.replace("{prefix: /}", f"{{prefix: {PREFIX}/}}")
    return text.replace("{cluster: picked,", "{prefix_rewrite: /, cluster: picked,")


@pytest.fixture(scope="module", params=["serve", "epp"])
def urls(request, engines):
    """Two routers that know nothing of each other. They take turns among the servers."""
    listed = [engine.url for engine in engines.values()]
    flags = ["--config-text", preset_text("round-robin"), "--refresh-metrics-interval", "1s"]
    with ExitStack() as stack:
        found = []
        for _ in range(2):
            started = processes.router(listed, *flags, command=request.param)
            router = stack.enter_context(started)
            router.wait_until(lambda r=router: all(e["models"] for e in r.endpoints()))
            if request.param == "epp":
                envoy = stack.enter_context(processes.envoy(router.port, edit=under_prefix))
                router.url = envoy.url + PREFIX
            found.append(router.url)
        yield found


def client(url):
    return openai.OpenAI(base_url=url + "/v1", api_key="-", max_retries=0)


def test_models_are_listed_and_retrieved(urls):
    models = client(urls[0]).models
    assert {m.id for m in models.list()} == {servers.MODEL, "embedder", "reranker", "whisper"}
    assert models.retrieve("whisper").id == "whisper"


def test_openai_s_client_chats_and_calls_a_tool(urls):
    create = client(urls[0]).chat.completions.create
    ask = {"model": servers.MODEL, "messages": HI, "temperature": 0}
    whole = create(**ask, max_tokens=3).choices[0].message.content
    streamed = create(**ask, max_tokens=3, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in streamed) == whole != ""
    choice = {"type": "function", "function": {"name": "paint"}}
    reply = create(**ask, max_tokens=80, tools=[TOOL], tool_choice=choice)
    (call,) = reply.choices[0].message.tool_calls
    assert json.loads(call.function.arguments)["colour"] in ("red", "blue")


def test_anthropic_s_client_chats_counts_and_calls_a_tool(urls):
    messages = anthropic.Anthropic(base_url=urls[0], api_key="-", max_retries=0).messages
    ask = {"model": servers.MODEL, "messages": HI}
    with messages.stream(**ask, max_tokens=3, extra_body={"temperature": 0}) as stream:
        assert stream.get_final_text()
    assert messages.count_tokens(**ask).input_tokens > 1
    reply = messages.create(
        **ask,
        max_tokens=80,
        tools=[{"name": "paint", "strict": True, "input_schema": COLOUR}],
        tool_choice={"type": "tool", "name": "paint"},
        extra_body={"temperature": 0},
    )
    (call,) = (block for block in reply.content if block.type == "tool_use")
    assert call.input["colour"] in ("red", "blue")


def test_a_stored_response_is_continued_retrieved_and_cancelled_through_any_router(urls):
    one, other = (client(url).responses for url in urls)
    ask = {"model": servers.MODEL, "input": "Hi", "max_output_tokens": 2}
    first = last = one.create(**ask)
    for responses in (one, other, other):
        before, last = last, responses.create(**ask, previous_response_id=last.id)
        assert last.usage.input_tokens > before.usage.input_tokens
    for responses in (one, one, other, other):
        assert responses.retrieve(first.id).output_text == first.output_text
    endless = {"max_output_tokens": 500, "background": True, "extra_body": {"ignore_eos": True}}
    assert other.cancel(one.create(**ask | endless).id).status == "cancelled"
    with pytest.raises(openai.NotFoundError):
        one.retrieve("resp_unknown")


def test_embeddings_reach_the_embedding_model(urls):
    reply = client(urls[0]).embeddings.create(model="embedder", input=["A cat.", "A dog."])
    assert [len(each.embedding) for each in reply.data] == [384, 384]


def test_rerank_puts_the_answer_first(urls):
    documents = ["Bananas are yellow.", "Paris is the capital of France."]
    body = {"model": "reranker", "query": "What is France's capital?", "documents": documents}
    reply = client(urls[0]).post("/rerank", body=body, cast_to=object)
    assert [result["index"] for result in reply["results"]] == [1, 0]


def test_a_transcription_is_the_same_as_from_the_server_itself(urls, engines):
    with wave.open(sound := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(struct.pack("<8000h", *(int(9000 * math.sin(n / 6)) for n in range(8000))))
    ask = {"model": "whisper", "file": ("tone.wav", sound.getvalue()), "language": "en"}
    routed, direct = (
        client(url).audio.transcriptions.create(**ask, extra_body={"max_completion_tokens": 4})
        for url in (urls[0], engines["whisper"].url)
    )
    assert routed.text == direct.text != ""


TEXT = "The first three colours of the rainbow are red, orange and"
OTHER_TEXT = "Paris is the capital of France, and the capital of Italy, which lies south of it, is"
TURNS = [{"role": "user", "content": TEXT}]
COMPLETION = "/v1/completions", {"prompt": TEXT}
CHAT = "/v1/chat/completions", {"messages": TURNS}
# Each kind's route and body, what it adds, and whether it is split.
KINDS = {
    "completion": (*COMPLETION, {}, True),
    "token ids": (*COMPLETION, {"prompt": list(range(500, 540))}, True),
    "list of one": (*COMPLETION, {"prompt": [TEXT]}, True),
    "chat": (*CHAT, {"logprobs": True, "min_tokens": 2, "frequency_penalty": 1}, True),
    "tool": (*CHAT, {"tools": [TOOL], "tool_choice": "none"}, True),
    "structured": (*CHAT, {"structured_outputs": {"choice": ["yellow", "green"]}}, True),
    "responses": ("/v1/responses", {"input": TEXT}, {}, True),
    "messages": ("/v1/messages", {"messages": TURNS}, {}, True),
    "prompt list": (*COMPLETION, {"prompt": [TEXT, OTHER_TEXT]}, False),
    # vLLM refuses n at a temperature of 0. With one token to choose from, it is greedy anyway.
    "n": (*CHAT, {"n": 2, "temperature": 1, "top_k": 1}, False),
    "beam search": (*COMPLETION, {"use_beam_search": True, "n": 2}, False),
    "echo": (*COMPLETION, {"echo": True, "logprobs": 1}, False),
    "prompt logprobs": (*COMPLETION, {"prompt_logprobs": 0}, False),
    "truncation": (*COMPLETION, {"truncate_prompt_tokens": 5}, False),
}


@pytest.fixture(scope="module", params=["serve", "sidecar", "epp"])
def splitter(request, engines, tmp_path_factory):
    pair, folder = (engines["prefill"], engines["decode"]), tmp_path_factory.mktemp("split")
    always = CONFIG.replace("nonCachedTokens: 64", "nonCachedTokens: 1")
    with splitting(request.param, pair, folder, always) as router:
        yield router


@pytest.fixture(scope="module")
def unsplit():
    """Each kind's answer from the decode server alone, asked for once."""
    return {}


def answers(reply):
    if "choices" in reply:
        return [(c.get("text"), c.get("message"), c["finish_reason"]) for c in reply["choices"]]
    return [block["text"] for block in reply.get("content") or reply["output"][0]["content"]]


@pytest.mark.parametrize("kind", KINDS)
def test_a_split_fleet_gives_the_greedy_result_of_one_server(splitter, engines, unsplit, kind):
    path, prompt, more, is_split = KINDS[kind]
    limit = "max_output_tokens" if kind == "responses" else "max_tokens"
    body = {"model": servers.MODEL, limit: 3, "temperature": 0, **prompt, **more}

    def ask(url):  # A salt of its own keeps each call from another's cache.
        salt = {"cache_salt": f"{kind} {url[-5:]} {splitter.port}"}
        return answers(json.loads(processes.fetch(url + path, body | salt, timeout=300)))

    before = prompt_tokens(engines["decode"], "external_kv_transfer")
    routed = ask(splitter.url)
    assert (prompt_tokens(engines["decode"], "external_kv_transfer") > before) == is_split
    if kind not in unsplit:
        unsplit[kind] = ask(engines["decode"].url)
    assert routed == unsplit[kind] != []
