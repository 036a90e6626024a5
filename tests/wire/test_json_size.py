import json
import tracemalloc
from random import Random
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmroute.config.settings import Settings
from warmroute.core import Refusal
from warmroute.wire import json_size, prompts

LIMIT = Settings.max_json_values
TEXT = st.text('\\",[{:a\n\u2200', max_size=8)
VALUES = st.recursive(
    st.integers() | st.none() | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
)


def expected(value):
    if isinstance(value, list | dict):
        inside = [*value, *value.values()] if isinstance(value, dict) else value
        return json_size.WEIGHT - 1 + max(len(value) - 1, 0) + sum(map(expected, inside))
    return json_size.WEIGHT - 1 if isinstance(value, str) else 0


@given(VALUES, st.integers(1, 40), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32-be"]))
def test_the_count_ignores_what_strings_hold_and_where_pieces_end(value, piece_bytes, encoding):
    body = json.dumps([value], ensure_ascii=False, separators=",:").encode(encoding)
    with patch.object(json_size, "PIECE_BYTES", piece_bytes):
        assert json_size.count(body, LIMIT) == expected([value])
    assert expected([value]) <= len(body) * json_size.MOST_PER_BYTE


@given(VALUES, st.integers(1, 40), st.sampled_from(["utf-8", "utf-16"]))
def test_a_body_is_refused_from_one_value_over_the_limit(value, piece_bytes, encoding):
    body = json.dumps([value], ensure_ascii=False, separators=",:").encode(encoding)
    with patch.object(json_size, "PIECE_BYTES", piece_bytes):
        json_size.check(body, expected([value]))
        with pytest.raises(Refusal):
            json_size.check(body, expected([value]) - 1)


@pytest.mark.parametrize("value", [b'"a",', b"[],", b"{},", b"1,", b"NaN,", b'{"a":[1]},'])
def test_tiny_values_are_refused_without_being_decoded(value):
    body = b'{"x":[%b0]}' % (value * ((31 << 20) // len(value)))
    tracemalloc.start()
    try:
        with pytest.raises(Refusal, match="2,097,152"):
            json_size.check(body, LIMIT)
        assert tracemalloc.get_traced_memory()[1] < len(body) // 4
    finally:
        tracemalloc.stop()


def test_long_chats_quoted_json_and_uploads_are_within_the_limit():
    chat = {"messages": [{"role": "user", "content": "Hello, [you]. " * 10}] * 40_000}
    quoted = {"prompt": '["a",[],{}],' * 500_000}
    upload = b"--boundary\r\n" + Random(0).randbytes(1 << 20)
    assert 0 < json_size.count(json.dumps(chat).encode(), LIMIT) < LIMIT
    assert 0 < json_size.count(json.dumps(quoted).encode(), LIMIT) < 30
    assert json_size.count(upload, LIMIT) == 0


def test_a_huge_batch_keeps_its_size_in_a_bounded_number_of_prompts():
    found = prompts.completions({"prompt": ["ab"] * 10_000})
    assert len(found) == prompts.MAX_PROMPTS
    assert sum(len(part) for prompt in found for part in prompt) == 20_000
