"""What the commands do with a trace or a data set."""

import gzip
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.loadgen.test_bench import bench as bench
from tests.loadgen.test_bench import instant, serving
from warmroute.cli.commands import compare
from warmroute.cli.common import Failed
from warmroute.cli.options import inputs
from warmroute.config.document import ConfigError
from warmroute.loadgen import datasets
from warmroute.workload import reader, traces

INPUTS = Path(__file__).parents[1] / "fixtures/inputs"


@pytest.fixture
def bursty(tmp_path):
    """Two bursts of 100 requests, an hour apart, and a failed request."""
    rows = [f"{n // 100 * 3600 + n % 100 / 10},GPT-4,20,2" for n in range(200)] + ["3700,GPT-4,9,0"]
    text = "\n".join(["Timestamp,Model,Request tokens,Response tokens", *rows])
    (path := tmp_path / "bursty.csv.gz").write_bytes(gzip.compress(text.encode()))
    return path


async def test_bench_sends_parts_and_tool_calls_as_they_are(lab, bench, tmp_path):
    texts = [path.read_text().strip() for path in sorted(INPUTS.glob("openai-*"))]
    (tmp_path / "chats.jsonl").write_text("\n".join([*texts, '{"messages": "secret"}']))
    bodies = []

    async def keep(request, *streams):
        bodies.append(request.json)
        await instant(request, *streams)

    server = await serving(lab, keep)
    run = await bench(server.url, "--workload", "chats.jsonl", "--rate", 100, "--requests", 2)
    sent = sorted((body["messages"] for body in bodies), key=len)
    assert sent == [json.loads(text)["messages"] for text in texts]
    assert "chats.jsonl: skipped 1 of 3 rows as bad. The first is line 3" in run.output
    read = json.loads((run.folder / "report.json").read_text())["inputs"]["chats.jsonl"]
    assert (read["format"], read["bad_rows"], read["first_bad_line"]) == ("OpenAI", 1, 3)


async def test_bench_sends_its_part_of_a_bursty_trace_at_the_rate(lab, bench, bursty):
    server = await serving(lab, instant)
    flags = ("--rate", 100, "--requests", 21, "--per-request")
    run = await bench(server.url, "--workload", bursty, *flags)
    planned = [each["info"]["scheduled_time"] for each in run.file("per_request")]
    # A request may leave half a millisecond early, and that then counts as its plan.
    assert max(planned) - min(planned) == pytest.approx(0.2, abs=1e-3)


def compared(*words):
    flags = ["round-robin", "--rate", 2, "--requests", 50, "--seeds", 1, "--jobs", 1, "--json"]
    result = CliRunner().invoke(compare.command, list(map(str, [*flags, *words])))
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout), result.stderr


def test_compare_tells_what_it_skipped_and_the_rate_that_it_sent(bursty):
    report, warnings = compared("--workload", bursty)
    assert report["inputs"]["bursty"]["skipped_rows"] == {"failed request (0 response tokens)": 1}
    assert "skipped 1 of 201 rows" in warnings
    (sent,) = report["sent_rates"]
    assert sent != pytest.approx(2, rel=0.5) and f"came at {sent:.3g}/s" in warnings


def test_compare_runs_a_data_set():
    path = INPUTS / "sharegpt-empty-question.json"
    report, warnings = compared("--workload", path, "--trace-time-unit", "s")
    assert report["inputs"][path.stem]["skipped_rows"] == {"chat without a question": 2}
    assert "--trace-time-unit has no effect" in warnings


def test_a_file_is_read_whole_only_where_that_matters_and_it_is_small(bursty, monkeypatch):
    def length(wants_whole, **how):
        return len(inputs.workload(str(bursty), reader.Options(**how), wants_whole).trace)

    monkeypatch.setattr(reader, "SAMPLE_REQUESTS", 10)
    assert (length(False), length(True), length(True, exactly=5)) == (10, 200, 5)
    monkeypatch.setattr(traces, "MAX_BYTES", 2 * bursty.stat().st_size)
    assert length(True) == 10


def test_a_file_of_the_wrong_kind_is_named_as_that(tmp_path):
    with pytest.raises(ConfigError, match=r"is a trace \(BurstGPT\).*--workload"):
        datasets.read(str(INPUTS / "burstgpt.csv"))
    with pytest.raises(Failed, match="cannot be read"):
        inputs.workload(str(tmp_path), reader.Options())
    (empty := tmp_path / "empty.json").write_text('[{"conversations": []}]')
    with pytest.raises(Failed, match="holds no prompts"):
        inputs.workload(str(empty), reader.Options())
