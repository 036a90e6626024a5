"""On real vLLM, an adapter gives its own output on every route that generates, or a refusal."""

import json
import shutil
from urllib.error import HTTPError

import pytest

from tests import processes
from tests.real import servers
from tests.real.test_adapters import LOADING, PROMPT
from warmroute.wire.apis import APIS

HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
TOKENS = 12
# The untrained adapter leaves many answers as they are. It changes this one's first word.
QUESTION = "Tell me a story."
MESSAGES = [{"role": "user", "content": QUESTION}]
GREEDY = {"temperature": 0, "max_tokens": TOKENS}
CHAT = {"messages": MESSAGES, **GREEDY}
# For each route that this vLLM has: a body, and the way to the output in its reply.
ROUTES = {
    "/v1/completions": ({"prompt": PROMPT, **GREEDY}, ["choices", 0, "text"]),
    "/v1/chat/completions": (CHAT, ["choices", 0, "message", "content"]),
    "/v1/chat/completions/batch": (
        {"messages": [MESSAGES], **GREEDY},
        ["choices", 0, "message", "content"],
    ),
    "/v1/responses": (
        {"input": QUESTION, "temperature": 0, "max_output_tokens": TOKENS},
        ["output", 0, "content", 0, "text"],
    ),
    "/v1/messages": (CHAT, ["content", 0, "text"]),
    "/inference/v1/generate": (
        {"sampling_params": GREEDY},
        ["choices", 0, "token_ids"],
    ),
    "/invocations": (CHAT, ["choices", 0, "message", "content"]),
}


def output(server, path, model, headers=None):
    """What was generated, or else the status."""
    body, way = ROUTES.get(path, (CHAT, []))
    if "sampling_params" in body:
        tokenized = processes.fetch(server.url + "/tokenize", {"messages": MESSAGES})
        body = body | {"token_ids": json.loads(tokenized)["tokens"]}
    try:
        found = json.loads(
            processes.fetch(server.url + path, body | {"model": model}, 180, headers)
        )
    except HTTPError as error:
        error.close()
        return error.code
    for step in way:
        found = found[step]
    return found


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The engine lists lora-a, and the router's catalog has the same weights as sql."""
    catalog = tmp_path_factory.mktemp("catalog")
    shutil.copytree(servers.REAL / "adapters" / "lora-a", catalog / "sql")
    with servers.start_vllm(["--enable-scale-out", *servers.WITH_ADAPTERS], LOADING) as engine:
        urls = [servers.ready(engine).url]
        with processes.router(urls, "--adapters-dir", catalog) as router:
            router.wait_until(lambda: b'"sql"' in processes.fetch(router.url + "/v1/models"))
            yield engine, router


@pytest.mark.parametrize("path", sorted({*ROUTES, *(api.path for api in APIS if api.generates)}))
def test_an_adapter_gives_its_own_output_or_is_refused(fleet, path):
    engine, router = fleet
    base = output(engine, path, servers.MODEL)
    own = output(engine, path, "lora-a", {HEADER: "lora-a"})
    print(f"{path}: base {base!r}, adapter {own!r}")
    if base != 404:  # The engine has the route.
        assert own != base and not isinstance(own, int)
    assert output(router, path, servers.MODEL) == base
    for name in ("lora-a", f"{servers.MODEL}:lora-a", "sql"):
        assert output(router, path, name) == own, name
    assert output(router, path, "typo") == 404


def test_sagemaker_s_header_names_the_adapter_and_vllm_ignores_the_body_s_model(fleet):
    engine, router = fleet
    own = output(engine, "/v1/chat/completions", "lora-a")
    assert output(engine, "/invocations", "lora-a") != own
    assert output(router, "/invocations", servers.MODEL, {HEADER: "sql"}) == own
