import pytest

from warmroute.core.api.faults import Fault
from warmroute.wire.relayed import OllamaLines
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
