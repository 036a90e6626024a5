import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.wire.reciter import ANSWER, QUESTION, Reciter, encode, heard
from warmroute.front import kept_streams
from warmroute.front.kept_streams import MemoryBudget, ReplayBuffer
from warmroute.wire import apis, continuation, sse, transcript
from warmroute.wire.continuation import Continuation, Tokenized
from warmroute.wire.splice import Splice
from warmroute.wire.transcript import CannotContinue

USER = {"role": "user", "content": QUESTION}
CHAT = {"model": "m", "stream": True, "messages": [USER]}
TEXT = {"model": "m", "stream": True, "prompt": QUESTION}
USAGE = {"stream_options": {"include_usage": True}}
OWN = {"continue_final_message": True, "add_generation_prompt": False}
REQUESTS = {
    "chat": CHAT,
    "chat with usage": CHAT | USAGE,
    "chat with a limit": CHAT | USAGE | {"max_tokens": 9, "min_tokens": 9},
    "chat with both limits": CHAT | USAGE | {"max_tokens": 3, "max_completion_tokens": 11},
    "running usage": CHAT
    | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    "own last message": CHAT
    | USAGE
    | OWN
    | {"messages": [USER, {"role": "assistant", "content": "\nIt is"}]},
    "own last message in parts": CHAT
    | OWN
    | {"messages": [USER, {"role": "assistant", "content": [{"type": "text", "text": "\nIt"}]}]},
    "completion of 16 by default": TEXT | USAGE,
    "completion to its end": TEXT | USAGE | {"max_tokens": 100},
    "echo": TEXT | USAGE | {"echo": True},
    "token ids": TEXT | USAGE | {"prompt": encode(QUESTION)},
    "a list of one prompt": TEXT | {"prompt": [QUESTION]},
}


def plan(engine, fields, events):
    api = apis.CHAT if "messages" in fields else apis.COMPLETIONS
    sent = transcript.read(events)
    if (end := continuation.missing_end(fields, sent)) is not None:
        return end
    continuation.check(api, fields, events, bool(sent.finish_reason))
    rest = Continuation(api, json.dumps(fields).encode(), fields, sent)
    answers = {name: engine.tokenize(json.loads(q)) for name, q in rest.questions().items()}
    counted = {k: Tokenized(a["tokens"], a["max_model_len"]) for k, a in answers.items()}
    refusal = engine.refusal(json.loads(rest.limit_question()))
    return rest.plan(counted, continuation.limit_told(refusal))


def whole_events(stream):
    return stream[: stream.rfind(b"\n\n") + 2] if b"\n\n" in stream else b""


def first(stream, count):
    return b"".join(event + b"\n\n" for event in stream.split(b"\n\n")[:-1][:count])


def continued(engine, fields, sent, cuts=()):
    """`cuts` has the share of each later server's stream that arrives."""
    for share in (*cuts, 1):
        step = plan(engine, fields, sent)
        if isinstance(step, bytes):
            return sent + step
        stream = engine.stream(json.loads(step.body))
        sent += Splice(step.seam).feed(whole_events(stream[: int(len(stream) * share)]))
    return sent


@pytest.mark.parametrize("engine", [Reciter(), Reciter(tokens_per_event=3), Reciter(trims=True)])
@pytest.mark.parametrize("fields", REQUESTS.values(), ids=REQUESTS)
def test_a_cut_after_any_event_is_not_heard(engine, fields):
    whole = engine.stream(fields)
    for count in range(2, whole.count(b"\n\n") + 1):
        assert heard(continued(engine, fields, first(whole, count))) == heard(whole), count


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.sampled_from(list(REQUESTS.values())),
    st.builds(Reciter, tokens_per_event=st.integers(1, 4), trims=st.booleans()),
    st.lists(st.floats(0, 1), min_size=1, max_size=4),
)
def test_several_cuts_at_any_byte_are_not_heard(fields, engine, cuts):
    whole = engine.stream(fields)
    sent = max(first(whole, 2), whole_events(whole[: int(len(whole) * cuts[0])]), key=len)
    assert heard(continued(engine, fields, sent, cuts[1:])) == heard(whole)


def test_text_that_the_engine_held_back_for_a_stop_string_is_not_lost():
    engine, fields = Reciter(), CHAT | {"stop": ["END of"]}
    whole = engine.stream(fields)
    assert heard(whole)["text"] == ANSWER.partition("END")[0]
    for count in range(2, whole.count(b"\n\n")):
        assert heard(continued(engine, fields, first(whole, count))) == heard(whole)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_broken_word_is_written_again(temperature):
    engine, fields = Reciter(), CHAT | {"stop": ["STOP"], "temperature": temperature}
    whole = engine.stream(fields)
    step = plan(engine, fields, first(whole, 6))
    assert json.loads(step.body)["messages"][-1]["content"] == "\nIt is in"
    for count in range(2, whole.count(b"\n\n")):
        assert heard(continued(engine, fields, first(whole, count))) == heard(whole)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("other", ["\nIt is in Zagreb today.", "\nIt is in"])
def test_a_word_that_comes_out_differently_is_not_joined_to_its_first_half(other, temperature):
    fields = CHAT | {"stop": ["STOP"], "temperature": temperature}
    sent = first(Reciter().stream(fields), 6)
    with pytest.raises(CannotContinue, match="differently"):
        continued(Reciter(other), fields, sent)


def test_a_text_without_spaces_goes_on_only_if_its_events_end_with_tokens():
    engine = Reciter("日本" * 50)
    sent = first(engine.stream(CHAT), 80)
    with pytest.raises(CannotContinue, match="inside a token"):
        plan(engine, CHAT | {"stop": ["STOP"]}, sent)
    assert heard(continued(engine, CHAT | {"stop": ["!"]}, sent))["text"] == engine.answer


def test_a_limit_that_is_set_on_the_server_does_not_start_again():
    engine, fields = Reciter(default_max_tokens=7), CHAT | USAGE
    whole = engine.stream(fields)
    assert heard(whole)["finish"] == ["length"]
    for count in range(2, whole.count(b"\n\n")):
        assert heard(continued(engine, fields, first(whole, count))) == heard(whole)


def test_a_continued_answer_says_so_beside_its_finish_reason():
    stream = continued(Reciter(), CHAT, first(Reciter().stream(CHAT), 3))
    (marked,) = [e for e in sse.payloads(stream) if b'"warmroute_continued":true' in e]
    assert json.loads(marked)["choices"][0]["finish_reason"] == "stop"


def test_reasoning_effort_switches_thinking_for_the_count_as_it_does_for_the_chat():
    engine, fields = Reciter(no_thinking="<think>\n\n</think>\n\n"), CHAT | {"max_tokens": 9}
    sent = first(Reciter().stream(CHAT), 3)
    step = plan(engine, fields | {"reasoning_effort": "none"}, sent)
    assert json.loads(step.body)["max_tokens"] == 7
    own = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}
    with pytest.raises(CannotContinue, match="template"):
        plan(engine, fields | own, sent)


def test_a_stop_string_that_is_kept_in_the_answer_is_found_across_a_cut():
    engine = Reciter()
    fields = CHAT | USAGE | {"stop": [", END of"], "include_stop_str_in_output": True}
    whole = engine.stream(fields)
    assert heard(whole)["text"].endswith("again, END of")
    for count in range(2, whole.count(b"\n\n")):
        assert heard(continued(engine, fields, first(whole, count))) == heard(whole)


def test_a_stop_string_that_the_next_server_completes_ends_the_answer():
    engine = Reciter()
    sent = first(engine.stream(CHAT), 4)
    got = heard(continued(engine, CHAT | {"stop": [" is in Z"]}, sent))
    assert (got["text"], got["finish"]) == ("\nIt is", ["stop"])


def test_an_answer_that_fills_the_context_ends_there():
    engine, fields = Reciter(max_model_len=24), CHAT | USAGE
    whole = engine.stream(fields)
    assert heard(whole)["finish"] == ["length"]
    for count in range(2, whole.count(b"\n\n")):
        assert heard(continued(engine, fields, first(whole, count))) == heard(whole)


def test_nothing_is_generated_once_the_limit_is_reached():
    engine = Reciter()
    sent = first(engine.stream(CHAT), 4)
    got = heard(sent + plan(engine, CHAT | USAGE | {"max_tokens": 3}, sent))
    assert (got["text"], got["finish"]) == ("\nIt is", ["length"])
    assert got["usage"][0]["completion_tokens"] == 3


def test_limits_fall_by_tokens_not_events_and_other_fields_stay():
    engine, fields = Reciter(tokens_per_event=3), CHAT | {"seed": 7, "top_p": 0.5}
    sent = first(engine.stream(fields), 3)
    asked = json.loads(plan(engine, fields | {"max_tokens": 20, "min_tokens": 8}, sent).body)
    messages = [USER, {"role": "assistant", "content": "\nIt is in Zürich,"}]
    assert asked == fields | OWN | {"messages": messages, "max_tokens": 14, "min_tokens": 2}


def test_an_answer_is_not_merged_into_the_last_token_of_its_prompt():
    engine = Reciter()
    step = plan(engine, TEXT, first(engine.stream(TEXT), 2))
    assert json.loads(step.body)["prompt"] == encode(QUESTION) + encode("\nIt")


def test_offsets_of_logprobs_go_on_from_the_text_so_far():
    engine = Reciter()
    step = plan(engine, TEXT | {"logprobs": 0}, first(engine.stream(TEXT), 2))
    event = {"choices": [{"text": " is", "logprobs": {"text_offset": [0]}}]}
    assert b'"text_offset":[3]' in Splice(step.seam).feed(transcript.encode(event))


OBSTACLES = [
    (CHAT | {"n": 2}, "several choices"),
    (TEXT | {"prompt": [QUESTION, QUESTION]}, "exactly one prompt"),
    (CHAT | {"response_format": {"type": "json_object"}}, "response_format"),
    (CHAT | {"structured_outputs": {"regex": "a+"}}, "structured_outputs"),
    (CHAT | {"tool_choice": "required"}, "tool_choice"),
    (CHAT | {"frequency_penalty": 0.5}, "frequency_penalty"),
    (CHAT | {"include_reasoning": False}, "withheld"),
    (CHAT | {"return_token_ids": True}, "return_token_ids"),
    (TEXT | {"logprobs": 0, "stop": "x"}, "logprobs"),
    (TEXT | {"echo": True}, "echoed prompt"),
    (CHAT | {"add_generation_prompt": False}, "not part of a message"),
]


@pytest.mark.parametrize(("fields", "reason"), OBSTACLES, ids=[why for _, why in OBSTACLES])
def test_a_request_that_would_go_wrong_is_not_continued(fields, reason):
    with pytest.raises(CannotContinue, match=reason):
        plan(Reciter(), fields, first(Reciter().stream(CHAT), 3))


@pytest.mark.parametrize(
    ("delta", "reason"),
    [({"tool_calls": [{"index": 0}]}, "tool call"), ({"reasoning": "Hm"}, "reasoning")],
)
def test_an_answer_that_a_parser_has_taken_apart_is_not_continued(delta, reason):
    with pytest.raises(CannotContinue, match=reason):
        plan(Reciter(), CHAT, transcript.encode({"choices": [{"delta": delta}]}))


def test_a_template_that_rewrites_earlier_answers_is_noticed():
    engine = Reciter(preamble="<think></think>")
    with pytest.raises(CannotContinue, match="chat template"):
        plan(engine, CHAT, first(engine.stream(CHAT), 4))


def test_a_finished_answer_gets_its_end_whatever_it_asked_for():
    engine, fields = Reciter(), CHAT | USAGE | {"response_format": {"type": "json_object"}}
    whole = engine.stream(fields)
    sent = first(whole, whole.count(b"\n\n") - 2)
    assert heard(sent + plan(engine, fields, sent)) == heard(whole)


def test_a_long_answer_is_kept_whole_in_a_small_part_of_its_size():
    answer = "".join(f" {''.join(chr(97 + int(d)) for d in str(n * 7919))}" for n in range(32_000))
    events = Reciter(answer, max_model_len=40_000).stream(CHAT).splitlines(keepends=True)
    kept = ReplayBuffer(room := MemoryBudget(1 << 20), b"body")
    for event in events:
        kept.add(event)
    assert (kept.body(), b"".join(kept.blocks())) == (b"body", b"".join(events))
    kept.release()
    kept.release()
    assert room.free == 1 << 20


def test_a_stream_without_room_gives_back_what_it_took_and_spares_the_others():
    room = MemoryBudget(2 * kept_streams.BLOCK_BYTES + 10)
    early, late = ReplayBuffer(room, b"12345"), ReplayBuffer(room, b"123456")
    late.add(b"x" * 2 * kept_streams.BLOCK_BYTES)
    with pytest.raises(CannotContinue, match="no room"):
        late.blocks()
    assert (early.body(), early.ending()) == (b"12345", b"")
    assert room.free == kept_streams.BLOCK_BYTES + 5


def test_token_ids_take_room_and_go_with_the_stream():
    kept = ReplayBuffer(room := MemoryBudget(1 << 20), b"body", [b"12345678"])
    assert room.free == (1 << 20) - kept_streams.BLOCK_BYTES - 12
    kept.release()
    assert (room.free, kept.token_ids) == (1 << 20, ())


def test_an_endless_stream_is_not_kept(monkeypatch):
    monkeypatch.setattr(kept_streams, "MAX_STREAM_BYTES", 3 * kept_streams.BLOCK_BYTES)
    kept = ReplayBuffer(room := MemoryBudget(1 << 20), b"")
    for _ in range(4 * kept_streams.BLOCK_BYTES // 64):
        kept.add(b"x" * 64)
    with pytest.raises(CannotContinue, match="too long"):
        kept.blocks()
    assert room.free == 1 << 20
