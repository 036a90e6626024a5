import pytest

from warmroute.loadgen import calibration
from warmroute.loadgen.request_spec import BenchError

WARM_UP, PROBE = calibration.probes(1024, 2)[:2]
TIMING = calibration.Timing(PROBE, 32, 0.1, 0.01)


def test_a_probe_whose_tokens_came_together_is_repeated_but_not_for_ever(monkeypatch):
    answers = iter([TIMING._replace(probe=WARM_UP), None, None, TIMING])
    monkeypatch.setattr(calibration, "_time", lambda *_: next(answers, None))
    assert calibration.measure(None, [WARM_UP, PROBE], lambda: None) == [TIMING]
    with pytest.raises(BenchError, match="a token at a time"):
        calibration.measure(None, [WARM_UP, PROBE], lambda: None)
