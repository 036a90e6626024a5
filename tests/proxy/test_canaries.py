import json
import os
from collections import Counter

import pytest

from tests.harness import PROMPT, until
from warmroute.core import Request
from warmroute.core.admission.objectives import Split
from warmroute.wire import apis, body, conversations

SYSTEM = "You write SQL. " * 500
KEYS = range(4000)


def turns(question, count):
    later = [{"role": "assistant", "content": "ok"}, {"role": "user", "content": "more"}]
    return [{"role": "user", "content": question}, *later * count]


def after(*opening):
    return lambda q, n: {"messages": [*opening, *turns(q, n)], "tools": [{"name": "t"}] * n}


def transcript(user, assistant):
    return lambda q, n: {"prompt": f"{SYSTEM}{user}{q}{assistant}" + f"ok{user}more{assistant}" * n}


def tool_calls(question, count):
    calls = [{"type": "function_call", "name": "f"}, {"type": "function_call_output"}] * count
    return {"input": [*turns(question, 0), *calls] if count else question, "instructions": SYSTEM}


CHAT, TEXT = b"/v1/chat/completions", b"/v1/completions"
CONVERSATIONS = {
    "chat": (CHAT, after({"role": "system", "content": SYSTEM})),
    "a greeting first": (CHAT, after({"role": "assistant", "content": "Hello"})),
    "context as a user message": (CHAT, after({"role": "user", "content": SYSTEM})),
    "messages": (b"/v1/messages", lambda q, n: {"system": SYSTEM, "messages": turns(q, n)}),
    "responses": (b"/v1/responses", tool_calls),
    "ChatML": (TEXT, transcript("<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n")),
    "Mistral": (TEXT, transcript("[INST]", "[/INST]")),
    "transcript": (TEXT, transcript("\nUser: ", "\nAssistant:")),
}


def key(path, fields, headers=None):
    request, data = Request("id", headers=headers or {}), json.dumps(fields).encode()
    body.read(data, apis.table(())[path], request, 64)
    return conversations.key(request, data, 64)


@pytest.mark.parametrize(("path", "turn"), CONVERSATIONS.values(), ids=CONVERSATIONS)
def test_each_conversation_keeps_a_key_of_its_own(path, turn):
    keys = [{key(path, turn(f"question {q}", n)) for n in range(3)} for q in range(5)]
    assert [len(each) for each in keys] == [1] * 5
    assert len(set.union(*keys)) == 5


def test_prompts_without_turns_differ_after_a_long_shared_start():
    assert key(TEXT, {"prompt": SYSTEM + "a"}) != key(TEXT, {"prompt": SYSTEM + "b"})


def test_the_session_header_outranks_the_prompt():
    one, two = {b"x-session-id": b"1"}, {b"x-session-id": b"\xff"}
    assert key(TEXT, {"prompt": "a"}, one) == key(TEXT, {"prompt": "b"}, one)
    assert key(TEXT, {"prompt": "a"}, one) != key(TEXT, {"prompt": "a"}, two)


@pytest.mark.parametrize("odd", [[], [1, None], {"a": 1}, 7, [{"role": []}], "\ud800"])
def test_a_malformed_prompt_still_has_a_key(odd):
    for path, name in ((CHAT, "messages"), (b"/v1/responses", "input"), (TEXT, "prompt")):
        assert 0 <= key(path, {name: odd}) < 2**64


def test_shares_follow_the_weights_in_any_order_of_targets():
    picks = list(map(Split("abc", [70, 25, 5]).pick, KEYS))
    shares = {name: count / len(KEYS) for name, count in Counter(picks).items()}
    assert shares == pytest.approx({"a": 0.7, "b": 0.25, "c": 0.05}, abs=0.02)
    assert picks == list(map(Split("cba", [5, 25, 70]).pick, KEYS))


def test_raising_a_weight_moves_conversations_only_to_that_target():
    before, raised = Split("abc", [45, 45, 10]), Split("abc", [35, 35, 30])
    moved = [raised.pick(k) for k in KEYS if raised.pick(k) != before.pick(k)]
    assert set(moved) == {"c"}
    assert len(moved) / len(KEYS) == pytest.approx(0.2, abs=0.02)


@pytest.fixture
def canary(lab, tmp_path):
    async def start(weights, **settings):
        targets = [{"modelRewrite": name, "weight": weight} for name, weight in weights.items()]
        rules = [{"matches": [{"model": {"value": "sql"}}], "targets": targets}]
        head = {"apiVersion": "llm-d.ai/v1alpha2", "kind": "InferenceModelRewrite"}
        (path := tmp_path / "rules.yaml").write_text(json.dumps(head | {"spec": {"rules": rules}}))
        servers = await lab.vllm(adapters=["v1", "v2"])
        router = await lab.router(*servers, objectives_file=path, **settings)
        await until(lambda: router.fleet.lists("v1"))
        return router

    return start


async def ask(router, sessions, prompt="hi"):
    for session in range(sessions):
        fields = PROMPT | {"model": "sql", "prompt": prompt}
        assert (await router.post(fields, headers={"x-session-id": str(session)})).status == 200


async def answered_by(router, version):
    labels = {"model_name": "sql", "target_model_name": version}
    return await router.metric("llm_d_epp_request_total", **labels)


async def test_replicas_agree_and_logs_and_metrics_name_the_version(canary, tmp_path):
    versions = []
    for prompt in ("first", "second"):
        log = tmp_path / f"{prompt}.jsonl"
        router = await canary({"v1": 1, "v2": 1}, access_log=os.open(log, os.O_CREAT | os.O_WRONLY))
        await ask(router, 16, prompt)
        await until(lambda log=log: log.read_text().count("\n") == 16)
        lines = [json.loads(line) for line in log.read_text().splitlines()]
        assert {line["client_model"] for line in lines} == {"sql"}
        versions.append([line["model"] for line in lines])
        assert 0 < await answered_by(router, "v2") == versions[-1].count("v2") < 16
    assert versions[0] == versions[1]


async def test_weight_0_gets_nothing_and_a_missing_target_is_skipped(canary, caplog):
    router = await canary({"v1": 1, "v2": 0, "typo": 100})
    await ask(router, 12)
    assert await answered_by(router, "v1") == 12
    assert caplog.text.count("no server has 'typo'") == 1


@pytest.mark.parametrize(("weights", "listed"), [({"v1": 1}, 1), ({"v1": 0, "typo": 1}, 0)])
async def test_an_alias_is_listed_while_it_can_be_served(canary, weights, listed):
    router = await canary(weights)
    names = [entry["id"] for entry in (await router.get("/v1/models")).json["data"]]
    assert names.count("sql") == listed
    assert (await router.post(PROMPT | {"model": "sql"})).status == (200 if listed else 404)
