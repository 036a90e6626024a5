"""Pages are made with the engines' own library, under the names and labels in their source."""

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from tests.harness import FIXTURES
from warmroute.wire.engine_metrics import Page, read

VLLM = (FIXTURES / "vllm-metrics.txt").read_bytes()


def tier(metrics):
    return metrics.host_cache_tokens, metrics.restored_tokens, metrics.restore_seconds


def vllm_page(gib, tokens, size):
    registry = CollectorRegistry()

    def counter(name, **labels):
        labels |= {"model_name": "m", "engine": "0"}
        return Counter(f"vllm:{name}", "", labels, registry=registry).labels(**labels)

    counter("prompt_tokens_cached_by_source", source="host").inc(tokens)
    counter("kv_offload_load_bytes").inc(size)
    counter("kv_offload_load_time").inc(0.25)
    page = VLLM.replace(b'kv_offloading_size="None"', b'kv_offloading_size="%b"' % gib)
    return generate_latest(registry) + page


VLLM_CASES = {  # --kv-offloading-size, tokens and bytes restored; the tier's tokens
    "after a restore": (b"2.5", 1000, 1000 << 17, 20_480),
    "before any": (b"2.5", 0, 0, 0),
    "during the first": (b"2.5", 1000, 0, 0),
    "sized in the connector's own config": (b"None", 1000, 1000 << 17, 0),
    "not a size": (b"inf", 1000, 1000 << 17, 0),
}


@pytest.mark.parametrize(("gib", "tokens", "size", "want"), VLLM_CASES.values(), ids=VLLM_CASES)
def test_vllm_gives_its_tier_in_gib_and_a_restore_tells_the_tokens(gib, tokens, size, want):
    assert tier(read(vllm_page(gib, tokens, size))) == (want, tokens, 0.25)


def test_a_server_without_a_tier_lists_none():
    assert tier(read(VLLM)) == (0, None, None)


def test_sglang_counts_tensor_ranks_once_and_adds_up_data_ranks():
    registry, ranks = CollectorRegistry(), ("dp_rank", "tp_rank")
    running = Gauge("sglang:num_running_reqs", "", ranks, registry=registry)
    size = Gauge("sglang:hicache_host_total_tokens", "", ranks, registry=registry)
    tokens = Counter("sglang:load_back_tokens_total", "", (*ranks, "pool"), registry=registry)
    seconds = Histogram("sglang:load_back_duration_seconds", "", ranks, registry=registry)
    for rank in ((0, 0), (0, 1), (1, 0), (1, 1)):
        running.labels(*rank).set(1)
        size.labels(*rank).set(50_000)
        tokens.labels(*rank, "kv").inc(700)
        tokens.labels(*rank, "mamba").inc(3)
        seconds.labels(*rank).observe(0.5)
    page = Page(generate_latest(registry))
    assert tier(page.whole()) == (100_000, 1400, 1.0)
    assert tier(page.of_rank(1)) == (50_000, 700, 0.5)
