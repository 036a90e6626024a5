"""A turn that is read with the help of the one before must read as it would alone."""

import dataclasses
import gc
import json
from random import Random

import pytest

from benchmarks import agent_requests
from warmroute.core import Cycle, Endpoint, Leg, Refusal, Request
from warmroute.core.api import hashing
from warmroute.core.api.long_prompt import LongPrompt
from warmroute.core.fleet import stalls
from warmroute.wire import apis, body, repeats
from warmroute.wire.repeats import Repeats

DEPTH = 32
APIS = {"chat": apis.CHAT, "Messages": apis.MESSAGES, "Responses": apis.RESPONSES}


@pytest.fixture(autouse=True)
def small_bodies_count_as_long(monkeypatch):
    monkeypatch.setattr(repeats, "LEAST_BYTES", 1000)


@pytest.fixture
def decoded(monkeypatch):
    """The size of each body that has been decoded."""
    sizes, loads = [], body.loads
    monkeypatch.setattr(body, "loads", lambda text: sizes.append(len(text)) or loads(text))
    return sizes


def session(name, seed=0, calls=14):
    tools = [(f"tool_{n}", "It does one thing. " * 40, {"type": "object"}) for n in range(3)]
    return agent_requests.APIS[name](Random(seed), "You write code. " * 50, tools, calls)


def reader():
    return Repeats(Random(0).randbytes(32), DEPTH)


def read(data, api, known=None, team="", check=None):
    request, found = Request(), known.read(data, api, team) if known else None
    return request, body.read(data, api, request, DEPTH, check=check, decoded=found)


def facts(data, api, known=None, block_bytes=256):
    """All that routing learns from a body."""
    try:
        request, forwarded = read(data, api, known)
    except Refusal as refusal:
        return refusal.message
    prompt = request.prompts[0]
    if type(prompt) is LongPrompt:
        blocks, size = list(prompt.chain(7, block_bytes)), prompt.size
        text = b"".join(prompt)
    else:
        text = b"".join(part if type(part) is bytes else part.digest for part in prompt)
        blocks, size = hashing.chain(text, 7, block_bytes, len(text)), len(text)
    names = (each.name for each in dataclasses.fields(request) if each.name != "prompts")
    others = {name: getattr(request, name) for name in names}
    return text, size, blocks, bytes(forwarded), others


@pytest.mark.parametrize("name", APIS)
def test_a_turn_decodes_little_more_than_what_it_adds(name, decoded):
    agent, known = session(name, calls=100), reader()
    for turn in range(12):
        agent.grow()
        decoded.clear()
        prompt = read(data := agent.body(), APIS[name], known)[0].prompts[0]
        hashes = list(prompt.chain(7, 256)), prompt.digest
        assert sum(decoded) < len(data) / 10 if turn else decoded == [len(data)]
        alone = read(data, APIS[name], reader())[0].prompts[0]
        assert hashes == (list(alone.chain(7, 256)), alone.digest)


def test_the_watch_for_hung_servers_decodes_no_long_prompt(decoded):
    agent, known, endpoint = session("chat", calls=100), reader(), Endpoint("a")
    read(agent.body(), apis.CHAT, known)
    agent.grow()
    request, _ = read(agent.body(), apis.CHAT, known)
    request.size = 1
    decoded.clear()
    leg = Leg(Cycle(request, [endpoint], 0.0, Random(0)), "", endpoint)
    assert 0 < stalls._prompt_seconds(endpoint, [leg]) < stalls.MEDIA_FETCH_SECONDS
    assert decoded == []


def changed(rng, data, field):
    """What clients do between turns, and what a careless one might."""
    fields = json.loads(data)
    items, tools = fields[field], fields["tools"]
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    said = {"role": "user", "content": "Go on."}
    rng.choice(
        [
            lambda: items.insert(rng.randrange(len(items)), said),
            lambda: items.insert(rng.randrange(len(items)), {"role": "system", "content": "Note"}),
            lambda: items.insert(rng.randrange(len(items)), {"role": "user", "content": [image]}),
            lambda: items.insert(rng.randrange(len(items)), json.loads("[" * 40 + "]" * 40)),
            lambda: items.__delitem__(slice(rng.randrange(len(items)), None)),
            lambda: items.__setitem__(-rng.randint(1, 6), said),
            lambda: tools.append({"type": "web_search"}),
            lambda: fields.pop("tools"),
            lambda: fields.update(system="Be brief.", instructions="Be brief."),
            lambda: fields.update(previous_response_id="resp_1"),
            lambda: fields.update(kv_transfer_params={}, lora_path="other"),
            lambda: fields.update(temperature=float("nan")),
            lambda: fields.update({field: [said], "inner": {field: items}}),
            lambda: fields.update(tools=[{"name": "other"}], inner={"tools": tools}),
        ]
    )()
    pairs = list(fields.items())
    if rng.random() < 0.3:
        rng.shuffle(pairs)
    return json.dumps(dict(pairs), separators=(",", ":"), ensure_ascii=False).encode()


@pytest.mark.parametrize("least_new_bytes", [0, repeats._LEAST_NEW_BYTES])
@pytest.mark.parametrize("name", APIS)
def test_no_change_between_turns_makes_a_body_read_otherwise_than_alone(
    name, least_new_bytes, monkeypatch
):
    monkeypatch.setattr(repeats, "_LEAST_NEW_BYTES", least_new_bytes)
    api, rng, known = APIS[name], Random(name), reader()
    for seed in range(15):
        agent, spaced = session(name, seed), rng.random() < 0.2
        for _ in range(4):
            agent.grow()
            data = (
                changed(rng, agent.body(), api.turns_field) if rng.random() < 0.5 else agent.body()
            )
            if spaced:
                data = json.dumps(json.loads(data), indent=1).encode()
            if rng.random() < 0.1:
                at = rng.randrange(len(data))
                data = data[:at] + rng.choice([b"", b'"', b"]", b"x"]) + data[at + 1 :]
            elif rng.random() < 0.1:
                data = data[:-1] + b',"%b":["A second list."]}' % api.turns_field.encode()
            assert facts(bytearray(data), api, known) == facts(data, api)


def test_what_earlier_turns_say_of_system_messages_and_tools_is_not_forgotten():
    agent, known = session("Messages"), reader()
    agent.encoded.insert(2, b'{"role":"system","content":"A reminder."}')
    agent.tools = agent.tools[:-1] + b',{"type":"web_search"}]'
    for _ in range(3):
        agent.grow()
        assert facts(data := agent.body(), apis.MESSAGES, known) == facts(data, apis.MESSAGES)


def test_no_turn_of_an_agent_with_tools_has_its_events_batched():
    agent, known = session("chat"), reader()
    for _ in range(3):
        agent.grow()
        request, _ = read(agent.body(), apis.CHAT, known)
        assert request.stream and not request.may_batch_events


def test_a_block_that_its_client_has_named_is_always_shown_whole_to_a_team_s_check():
    agent, known, shown = session("chat"), reader(), []
    for turn in range(4):
        agent.grow()
        if turn == 1:
            agent.encoded.append(b'{"role":"user","content":[{"type":"text","uuid":"a"}]}')
        read(
            data := agent.body(), apis.CHAT, known, check=lambda fields: shown.append(fields) or {}
        )
        assert shown[-1] == json.loads(data)


def test_one_team_s_turn_spares_another_nothing(decoded):
    data, known = session("chat").body(), reader()
    for team in ("red", "blue", "red"):
        read(data, apis.CHAT, known, team)
    assert decoded[:2] == [len(data)] * 2
    assert decoded[2] < len(data) / 2


def test_one_team_cannot_reach_another_s_conversation_by_a_hash_that_collides(decoded, monkeypatch):
    monkeypatch.setattr(repeats, "xxh3_64_intdigest", lambda *_: 1)
    test_one_team_s_turn_spares_another_nothing(decoded)


def test_a_new_system_prompt_cannot_pass_for_the_old_one_by_a_hash_that_collides(monkeypatch):
    monkeypatch.setattr(repeats, "xxh3_64_intdigest", lambda *_: 1)
    data, known = session("Messages").body(), reader()
    read(data, apis.MESSAGES, known)
    data = data[:-1] + b',"system":"Another."}'
    assert facts(data, apis.MESSAGES, known) == facts(data, apis.MESSAGES)


def test_none_of_a_client_s_text_is_kept():
    agent, known = session("chat"), reader()
    for _ in range(3):
        agent.grow()
        read(agent.body(), apis.CHAT, known)[0].prompts[0].chain(7, 256)
    level, kept = list(known._seen.entries.values()), []
    assert len(level) == 1
    while level := [each for each in gc.get_referents(*level) if not isinstance(each, type)]:
        kept += [each for each in level if isinstance(each, str | bytes | bytearray)]
    assert max(map(len, kept)) <= 16
