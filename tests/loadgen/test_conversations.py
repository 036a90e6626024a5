import json
from collections import defaultdict
from itertools import pairwise

import pytest

from warmroute.core import Refusal
from warmroute.loadgen import conversations
from warmroute.loadgen.conversations import Seat, User
from warmroute.loadgen.schema import ConversationReplay
from warmroute.mock import failures
from warmroute.workload.words import Writer

CHATS = ["--turns", 3, "--input-tokens", 32, "--output-tokens", 64]


def by_conversation(seen):
    found = defaultdict(list)
    for each in seen:
        found[next(m["content"] for m in each.body["messages"] if m["role"] == "user")].append(each)
    return list(found.values())


def assert_carry_the_answers(chats, think_seconds=0.0):
    for turns in chats:
        for before, after in pairwise(turns):
            answer = {"role": "assistant", "content": before.answer}
            assert after.body["messages"][:-1] == [*before.body["messages"], answer]
            assert after.body["model"] == before.body["model"]
            assert after.at - before.at >= think_seconds


@pytest.mark.parametrize(("api", "real"), [("completion", [0, 80, 176]), ("chat", [0, 96, 192])])
def test_the_prefix_cache_hits_a_real_answer_and_misses_a_made_up_one(run, api, real):
    def cached(*flags, **config):
        outcome = run(
            "--concurrency", 1, "--requests", 3, "--per-request", "--api", api, *flags, **config
        )
        rows = json.loads((outcome.folder / "per_request_lifecycle_metrics.json").read_text())
        return [row["info"]["cached_tokens"] for row in rows]

    shape = {"num_groups": 1, "num_prompts_per_group": 1, "enable_multi_turn_chat": True}
    shape |= {"system_prompt_len": 0, "question_len": 32, "output_len": 64}
    data = {"type": "shared_prefix", "shared_prefix": shape}
    assert cached(data=data) == [0, 32, 128]
    # In whole blocks, and without an answer's last token, which never passes through the model.
    assert cached("--real-answers", data=data) == real


@pytest.mark.parametrize("load", [["--rate", 1000, "--users", 4], ["--concurrency", 4]])
def test_turns_wait_for_their_answers_and_think(run, engine, load):
    flags = ["--real-answers", "--think-time", "30ms", "--api", "chat", "--workers", 2]
    outcome = run(*CHATS, *flags, *load, "--requests", 24, "--split", "a=0.75,b=0.25")
    chats = by_conversation(engine.seen)
    assert outcome.counts == (24, 0) and [len(turns) for turns in chats] == [3] * 8
    assert sum(body["model"] == "a" for body in engine.bodies) == 18
    assert_carry_the_answers(chats, 0.029)
    assert ("turns left after their scheduled time" in outcome.output) == ("--rate" in load)


def test_the_chat_workload_with_real_answers(run, engine):
    flags = ["--real-answers", "--api", "chat", "--no-stream", "--seed", 1]
    outcome = run("--workload", "chat", *flags, "--concurrency", 8, "--requests", 70)
    chats = by_conversation(engine.seen)
    assert outcome.counts == (70, 0) and max(map(len, chats)) > 1
    assert_carry_the_answers(chats)


def test_sharegpt_s_questions_go_with_real_answers_of_the_recorded_length(run, engine, tmp_path):
    def chat(name):
        said = [("gpt", "cut off"), ("human", f"{name}?"), ("gpt", "a" * 12), ("human", "And?")]
        return {"conversations": [{"from": r, "value": v} for r, v in [*said, ("gpt", "b" * 20)]]}

    (tmp_path / "chats").write_text(json.dumps([*map(chat, "wxyz")]))
    run("--data", "chats", "--real-answers", "--api", "chat", "--concurrency", 2, "--requests", 8)
    chats = by_conversation(engine.seen)
    assert [[turn.body["max_tokens"] for turn in turns] for turns in chats] == [[3, 5]] * 4
    assert_carry_the_answers(chats)


def test_a_conversation_goes_on_without_its_failed_turn(run, engine):
    def fail_the_second(_engine):
        if len(engine.seen) == 2:
            raise Refusal(503, "Busy", "busy")

    engine._fault_for_request = fail_the_second
    outcome = run(*CHATS, "--real-answers", "--api", "chat", "--concurrency", 1, "--requests", 3)
    first, failed, third = engine.seen
    assert outcome.counts == (2, 1) and "1 turns got no whole answer" in outcome.output
    assert_carry_the_answers([[first, third]])
    assert third.body["messages"][-1] != failed.body["messages"][-1]


def test_a_session_s_token_and_id_go_with_its_later_turns(run, engine, monkeypatch):
    sent, generate = [], engine._stream

    async def note(http, *rest):
        sent.append((http.headers["x-session"], http.headers.get("x-token")))
        return await generate(http, *rest)

    engine._stream = note
    monkeypatch.setitem(failures.STREAM_HEADERS, "x-token", "t")
    api = {"streaming": True, "session_id_header_key": "x-session"}
    api["session_token_header_key"] = "X-Token"
    run(*CHATS, "--real-answers", "--concurrency", 1, "--requests", 4, api=api)
    sessions, tokens = zip(*sent, strict=True)
    assert tokens == (None, "t", "t", None) and len(set(sessions[:3])) == 1 < len(set(sessions))


@pytest.mark.parametrize(("system", "kept", "turns"), [(100, 100, 2), (5000, 600, 0)])
def test_old_turns_and_then_the_system_prompt_give_way_to_the_context(system, kept, turns):
    sizes = {"input_tokens_per_turn": 100, "output_tokens_per_turn": 100}
    spec = ConversationReplay(shared_system_prompt_len=system, **sizes)
    script = conversations.replay(spec, 1, Writer(1))
    user = User("", script.turns(Seat(0, "", 0)), "", fits_tokens=1000)
    for number in range(6):
        ask = user.ask()
        user.hear(f"answer {number}", 100)
    assert user.was_trimmed and ask.prompt_tokens == kept + 200 * turns + 100
    assert len(ask.messages[0][1]) == 4 * kept
    assert [text for _, text in ask.messages[2::2]] == ["answer 3", "answer 4"][:turns]
