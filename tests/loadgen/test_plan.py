import json
from collections import Counter
from statistics import mean, pstdev

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from warmroute.config.document import ConfigError, Document
from warmroute.loadgen import calibration, datasets, files, settings, tokens
from warmroute.loadgen.draws import draw
from warmroute.loadgen.plan import Plan
from warmroute.loadgen.request_spec import BenchError
from warmroute.loadgen.schema import Stage
from warmroute.loadgen.schema_base import Distribution
from warmroute.loadgen.target import Target
from warmroute.report.results import Gaps
from warmroute.sim import spec_file
from warmroute.sim.spec import EngineSpec
from warmroute.workload.chats import Chat

SPLIT = [{"name": "a", "split": 0.7}, {"name": "b", "split": 0.2}, {"name": "base", "split": 0.1}]
STAGES = [{"rate": 10, "duration": 10}]


def read(**sections):
    whole = {"server": {"base_url": "127.0.0.1:1"}, "load": {"stages": STAGES}} | sections
    document = Document(yaml.safe_dump(whole), "f")
    return settings.read(document, {}), document


@pytest.fixture
def plan(monkeypatch):
    monkeypatch.setattr(Target, "models", lambda _: {"base": {}, "a": {}, "b": {}})
    return lambda **sections: Plan(read(**sections)[0], tokens.Counter(), None, pytest.fail)


def asks(plan, count, number=0):
    schedule = plan.schedule(number, Stage(rate=10, num_requests=count))
    return [schedule.ask(index) for index in range(count)]


def test_both_spellings_of_the_split(plan):
    for sections in (
        {"load": {"stages": STAGES, "lora_traffic_split": SPLIT}},
        {"loadgen": {"traffic_split": SPLIT}},
    ):
        assert Counter(name for name, _ in asks(plan(**sections), 10)) == {
            "a": 7,
            "b": 2,
            "base": 1,
        }


def test_chats_keep_their_adapter_across_stages_and_counts_stay_exact(plan):
    data = {"type": "shared_prefix", "shared_prefix": {"enable_multi_turn_chat": True}}
    running, last = plan(data=data, loadgen={"traffic_split": SPLIT}), {}
    for stage in range(3):
        made = asks(running, 90, stage)
        assert Counter(name for name, _ in made) == {"a": 63, "b": 18, "base": 9}
        for name, ask in made:
            earlier_name, earlier = last.get(ask.session, (name, []))
            assert name == earlier_name and ask.messages[: len(earlier)] == earlier
            assert len(ask.messages) == len(earlier) + 2
            last[ask.session] = name, ask.messages
    assert len(last) == 100


def test_shared_prefixes_and_an_adapter_s_own_data(plan):
    shape = {"num_groups": 3, "num_prompts_per_group": 4, "system_prompt_len": 20}
    own = {"type": "random", "input_distribution": 7, "output_distribution": 3}
    shares = [{"name": "a", "split": 90}, {"name": "b", "split": 10, "data": own}]
    data = {"type": "shared_prefix", "shared_prefix": shape}
    made = asks(plan(data=data, loadgen={"traffic_split": shares}), 200)
    common = [ask for name, ask in made if name == "a"]
    assert len({ask.messages[0] for ask in common}) == 3
    assert len({tuple(ask.messages) for ask in common}) == 12
    assert {(len(a.messages[0][1]), a.output_tokens) for name, a in made if name == "b"} == {
        (28, 3)
    }


@pytest.mark.parametrize(("arrivals", "variation"), [("even", 0), ("poisson", 1), ("bursty", 3)])
def test_arrivals(plan, arrivals, variation):
    load = {"stages": STAGES, "arrivals": arrivals, "base_seed": 1}
    times = plan(load=load).schedule(0, Stage(rate=1000, duration=20)).times
    assert len(times) == 20_000 and 19.9 < times[-1] < 20
    assert np.diff(times).std() * 1000 == pytest.approx(variation, abs=0.15)


@pytest.mark.parametrize(
    ("kind", "centre", "spread"),
    [
        ("normal", 100, 20),
        ("lognormal", 100, 20),
        ("poisson", 100, 10),
        ("fixed", 100, 0),
        ("uniform", 150, 87),
    ],
)
def test_distributions(kind, centre, spread):
    lengths = Distribution(type=kind, min=0, max=300, mean=100, std_dev=20)
    values = [draw(lengths, n) for n in range(1500)]
    assert (mean(values), pstdev(values)) == pytest.approx((centre, spread), rel=0.06)


@pytest.mark.parametrize("given", [3, "3", {"type": "fixed", "mean": 3}])
def test_a_fixed_value_is_not_raised_to_the_default_minimum(given):
    assert draw(Distribution.model_validate(given)) == 3


BAD = {
    "sum": ({"loadgen": {"traffic_split": SPLIT[:2]}}, "the shares total 0.9,"),
    "typo": ({"api": {"streamin": True}}, 'Did you mean "streaming"'),
    "data type": ({"data": {"type": "otel_trace_replay"}}, '"otel_trace_replay" is not supported'),
    "media without chat": ({"data": {"type": "visionarena"}}, "must be chat"),
    "typo in a replay": (
        {"data": {"type": "conversation_replay", "conversation_replay": {"sed": 1}}},
        'Did you mean "seed"',
    ),
    "probe": ({"load": {"sweep": {"timeout": 0}}}, "greater than 0"),
    "formula": ({"data": {"input_distribution": "Normal(5, 1)"}}, "a whole number, or a dist"),
    "no chats": ({"load": {"stages": STAGES, "real_answers": True}}, "are conversations"),
    "swept chats": ({"load": {"sweep": {}}, "data": {"type": "conversation_replay"}}, "slow down"),
    "no path": ({"data": {"type": "JSONL"}}, "path of a local file"),
    "no requests": ({"load": {"stages": [{"rate": 0.01, "duration": 1}]}}, "makes 0 requests"),
    "too many": ({"load": {"stages": [{"rate": 1e6, "duration": 1e6}]}}, "the range is"),
    "unmeasurable": ({"report": {"goodput": {"constraints": {"ttft": 1}}}}, "needs api.streaming"),
    "header": ({"api": {"headers": {"a": "b\r\nc: d"}}}, "one line"),
}


@pytest.mark.parametrize(("sections", "message"), BAD.values(), ids=BAD)
def test_bad_configs(sections, message):
    with pytest.raises(ConfigError, match=message):
        read(**sections)


CHAT, IMAGE = {"type": "chat"}, {"Multimodal": {"image": {}}}
UNUSABLE_MEDIA = {
    "media without chat": ({"data": IMAGE}, "needs api.type chat"),
    "media in a data set": ({"api": CHAT, "data": {"type": "shareGPT"} | IMAGE}, "cannot be added"),
    "unknown media": ({"api": CHAT, "data": {"multimodal": {"imag": {}}}}, 'Did you mean "image"'),
}
UNUSABLE_KEYS = {
    "an adapter's media": (
        {"load": {"stages": STAGES, "traffic_split": [{"name": "a", "split": 1, "data": IMAGE}]}},
        "[0].data.multimodal: needs api.type chat",
    ),
    "no schema": ({"api": {"response_format": {"name": "n"}}}, "json_schema must be given"),
    "header": ({"api": {"session_token_header_key": "a b"}}, "should match"),
    "unused replay": ({"data": {"conversation_replay": {"odd": 1}}}, 'unknown key "odd"'),
    "unused probe": (
        {
            "api": {"streaming": True},
            "load": {"sweep": {"timeout": 0}},
            "report": {"goodput": {"constraints": {"ttft": 1}}},
        },
        "greater than 0",
    ),
}


@pytest.mark.parametrize(("sections", "message"), UNUSABLE_MEDIA.values(), ids=UNUSABLE_MEDIA)
def test_media_that_cannot_be_used_are_left_out_with_a_warning(sections, message):
    config, document = read(**sections)
    (warning,) = map(str, document.warnings)
    assert message in warning and "Running without" in warning
    assert not config.data.has_media


@pytest.mark.parametrize(("sections", "message"), UNUSABLE_KEYS.values(), ids=UNUSABLE_KEYS)
def test_other_keys_that_cannot_be_used_are_refused(sections, message):
    with pytest.raises(ConfigError) as refused:
        read(**sections)
    assert message in str(refused.value)


def test_what_has_no_effect_is_named():
    _, document = read(circuit_breakers=[], data={"conversation_replay": {}, "path": "x"})
    named = {warning.place[-1] for warning in document.warnings}
    assert named == {"circuit_breakers", "conversation_replay", "path"}


def test_datasets(tmp_path):
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    rows = [{"Prompt": "p", "max_tokens": 3}, {"messages": chat}, {"conversations": []}]
    (file := tmp_path / "f").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)))
    assert datasets.read(str(file)) == [Chat([("user", "p")], 3), Chat([("user", "q")], "a")]
    file.write_text('{"prompt": "p"}\n{"text": "p"}')
    with pytest.raises(ConfigError, match='f:2: needs "prompt"'):
        datasets.read(str(file))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "input_length": 1, "timestamp": 0},
        {"prompt": "q", "body": {"of": "a letter"}},
        {"messages": [{"role": "ipython", "content": "4"}, {"role": "user", "content": "q"}]},
    ],
)
def test_other_fields_and_roles_do_not_spoil_a_data_set(tmp_path, row):
    (file := tmp_path / "f").write_text(json.dumps(row))
    assert datasets.read(str(file))[0].messages[-1] == ("user", "q")


def test_bounds_that_fit_no_row_of_a_local_file_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Target, "models", lambda _: {"base": {}})
    (file := tmp_path / "f").write_text('{"prompt": "q"}')
    config, _ = read(data={"type": "jsonl", "path": str(file), "input_distribution": 256})
    with pytest.raises(BenchError, match="is within the min and max of input_distribution"):
        asks(Plan(config, tokens.Counter(), None, print), 1)


@given(st.sets(st.text(max_size=200) | st.sampled_from(["a", "a_stage_0"]), max_size=5))
def test_file_names_are_distinct_and_safe(names):
    made = {files.file_name(name) for name in names}
    assert len(made) == len(names)
    assert all("/" not in name and "_stage_" not in name and len(name) <= 120 for name in made)


@given(st.lists(st.floats(1e-5, 100), min_size=1, max_size=60))
def test_gap_percentiles_are_within_a_quarter_percent(values):
    gaps = Gaps()
    gaps.add(values)
    want = np.percentile(values, [0, 50, 100], method="lower")
    assert gaps.percentiles([0, 50, 100]) == pytest.approx(want, rel=0.0026)


def test_calibration_recovers_an_engine_s_constants_and_its_file_reads_back(tmp_path):
    true = EngineSpec(step_seconds=0.02, decode_seconds=1e-3, prefill_chunk_seconds=0.01)

    def timing(probe):
        context = probe.prompt_tokens + probe.output_tokens / 2
        step = true.step_seconds + probe.clients * (1e-3 + true.decode_context_seconds * context)
        ttft = true.step_seconds + true.prefill_seconds(0, probe.prompt_tokens)
        return calibration.Timing(probe, probe.prompt_tokens, ttft, step)

    fitted, error = calibration.fit([*map(timing, calibration.probes(4096, 8))], EngineSpec())
    assert error < 1e-6 and fitted.bend == true.bend
    assert vars(fitted) | {"bend": 0} == pytest.approx(vars(true) | {"bend": 0})
    (file := tmp_path / "f").write_text(spec_file.dumps(fitted, "m", error))
    assert spec_file.load(file) == fitted
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 99}))
    with pytest.raises(ConfigError, match="version"):
        spec_file.load(file)
