"""Every inference route is open and routed by its model, and no route that controls an engine."""

import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import answers, config, post, reply, until
from warmroute.core import Refusal
from warmroute.wire import apis, forms

# From the engines' sources, and not from our own table.
IN_VLLM = """
    /v1/completions /v1/chat/completions /v1/chat/completions/batch /v1/responses /v1/messages
    /v1/messages/count_tokens /v1/embeddings /v2/embed /pooling /classify /score /v1/score /rerank
    /v1/rerank /v2/rerank /generative_scoring /v1/systemone /cohere/v2/chat /invocations
    /inference/v1/generate /tokenize /detokenize /v1/completions/render /v1/chat/completions/render
    /v1/responses/render /v1/messages/render /cohere/v2/chat/render /v1/completions/derender
    /v1/chat/completions/derender
"""
IN_SGLANG = """
    /generate /encode /v1/classify /v1/decisions /v1/tokenize /v1/detokenize /api/chat
    /api/generate /vertex_generate
"""
IN_LLM_D = "/v1/conversations /v1/images/generations /v1/audio/speech /v1/videos"
CONTROLS = """
    /sleep /wake_up /pause /collective_rpc /reset_prefix_cache /v1/load_lora_adapter /server_info
    /update_weights /abort_requests /flush_cache /load_lora_adapter /abort_request /open_session
"""
SPELLINGS = [
    "{}",
    "{}/",
    "/{}",
    "/team/llama{}",
    "/v1/rerank/..{}",
    "/v1/responses/../..{}",
    "/v1/responses/%2e%2e%2f%2e%2e{}",
    "/v1/responses/resp_1{}",
    "{}?/v1/rerank",
    "{};/v1/rerank",
    "{}%3f/v1/rerank",
]
FORM_TYPE = b"content-type: multipart/form-data; boundary=edge\r\n"
ASKS = b"origin: https://app.example\r\naccess-control-request-method: POST\r\n"


@pytest.fixture(params=["proxy", "envoy"])
def start(request, lab):
    return lab.router if request.param == "proxy" else lab.picker


async def serving(lab, start, *models, script=None, **options):
    servers = [await (lab.scripted(script) if script else lab.scripted()) for _ in models]
    for server, model in zip(servers, models, strict=True):
        server.pages["/v1/models"] = reply(body=json.dumps({"data": [{"id": model}]}).encode())
    router = await start(*servers, **{"config": "round-robin"} | options)
    await until(lambda: all(endpoint.models for endpoint in router.endpoints))
    return router, servers


def form(*parts):
    head = b'--edge\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    return b"".join(head % part for part in parts) + b"--edge--\r\n"


def options_of(path, lines=ASKS):
    return b"OPTIONS %b HTTP/1.1\r\nhost: x\r\n%b\r\n" % (path, lines)


async def test_every_inference_route_is_open_and_routed_by_its_model(lab, start):
    router, (other, wanted) = await serving(lab, start, "a", "b")
    paths = (IN_VLLM + IN_SGLANG + IN_LLM_D).split()
    for path in paths * 2:
        assert (await router.post({"model": "b"}, path)).status == 200, path
    assert [r.start.split()[1] for r in wanted.requests] == paths * 2 and not other.requests
    await router.settled()


async def test_audio_is_routed_by_the_model_in_its_form(lab, start):
    text = answers(reply(body=b"", lines=b"content-type: text/plain\r\n"))
    router, (other, wanted) = await serving(lab, start, "a", "whisper", script=text)
    decoy = b'\r\nContent-Disposition: form-data; name="model"\r\n\r\na\r\n'
    ask = {"model": "whisper", "file": ("model", decoy), "response_format": "text"}
    async with openai.AsyncOpenAI(base_url=router.url + "/v1", api_key="-", max_retries=0) as api:
        for route in (api.audio.transcriptions, api.audio.translations) * 2:
            assert await route.create(**ask) == ""  # Silence is an answer too.
    assert len(wanted.requests) == 4 and not other.requests
    assert not any(endpoint.health.misses_in_a_row for endpoint in router.endpoints)


async def test_a_form_on_an_allowed_route_is_routed_by_its_model(lab):
    router, (_, wanted) = await serving(lab, lab.router, "a", "b", allow_route=("/upload",))
    sent = form((b"file", b"\xff\x00"), (b"model", b"b"))
    for _ in range(2):
        await router.raw(post(sent, FORM_TYPE, b"/upload"))
    assert [request.body for request in wanted.requests] == [sent, sent]


async def test_a_rewrite_changes_only_the_model_in_a_form(lab):
    router, (_, wanted) = await serving(lab, lab.router, "a", "b")
    lines = FORM_TYPE + b"x-llm-d-model-name-rewrite: b\r\n"
    sent = form((b"model", b"a"), (b"file", b"a"))
    await router.raw(post(sent, lines, b"/v1/audio/transcriptions"))
    assert wanted.requests[0].body == form((b"model", b"b"), (b"file", b"a"))


BAD_FORMS = {
    "another boundary": form((b"model", b"a")).replace(b"edge", b"brim"),
    "cut short": form((b"model", b"a"))[:-12],
    "too many parts": form(*[(b"x", b"")] * (forms.MAX_PARTS + 1)),
}


@pytest.mark.parametrize("sent", BAD_FORMS.values(), ids=BAD_FORMS)
async def test_a_bad_form_is_refused(lab, sent):
    router = await lab.router(server := await lab.scripted())
    answer = await router.raw(post(sent, FORM_TYPE, b"/v1/audio/transcriptions"))
    assert answer.json["error"]["code"] == "invalid_form" and not server.requests


PIECES = st.sampled_from([b"\r\n", b"--edge", b"--", b"\xff", form((b"model", b"m"))[:-10]])


@given(st.lists(PIECES).map(b"".join))
def test_any_form_is_refused_or_can_be_renamed(sent):
    try:
        model = forms.read(sent, FORM_TYPE[14:-2])["model"]
    except Refusal:
        return
    if model:
        assert forms.read(forms.with_model(sent, "new"), FORM_TYPE[14:-2])["model"] == "new"


async def test_routes_that_control_an_engine_stay_closed_in_any_spelling(lab, start):
    router = await start(server := await lab.scripted())
    paths = [spelling.format(path) for path in CONTROLS.split() for spelling in SPELLINGS]
    for path in map(str.encode, paths):
        for request in (post({}, path=path), options_of(path)):
            assert (await router.raw(request)).status in (400, 404), path
    assert not server.requests


def test_only_a_plain_id_makes_a_route():
    routes = apis.table(())
    assert apis.find(routes, b"/v1/responses/resp_1/cancel").path == "/v1/responses/{id}/cancel"
    for name in (b"..", b".", b"%2e", b"{id}", b"a b", b"a" * 1001):
        assert apis.find(routes, b"/v1/responses/%b/cancel" % name) is None


PEERS = {
    "/inference/v1/generate": {"sampling_params": {"extra_args": {"kv_transfer_params": {}}}},
    "/vertex_generate": {"parameters": {"bootstrap_host": "127.0.0.1"}},
}


@pytest.mark.parametrize("parser", ["vllmhttp-parser", "passthrough-parser"])
async def test_a_client_cannot_name_a_peer_on_a_native_route(lab, parser):
    parsers = {"parsers": [{"pluginRef": parser}]}
    text = config("random-picker", requestHandler=parsers)
    router = await lab.router(server := await lab.scripted(), config=text)
    for path, body in PEERS.items():
        assert (await router.post(body, path)).json["error"]["code"] == "peer_not_allowed"
    await router.post({"text": "Hi", "encoder_urls": ["x"], "kv_router_hint": {}}, "/generate")
    assert [request.json for request in server.requests] == [{"text": "Hi"}]


async def test_sglang_s_native_route_finds_its_prefix_by_default(lab):
    servers = [await lab.scripted() for _ in range(3)]
    router = await lab.router(*servers, config=config("prefix-cache-scorer"))

    async def place(number):
        answer = await router.post({"text": f"Text {number}. " * 200}, "/generate")
        return answer.headers["x-warmroute-endpoint"]

    first = [await place(number) for number in range(12)]
    assert [await place(number) for number in range(12)] == first


async def test_a_route_that_only_some_servers_have_is_found_and_nobody_is_blamed(lab):
    router, servers = await serving(lab, lab.router, *"mmmmm", script=answers(reply(404)))
    for _ in range(10):
        assert (await router.post({"model": "m"}, "/v1/rerank")).status == 404
    servers[0].script = answers(reply())
    for _ in range(10):
        assert (await router.post({"model": "m"}, "/v1/rerank")).status == 200
    assert not any(failed for e in router.endpoints for _, failed, _ in e.health.outcomes)
    await router.settled()


async def test_one_model_is_answered_from_our_list_slashes_and_all(lab, start):
    router, _ = await serving(lab, start, "org/name", "b")
    async with openai.AsyncOpenAI(base_url=router.url + "/v1", api_key="-", max_retries=0) as api:
        assert (await api.models.retrieve("org/name")).id == "org/name"
    assert (await router.get("/v1/models/org/name")).json == {"id": "org/name"}
    assert (await router.get("/v1/models/org")).json["error"]["code"] == "model_not_found"


async def test_a_preflight_reaches_an_engine_with_no_key_asked_or_given(lab, start):
    allows = answers(reply(lines=b"access-control-allow-origin: *\r\n"))
    server = await lab.scripted(allows)
    router = await start(server, api_keys=(b"secret",), backend_key="inner")
    for path in (b"/v1/chat/completions", b"/v1/responses/resp_1", b"/v1/models/../../sleep"):
        assert (await router.raw(options_of(path))).headers["access-control-allow-origin"] == "*"
    paths = [request.start.split()[1] for request in server.requests]
    assert paths == ["/v1/chat/completions", "/v1/responses/resp_1", "/v1/models"]
    assert not any("authorization" in request.headers for request in server.requests)
    assert (await router.raw(options_of(b"/v1/completions", b""))).status == 401
    assert (await router.raw(post(lines=ASKS))).status == 401
