"""`plan`, given only a recording of real vLLM, against the capacity that `bench` then measures."""

import json
import signal
import subprocess

from tests import processes
from tests.real import servers

TARGETS = ("--ttft-target-ms", 3000, "--tpot-target-ms", 250)
# Short requests make a steady stage short. The router times only answers of more than 8 tokens.
LENGTHS = ("--input-tokens", 48, "--output-tokens", 12)
TOLERANCE = 0.2


def warmroute(*args):
    command = [*processes.WARMROUTE, *map(str, args)]
    return subprocess.run(command, check=True, timeout=1800, stdout=subprocess.PIPE).stdout


def test_a_plan_from_a_recording_predicts_the_measured_capacity(tmp_path):
    recording = tmp_path / "traffic.jsonl"
    # A recording does not hold the limit on sequences, so the test lifts it to the simulator's.
    with servers.vllm(1, ["--max-num-seqs", "256"]) as (vllm,):
        warmroute(
            "bench", vllm.url, *LENGTHS, "--requests", 4, "--rate", 1, "--out", tmp_path / "a"
        )
        with processes.router([vllm.url], *TARGETS, "--record", recording) as router:
            # A busy period, as the guide asks. It has one rate, like each stage of the sweep,
            # because a plan keeps a recording's ups and downs.
            load = ("--rate", 2.25, "--duration", "120s", "--out", tmp_path / "recorded")
            warmroute("bench", router.url, *LENGTHS, *load)
            router.process.send_signal(signal.SIGINT)
            assert router.process.wait(30) == 0
        with processes.router([vllm.url], *TARGETS) as router:
            load = ("--sweep", "--rate", 1.5, "--duration", "40s", "--out", tmp_path / "sweep")
            warmroute("bench", router.url, *LENGTHS, *TARGETS, *load)
    measured = json.loads((tmp_path / "sweep/report.json").read_text())["capacity"]
    assert measured

    def planned(rate):
        flags = ("--rate", rate, "--against", "none", "--json")
        report = json.loads(warmroute("plan", "--workload", recording, *flags))
        assert report["plan"]["engine"] == "as recorded"
        return report["servers"]

    below, above = (planned(measured * (1 + side * TOLERANCE)) for side in (-1, 1))
    print(f"measured {measured:.3g}/s; planned {below} below it and {above} above it")
    assert below == 1 < above
