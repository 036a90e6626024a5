import pytest

from warmroute.core.api.faults import Fault
from warmroute.wire.relayed import LongBody, OllamaLines
from warmroute.wire.verdicts import Failed


@pytest.mark.parametrize(
    ("stream", "verdict"),
    [
        (b'{"response":"a"}\n\f{"done":true}\n', None),
        (b'{"error":"a"}\f\n{"done":true}\n', Failed(Fault.ERROR_EVENT)),
    ],
)
def test_ollama_s_lines_get_one_verdict_wherever_they_are_cut(stream, verdict):
    for cut in range(len(stream)):
        lines = OllamaLines()
        assert (lines.feed(stream[:cut], False) or lines.feed(stream[cut:], True)) == verdict


def test_an_abort_is_seen_wherever_the_nested_value_before_it_is_cut():
    body = rb'{"choices":[{"logprobs":{"a":[["b\"]"]]},"finish_reason":"abort"}]}'
    for cut in range(len(body)):
        judge = LongBody()
        assert not judge.feed(body[:cut], False)
        assert judge.feed(body[cut:], True) == Failed(Fault.ABORTED), cut
