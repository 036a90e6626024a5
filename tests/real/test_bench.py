"""`bench` and `calibrate` against real vLLM, and beside real inference-perf."""

import json
import re
import subprocess
from statistics import mean, median

import pytest
import yaml

from tests import processes
from tests.real import servers
from tests.real.servers import MODEL, REAL
from warmroute.config import load_text
from warmroute.config.loader import preset_text
from warmroute.sim import spec_file
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.world import Clients
from warmroute.workload.item import Item

KEYS = ("time_to_first_token", "time_per_output_token")


@pytest.fixture(scope="module")
def vllm():
    with servers.vllm(1, servers.WITH_ADAPTERS) as (server,):
        yield server


def warmroute(*args):
    subprocess.run([*processes.WARMROUTE, *map(str, args)], check=True, timeout=500)


def read(folder, name="summary"):
    return json.loads((folder / f"{name}_lifecycle_metrics.json").read_text())


def medians(folder):
    return [read(folder)["successes"]["latency"][key]["median"] for key in KEYS]


def counters(server):
    page = processes.fetch(server.url + "/metrics").decode()
    names = ("request_success_total", "prompt_tokens_total", "generation_tokens_total")
    return [sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)", page, re.M))) for name in names]


def test_a_three_adapter_split_agrees_with_vllm_s_own_counts(vllm, tmp_path):
    before = counters(vllm)
    with processes.router([vllm.url]) as router:
        flags = ["--split", "lora-a=0.5,lora-b=0.3,lora-c=0.2", "--rate", 2, "--requests", 20]
        lengths = ["--input-tokens", 40, "--output-tokens", 6, "--tokenizer", REAL / "model"]
        warmroute("bench", router.url, *flags, *lengths, "--out", tmp_path)
    each = [read(tmp_path, f"adapter_{name}")["successes"] for name in servers.ADAPTERS]
    assert [ok["count"] for ok in each] == [10, 6, 4]
    totals = [sum(ok[key]["total"] for ok in each) for key in ("prompt_tokens", "output_tokens")]
    assert [20, *totals] == [new - old for new, old in zip(counters(vllm), before, strict=True)]
    assert totals == [20 * 40, 20 * 6]


def test_medians_agree_with_inference_perf(vllm, tmp_path):
    def lengths(tokens):
        return {"min": tokens, "max": tokens, "mean": tokens, "std_dev": 0, "total_count": 100}

    config = {
        "load": {
            "type": "concurrent",
            "num_workers": 1,
            "stages": [{"num_requests": 6, "concurrency_level": 1}],
        },
        "api": {"type": "completion", "streaming": True},
        "server": {"type": "vllm", "model_name": MODEL, "base_url": vllm.url, "ignore_eos": True},
        "tokenizer": {"pretrained_model_name_or_path": str(REAL / "model")},
        "data": {
            "type": "random",
            "input_distribution": lengths(128),
            "output_distribution": lengths(16),
        },
    }
    commands = {
        "theirs": [REAL / "inference-perf/bin/inference-perf"],
        "ours": [*processes.WARMROUTE, "bench"],
    }
    runs = {name: [] for name in commands}
    for turn in range(3):
        for name, command in commands.items():
            folder = tmp_path / f"{name}-{turn}"
            storage = {"storage": {"local_storage": {"path": str(folder)}}}
            (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(config | storage))
            with processes.running([*command, "-c", file], {"HF_HUB_OFFLINE": "1"}) as program:
                assert program.process.wait(300) == 0, program.output
            runs[name].append(medians(folder))
    for index, key in enumerate(KEYS):
        theirs, ours = ([run[index] for run in each] for each in runs.values())
        spread = max(max(each) - min(each) for each in (theirs, ours))
        print(f"{key}: ours {mean(ours):.4f}, theirs {mean(theirs):.4f}, spread {spread:.4f}")
        assert abs(mean(ours) - mean(theirs)) <= max(0.05 * mean(theirs), spread)


def test_the_calibrated_simulator_predicts_another_workload(vllm, tmp_path):
    """In two rounds of three, since a shared machine can slow by 40% in the middle of one."""
    is_right = []
    while is_right.count(True) < 2 and is_right.count(False) < 2:
        (folder := tmp_path / str(len(is_right))).mkdir()
        predicted, measured = predicted_and_measured(vllm, folder, seed=1 + len(is_right))
        print(f"TTFT and TPOT: predicted {predicted}, measured {measured}")
        is_right.append(predicted == pytest.approx(measured, rel=0.2))
    assert is_right.count(True) == 2


def predicted_and_measured(vllm, tmp_path, seed):
    file = tmp_path / "engine.json"
    sizes = ["--max-sequences", 4, "--batch-tokens", 2048, "--longest-prompt", 512]
    warmroute("calibrate", vllm.url, *sizes, "-o", file)
    # Shared prefixes and overlapping requests: unlike any probe.
    flags = ["--prefix-tokens", 96, "--input-tokens", 100, "--output-tokens", 24, "--seed", seed]
    warmroute(
        "bench",
        vllm.url,
        *flags,
        "--rate",
        0.35,
        "--requests",
        24,
        "--per-request",
        "--out",
        tmp_path / "run",
    )
    sent = sorted((r["start_time"], r["info"]) for r in read(tmp_path / "run", "per_request"))
    # Ten prefixes come in turn.
    items = [
        Item(at - sent[0][0], [(n % 10, 96), (100 + n, 100)], 24) for n, (at, _) in enumerate(sent)
    ]
    server = SimulatedServer(spec_file.load(file))
    records = Simulation(load_text(preset_text("round-robin")), [server], Clients(), 0).run(
        items, 1
    )
    predicted = [median(r.ttft for r in records), median(r.tpot for r in records)]
    return predicted, medians(tmp_path / "run")
