"""`warmroute bench` as a user runs it, against servers in the test's own loop."""

import asyncio
import json
import signal
import ssl
from collections import Counter
from itertools import pairwise
from statistics import mean, median

import pytest
import trustme
import yaml
from tokenizers import Tokenizer

from tests import processes
from tests.harness import STREAM_HEAD, TOKEN, chunk, ok, reply, until

pytestmark = pytest.mark.usefixtures("forked_commands")

DONE = chunk(b"data: [DONE]\n\n") + chunk(b"")
ODD_NAMES = ["team/a", "../up", "two words", "<b>[red]"]


class Run:
    def __init__(self, code, output, folder):
        self.code, self.output, self.folder = code, output, folder

    def file(self, name):
        return json.loads((self.folder / f"{name}_lifecycle_metrics.json").read_text())

    def median(self, name, key):
        return self.file(name)["successes"]["latency"][key]["median"]


@pytest.fixture
def bench(tmp_path):
    async def run(*args, out="out", meanwhile=None):
        out_flags = ["--out", out] if out else []
        command = [*processes.WARMROUTE, "bench", *args, *out_flags]
        env = {"HF_HUB_OFFLINE": "1", "OPENAI_API_KEY": ""}
        with processes.running(command, env, tmp_path) as program:
            if meanwhile:
                await meanwhile(program.process)
            await until(lambda: program.process.poll() is not None, timeout=60)
            output = program.output
        assert "Traceback" not in output, output
        return Run(program.process.returncode, output, tmp_path / (out or ""))

    return run


async def serving(lab, script, adapters=(), **options):
    server = await lab.scripted(script, **options)
    data = [{"id": "base"}, *({"id": name, "parent": "base"} for name in adapters)]
    server.pages["/v1/models"] = reply(body=json.dumps({"data": data}).encode())
    return server


def usage(tokens):
    counts = {"prompt_tokens": 9, "completion_tokens": tokens}
    return chunk(b"data: %b\n\n" % json.dumps({"usage": counts}).encode())


async def instant(request, reader, writer):
    writer.write(STREAM_HEAD + chunk(TOKEN) + usage(request.json["max_tokens"]) + DONE)


async def test_ttft_and_tpot_are_right_for_each_adapter(lab, bench):
    """Against the times at which the server really wrote, so a slow machine changes nothing."""
    delays, wrote = {"a": (0.1, 0.02), "b": (0.4, 0.08)}, {"a": [], "b": []}
    clock = asyncio.get_running_loop().time

    async def script(request, reader, writer):
        (ttft, tpot), times = delays[request.json["model"]], [clock()]
        writer.write(STREAM_HEAD)
        for delay in (ttft, *[tpot] * 4):
            await asyncio.sleep(delay)
            writer.write(chunk(TOKEN))
            times.append(clock())
        wrote[request.json["model"]].append([after - before for before, after in pairwise(times)])
        writer.write(usage(5) + DONE)

    server = await serving(lab, script, "ab")
    flags = ["--split", "a=0.7,b=0.3", "--rate", 30, "--duration", 1, "--output-tokens", 5]
    run = await bench(server.url, *flags, "--ttft-target-ms", 300, "--fail-below", 50)
    parts = ("adapter_a", "adapter_b", "summary")
    a, b, both = (run.file(p)["successes"]["throughput"]["requests_per_sec"] for p in parts)
    assert a + b == pytest.approx(both)
    for name, count in (("a", 21), ("b", 9)):
        assert run.file(f"adapter_{name}")["successes"]["count"] == count
        for key, seen in {
            "time_to_first_token": [gaps[0] for gaps in wrote[name]],
            "time_per_output_token": [mean(gaps[1:]) for gaps in wrote[name]],
            "inter_token_latency": [gap for gaps in wrote[name] for gap in gaps[1:]],
        }.items():
            assert run.median(f"adapter_{name}", key) == pytest.approx(median(seen), rel=0.25)
    assert run.code == 1 and "'b' 0.0%" in run.output


async def test_a_client_that_falls_behind_says_so(lab, bench):
    server = await serving(lab, instant)
    run = await bench(server.url, "--rate", 100_000, "--requests", 100, "--input-tokens", 200_000)
    assert "THE CLIENT WAS THE LIMIT" in run.output
    late = run.file("stage_0")["load_summary"]["schedule_delay"]["mean"]
    latency = run.file("summary")["successes"]["latency"]
    extra = latency["request_latency_from_schedule"]["mean"] - latency["request_latency"]["mean"]
    assert extra == pytest.approx(late)


@pytest.fixture
def tokenizer(tmp_path):
    """A token for each word, and a start token for each call."""
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    layout = {
        "model": {"type": "WordLevel", "vocab": {"?": 0, "<s>": 1}, "unk_token": "?"},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
    }
    Tokenizer.from_str(json.dumps(layout)).save(str(path := tmp_path / "tokenizer.json"))
    return path


@pytest.mark.parametrize(
    ("reported", "tokens", "note"), [(usage(6), 6, None), (b"", 5, "counted with the tokenizer")]
)
async def test_chunks_of_several_tokens_are_counted_or_noted(
    lab, bench, tokenizer, reported, tokens, note
):
    async def script(request, reader, writer):
        pieces = [TOKEN.replace(b"hi", text) for text in (b"one two thr", b"ee four five")]
        writer.write(STREAM_HEAD + b"".join(map(chunk, pieces)) + reported + DONE)

    server = await serving(lab, script)
    run = await bench(server.url, "--requests", 1, "--output-tokens", 6, "--tokenizer", tokenizer)
    assert run.file("summary")["successes"]["output_tokens"]["total"] == tokens
    assert note in run.output if note else "no usage" not in run.output


async def test_failures_keep_their_cause_and_adapter_and_count_against_goodput(lab, bench):
    start = STREAM_HEAD + chunk(TOKEN)
    answers = {
        "base": start + usage(64) + DONE,
        "errs": start + chunk(b'data: {"error": {"message": "out of memory"}}\n\n') + DONE,
        "short": start + usage(10) + DONE,
        "cut": start + chunk(b""),
        "busy": reply(429),
        "hangs": b"",
    }

    async def script(request, reader, writer):
        writer.write(answers[request.json["model"]])

    server = await serving(lab, script, list(answers)[1:])
    shares = ",".join(f"{name}={50 if name == 'base' else 10}" for name in answers)
    flags = ["--rate", 100, "--requests", 10, "--timeout", "1s", "--ttft-target-ms", 5000]
    run = await bench(server.url, "--split", shares, *flags)
    causes = {name: run.file(f"adapter_{name}")["failures"]["by_label"] for name in answers}
    assert {name: list(labels) for name, labels in causes.items()} == {
        "base": [],
        "errs": ["Error event"],
        "short": ["Ended early"],
        "cut": ["Stream cut short"],
        "busy": ["429 - Rate Limit"],
        "hangs": ["Timeout"],
    }
    assert causes["errs"]["Error event"]["messages"] == ["out of memory"]
    assert run.file("adapter_short")["successes"]["latency"]["request_latency"] is None
    assert run.file("summary")["successes"]["goodput_metrics"]["goodput_percentage"] == 50


async def test_the_first_token_is_the_first_text_on_any_channel(lab, bench):
    async def script(request, reader, writer):
        writer.write(STREAM_HEAD + chunk(b'data: {"delta":{"role":"assistant","content":""}}\n\n'))
        for event in (TOKEN.replace(b"content", b"reasoning"), TOKEN):
            await asyncio.sleep(0.3)
            writer.write(chunk(event))
        writer.write(usage(2) + DONE)

    server = await serving(lab, script)
    run = await bench(server.url, "--requests", 1, "--output-tokens", 2, "--api", "chat")
    assert run.median("summary", "time_to_first_token") > 0.25
    assert run.median("summary", "time_per_output_token") > 0.1


async def test_runs_repeat_exactly_and_workers_differ(lab, bench):
    sent = []
    for workers in (8, 1):
        server = await serving(lab, instant, "ab")
        flags = ["--rate", 500, "--requests", 64, "--seed", 7, "--workers", workers, "--force"]
        await bench(server.url, "--zipf", 1, *flags)
        sent.append(sorted(request.body for request in server.requests))
    assert sent[0] == sent[1]
    assert len({json.loads(body)["prompt"][:40] for body in sent[0]}) == 64
    assert Counter(json.loads(body)["model"] for body in sent[0]) == {"a": 43, "b": 21}


async def test_odd_adapter_names_stay_text_and_two_runs_show_side_by_side(lab, bench, tmp_path):
    server = await serving(lab, instant, ODD_NAMES)
    flags = [
        "--split",
        ",".join(f"{name}=25%" for name in ODD_NAMES),
        "--rate",
        200,
        "--requests",
        8,
    ]
    run = await bench(server.url, *flags, "--per-request")
    assert all(name in run.output for name in ODD_NAMES)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert run.file("adapter_..%2Fup")["successes"]["count"] == 2
    assert Counter(r["info"]["lora_adapter"] for r in run.file("per_request")) == dict.fromkeys(
        ODD_NAMES, 2
    )
    page = (run.folder / "report.html").read_text()
    assert "&lt;b&gt;[red]" in page and "<b>" not in page and server.url in page

    again = await bench(server.url, *flags)
    assert again.code == 2 and "--force" in again.output and len(server.requests) == 8
    await bench("-c", run.folder / "config.yaml", out="repeat")
    assert sorted(r.body for r in server.requests[:8]) == sorted(
        r.body for r in server.requests[8:]
    )
    both = await bench("--diff", "out", "repeat", "--html", "both.html", out=None)
    assert "team/a" in both.output and "repeat" in (tmp_path / "both.html").read_text()


async def test_a_near_miss_is_caught_before_anything_is_sent(lab, bench):
    server = await serving(lab, ok, ["movie"])
    run = await bench(server.url, "--split", "moive=1")
    assert (run.code, server.requests) == (2, []) and 'Did you mean "movie"?' in run.output


async def test_ctrl_c_writes_what_was_measured(lab, bench):
    server = await serving(lab, instant)

    async def interrupt(process):
        await until(lambda: len(server.requests) > 10, timeout=30)
        process.send_signal(signal.SIGINT)

    run = await bench(server.url, "--rate", 50, "--duration", 50, meanwhile=interrupt)
    assert run.code == 130 and "Stopped early" in run.output
    assert 10 <= run.file("summary")["successes"]["count"] <= len(server.requests)


async def test_a_closed_loop_over_tls_with_a_key_and_a_warm_up(lab, bench, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    (tmp_path / "key").write_text("s3cret\n")
    seen = []

    async def script(request, reader, writer):
        seen.append(server.open_requests)
        await asyncio.sleep(0.05)
        writer.write(reply(body=b'{"choices":[],"usage":{"completion_tokens":64}}'))

    server = await serving(lab, script, tls=tls)
    flags = ["--concurrency", 3, "--requests", 12, "--warmup", 1, "--no-stream"]
    run = await bench(server.url, *flags, "--ca-file", "ca.pem", "--api-key-file", "key")
    assert (max(seen), len(seen), run.file("stage_0")["successes"]["count"]) == (3, 15, 12)
    assert {request.headers["authorization"] for request in server.requests} == {"Bearer s3cret"}
    assert not any("s3cret" in path.read_text() for path in run.folder.iterdir())


async def test_a_trace_through_the_router_is_reported_by_backend(lab, bench, tmp_path):
    row = {"input_length": 512, "output_length": 3, "hash_ids": [1]}
    lines = [json.dumps({"timestamp": 100 * n, **row}) for n in range(6)]
    (tmp_path / "trace").write_text("\n".join(lines))
    router = await lab.router(*await lab.vllm(2), config="round-robin")
    run = await bench(router.url, "--workload", "trace")
    report = json.loads((run.folder / "report.json").read_text())
    assert [each["successes"]["count"] for each in report["backends"].values()] == [3, 3]
    assert report["summary"]["successes"]["prompt_tokens"]["cached"] == 4 * 496
    assert report["stages"][0]["load_summary"]["requested_rate"] == pytest.approx(10)


async def test_a_sweep_that_runs_out_of_stages_gives_no_capacity(lab, bench, tmp_path):
    async def busy(request, reader, writer):
        writer.write(reply(503))

    server = await serving(lab, busy)
    load = {"interval": 0, "stages": [{"rate": 400, "duration": 1}]}
    load["sweep"] = {"num_stages": 3, "stage_duration": 0.1}
    (tmp_path / "c").write_text(yaml.safe_dump({"load": load}))
    run = await bench(server.url, "-c", "c", "--stream", "--ttft-target-ms", 20_000)
    report = json.loads((run.folder / "report.json").read_text())
    assert len(server.requests) == 40 + 20 + 5 and report["capacity"] is None
    assert "No capacity was found: every rate tried failed, down to 50/s." in report["notes"]


async def test_inference_perf_s_own_files(lab, bench, shared, tmp_path):
    """With the address, model and data path changed, and the stages cut short by flags."""
    (server,) = await lab.vllm(adapters=["movie", "consumer"], speed=100)
    talk = [{"from": "human", "value": "Hello there"}, {"from": "gpt", "value": "Hi " * 9}]
    (tmp_path / "sharegpt.json").write_text(json.dumps([{"conversations": talk}]))
    for file in (files := sorted((shared / "inference-perf-configs").glob("*.yml"))):
        text = file.read_text().replace("type: shareGPT", "type: shareGPT\n  path: sharegpt.json")
        (tmp_path / file.name).write_text(text)
        flags = ["-c", file.name, "--model", "base", "--rate", 200, "--requests", 40]
        run = await bench(server.url, *flags, out=file.stem)
        assert run.file("summary")["successes"]["count"] == 40, run.output
        assert ": metrics: has no effect" in run.output
    assert len(files) == 6
