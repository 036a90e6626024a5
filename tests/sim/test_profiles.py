import json
from pathlib import Path
from statistics import median

import pytest

from benchmarks import profiles as fitting
from warmroute.config.document import ConfigError
from warmroute.sim import profiles, spec_file
from warmroute.sim.spec import EngineSpec


@pytest.mark.parametrize("name", fitting.MEASURED)
def test_measured_tpot_is_predicted_within_a_tenth_on_rows_that_were_not_fitted(shared, name):
    rows = fitting.served(shared / "timings", name)
    unseen = fitting.held_out(rows)
    assert len(unseen) >= 15 and not set(unseen) & set(fitting.for_fitting(rows))
    assert median(map(abs, fitting.errors(profiles.load(name), unseen))) < 0.1


def test_the_stored_profiles_are_what_the_fit_gives(shared):
    folder = Path(profiles.__file__).parent
    stored = {name: (folder / f"{name}.json").read_text() for name in profiles.names()}
    assert stored == fitting.fit_all(shared / "timings")


def step_seconds(name, tokens):
    spec = profiles.load(name)
    return spec.step_seconds + spec.bend_seconds(tokens) + tokens * spec.prefill_token_seconds


def test_a_dense_step_is_flat_at_first_and_one_of_experts_is_steep_at_first():
    dense, experts = "llama8b-h100", "qwen30b-moe-h100"
    assert step_seconds(dense, 128) < 1.3 * step_seconds(dense, 1)
    assert step_seconds(dense, 8192) > 3.5 * step_seconds(dense, 2048)
    assert step_seconds(experts, 48) > 2.5 * step_seconds(experts, 1)
    assert step_seconds(experts, 256) < 1.5 * step_seconds(experts, 128)


def test_a_calibration_is_still_written_as_version_1():
    spec = EngineSpec(step_seconds=0.02)
    stored = json.loads(text := spec_file.dumps(spec, "m", 0.1))
    assert stored["version"] == 1 and len(stored["engine"]) == 12
    assert spec_file.loads(text, "f") == spec


def point(tokens, seconds):
    return {"tokens": tokens, "seconds": seconds}


@pytest.mark.parametrize(
    ("version", "engine", "message"),
    [
        (1, {"gpus": 2}, "gpus"),
        (2, {"tokens_per_step": 0.5}, "tokens_per_step"),
        (2, {"bend": [point(9, 0), point(9, 1)]}, "rising order"),
        (2, {"bend": [point(1, -1)]}, "all of step_seconds"),
    ],
)
def test_a_bad_engine_file_is_refused(version, engine, message):
    with pytest.raises(ConfigError, match=message):
        spec_file.loads(json.dumps({"version": version, "engine": engine}), "f")
