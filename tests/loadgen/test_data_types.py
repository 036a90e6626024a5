"""A config of each of inference-perf's data types, and what the server then receives."""

import json

import pytest

from tests.loadgen.conftest import CONTEXT_TOKENS

LOAD = {"stages": [{"rate": 200, "duration": 0.03}]}
SIZES = {"input_distribution": 12, "output_distribution": 5}
SMALL = {"width": 32, "height": 16}


def shape(body):
    """Each message's role, and its parts: words for text, or the kind of file."""

    def of(part):
        if part["type"] == "text":
            return len(part["text"].split())
        file = part[part["type"]]
        return file.get("format") or file["url"].split(";")[0].removeprefix("data:")

    if "prompt" in body:
        return len(body["prompt"].split())
    return [
        (m["role"], *([len(said.split())] if isinstance(said, str) else map(of, said)))
        for m in body["messages"]
        for said in [m["content"]]
    ]


def one(point, **more):
    return {"count": {"type": "fixed", "mean": 1}, "insertion_point": point, **more}


# The API, the data, and of six requests: their shapes, their max_tokens, and how many differ.
CASES = {
    "mock": ("completion", {"type": "mock"}, [3], 30, 6),
    "random": ("completion", {"type": "random", **SIZES}, [12], 5, 6),
    "synthetic": ("chat", {"type": "synthetic", **SIZES}, [[("user", 12)]], 5, 6),
    "shared_prefix": (
        "chat",
        {"type": "shared_prefix", "shared_prefix": {"num_groups": 1, "num_prompts_per_group": 2}},
        [[("system", 100), ("user", 50)]],
        50,
        2,
    ),
    "conversation_replay": (
        "completion",
        {
            "type": "conversation_replay",
            "conversation_replay": {
                "num_conversations": 2,
                "shared_system_prompt_len": 100,
                "dynamic_system_prompt_len": {"type": "fixed", "mean": 20},
                "turns_per_conversation": {"min": 2, "max": 2},
                "input_tokens_per_turn": 7,
                "output_tokens_per_turn": 5,
                "tool_call_latency_sec": {"type": "uniform", "min": 0, "max": 0.01},
            },
        },
        [127, 139],
        5,
        6,
    ),
    "shareGPT": ("chat", {"type": "shareGPT", "path": "chats.json"}, [[("user", 2)]], 3, 2),
    "billsum_conversations": (
        "completion",
        {"type": "billsum_conversations", "path": "chats.json"},
        [2],
        3,
        2,
    ),
    "infinity_instruct": (
        "chat",
        {"type": "infinity_instruct", "path": "chats.parquet"},
        [[("user", 2), ("assistant", 3), ("user", 1)]],
        4,
        2,
    ),
    "cnn_dailymail": (
        "completion",
        {"type": "cnn_dailymail", "path": "news.parquet", "input_distribution": {"max": 30}},
        [20],
        2,
        1,
    ),
    "visionarena": (
        "chat",
        {"type": "visionarena", "path": "arena.parquet", "visionarena": {"num_rows": 2}},
        [[("user", "image/png", 3)]],
        30,
        2,
    ),
    "image, audio and video": (
        "chat",
        {
            "type": "synthetic",
            **SIZES,
            "multimodal": {
                "image": one(0, resolutions=[{"resolution": "360p", "weight": 2}]),
                "audio": one(0.5, durations=0.1),
                "video": one(1, profiles={"resolution": SMALL, "frames": 4}),
            },
        },
        [[("user", "image/png", 6, "wav", 6, "video/mp4")]],
        5,
        6,
    ),
    "shared media": (
        "chat",
        {
            "type": "shared_prefix",
            "shared_prefix": {
                "num_groups": 1,
                "num_prompts_per_group": 2,
                "multimodal": {
                    "video": one(0, representation="jpeg_frames", profiles={"frames": 2})
                },
            },
        },
        [[("user", "image/jpeg", "image/jpeg", 100, 50)]],
        50,
        2,
    ),
}


@pytest.mark.parametrize(("api", "data", "shapes", "output", "distinct"), CASES.values(), ids=CASES)
def test_the_whole_workload_reaches_the_server(
    run, engine, data_sets, api, data, shapes, output, distinct
):
    if "path" in data:
        data = data | {"path": str(data_sets / data["path"])}
    outcome = run(api={"type": api}, data=data, load=LOAD)
    assert outcome.counts == (6, 0) and "no effect" not in outcome.output
    assert {repr(shape(body)) for body in engine.bodies} == set(map(repr, shapes))
    assert {body["max_tokens"] for body in engine.bodies} == {output}
    assert len(set(map(json.dumps, engine.bodies))) == distinct


BAD_SETS = {
    "not Parquet": ({"type": "visionarena", "path": "chats.json"}, "cannot be read as Parquet"),
    "no images": ({"type": "visionarena", "path": "news.parquet"}, "lacks VisionArena's columns"),
    "no row fits": (
        {"type": "cnn_dailymail", "path": "news.parquet", "output_distribution": {"min": 99}},
        "within the min and max of output_distribution",
    ),
}


@pytest.mark.parametrize(("data", "message"), BAD_SETS.values(), ids=BAD_SETS)
def test_a_data_set_that_cannot_be_used(run, engine, data_sets, data, message):
    data = data | {"path": str(data_sets / data["path"])}
    outcome = run(api={"type": "chat"}, data=data, load=LOAD)
    assert (outcome.code, engine.seen) == (2, []) and message in outcome.output


def test_a_run_with_media_repeats_from_its_config_and_no_file_comes_twice_in_it(run, engine):
    data = {"type": "mock", "multimodal": {"image": one(0.0, resolutions=SMALL)}}
    first = run(api={"type": "chat"}, data=data, load=LOAD)
    run("-c", first.folder / "config.yaml")
    files = [body["messages"][0]["content"][0]["image_url"]["url"] for body in engine.bodies]
    assert len(set(files[:6])) == 6 and sorted(files[:6]) == sorted(files[6:])


def test_a_response_format_is_sent_and_its_answer_may_end(run, engine):
    schema = {"type": "object", "properties": {"firstName": {"const": None}}}
    run(api={"response_format": {"name": "person", "json_schema": schema}}, load=LOAD)
    wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}}
    assert [body["response_format"] for body in engine.bodies] == [wanted] * 6
    assert not any("ignore_eos" in body for body in engine.bodies)


def test_a_sweep_without_targets_rises_to_saturation(run, engine):
    sweep = {"type": "linear", "num_requests": 20, "num_stages": 3, "stage_duration": 0.02}
    outcome = run(load={"sweep": sweep, "interval": 0})
    rates = [stage["load_summary"]["requested_rate"] for stage in outcome.report["stages"]]
    top = outcome.report["saturation"]
    assert rates == pytest.approx([1, (1 + top) / 2, top]) and "no effect" not in outcome.output
    assert len(engine.seen) == 20 + sum(outcome.counts)


def test_prompts_past_the_listed_context_are_counted_apart(run):
    long = {"type": "random", "input_distribution": CONTEXT_TOKENS + 1}
    split = [{"name": "base", "split": 0.5}, {"name": "a", "split": 0.5, "data": long}]
    outcome = run("--fail-below", 100, load=LOAD | {"lora_traffic_split": split})
    assert (outcome.code, outcome.counts, outcome.report["over_context"]) == (0, (3, 0), 3)
    assert "3 requests were refused as longer than the context" in outcome.output
    assert "every request was longer than the context" in run(load=LOAD, data=long).output
