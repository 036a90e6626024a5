"""From request bodies to prefix scores."""

import base64
import json
import struct

import pytest

from warmroute.config.loader import preset_text
from warmroute.core import Refusal, Request
from warmroute.core.api.faults import Fault
from warmroute.testing import Router, endpoint
from warmroute.wire import apis, body

BLOCK = "x" * 256


def parsed(api, fields):
    request, api = Request(), next(each for each in apis.APIS if each.name == api)
    body.read(
        fields if isinstance(fields, bytes) else json.dumps(fields).encode(), api, request, 128
    )
    return request


def score(router, what):
    return router.send(what).record["profiles"]["default"]["scorers"][0]["scores"]["a"]


def one_server(scorer=None, index=None, **metrics):
    plugins = [
        {"type": "prefix-cache-scorer", "parameters": scorer or {}},
        {"type": "approx-prefix-cache-producer", "parameters": index or {}},
    ]
    return Router(plugins, [endpoint("a", **metrics)])


def user(*content):
    return {"role": "user", "content": content[0] if isinstance(content[0], str) else content}


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def calls(name):
    return {"role": "assistant", "tool_calls": [{"function": {"name": name}}]}


def billed(tag):
    return {"system": [text(f"x-anthropic-billing-header: {tag}"), text(BLOCK)], "messages": []}


PAIRS = {  # api, the first request, the second, the second's score
    "extension": ("completions", {"prompt": BLOCK * 3}, {"prompt": BLOCK * 3 + "y"}, 0.75),
    "only leading runs": ("completions", {"prompt": "a" * 256 + BLOCK}, {"prompt": BLOCK * 2}, 0),
    "adapters": ("completions", {"prompt": "p", "model": "a"}, {"prompt": "p", "model": "b"}, 0),
    "other salt": ("completions", {"prompt": "p"}, {"prompt": "p", "cache_salt": "s"}, 0),
    "salt is not model": (
        "completions", {"prompt": "p", "model": "ab"},
        {"prompt": "p", "model": "a", "cache_salt": "b"}, 0,
    ),
    "token ids": ("completions", {"prompt": [7] * 64}, {"prompt": [[7] * 128]}, 0.5),
    "batches sum": ("completions", {"prompt": ["p", "q"]}, {"prompt": ["q", "r"]}, 0.5),
    "escaping and spacing": (
        "chat", '{"tools":[{"n":"é/"}],"messages":[{"role":"user","content":"é/🙂"}]}'.encode(),
        rb'{"messages": [ {"content": "\u00e9\/\ud83d\ude42", "role": "user"} ],'
        rb' "tools": [ {"n" : "\u00E9\/"} ]}', 1,
    ),
    "text as a part": ("chat", {"messages": [user("hi")]}, {"messages": [user(text("hi"))]}, 1),
    "other tools": ("chat", {"tools": [1], "messages": []}, {"tools": [2], "messages": []}, 0),
    "other tool calls": ("chat", {"messages": [calls("f")]}, {"messages": [calls("g")]}, 0),
    "same image": ("chat", {"messages": [user(image("u"))]}, {"messages": [user(image("u"))]}, 1),
    "other image": ("chat", {"messages": [user(image("u"))]}, {"messages": [user(image("v"))]}, 0),
    "responses": ("responses", {"input": "hi"}, {"input": [user("hi")]}, 1),
    "billing header": ("messages", billed(1), billed(2), 1),
    "cache markers": (
        "messages", {"messages": [user({"type": "tool_use", "cache_control": {}})]},
        {"messages": [user({"type": "tool_use"})]}, 1,
    ),
}  # fmt: skip


@pytest.mark.parametrize(("api", "first", "second", "want"), PAIRS.values(), ids=PAIRS)
def test_what_matches(api, first, second, want):
    router = one_server()
    router.send(parsed(api, first))
    assert score(router, parsed(api, second)) == want


@pytest.mark.parametrize("character", "é中🙂")
@pytest.mark.parametrize("offset", [253, 254, 255])
def test_a_block_may_end_inside_a_character(character, offset):
    router, prompt = one_server(), "x" * offset + character * 3
    router.send(parsed("completions", {"prompt": prompt}))
    assert score(router, parsed("completions", {"prompt": prompt + "more"})) == 0.5


def test_match_length_weight():
    router = one_server({"matchLengthWeight": 0.5, "matchLengthScaleTokens": 256})
    router.send(BLOCK * 2)
    assert score(router, BLOCK * 2) == 0.5 * 0.5**2 + 0.5


SIZES = {  # parameters, metrics, score of a second prompt that is twice as long
    "no limits": ({}, {}, 0.5),
    "capped in tokens": ({"maxPrefixTokensToMatch": 512}, {}, 1),
    "capped in blocks": ({"maxPrefixTokensToMatch": 0, "maxPrefixBlocksToMatch": 10}, {}, 0.8),
    "tails go first": ({"lruCapacityPerServer": 4}, {}, 0.25),
    "sized by the server": ({}, {"cache_tokens": 128}, 0.125),
    "not sized by the server": ({"autoTune": False}, {"cache_tokens": 128}, 0.5),
    "larger blocks": ({"blockSizeTokens": 384}, {}, 1 / 3),
}


@pytest.mark.parametrize(("index", "metrics", "want"), SIZES.values(), ids=SIZES)
def test_sizes(index, metrics, want):
    router = one_server(index=index, **metrics)
    router.send(BLOCK * 8)
    assert score(router, BLOCK * 16) == want


@pytest.mark.parametrize(("fault", "want"), [(Fault.UNREACHABLE, 0), (Fault.BROKEN, 1)])
def test_a_request_that_never_arrived_is_undone(fault, want):
    router = one_server()
    router.send(BLOCK).flight.fault(fault, Refusal(502, "", ""), 0)
    assert score(router, BLOCK) == want


def test_tokenizing_warms_nothing():
    router = one_server()
    router.send(Request(model="base", prompts=[[BLOCK.encode()]], runs_model=False))
    assert score(router, BLOCK) == 0


PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 1024, 512)
JPEG = b"\xff\xd8\xff\xe0\0\4..\xff\xc0\0\x11\x08" + struct.pack(">HH", 256, 1024)


@pytest.mark.parametrize(
    ("data", "tokens"), [(PNG, 512), (JPEG, 256), (JPEG[:9], 225), (b"?", 225)]
)
def test_an_image_counts_by_its_size(data, tokens):
    router = one_server()
    url = "data:image/x;base64," + base64.b64encode(data).decode()
    estimate = router.dispatcher.scheduler.plugins[0]
    assert estimate.tokens(parsed("chat", {"messages": [user(image(url))]})).total == 1 + tokens


@pytest.mark.parametrize(("context", "matched"), [(262_144, 200_000), (None, 131_072)])
def test_a_prompt_is_matched_as_far_as_the_servers_context_goes(context, matched):
    server = endpoint("a", cache_tokens=1_000_000)
    server.models = {"base": {"id": "base", "max_model_len": context}}
    router, prompt = Router([{"type": "prefix-cache-scorer"}], [server]), "word" * 200_000
    router.send(prompt).finish()
    cycle = router.send(prompt).legs[0].cycle
    (index,) = (p for p in router.dispatcher.scheduler.plugins if p.type.startswith("approx"))
    assert index.cached_tokens(cycle) == {server: matched}


REPEATS = {  # The prompts, their tokens, the engine's block, and the hit when they come again.
    "less than a block of the index": (["word" * 25], 25, 16, 16),
    "less than a block of the engine": (["hi"], 1, 16, 0),
    "the last token is computed": (["word" * 256], 256, 16, 240),
    "an engine that lists no block": (["word" * 25], 25, 0, 25),
    "a batch": (["word", "term"], 2, 0, 2),
}


@pytest.mark.parametrize(("prompts", "tokens", "block", "hit"), REPEATS.values(), ids=REPEATS)
def test_a_repeated_prompt_has_no_more_cached_than_an_engine_can_have(prompts, tokens, block, hit):
    server = endpoint("a", block_tokens=block)
    router = Router(preset_text("default"), [server])
    router.send(parsed("completions", {"prompt": prompts})).finish()
    (leg,) = router.send(parsed("completions", {"prompt": prompts})).legs
    (index,) = (p for p in router.dispatcher.scheduler.plugins if p.type.startswith("approx"))
    assert index.cached_tokens(leg.cycle) == {server: hit}
    # What the default policy expects the server to compute.
    assert leg.cycle.data[leg].new == tokens - hit
