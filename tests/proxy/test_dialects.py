"""SGLang and TensorRT-LLM, as mocks that follow their source."""

import asyncio
import json

import pytest
from msgspec.msgpack import encode

from tests.harness import PROMPT, config, reply, until
from warmroute.core.api.kv_events import Stored
from warmroute.wire import engine_metrics
from warmroute.wire.kv_events import Decoder

TRTLLM_PAGE = b"trtllm_num_requests_waiting 3\ntrtllm_num_requests_running 1\n"


def page(fields, status=200):
    return reply(status, json.dumps(fields).encode(), b"content-type: application/json\r\n")


def listing(owner, base="base", adapters=()):
    entries = [{"id": base}, *({"id": name, "parent": base} for name in adapters)]
    return page({"data": [entry | {"owned_by": owner} for entry in entries]})


async def sglang(lab, *adapters, base="base"):
    """Its replies say which weights ran, in `ran`."""

    async def script(request, reader, writer):
        model = request.json["model"]
        after_base = model.removeprefix(base) if model.startswith(base) else model
        adapter = after_base.partition(":")[2] or request.json.get("lora_path")
        if isinstance(adapter, list):
            adapter = adapter[0]
        if adapter and adapter not in server.loaded:
            error = f"Got LoRA adapter that has never been loaded: {adapter}"
            writer.write(page({"object": "error", "message": error}, 400))
        else:
            writer.write(page({"model": model, "ran": adapter or base}))

    server = await lab.scripted(script)
    server.loaded = set(adapters)
    server.pages["/v1/models"] = listing("sglang", base, adapters)
    return server


SPELLINGS = {
    "a bare name": {"model": "sql"},
    "after a colon": {"model": "base:sql"},
    "lora_path": {"model": "base", "lora_path": "sql"},
    "lora_path for each prompt": {"model": "base", "lora_path": ["sql", "sql"]},
    "the colon outranks lora_path": {"model": "base:sql", "lora_path": "legal"},
}


@pytest.mark.parametrize("fields", SPELLINGS.values(), ids=SPELLINGS)
async def test_each_spelling_of_an_adapter_reaches_its_server_and_runs_it(lab, fields):
    other, holder = await sglang(lab, "legal"), await sglang(lab, "sql")
    router = await lab.router(other, holder, config="round-robin")
    for _ in range(4):
        assert (await router.post(PROMPT | fields)).json == {"model": fields["model"], "ran": "sql"}
    assert not other.requests
    if fields["model"] != "sql":
        assert holder.requests[0].json == PROMPT | fields


async def test_a_base_model_may_have_a_colon_of_its_own(lab):
    servers = [await sglang(lab, name, base="s3://m") for name in ("legal", "sql")]
    router = await lab.router(*servers, config="round-robin")
    for fields in [{"model": "s3://m:sql"}, {"model": "s3://m", "lora_path": "sql"}] * 2:
        assert (await router.post(PROMPT | fields)).json["ran"] == "sql"
    assert not servers[0].requests


async def test_all_spellings_of_an_adapter_share_its_cached_prefixes_and_its_slot(lab):
    servers = [await sglang(lab, "sql") for _ in range(6)]
    router = await lab.router(
        *servers, config=config("prefix-cache-scorer", "lora-placement-producer")
    )
    for fields in SPELLINGS.values():
        await router.post(PROMPT | {"prompt": "A long shared start. " * 200} | fields)
    assert sorted(len(server.requests) for server in servers)[-1] == len(SPELLINGS)
    shown = (await router.get("/debug/endpoints", admin=True)).json["endpoints"]
    assert [list(each["adapters"]) for each in shown if each["adapters"]] == [["sql"]]


async def test_vllm_in_the_same_fleet_gets_the_bare_name(lab):
    (vllm,) = await lab.vllm(adapters=["sql"])
    router = await lab.router(vllm, other := await sglang(lab, "sql"), config="round-robin")
    for fields in [SPELLINGS["after a colon"]] * 2 + [SPELLINGS["lora_path"]] * 2:
        answer = await router.post(PROMPT | fields)
        assert (answer.status, answer.json["model"]) == (200, fields["model"])
    assert len(other.requests) == 2


async def test_sglangs_400_for_an_adapter_that_it_lost_is_retried_elsewhere(lab):
    lost, holder = await sglang(lab, "sql"), await sglang(lab, "sql")
    router = await lab.router(lost, holder, config="round-robin")
    lost.loaded.clear()
    for _ in range(2):
        assert (await router.post(PROMPT | {"model": "base:sql"})).json["ran"] == "sql"
    assert lost.requests
    unknown = await router.post(PROMPT | {"lora_path": "nobody's"})
    assert unknown.status == 400 and "never been loaded" in unknown.json["message"]


async def test_tensorrt_llms_adapter_field_names_the_adapter_and_keeps_to_its_base_model(lab):
    ours, other = await lab.scripted(), await lab.scripted()
    ours.pages["/v1/models"] = listing("tensorrt_llm")
    other.pages["/v1/models"] = listing("tensorrt_llm", "another")
    router = await lab.router(ours, other, config="round-robin")
    body = PROMPT | {"lora_request": {"lora_name": "sql", "lora_int_id": 0, "lora_path": "/sql"}}
    for _ in range(2):
        await router.post(body)
    assert [request.json for request in ours.requests] == [body, body]
    assert await router.metric("llm_d_epp_request_total", model_name="base:sql") == 2


def test_sglangs_output_is_read_from_the_counter_that_moves_during_a_request():
    text = b"sglang:num_running_reqs 1\nsglang:generation_tokens_total 5\n"
    assert engine_metrics.read(text).generated_tokens is None
    for mode, stage in [(b"decode", 0), (b"decode", 1), (b"prefill_compute", 0)]:
        text += b'sglang:realtime_tokens_total{mode="%b",pp_rank="%d"} 70\n' % (mode, stage)
    metrics = engine_metrics.read(text + b"sglang:lora_pool_slots_total 8\n")
    assert (metrics.generated_tokens, metrics.max_adapters) == (70, 8)


def reads_of(server, path):
    return sum(check.start.split()[1] == path for check in server.checks)


@pytest.mark.parametrize(("owner", "records_taken"), [("tensorrt_llm", 0), ("someone", 1)])
async def test_tensorrt_llm_is_read_at_its_second_path_and_keeps_its_records(
    lab, owner, records_taken
):
    server = await lab.scripted()
    server.pages["/v1/models"], server.pages["/metrics"] = listing(owner), page([{"iter": 1}])
    server.pages["/prometheus/metrics"] = reply(body=TRTLLM_PAGE)
    router = await lab.router(server)
    await until(lambda: reads_of(server, "/prometheus/metrics") >= 3)
    assert router.endpoints[0].metrics.waiting == 3
    assert reads_of(server, "/metrics") == records_taken


async def test_tensorrt_llm_without_its_second_path_gets_a_hint(lab, caplog):
    server = await lab.scripted()
    server.pages["/v1/models"] = listing("tensorrt_llm")
    await lab.router(server)
    await until(lambda: "return_perf_metrics" in caplog.text)
    assert not reads_of(server, "/metrics")


STORED = {"type": "BlockStored", "block_hashes": [7], "token_ids": [1, 2], "block_size": 2}
EVENTS = {  # The event, and then its salt and tier.
    "EAGLE's pairs": (STORED | {"token_ids": [[1, 2], [2, 3]]}, "", "gpu"),
    "a salt": (STORED | {"cache_salt": "s"}, "s", "gpu"),
    "a salt in an array": (
        ["BlockStored", [7], None, [1, 2], 2, None, "GPU", {"cache_salt": "s"}],
        "s",
        "gpu",
    ),
    "the client's salt": (
        STORED | {"cache_salt": "s+media", "request_cache_salt": "s"},
        "s",
        "gpu",
    ),
    "a client without one": (
        STORED | {"cache_salt": "media", "request_cache_salt": None},
        "",
        "gpu",
    ),
    "host memory": (STORED | {"medium": "CPU_PINNED"}, "", "cpu"),
}


@pytest.mark.parametrize(("event", "salt", "tier"), EVENTS.values(), ids=EVENTS)
def test_sglangs_kv_events_are_read(event, salt, tier):
    batch = Decoder().decode(encode([1.0, [event, STORED | {"ownership": "a store"}], None]))
    assert batch.events == [Stored([7], None, b"\1\0\0\0\2\0\0\0", 2, tier, "", salt, {})]
    assert not batch.failures


async def test_tpot_counts_tokens_rather_than_events_once_their_ratio_is_known(lab):
    # Slow enough that the log's rounding to 0.1 ms is small beside the time of a token.
    router = await lab.router(*await lab.vllm(stream_interval=8, speed=4))
    stream = PROMPT | {"stream": True, "max_tokens": 65}
    await asyncio.gather(
        *(router.post(stream | {"stream_options": {"include_usage": True}}) for _ in range(3))
    )
    name = "llm_d_epp_request_streaming_tpot_seconds_sum"
    before = await router.metric(name)
    await router.post(stream, headers={"x-request-id": "no-usage"})
    logged = router.runtime.request_log.find("no-usage")
    decoding_ms = logged["duration_ms"] - logged["ttft_ms"]
    assert logged["tokens_estimated"]
    assert decoding_ms / ((await router.metric(name) - before) * 1000) == pytest.approx(64, rel=0.2)
    assert decoding_ms / logged["tpot_ms"] == pytest.approx(64, rel=0.3)
