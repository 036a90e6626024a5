"""What one reply's bytes and their times come to, on a made-up clock."""

import json
from math import isnan
from statistics import mean
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmroute.loadgen import call as module
from warmroute.loadgen.call import TOO_LONG, Call
from warmroute.loadgen.request_spec import RequestSpec
from warmroute.loadgen.tokens import Counter
from warmroute.loadgen.typed_call import TypedCall
from warmroute.report.lifecycle import good, measures
from warmroute.report.results import Results, Row
from warmroute.wire import apis, keep_alives

STREAM = SimpleNamespace(status=200, headers=[(b"content-type", b"text/event-stream")])
DONE = b"data: [DONE]\n\n"


def event(text, reason=None, **delta):
    choice = {"delta": {"content": text, **delta}, "finish_reason": reason}
    return b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode()


def usage(tokens):
    counts = {"prompt_tokens": 9, "completion_tokens": tokens}
    return b"data: %b\n\n" % json.dumps({"choices": [], "usage": counts}).encode()


def heard(pieces, reply=STREAM, prompt_tokens=9, context=0, kind=Call):
    """Piece N arrives at time N."""
    ask, row = RequestSpec((), 20, prompt_tokens), Row(0, "", 0, 0, 1)
    call = kind(row, ask, False, Counter(), lambda _: None, context, True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "monotonic", iter(range(len(pieces))).__next__)
        for number, piece in enumerate(pieces, 1):
            call.on_data(reply, piece, number == len(pieces))
    return call


TEXT, EMPTY, ROLE, END = event("x"), event(""), event("", role="assistant"), event("", "length")
OPENCODE_KEEP_ALIVE = keep_alives.for_client(apis.CHAT, {b"user-agent": b"opencode/1"})
STREAMS = {
    "the last 16 of 20 are empty": ([TEXT] * 4 + [EMPTY] * 15 + [END, usage(20)], range(20)),
    "the end has an event of its own": ([TEXT, EMPTY, END, usage(2)], [0, 1]),
    "the role is no token": ([ROLE, TEXT, EMPTY, END, usage(3)], [1, 2, 3]),
    "the first token is empty": ([ROLE, EMPTY, TEXT, END, usage(2)], [1, 2]),
    "all are empty": ([EMPTY, EMPTY, END, usage(3)], [0, 1, 2]),
    "keep-alives": ([EMPTY, b": ping\n\n", EMPTY, TEXT, TEXT, END, usage(2)], [3, 4]),
    "a router's keep-alives, as many as the tokens that shared events": (
        [keep_alives.COMMENT, OPENCODE_KEEP_ALIVE, ROLE, TEXT, event("x", "length"), usage(3)],
        [3, 4],
    ),
    "a keep-alive before batches": ([EMPTY, TEXT, event("x", "length"), usage(9)], [1, 2]),
    "no usage": ([ROLE, EMPTY, TEXT, EMPTY, END], [2, 3]),
}


@pytest.mark.parametrize(("pieces", "times"), STREAMS.values(), ids=STREAMS)
def test_tokens_without_text_are_timed(pieces, times):
    call = heard([*pieces, DONE])
    assert (call.row.cause, call.times) == ("", list(times))
    assert (call.row.first_token, call.row.last_token) == (times[0], times[-1])


@given(st.lists(st.text('ab "\\\né:', max_size=4), min_size=1, max_size=8), st.integers(1, 300))
def test_however_a_stream_is_cut_each_token_is_timed_and_the_answer_is_whole(texts, size):
    events = [ROLE, event("", reasoning="hm"), *map(event, texts), END, usage(len(texts) + 1), DONE]
    whole = b"".join(events)
    call = heard([whole[at : at + size] for at in range(0, len(whole), size)])
    assert (len(call.times), call.answer()) == (len(texts) + 1, "".join(texts))


def test_text_that_looks_like_an_event_is_one_token():
    call = heard([event('data: "text": "x" data:') + event("y"), END, usage(2), DONE])
    assert (call.times, call.answer()) == ([0, 0], 'data: "text": "x" data:y')


def typed_event(text):
    delta = {"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}}
    return b"data: %b\n\n" % json.dumps(delta).encode()


def typed_end(tokens):
    end = {"delta": {"stop_reason": "max_tokens"}, "usage": {"output_tokens": tokens}}
    return b"data: %b\n\n" % json.dumps(end).encode()


BATCHES = {  # tokens in each event, and whether each of them has an event in one packet
    "one at a time": ([1] * 20, False),
    "five at a time": ([5] * 4, False),
    "one, and then fives": ([1, 5, 5, 5], False),
    "half of them held back": ([10] + [1] * 10, False),
    "longer than the sample": ([40] + [2] * 50, False),
    "a proxy joins the first events": ([10] + [1] * 10, True),
}


@pytest.mark.parametrize("kind", [Call, TypedCall])
@pytest.mark.parametrize(("sizes", "joined"), BATCHES.values(), ids=BATCHES)
def test_a_token_a_second_is_timed_as_that_however_tokens_are_batched(kind, sizes, joined):
    write, tokens = (event if kind is Call else typed_event), sum(sizes)
    pieces = [ROLE if kind is Call else b": ping\n\n"]
    for size in sizes:
        pieces += [b"\n"] * (size - 1)
        pieces.append(write(" word") * size if joined else write(" word" * size))
    pieces[-1] += END + usage(tokens) + DONE if kind is Call else typed_end(tokens)
    call, results = heard(pieces, kind=kind), Results()
    results.add([call.row])
    ttft, tpot = (measures(results.table(), name)[0] for name in ("ttft", "tpot"))
    assert (call.row.cause, ttft, tpot, mean(call.gaps())) == ("", sizes[0], 1, 1)


def test_an_answer_in_one_event_has_no_time_per_token_and_misses_no_target_for_it():
    call, results = heard([ROLE, event(" word" * 20), END, usage(20), DONE]), Results()
    results.add([call.row])
    assert isnan(measures(results.table(), "tpot")[0]) and not call.gaps()
    assert good(results.table(), {"tpot": 0.001}).all()


SAYS_SO = "This model's maximum context length is 1000 tokens."
REFUSALS = {  # status, message, our estimate of the prompt, listed context, whether it is excused
    "over by our count": (400, "no", 990, 1000, True),
    "over by the server's": (400, SAYS_SO, 700, 1000, True),
    "under the listed limit": (400, SAYS_SO, 1500, 8000, False),
    "nothing listed": (400, SAYS_SO, 1500, 0, False),
    "another complaint": (400, "no", 700, 1000, False),
    "a crash": (500, "no", 1500, 1000, False),
}


@pytest.mark.parametrize("case", REFUSALS.values(), ids=REFUSALS)
def test_only_a_refusal_past_the_listed_context_is_excused(case):
    status, message, tokens, context, is_excused = case
    body = json.dumps({"error": {"message": message}}).encode()
    cause = heard([body], SimpleNamespace(status=status, headers=[]), tokens, context).row.cause
    assert cause and (cause == TOO_LONG) == is_excused
