from collections import Counter
from dataclasses import replace
from itertools import pairwise
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmroute.workload import catalog, split, traces
from warmroute.workload.item import Item
from warmroute.workload.rows import TraceError

MOONCAKE = """\
{"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [7, 8]}
{"timestamp": 500, "input_length": 1024, "output_length": 0, "hash_ids": [7, 9]}
"""
AZURE = """\
TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 23:59:59.7500000,374,44
2023-11-17 00:00:00.2500000,396,109
"""


def shape(items):
    return [(item.at, item.prompt_tokens, item.output_tokens) for item in items]


def test_mooncake_ids_become_shared_text():
    first, second = items = traces.parse(MOONCAKE)
    assert shape(items) == [(0, 600, 5), (0.5, 1024, 1)]
    assert first.text()[:2048] == second.text()[:2048] and first.text()[2048] != second.text()[2048]


SAVED = {
    "clean": AZURE,
    "CRLF and blank rows": AZURE.replace("\n", "\r\n,,\r\n\r\n"),
    "semicolons and decimal commas": AZURE.replace(",", ";").replace(".", ","),
    "tabs, lower case, a title": "Our trace\n" + AZURE.replace(",", "\t").lower(),
    "other order": "\n".join(",".join(line.split(",")[::-1]) for line in AZURE.splitlines()),
    "time zones": AZURE.replace("23:59:59.7500000", "22:59:59.75-01:00").replace("2500000", "25Z"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_azure_files_as_people_save_them(text):
    assert shape(traces.parse(text)) == [(0, 374, 44), (0.5, 396, 109)]


BAD = {
    "empty": ("", 0, "neither JSON Lines"),
    "one request": (MOONCAKE.splitlines()[0], 0, "at least two"),
    "cut short": (MOONCAKE[:-9], 2, "not a JSON object"),
    "missing field": (MOONCAKE.replace('"output_length": 0, ', ""), 2, "output_length is missing"),
    "other block size": (MOONCAKE.replace("[7, 8]", "[7, 8, 1]"), 1, "are 2 blocks of 512"),
    "huge": (MOONCAKE.replace("600", "1e99"), 1, "below 10,000,000"),
    "negative": (AZURE.replace("374", "-374"), 2, "ContextTokens must be"),
    "thousands": (AZURE.replace("374", "2.000"), 2, "plain digits"),
    "date": (AZURE.replace("2023-11-17", "17/11/2023"), 3, "should look like"),
    "short row": (AZURE.replace(",109", ""), 3, "has 2 columns"),
}


@pytest.mark.parametrize(("text", "line", "message"), BAD.values(), ids=BAD)
def test_bad_traces(text, line, message):
    with pytest.raises(TraceError, match=message) as raised:
        traces.parse(text)
    assert raised.value.line == line


@given(st.sampled_from([MOONCAKE, AZURE]), st.integers(0, 150), st.text(max_size=4))
def test_a_damaged_trace_parses_or_is_refused(text, at, noise):
    try:
        assert len(traces.parse(text[:at] + noise + text[at + 1 :])) == 2
    except TraceError as error:
        assert str(error)


def test_a_coarse_clock_is_spread_and_a_replay_wraps_with_fresh_text():
    line = '{"timestamp": %d, "input_length": 8, "output_length": 1, "hash_ids": [0]}\n'
    trace = traces.parse("".join(line % (n // 10 * 3000) for n in range(100)))
    items = catalog.from_trace("t", trace).items(400, seed=3)
    assert all(a.at < b.at for a, b in pairwise(items))
    assert items[-1].at == pytest.approx(400, rel=0.03)
    assert len({item.text() for item in items}) == 5


def test_the_mooncake_traces(shared):
    trace = traces.parse((shared / "traces/conversation_trace.jsonl").read_text())
    assert (len(trace), max(item.prompt_tokens for item in trace)) == (12_031, 126_195)


@pytest.mark.parametrize("name", catalog.BUILT_IN)
def test_generated_workloads_repeat_and_keep_their_rate(name):
    workload = replace(catalog.BUILT_IN[name], burst=3)
    items = workload.items(4000, seed=1)
    assert items == workload.items(4000, seed=1) != workload.items(4000, seed=2)
    assert items[-1].at == pytest.approx(4000, rel=0.08)
    assert sum(item.at % 400 < 400 / 6 for item in items) == pytest.approx(2000, rel=0.1)


def test_a_chat_grows_and_keeps_its_adapter():
    workload, last = replace(catalog.BUILT_IN["chat"], adapters={"a": 0.5, "b": 0.5}), {}
    for item in workload.items(1500, seed=1):
        if earlier := last.get(item.conversation):
            assert item.text().startswith(earlier.text()) and item.adapter == earlier.adapter
        last[item.conversation] = item
    assert len(last) < 1000


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 50))))
def test_text_is_four_bytes_a_token(segments):
    item = Item(0, segments, 1)
    assert len(item.text()) == 4 * item.prompt_tokens


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=9), st.integers(0, 500))
def test_shares_are_dealt_to_within_one(weights, count):
    shares = {str(n): weight / sum(weights) for n, weight in enumerate(weights)}
    counts = Counter(split.deal(shares, count, Random(0)))
    assert counts.total() == count
    assert all(abs(counts[name] - share * count) < 1 + 1e-9 for name, share in shares.items())


@pytest.mark.parametrize("text", ["a=0.7,b=0.2,c=0.1", "a=70, b=20, c=10,", "a=70%;b=20%;c=10%"])
def test_splits(text):
    assert split.parse(text) == pytest.approx({"a": 0.7, "b": 0.2, "c": 0.1})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a=0.7,b=0.2", "total 0.9,"),
        ("a=1,a=0", "twice"),
        ("a", "NAME=SHARE"),
        ("a=nan", "0 or more"),
    ],
)
def test_bad_splits(text, message):
    with pytest.raises(ValueError, match=message):
        split.parse(text)
