"""What the previous release's manual shows may gain names, flags, routes, metrics and keys.

Each file in surface/ lists such facts. If one is reported missing, restore it in the code. Remove
its line only for a break whose upgrade step is in CHANGELOG.md.
"""

import asyncio
import json
from urllib.error import HTTPError

import pytest
from click.testing import CliRunner

from tests import processes
from tests.harness import PROMPT
from tests.released import declared, served
from tests.released.write import COMPARE, SURFACE
from warmroute.cli import main
from warmroute.config import load_text

PRESETS = [
    "cache-aware",
    "default",
    "dynamo",
    "least-in-flight",
    "llm-d",
    "llm-d-lora",
    "llm-d-recommended",
    "llm-d-tree",
    "lmetric",
    "round-robin",
]
PREFILL_PRESETS = ["pd-decode-first", "pd-prefill-first"]
OLDER_PLUGIN_TYPES = [
    "by-label-selector",
    "kv-cache-scorer",
    "model-server-protocol-metrics",
    "model-server-protocol-models",
    "precise-prefix-cache-scorer",
    "prefill-header-handler",
    "tokenizer",
]
CHAT = {"model": "base", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
FORWARDED_ROUTES = {
    "/v1/completions": PROMPT,
    "/v1/chat/completions": CHAT,
    "/v1/responses": {"model": "base", "input": "Hi"},
    "/v1/embeddings": {"model": "base", "input": "Hi"},
    "/v1/messages": CHAT,
    "/v1/messages/count_tokens": CHAT,
    "/tokenize": {"model": "base", "prompt": "Hi"},
    "/detokenize": {"model": "base", "tokens": [1, 2]},
}
ADMIN_ROUTES = ["/", "/dashboard.css", "/dashboard.js", "/healthz", "/metrics", "/readyz"]
ADMIN_ROUTES += ["/debug/endpoints"]


def released(look):
    facts = set((SURFACE / f"{look.__name__}.txt").read_text().splitlines())
    assert facts
    return facts


def assert_none_missing(wanted, found):
    missing = sorted(wanted - set(found))
    assert not missing, "Released, but now missing or changed:\n" + "\n".join(missing)


@pytest.mark.parametrize("look", [declared.python_names, declared.flags, declared.plugins])
def test_what_was_declared_still_is(look):
    assert_none_missing(released(look), look())


@pytest.mark.parametrize("look", [served.metrics, served.records])
def test_what_routers_showed_they_still_show(look, running):
    wanted = released(look)
    assert_none_missing(wanted, served.watch(look, running, wanted, seconds=20))


@pytest.mark.parametrize(("names", "flags"), [(PRESETS, []), (PREFILL_PRESETS, ["--prefill", 1])])
def test_presets_run_under_their_names(names, flags):
    result = CliRunner().invoke(main, map(str, ["compare", *names, *COMPARE, "--rate", 5, *flags]))
    assert result.exit_code == 0, result.output
    assert [policy["name"] for policy in json.loads(result.stdout)["policies"]] == names


@pytest.mark.parametrize("name", OLDER_PLUGIN_TYPES)
def test_older_plugin_types_load_with_a_warning(name):
    config = load_text(declared.EMPTY_CONFIG.replace("[]", f"[{{type: {name}}}]"))
    assert config.warnings


async def test_inference_routes_reach_the_server(lab):
    router = await lab.router(server := await lab.scripted())
    for path, body in FORWARDED_ROUTES.items():
        assert (await router.post(body, path)).status == 200, path
    assert [request.start.split()[1] for request in server.requests] == list(FORWARDED_ROUTES)


def test_the_router_answers_its_own_routes(running):
    assert json.loads(processes.fetch(running.plain.url + "/health"))["status"] == "ok"
    models = json.loads(processes.fetch(running.plain.url + "/v1/models"))["data"]
    assert {model["id"] for model in models} >= {"base", "sql"}
    for path in ADMIN_ROUTES:
        assert processes.fetch(running.plain.admin_url + path), path


async def test_secrets_are_read_from_their_environment_variables(lab):
    server = await lab.scripted()
    port, admin_port = processes.free_port(), processes.free_port()
    command = [*processes.WARMROUTE, "serve", "--endpoints", server.url]
    command += ["--port", port, "--metrics-port", admin_port]
    secrets = {"API_KEYS": "client", "BACKEND_KEY": "backend", "DEBUG_TOKEN": "debug"}
    guarded = [
        (f"http://127.0.0.1:{port}/v1/completions", PROMPT, "client"),
        (f"http://127.0.0.1:{admin_port}/debug/endpoints", None, "debug"),
    ]

    def ask():
        with processes.running(
            command, {f"WARMROUTE_{k}": v for k, v in secrets.items()}
        ) as router:
            router.wait_for(f"http://127.0.0.1:{admin_port}/readyz")
            for url, body, secret in guarded:
                processes.fetch(url, body, headers={"authorization": f"Bearer {secret}"})
                with pytest.raises(HTTPError, match="401"):
                    processes.fetch(url, body)

    await asyncio.to_thread(ask)
    assert [each.headers["authorization"] for each in server.requests] == ["Bearer backend"]
