import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import chunk, post
from warmroute.config.settings import Settings
from warmroute.core import Refusal
from warmroute.front.budget import Budget
from warmroute.proxy.reader import MAX_PIPELINED, Reader

START = b"POST /v1/completions HTTP/1.1\r\n"
CHUNKED = START + b"transfer-encoding: chunked\r\n\r\n"
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
CUTS = st.lists(st.integers(0, 600), max_size=12)


def read(data, cuts=()):
    budget = Budget(1 << 20, Settings.max_body_bytes)
    reader = Reader(Settings.max_header_bytes, budget)
    edges = [0, *sorted(cuts), len(data) + 600]
    for start, end in itertools.pairwise(edges):
        reader.feed(memoryview(data)[start:end])
    found = [r.status if isinstance(r, Refusal) else bytes(r.body.data) for r in reader.ready]
    reader.close()
    assert budget.free == 1 << 20
    return found


@given(st.lists(st.tuples(st.binary(max_size=40), st.sampled_from("lcu")), max_size=4), CUTS)
def test_requests_read_the_same_wherever_they_are_cut(requests, cuts):
    def framed(body, how):
        if how == "c":
            return CHUNKED + b"".join(chunk(p) for p in (body[:7], body[7:]) if p) + chunk(b"")
        return post(body, H2C if how == "u" else b"")

    data = b"".join(framed(*request) for request in requests)
    assert read(data, cuts) == [body for body, _ in requests]


def test_one_read_cannot_fill_the_memory_with_pipelined_requests():
    assert read(b"GET / HTTP/1.1\r\n\r\n" * 50_000) == [*[b""] * MAX_PIPELINED, 429]


AMBIGUOUS = {
    "length then chunked": START
    + b"content-length: 5\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n",
    "chunked then length": START
    + b"transfer-encoding: chunked\r\ncontent-length: 5\r\n\r\n0\r\n\r\n",
    "two lengths": START + b"content-length: 1\r\ncontent-length: 2\r\n\r\nab",
    "signed length": START + b"content-length: +1\r\n\r\na",
    "huge length": START + b"content-length: " + b"9" * 30 + b"\r\n\r\n",
    "other coding": START + b"transfer-encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
    "chunked in 1.0": CHUNKED.replace(b"1.1", b"1.0") + b"0\r\n\r\n",
    "space before colon": START + b"content-length : 1\r\n\r\na",
    "folded header": START + b"x: a\r\n content-length: 1\r\n\r\na",
    "bare line feed": START + b"x: a\ncontent-length: 1\r\n\r\na",
    "size not hex": CHUNKED + b"zz\r\n",
    "size with 0x": CHUNKED + b"0x1\r\na\r\n0\r\n\r\n",
    "negative size": CHUNKED + b"-1\r\na\r\n0\r\n\r\n",
    "size overflows": CHUNKED + b"f" * 20 + b"\r\n",
    "chunk too long": CHUNKED + b"1\r\nab\r\n0\r\n\r\n",
}


@pytest.mark.parametrize("data", AMBIGUOUS.values(), ids=AMBIGUOUS)
@given(cuts=CUTS)
def test_ambiguous_framing_is_refused_and_nothing_after_it_is_read(data, cuts):
    assert read(data + post(), cuts) == [400]


@pytest.mark.parametrize(
    "start", [START + b"x: ", CHUNKED + b"0\r\nx: ", CHUNKED + b"1;", b"GET /"]
)
def test_endless_framing_is_cut_short(start):
    assert read(start + b"y" * 200_000, range(0, 200_000, 1000)) == [431]


@given(st.binary(max_size=200), st.sampled_from([b"", START, CHUNKED]), CUTS)
def test_noise_ends_in_at_most_one_refusal(noise, start, cuts):
    assert sum(isinstance(found, int) for found in read(start + noise, cuts)) <= 1
