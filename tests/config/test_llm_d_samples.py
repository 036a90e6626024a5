"""The configs in llm-d's repositories, guides and charts load unchanged and route requests."""

import re
from contextlib import AsyncExitStack

import pytest
import yaml

from tests.harness import PROMPT, Lab, until
from tests.processes import free_port
from warmroute.config import ConfigError, load_file, load_text
from warmroute.testing import Router, endpoint, request

# Each folder's number of files, and the type that is missing for those that do not load.
FOLDERS = {
    "llm-d-configs": (19, {"sim-epp-gpu-config": "dcgm-data-source"}),
    "llm-d-guide-configs": (
        60,
        {"extension-chart-grpc": "vllmgrpc-parser", "router-chart-grpc": "vllmgrpc-parser"},
    ),
}
SET = "disaggregatedset.x-k8s.io/"
ROLES = ("encode", "prefill", "decode", "decode")


def labels(role):
    rollout = {SET + "name": "wide-ep-vllm-dsv4", SET + "revision": "1", SET + "role": role}
    return {"llm-d.ai/role": role, **rollout}


def route_in_memory(text):
    fleet = [
        endpoint(f"{role}-{number}", labels=labels(role), waiting=0, running=0, kv_usage=0.1)
        for number, role in enumerate(ROLES)
    ]
    router = Router(text, fleet)
    for _ in range(3):
        call = router.send(request("word" * 2000, stream=True))
        router.advance(0.2)
        assert call.first_token().finish().endpoint
    assert not any(each.in_flight for each in fleet)


async def route_over_http(lab, servers, text, tmp_path):
    """Every host, port and path that the file names is replaced by one of the test's."""
    listed = [
        {"name": f"s{n}", "address": "127.0.0.1", "port": server.url.rpartition(":")[2]}
        for n, server in enumerate(servers)
    ]
    (tmp_path / "endpoints.yaml").write_text(yaml.safe_dump({"endpoints": listed}))
    text = re.sub(r"url: \S+", f"url: {servers[0].url}", text)
    text = re.sub(r"tcp://\S+", f"tcp://127.0.0.1:{free_port()}", text)
    text = re.sub(r"(?<=[sS]ocketPort: )\d+", lambda _: str(free_port()), text)
    text = re.sub(r"(?<=primaryPort: )\d+", listed[0]["port"], text)
    text = text.replace("/etc/epp/endpoints.yaml", str(tmp_path / "endpoints.yaml"))
    tokenizer = load_text(text).needs.tokenizer
    assert not (tokenizer and tokenizer.engine) or tokenizer.engine.url == servers[0].url
    router = await lab.router(*(() if "file-discovery" in text else servers), config=text)
    await until(lambda: len(router.fleet.healthy) == len(servers))
    assert (await router.post(PROMPT)).status == 200


@pytest.mark.parametrize("folder", FOLDERS)
async def test_they_route_requests_or_name_the_missing_type(shared, lab, tmp_path, folder, caplog):
    count, unsupported = FOLDERS[folder]
    files, servers = sorted((shared / folder).glob("*.yaml")), await lab.vllm(2, kv_events="")
    assert len(files) == count
    for file in files:
        print(file.name)  # Shown if it fails.
        if missing := unsupported.get(file.stem):
            with pytest.raises(ConfigError, match=f'"{missing}" is an llm-d plugin that .* not'):
                load_file(file)
            continue
        loaded = load_file(file)
        route_in_memory(file.read_text())
        if loaded.needs.kv_events or loaded.needs.tokenizer or loaded.discovery:
            async with AsyncExitStack() as stack:
                await route_over_http(Lab(stack), servers, file.read_text(), tmp_path)
    assert not [record for record in caplog.records if record.exc_info]
