import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import FIXTURES
from warmroute.wire.engine_metrics import read

VLLM = (FIXTURES / "vllm-metrics.txt").read_bytes()

PAGES = {  # page, then engine, waiting, running, KV usage and cache tokens
    "vllm": (VLLM, ("vllm", 3, 4, pytest.approx(0.0221, abs=1e-4), 5824)),
    "llama.cpp": ((FIXTURES / "llama-cpp-metrics.txt").read_bytes(), ("llama.cpp", 3, 2, None, 0)),
    "older vllm": (
        b"vllm:num_requests_waiting 1\nvllm:gpu_cache_usage_perc{m=\"x\"} 0.5 1700000000\r\n",
        ("vllm", 1, None, 0.5, 0),
    ),
    "two engines": (
        b'vllm:num_requests_waiting{engine="0"} 0\nvllm:num_requests_waiting{engine="1"} 40\n'
        b'vllm:kv_cache_usage_perc{engine="0"} 0.1\nvllm:kv_cache_usage_perc{engine="1"} 0.9\n'
        b'vllm:cache_config_info{block_size="2",engine="0",num_gpu_blocks="5"} 1\n'
        b'vllm:cache_config_info{block_size="2",engine="1",num_gpu_blocks="5"} 1\n',
        ("vllm", 40, None, 0.9, 10),
    ),
    "sglang, whose tensor ranks repeat each other": (
        b'sglang:num_queue_reqs{tp_rank="0"} 2\nsglang:num_queue_reqs{tp_rank="1"} 2\n'
        b"sglang:num_running_reqs 5\nsglang:token_usage 0.3\n"
        b"sglang:page_size 4\nsglang:num_pages 9",
        ("sglang", 2, 5, 0.3, 36),
    ),
    "vllm, whose data-parallel ranks each give their own tokens and everyone's blocks": (
        b"vllm:num_requests_waiting 0\n" + b"".join(
            b'vllm:cache_config_info{block_size="16",engine="%d",kv_cache_size_tokens="100",'
            b'num_gpu_blocks="40"} 1\n' % rank for rank in range(4)
        ),
        ("vllm", 0, None, None, 400),
    ),
    "sglang, which gives a total and a part for each priority": (
        b'sglang:num_queue_reqs{priority=""} 6\nsglang:num_queue_reqs{priority="1"} 2\n'
        b'sglang:num_queue_reqs{priority="None"} 4\n',
        ("sglang", 6, None, None, 0),
    ),
    "sglang, whose pipeline stages and expert ranks repeat each other, but not its replicas": (
        b"".join(
            b'sglang:num_queue_reqs{dp_rank="%d",moe_ep_rank="%d",pp_rank="%d",tp_rank="%d"} %d\n'
            % (dp, tp, pp, tp, 3 - pp) for dp in (0, 1) for pp in (1, 0) for tp in (0, 1)
        ) + b'sglang:max_total_num_tokens{pp_rank="0"} 70\n'
        b'sglang:max_total_num_tokens{pp_rank="1"} 70\n',
        ("sglang", 6, None, None, 70),
    ),
    "trtllm": (
        b"trtllm_num_requests_waiting 1\ntrtllm_num_requests_running 2\n"
        b"trtllm_kv_cache_utilization 0.4\n",
        ("trtllm-serve", 1, 2, 0.4, 0),
    ),
    "triton": (
        b'nv_trt_llm_request_metrics{request_type="scheduled"} 6\n'
        b'nv_trt_llm_request_metrics{request_type="waiting"} 1\n'
        b'nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="max"} 10\n'
        b'nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="tokens_per"} 32\n'
        b'nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="fraction"} 0.2\n',
        ("triton-tensorrt-llm", 1, 6, 0.2, 320),
    ),
    "a longer name first": (
        b"vllm:num_requests_waiting_by_reason 9\n# TYPE x\nvllm:num_requests_waiting 1\n",
        ("vllm", 1, None, None, 0),
    ),
    "nonsense values": (
        b"vllm:num_requests_waiting NaN\nvllm:num_requests_running 1\nvllm:kv_cache_usage_perc -1",
        ("vllm", None, 1, None, 0),
    ),
    "not metrics": (b"<html>", ("", None, None, None, 0)),
}  # fmt: skip


@pytest.mark.parametrize(("page", "want"), PAGES.values(), ids=PAGES)
def test_engines_are_recognised(page, want):
    m = read(page)
    assert (m.engine, m.waiting, m.running, m.kv_usage, m.cache_tokens) == want


def test_the_newest_adapter_series_counts():
    assert (read(VLLM).running_adapters, read(VLLM).max_adapters) == ({"lora-a", "lora-b"}, 2)
    idle_again = VLLM.replace(b"1.79818831709607e+09", b"1.8e+09")
    assert read(idle_again).running_adapters == set()


def test_whole_real_pages_agree_with_the_library_s_parser(shared):
    pages = sorted((shared / "captures/vllm").glob("metrics-*.txt"))
    assert pages
    for page in pages:
        families = text_string_to_metric_families(page.read_text())
        values = {s.name: s.value for family in families for s in family.samples}
        m = read(page.read_bytes())
        names = ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc")
        assert [m.waiting, m.running, m.kv_usage] == [values[f"vllm:{name}"] for name in names]


NAME = st.text('ab"\\{}= é', min_size=1, max_size=6).filter(lambda name: name == name.strip())


@given(st.dictionaries(NAME, st.integers(0, 99), min_size=1), st.sets(NAME))
def test_it_reads_what_the_library_writes(queues, adapters):
    registry = CollectorRegistry()
    waiting = Gauge("vllm:num_requests_waiting", "", ["model_name"], registry=registry)
    for model, count in queues.items():
        waiting.labels(model).set(count)
    info = Gauge("vllm:lora_requests_info", "", ["running_lora_adapters"], registry=registry)
    info.labels(", ".join(sorted(adapters))).set(1)
    metrics = read(generate_latest(registry))
    assert (metrics.waiting, metrics.running_adapters) == (sum(queues.values()), adapters)


@given(st.integers(0, len(VLLM)), st.integers(0, 300), st.binary(max_size=10))
def test_a_damaged_page_gives_sane_figures(start, length, noise):
    metrics = read(VLLM[:start] + noise + VLLM[start + length :])
    assert (metrics.waiting or 0) >= 0 and 0 <= (metrics.kv_usage or 0) <= 1
