"""Files of requests, and batches, for each API."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.workload.test_reader import INPUTS, lines, read, sample
from warmroute.workload import chats
from warmroute.workload.rows import TraceError

APIS = ("chat", "messages", "responses")


def entries(api):
    return [json.loads(line) for line in (INPUTS / f"{api}-batch.jsonl").read_text().splitlines()]


def bodies(api):
    return [entry.get("body") or entry["params"] for entry in entries(api)]


FORMS = {
    "batch": lambda api: lines(*entries(api)),
    "bodies": lambda api: lines(*bodies(api)),
    "indented bodies": lambda api: "\n".join(json.dumps(each, indent=1) for each in bodies(api)),
    "a batch's own body": lambda api: json.dumps({"requests": entries(api)}),
    "that, indented": lambda api: json.dumps({"requests": entries(api)}, indent=1),
}


@pytest.mark.parametrize("api", APIS)
def test_the_same_requests_mean_the_same_in_each_api_and_form(api):
    expected = [chat[:3] for chat in sample("chat-batch.jsonl").chats]
    assert [answer for _, answer, _ in expected] == [7, 3]
    for form in FORMS.values():
        reading = read(form(api))
        assert [chat[:3] for chat in reading.chats] == expected
        assert (chats.api_of(reading.chats), list(reading.notes())) == (api, [])


def test_images_are_translated_and_thoughts_left_out():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QQ"}}
    thought = {"type": "thinking", "thinking": "hm"}
    turns = [{"role": "assistant", "content": [thought]}, {"role": "user", "content": [image]}]
    (chat,) = read(lines({"messages": turns})).chats
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,QQ"}}
    assert chat.verbatim == {"messages": [{"role": "user", "content": [part]}]}
    assert chat.original.prompt_fields == {"messages": turns}


def test_a_data_sets_system_column_is_its_system_prompt():
    (chat,) = read(lines({"system": "s", "messages": [{"role": "user", "content": "q"}]})).chats
    assert (chat.messages, chat.original) == ([("system", "s"), ("user", "q")], None)


NOTES = {
    "may be for embeddings": {"model": "m", "input": "q"},
    "a route that generates no text": {"url": "/v1/embeddings", "body": {"input": "q"}},
    "have no token limit": {"instructions": "s", "input": "q"},
    "history was stored": {"input": "q", "previous_response_id": "resp_1"},
    "and not temperature, thinking": {
        "params": bodies("messages")[1] | {"temperature": 0, "thinking": {}}
    },
}


@pytest.mark.parametrize("note", NOTES)
def test_what_is_unclear_or_left_out_is_said(note):
    assert note in "".join(read(lines(NOTES[note])).notes())


def test_an_input_that_is_only_part_of_a_prompt_is_not_taken_for_a_request():
    with pytest.raises(TraceError, match="has neither"):
        read(lines({"instruction": "Translate.", "input": "dry", "output": "sec"}))


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@settings(max_examples=100, derandomize=True)
@given(
    st.sampled_from(APIS), st.integers(0), st.sampled_from([None, 5, "", "x", [], [5], {}, [{}]])
)
def test_a_request_with_any_value_replaced_is_read_or_refused(api, number, value):
    spots = list(places(entry := entries(api)[0]))
    holder, key = spots[number % len(spots)]
    holder[key] = value
    try:
        reading = read(lines(entry))
    except TraceError as error:
        assert "dry" not in str(error)
    else:
        assert len([*map(chats.item, reading.chats)]) + reading.skipped.total() == 1
