import asyncio
import json
import re
import struct
from zlib import crc32

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import PROMPT, config, hang, reply, until
from warmroute.backends import tokenizing
from warmroute.core import Plugin
from warmroute.wire.token_cache import Subject, TokenCache, splice

CHAT = "/v1/chat/completions"
SEEN = []


class Spy(Plugin, type="token-spy"):
    def on_send(self, leg):
        ids = leg.cycle.request.token_ids
        SEEN.append([list(memoryview(each).cast("I")) for each in ids])


def words(text):
    """As with real tokenizers, what follows a word can change its token."""
    return [1, *(crc32(word.encode()) for word in re.findall(r" ?\w+|.", text, re.DOTALL))]


def plain(body):
    if "prompt" in body:
        return words(body["prompt"])
    return words(
        "".join(f"<{m['role']}>{m['content']}</>" for m in body["messages"]) + "<assistant>"
    )


def counting(body):
    """A template whose start depends on the whole chat."""
    return [len(body["messages"]), *plain(body)]


async def tokenizer(lab, template=plain, renders=True):
    async def script(request, reader, writer):
        path, tokens = request.start.split()[1], template(request.json)
        answer = {"/tokenize": {"tokens": tokens}}
        if renders:
            answer["/v1/completions/render"] = [{"token_ids": tokens}]
            answer["/v1/chat/completions/render"] = {"token_ids": tokens}
        writer.write(
            reply(200, json.dumps(answer[path]).encode()) if path in answer else reply(403)
        )

    return await lab.scripted(script)


async def routed(lab, source=None, **parameters):
    if source:
        parameters = {"modelName": "m", "vllm": {"url": source.url, **parameters}}
    return await lab.router(
        await lab.scripted(), config=config(("token-producer", parameters), "token-spy")
    )


async def chat(router, template, turns=8):
    messages = [{"role": "system", "content": "Be brief. " * 300}]
    for turn in range(turns):
        messages.append({"role": "user", "content": f"Question {turn}? " * 30})
        await router.post({"model": "base", "messages": messages}, CHAT)
        assert SEEN[-1] == [template({"messages": messages})]
        messages.append({"role": "assistant", "content": f"Answer {turn}."})


@pytest.mark.parametrize("renders", [True, False])
async def test_a_long_chat_is_not_tokenised_afresh_each_turn(lab, renders):
    source = await tokenizer(lab, renders=renders)
    router = await routed(lab, source)
    await chat(router, plain)
    assert await router.metric("warmroute_tokenizations_total", outcome="extended") == 4
    assert max(len(request.body) for request in source.requests[-8:]) < 1000
    assert {request.json["model"] for request in source.requests} == {"m"}


def converted(body):
    """As vLLM makes a chat of a Messages or Responses request."""

    def text(content):
        if isinstance(content, str):
            return content
        return "".join(b["text"] for b in content if not b["text"].startswith("x-anthropic-bill"))

    system = body.get("system") or body.get("instructions")
    turns = body.get("messages") or body["input"]
    turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
    turns = [{"role": "system", "content": system}] * bool(system) + turns
    return plain({"messages": [m | {"content": text(m["content"])} for m in turns]})


async def renderer(lab):
    async def script(request, reader, writer):
        limit = {"/v1/messages/render": "max_tokens", "/v1/responses/render": "max_output_tokens"}
        assert request.json[limit[request.start.split()[1]]] == 1
        writer.write(reply(200, json.dumps({"token_ids": converted(request.json)}).encode()))

    return await lab.scripted(script)


def as_claude_code(turns):
    """Its billing block changes, and its marker moves, at every turn."""
    system = [f"x-anthropic-billing-header: cch={len(turns)};", "Be brief. " * 300]
    messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in turns]
    messages[-1]["content"][0]["cache_control"] = {"type": "ephemeral"}
    return {"system": [{"type": "text", "text": each} for each in system], "messages": messages}


def as_codex(turns):
    items = [m | {"content": [{"type": "input_text", "text": m["content"]}]} for m in turns]
    return {"instructions": "Be brief. " * 300, "input": items, "store": False}


AGENTS = {"/v1/messages": as_claude_code, "/v1/responses": as_codex}


@pytest.mark.parametrize("path", AGENTS)
async def test_an_agent_s_turns_get_real_tokens_from_their_own_render_route(lab, path):
    router, turns = await routed(lab, await renderer(lab)), []
    for turn in range(7):
        turns.append({"role": "user", "content": f"Question {turn}? " * (30 if turn else 300)})
        await router.post({"model": "base"} | (body := AGENTS[path](turns)), path)
        assert SEEN[-1] == [converted(body)]
        turns.append({"role": "assistant", "content": f"Answer {turn}."})
    assert await router.metric("warmroute_tokenizations_total", outcome="extended") == 3


async def test_a_response_that_continues_a_stored_one_is_estimated(lab):
    router = await routed(lab, source := await renderer(lab))
    body = {"model": "base", "input": "Hello"}
    await router.post(body, "/v1/responses")
    assert SEEN[-1] == [converted(body)]
    await router.post(body | {"input": "More", "previous_response_id": "resp_1"}, "/v1/responses")
    assert len(source.requests) == 1
    assert await router.metric("warmroute_tokenizations_total", outcome="unsupported") == 1


async def test_a_missing_render_route_is_asked_once_and_spares_other_apis(lab, caplog):
    async def script(request, reader, writer):
        works = request.start.split()[1] == "/tokenize"
        writer.write(reply(200, b'{"tokens": [5]}') if works else reply(403))

    router = await routed(lab, source := await lab.scripted(script))
    body = {"model": "base", "messages": [{"role": "user", "content": "Hello"}]}
    for _ in range(3):
        await router.post(body, "/v1/messages")
    assert (SEEN[-1], len(source.requests)) == ([], 1)
    assert caplog.text.count("--enable-scale-out") == 1
    await router.post(body, CHAT)
    assert SEEN[-1] == [[5]]


async def test_a_template_that_cannot_be_spliced_is_tokenised_whole(lab, caplog):
    def late_count(body):
        tokens = plain(body)
        return [*tokens[:1], *tokens[1:]] if len(body["messages"]) < 4 else [7, *tokens]

    for template in (counting, late_count):
        router = await routed(lab, await tokenizer(lab, template))
        await chat(router, template)
        assert not await router.metric("warmroute_tokenizations_total", outcome="extended")
    assert "tokenised whole" in caplog.text


@given(st.text("ab é\n", max_size=20), st.text("ab é\n", min_size=1, max_size=20))
def test_a_text_s_extension_gets_the_tokens_of_the_whole(end, more):
    def packed(fields):
        return struct.pack(f"<{len(tokens := plain(fields))}I", *tokens)

    cache, old = TokenCache(), Subject("m", "some words " * 100 + end, {})
    cache.add(old, packed(old.whole))
    new = Subject("m", old.content + more, {})
    earlier = cache.find(new)
    assert splice(earlier.tokens, *map(packed, new.ends(earlier))) == packed(new.whole)
    assert not cache.find(Subject("m", new.content, {"cache_salt": "other"}))


def test_the_cache_is_bounded():
    cache, subjects = TokenCache(3000), [Subject("m", str(n), {}) for n in range(5)]
    for subject in subjects:
        cache.add(subject, bytes(1000))
    assert [bool(cache.find(subject)) for subject in subjects] == [False] * 3 + [True] * 2


async def test_token_ids_are_used_as_given_and_media_is_estimated(lab):
    source = await tokenizer(lab)
    router = await routed(lab, source)
    await router.post(PROMPT | {"prompt": [[1, 2], [3]]})
    image = [{"type": "image_url", "image_url": {"url": "data:,x"}}]
    await router.post({"model": "base", "messages": [{"role": "user", "content": image}]}, CHAT)
    await router.post(PROMPT | {"prompt": "\ud800"})
    assert (SEEN[-3:], source.requests) == ([[[1, 2], [3]], [], []], [])
    await router.post(PROMPT | {"prompt": ["a", "b"]}, headers={"authorization": "Bearer k"})
    assert SEEN[-1] == [words("a"), words("b")]
    assert "authorization" not in source.requests[0].headers


async def test_an_unreachable_tokenizer_delays_one_request_and_is_remembered(lab, monkeypatch):
    source = await tokenizer(lab)
    working, source.script = source.script, hang
    router = await routed(lab, source, timeout="300ms")
    long = PROMPT | {"prompt": "word" * 30_000}
    first = asyncio.create_task(router.post(long))
    await until(lambda: source.requests)
    assert (await router.get("/health")).status == 200 and not first.done()
    monkeypatch.setattr(tokenizing, "monotonic", lambda: 0.0)
    assert [(await each).status for each in (first, router.post(long))] == [200, 200]
    assert len(source.requests) == 1
    assert await router.metric("warmroute_tokenizations_total", outcome="source_down") == 2
    source.script = working
    monkeypatch.undo()
    while not SEEN[-1]:
        assert (await router.post()).status == 200


async def test_a_client_that_leaves_while_being_tokenised_is_not_placed(lab):
    router = await routed(lab, source := await lab.scripted(hang))
    placed, call = len(SEEN), asyncio.create_task(router.post())
    await until(lambda: source.open_requests)
    call.cancel()
    await until(lambda: not source.open_requests)
    await router.settled()
    assert len(SEEN) == placed


async def test_a_local_tokenizer_and_template(lab, tmp_path):
    vocabulary = {word: n for n, word in enumerate(["?", "bos", "user", "assistant", "hi"])}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    text = json.dumps({"model": model, "pre_tokenizer": {"type": "Whitespace"}})
    (tmp_path / "tokenizer.json").write_text(text)
    template = "{{bos_token}} {% for m in messages %}{{m.role}} {{m.content}} {% endfor %}assistant"
    settings = {"bos_token": {"content": "bos"}, "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    router = await routed(lab, local={"path": str(tmp_path)})
    await router.post(PROMPT | {"prompt": "hi there"})
    parts = [{"type": "text", "text": "hi"}] * 2
    await router.post({"model": "base", "messages": [{"role": "user", "content": parts}]}, CHAT)
    assert SEEN[-2:] == [[[4, 0]], [[1, 2, 4, 4, 3]]]


async def test_a_failed_load_is_remembered(lab, tmp_path, caplog):
    router = await routed(lab, local={"path": str(tmp_path / "absent.json")})
    assert [(await router.post()).status for _ in range(3)] == [200] * 3
    assert caplog.text.count("could not be loaded") == 1
