"""Traces and data sets, in each format and container, through the one reader."""

import gzip
import json
from itertools import takewhile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from warmroute.workload import catalog, reader, rows, traces
from warmroute.workload.chats import Chat
from warmroute.workload.rows import Text, TraceError

INPUTS = Path(__file__).parents[1] / "fixtures/inputs"
TRACES_AND_DATA_SETS = sorted(
    path for path in INPUTS.iterdir() if path.suffix != ".yaml" and "adapter" not in path.name
)
AZURE_HEAD = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
RECORDING_HEAD = '{"format": "warmroute-trace", "version": 1, "block_tokens": 4}\n'


def read(content, **options):
    data = content.encode() if isinstance(content, str) else content
    return reader.read(Text.of(data), reader.Options(**options))


def sample(name):
    return read((INPUTS / name).read_bytes())


def shape(reading):
    return [(i.at, i.prompt_tokens, i.output_tokens) for i in traces.in_order(reading.items)]


def shared_tokens(one, other):
    pairs = zip(one.text(), other.text(), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))) // 4


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def request(timestamp, **more):
    return {"timestamp": timestamp, "input_length": 8, "output_length": 2} | more


def azure(count):
    return [f"2024-05-10 00:{n // 60:02}:{n % 60:02}+00:00,{n + 1},7\n" for n in range(count)]


@pytest.mark.parametrize(
    ("name", "shared"), [("bailian.jsonl", [16, 32]), ("bailian-no-hashes.jsonl", [0, 0])]
)
def test_bailian_has_seconds_blocks_of_16_and_conversations(name, shared):
    reading = sample(name)
    assert shape(reading) == [(0, 40, 12), (1.5, 30, 9), (3.25, 70, 20)]
    first, *others = reading.items
    assert [shared_tokens(first, other) for other in others] == shared
    one, two, three = (item.conversation for item in catalog.with_conversations(reading.items))
    assert one == three != two
    assert not list(reading.notes())


def test_burstgpt_has_seconds_and_its_failed_requests_are_counted():
    reading = sample("burstgpt.csv")
    assert shape(reading) == [(0, 310, 25), (3, 120, 40)]
    assert list(reading.notes()) == ["skipped 1 of 3 rows: failed request (0 response tokens)"]


def test_burstgpt_sessions_are_conversations():
    head = "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Log Type\n"
    body = [f"{n}.0,{name},3,GPT-4,9,9,log\n" for n, name in enumerate(["a", "", "", "a"])]
    assert [item.conversation for item in read(head + "".join(body)).items] == [1, 2, 3, 1]


def test_azure_2024_has_a_zone_and_not_always_a_fraction():
    text = "2024-05-10 00:00:00.750000+00:00,2162,5\n2024-05-10 00:00:01+00:00,9,6\n"
    assert shape(read(AZURE_HEAD + text)) == [(0, 2162, 5), (0.25, 9, 6)]


def test_a_json_array_is_read_as_json_lines():
    reading = sample("trace-as-json-array.json")
    assert shape(reading) == [(0, 600, 20), (0.9, 700, 30)]
    assert shared_tokens(*reading.items) == 512


def test_a_recording_names_its_block_size_and_may_end_within_a_line():
    text = RECORDING_HEAD + lines(*(request(n * 0.5, hash_ids=[1, n + 2]) for n in range(2)))
    reading = read(text + '{"timestamp": 1')
    assert shared_tokens(*reading.items) == 4
    assert (reading.skipped, reading.bad_rows) == ({"last line, cut short": 1}, 0)


FRUIT = ([("user", "Name a fruit.")], "A pear.", None)
SHAREGPT = {
    "sharegpt-bing-role.json": (FRUIT, 0),
    "sharegpt-empty-question.json": (FRUIT, 2),
    "sharegpt-starts-with-gpt.json": (
        ([("user", "Thanks, go on.")], "Next come the pears.", None),
        0,
    ),
}


@pytest.mark.parametrize("name", SHAREGPT)
def test_sharegpt_begins_with_a_question(name):
    reading, (chat, skipped) = sample(name), SHAREGPT[name]
    assert (reading.chats, reading.skipped.total()) == ([Chat(*chat)], skipped)


def test_a_batch_line_keeps_its_tools_and_ends_with_the_result_of_one():
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
    sent = [{"role": "user", "content": "q"}, call]
    sent.append({"role": "tool", "tool_call_id": "1", "content": "r"})
    body = {"messages": [*sent, {"role": "assistant", "content": "a"}], "tools": [{"type": "f"}]}
    (chat,) = read(lines({"custom_id": "1", "body": body})).chats
    assert (chat.verbatim, chat.answer) == ({"messages": sent, "tools": body["tools"]}, "a")


def test_simulated_chats_share_their_system_prompt_and_repeat_with_fresh_text():
    def chat(question):
        said = {"system": "s" * 1000, "user": question * 40, "assistant": "a" * 80}
        return {"messages": [{"role": role, "content": text} for role, text in said.items()]}

    workload = catalog.from_chats("chats", read(lines(chat("x"), chat("y"))).chats)
    items = workload.items(1000, seed=1)
    assert (items[0].prompt_tokens, items[0].output_tokens) == (260, 20)
    assert (shared_tokens(*items[:2]), shared_tokens(*items[1:3])) == (250, 0)
    assert items[-1].at == pytest.approx(1000, rel=0.1)


UNCLEAR_TIMES = {
    "fractions and no hashes": lines(request(0.0), request(1.5)),
    "Unix seconds": lines(*(request(1_700_000_000 + n, hash_ids=[n]) for n in range(2))),
}


@pytest.mark.parametrize("text", UNCLEAR_TIMES.values(), ids=UNCLEAR_TIMES)
def test_an_unclear_time_unit_needs_the_flag(text):
    with pytest.raises(TraceError, match="Give --trace-time-unit"):
        read(text)
    assert shape(read(text, time_unit="s"))[1][0] in (1, 1.5)


def test_whole_times_without_hashes_are_milliseconds_with_a_note():
    reading = read(lines(request(0), request(500)))
    assert shape(reading)[1][0] == 0.5 and "read as milliseconds" in next(reading.notes())


def test_another_block_size_needs_the_flag():
    text = lines(request(0, hash_ids=[1, 2]), request(9, hash_ids=[1, 3]))
    with pytest.raises(TraceError, match="--trace-block-tokens"):
        read(text)
    assert shared_tokens(*read(text, block_tokens=4).items) == 4


def with_bad_rows(count):
    good = azure(200)
    return AZURE_HEAD + "".join([*good[:9], *[good[9].replace(",7", ",")] * count, *good[9:]])


def test_a_few_bad_rows_are_skipped_and_counted():
    summary = read(with_bad_rows(4)).summary()
    assert (summary["requests"], summary["bad_rows"], summary["first_bad_line"]) == (200, 4, 11)


def test_many_bad_rows_are_an_error_that_names_the_first():
    with pytest.raises(TraceError, match=r"GeneratedTokens is missing \(5 of the 205") as raised:
        read(with_bad_rows(5))
    assert raised.value.line == 11


def test_a_number_with_a_comma_does_not_move_the_columns():
    reading = read(AZURE_HEAD + "".join(azure(3)).replace(",2,", ",2,048,"))
    assert (reading.bad_rows, shape(reading)) == (1, [(0, 1, 7), (2, 3, 7)])


def test_a_spreadsheets_error_is_a_bad_row_and_not_a_comment():
    text = "# Ours\nTimestamp;Request tokens;Response tokens\n0;5;5\n#N/A;6;6\n1,5;7;7\n"
    assert (read(text).bad_rows, shape(read(text))) == (1, [(0, 5, 5), (1.5, 7, 7)])


def test_a_setup_line_is_found_far_into_a_recording_and_a_bad_one_is_placed():
    text = RECORDING_HEAD + lines(request(1)) * 3000 + '{"kind": "setup", "servers": 3}\n'
    assert traces.setup(text).servers == 3
    with pytest.raises(TraceError, match="not a valid setup line") as raised:
        traces.setup(text.replace(": 3}", ": -3}"))
    assert raised.value.line == 3002


CONTAINERS = {
    "lines": lambda records: lines(*records).encode(),
    "array": lambda records: json.dumps(records).encode(),
    "indented array": lambda records: json.dumps(records, indent=2).encode(),
    "gzipped array": lambda records: gzip.compress(json.dumps(records).encode()),
    "gzipped UTF-16": lambda records: gzip.compress(lines(*records).encode("utf-16")),
    "BOM and CRLF": lambda records: lines(*records).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
}


@pytest.mark.parametrize("save", CONTAINERS.values(), ids=CONTAINERS)
def test_reading_stops_when_the_run_has_enough(save, monkeypatch):
    monkeypatch.setattr(reader, "SAMPLE_REQUESTS", 10)
    text = Text.of(save([request(n, hash_ids=[n]) for n in range(5000)]))
    reading = reader.read(text, reader.Options(needed=30))
    assert (reading.requests, reading.is_whole) == (30, False)
    assert text.characters < 150_000


ENDLESS = {
    "a line": (b"{", b"x", "longer than the limit"),
    "an element": (b'[{"prompt": "', b"x", "longer than the limit"),
    "blank lines": (b"", b"\n", "lines in a row without a request"),
    "space in an array": (b"[", b" ", "without a request"),
    "chats with no question": (b"", b'{"messages": []}\n', "lines in a row without a request"),
    "bad rows": (AZURE_HEAD.encode(), b"x\n", "too many to skip"),
}


@pytest.mark.parametrize(("start", "filler", "message"), ENDLESS.values(), ids=ENDLESS)
def test_an_endless_file_is_refused_early(start, filler, message, monkeypatch):
    for name in ("MAX_ROW_CHARACTERS", "MAX_IDLE_CHARACTERS"):
        monkeypatch.setattr(rows, name, getattr(rows, name) // 128)
    monkeypatch.setattr(rows, "MAX_IDLE_LINES", 1000)
    text = Text.of(start + filler * 2_000_000)
    with pytest.raises(TraceError, match=message):
        reader.read(text, reader.Options())
    assert text.characters < 500_000


def test_a_gzip_bomb_of_sound_rows_is_refused_early():
    text = Text.of(gzip.compress(lines({"prompt": "x" * 4_000_000}).encode()) * 1000)
    with pytest.raises(TraceError, match="times its size"):
        reader.read(text, reader.Options(whole=True))
    assert text.characters < 100_000_000


def test_a_gzip_file_that_is_cut_short_is_named_as_that():
    with pytest.raises(TraceError, match="damaged or cut short"):
        read(gzip.compress((AZURE_HEAD + "".join(azure(50))).encode())[:-20])


REQUESTS = st.lists(st.tuples(st.integers(1, 1500), st.integers(1, 99), st.text()), min_size=2)


@settings(derandomize=True, max_examples=25)
@given(REQUESTS, st.integers(8, 99))
@example([(1, 1, '"]},\n'), (2, 2, "\u2028")], 8)
def test_every_container_gives_the_same_requests_wherever_its_pieces_end(drawn, piece):
    records = [
        request(250 * n, input_length=prompt, output_length=output, adapter=adapter)
        for n, (prompt, output, adapter) in enumerate(drawn)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "_PIECE_CHARACTERS", piece)
        for save in CONTAINERS.values():
            items = read(save(records)).items
            assert [(i.prompt_tokens, i.output_tokens, i.adapter) for i in items] == drawn
            assert [i.at for i in items] == [n / 4 for n in range(len(drawn))]


@settings(derandomize=True)
@given(st.sampled_from(TRACES_AND_DATA_SETS), st.integers(0, 400), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused(path, at, noise):
    data = path.read_bytes()
    try:
        reading = read(data[:at] + noise + data[at + 1 :])
    except TraceError as error:
        assert str(error)
    else:
        assert reading.bad_rows <= 1 and reading.requests <= max(3, sample(path.name).requests)


UNTIDY = {
    "a column left out": AZURE_HEAD.replace("\n", ",Note\n") + "".join(azure(3)),
    "notes with no heading": AZURE_HEAD + "".join(azure(3)).replace("\n", ",a note\n"),
    "comments with commas": AZURE_HEAD + "#,,\n#TIMESTAMP,old\n" + "".join(azure(3)),
    "the end of a day": AZURE_HEAD + "".join(azure(3)).replace("10 00:00:00", "09 24:00:00"),
}


@pytest.mark.parametrize("text", UNTIDY.values(), ids=UNTIDY)
def test_an_untidy_csv_that_is_not_ambiguous_is_read(text):
    assert shape(read(text, strict=True)) == [(0, 1, 7), (1, 2, 7), (2, 3, 7)]
