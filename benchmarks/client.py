"""What the load generator itself costs, beside inference-perf."""

import argparse
import json
import resource
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import uvloop
import yaml

from benchmarks import rig
from tests import processes
from tests.real.servers import REAL

BENCH = [*processes.WARMROUTE, "bench"]
TOKENS = 200


def summary(folder):
    return json.loads(Path(folder, "summary_lifecycle_metrics.json").read_text())


def watch(command):
    """CPU seconds, and the peak of proportional memory in MB, over all its processes."""
    cpu, peak = {}, 0
    with processes.running(command, {"HF_HUB_OFFLINE": "1"}) as program:
        root = psutil.Process(program.pid)
        while program.process.poll() is None:
            try:
                family = [root, *root.children(recursive=True)]
                cpu |= {each.pid: sum(each.cpu_times()[:2]) for each in family}
                peak = max(peak, sum(each.memory_full_info().pss for each in family) / 1e6)
            except psutil.Error:
                pass
            time.sleep(0.1)
        assert program.process.returncode == 0, program.output
    return sum(cpu.values()), peak


def cpu_per_token():
    """The difference between a long and a short run, which leaves out starting up."""

    def seconds(command, url, requests):
        fixed = {"min": TOKENS, "max": TOKENS, "mean": TOKENS, "std_dev": 0, "total_count": 2000}
        with tempfile.TemporaryDirectory() as folder:
            config = {
                "load": {
                    "type": "concurrent",
                    "num_workers": 1,
                    "stages": [{"num_requests": requests, "concurrency_level": 50}],
                },
                "api": {"type": "completion", "streaming": True},
                "server": {"type": "vllm", "model_name": "base", "base_url": url},
                "tokenizer": {"pretrained_model_name_or_path": str(REAL / "model")},
                "data": {
                    "type": "random",
                    "input_distribution": fixed,
                    "output_distribution": fixed,
                },
                "storage": {"local_storage": {"path": f"{folder}/out"}},
            }
            Path(folder, "c.yaml").write_text(yaml.safe_dump(config))
            used = watch([*command, "-c", f"{folder}/c.yaml"])[0]
            assert summary(f"{folder}/out")["successes"]["count"] == requests
            return used

    with rig.instant_servers(1, 100, TOKENS) as (url,):
        ours, theirs = (
            (seconds(command, url, 1000) - seconds(command, url, 50)) / (950 * TOKENS) * 1e6
            for command in (BENCH, [REAL / "inference-perf/bin/inference-perf"])
        )
        # The floor: a client that reads each event as it comes, and only counts it.
        began = time.process_time()
        events = uvloop.run(rig.send(url, rig.Prompts(1000), 300, 50, stream=True))
        floor = (time.process_time() - began) / events * 1e6
    print(
        f"CPU a token: {ours:.1f} µs, inference-perf {theirs:.1f} µs,"
        f" ratio {ours / theirs:.2f}; reading alone {floor:.1f} µs"
    )


def send_delay():
    with rig.instant_servers(1, 100, 8) as (url,), tempfile.TemporaryDirectory() as folder:
        flags = ["--rate", 1000, "--duration", 15, "--output-tokens", 8, "--out", folder]
        with processes.running([*BENCH, url, *flags]) as program:
            assert program.process.wait() == 0, program.output
        late = summary(folder)["load_summary"]["schedule_delay"]["p99"]
    print(f"P99 send delay at 1,000 streams a second: {late * 1000:.1f} ms")


def million():
    with rig.instant_servers(1) as (url,), tempfile.TemporaryDirectory() as folder:
        flags = ["--concurrency", 64, "--requests", 1_000_000, "--no-stream", "--workers", 2]
        peak = watch(
            [*BENCH, url, *flags, "--input-tokens", 16, "--output-tokens", 1, "--out", folder]
        )[1]
        assert summary(folder)["successes"]["count"] == 1_000_000
    print(f"a million requests: {peak:.0f} MB at the peak")


def first_request():
    with rig.instant_servers(1, 100, 1) as (url,), tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        watch(
            [*BENCH, url, "--requests", 1, "--output-tokens", 1, "--per-request", "--out", folder]
        )
        (first,) = json.loads(Path(folder, "per_request_lifecycle_metrics.json").read_text())
    print(f"first request after {first['start_time'] - began:.2f} s")


def run(source, url, *flags):
    """CPU seconds and the summary of one run of the `bench` in this source folder."""

    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    with tempfile.TemporaryDirectory() as folder:
        before, command = used(), [*BENCH, url, *flags, "--workers", 1, "--out", folder]
        with processes.running(command, {"PYTHONPATH": str(source)}) as program:
            assert program.process.wait() == 0, program.output
        found = summary(folder)
        assert found["failures"]["count"] == 0
        return used() - before, found


def against(commit, runs, rate, seconds):
    def token_microseconds(source, url):
        flags = ["--concurrency", 200, "--output-tokens", TOKENS, "--requests"]
        long, short = (run(source, url, *flags, requests)[0] for requests in (1200, 200))
        return (long - short) / (1000 * TOKENS) * 1e6

    def delay_milliseconds(source, url):
        flags = ["--rate", rate, "--duration", seconds, "--output-tokens", 8]
        late = run(source, url, *flags)[1]["load_summary"]["schedule_delay"]
        return late["median"] * 1000, late["p99"] * 1000

    with (
        tempfile.TemporaryDirectory() as folder,
        rig.instant_servers(1, 100, TOKENS) as (long_url,),
        rig.instant_servers(1, 100, 8) as (short_url,),
    ):
        archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=processes.ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        sources = {commit: f"{folder}/src", "now": f"{processes.ROOT}/src"}
        figures = {name: [] for name in sources}
        for source in sources.values():  # The first run compiles its modules.
            run(source, short_url, "--requests", 1, "--output-tokens", 8)
        # They take turns, also at going first, so that a noisy minute does not fall on one.
        for number in range(runs):
            for name, source in list(sources.items())[:: -1 if number % 2 else 1]:
                cpu = token_microseconds(source, long_url)
                figures[name].append((cpu, *delay_milliseconds(source, short_url)))
    print(f"Medians of {runs} runs, and ranges. Send delay is at {rate:,} streams a second.")
    print(f"| | {commit} | now | ratio |\n|---|---|---|---|")
    for place, title in enumerate(["CPU a token, µs", "P50 send delay, ms", "P99 send delay, ms"]):
        old, new = ([each[place] for each in figures[name]] for name in sources)
        cells = [f"{median(of):.2f} ({min(of):.2f} to {max(of):.2f})" for of in (old, new)]
        print(f"| {title} | {' | '.join(cells)} | {median(new) / median(old):.2f} |")


def main():
    parts = {part.__name__: part for part in (cpu_per_token, send_delay, million, first_request)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}")
    parser.add_argument("--against", metavar="COMMIT", help="instead, compare with bench as it was")
    parser.add_argument("--runs", type=int, default=5, help="with --against")
    parser.add_argument("--rate", type=int, default=1000, help="with --against")
    parser.add_argument("--seconds", type=int, default=10, help="with --against")
    args = parser.parse_args()
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"no part is named {min(unknown)}")
    if args.against:
        against(args.against, args.runs, args.rate, args.seconds)
        return
    for name in args.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
