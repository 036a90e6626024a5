"""`warmroute check` on each kind of file that users write."""

import gzip
import json
import socket

import pytest
from click.testing import CliRunner

from tests.core.adapters.adapter_fleet import Engine, Managed, entry
from tests.harness import HEAD
from tests.workload.test_reader import INPUTS
from warmroute.backends.adapter_folder import base_model_in
from warmroute.cli.commands import check
from warmroute.sim import spec_file
from warmroute.sim.spec import EngineSpec

SECRET = "sk-Zq7Zq7Zq7Zq7Zq7Zq7Zq7Zq7Zq7Zq7Zq7"
OBJECTIVE = "apiVersion: llm-d.ai/v1\nkind: InferenceObjective\nmetadata: {name: chat}\n"
LOAD = "load: {stages: [{rate: 1, duration: 2}]}\n"
SESSION = {"hash_id_scope": "local", "block_size": 64, "requests": [{"in": 9, "out": 2}]}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", None)

    def checked(content, *flags):
        if isinstance(path := content, str | bytes):
            path = tmp_path / "file.json"
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        result = CliRunner().invoke(check.command, [str(path), *flags], catch_exceptions=True)
        assert "Zq7" not in result.output + str(result.exception)
        return result

    return checked


def failure(result):
    assert result.exit_code
    return result.output + str(result.exception)


VALID = {  # the file, its kind, and part of its summary
    "config": (HEAD + "plugins: [{type: queue-scorer}]", "config", "queue-scorer"),
    "endpoints": ("endpoints: [{address: a, port: 1}]", "endpoints", "a:1 (http://a:1)"),
    "a quoted version, and capitals": (
        'version: "1"\nendpoints:\n- {address: a, port: 1, scheme: HTTPS, labels: {teams: x}}',
        "endpoints",
        "https://a:1",
    ),
    "adapters": ('version: "1"\nadapters: [{name: sql, path: /a}]', "adapters", "sql (path: /a)"),
    "one for the folder": ("version: 1\nadapters: [{name: a}]", "adapters", "--adapters-dir"),
    "teams": (f'version: "1"\nteams: [{{name: a, keys: [{SECRET}]}}]', "teams", "a (keys: 1"),
    "objectives": (OBJECTIVE + "spec: {priority: 3}", "objectives", "chat: priority 3"),
    "a newer objective": (OBJECTIVE + "spec: {budget: 3}", "objectives", "budget: has no effect"),
    "keys": (f"{SECRET}\n{SECRET}==\n", "keys", "keys: 2"),
    "engine": (spec_file.dumps(EngineSpec(), "m", 0.1), "engine", "step_seconds"),
    "bench": (
        f"# API keys: see the vault\n{LOAD}server: {{base_url: 'a:1', api_key: {SECRET}}}",
        "bench",
        "server: http://a:1",
    ),
    "bench without a URL": (LOAD, "bench", "server: not named"),
    "prompts": (json.dumps({"prompt": f"teams: {SECRET}"}), "trace", "requests: 1"),
    "gzip": (gzip.compress((INPUTS / "burstgpt.csv").read_bytes()), "trace", "BurstGPT"),
    "sessions": (json.dumps(SESSION), "sessions", "sessions: 1; turns: 1"),
}


@pytest.mark.parametrize(("content", "kind", "summary"), VALID.values(), ids=VALID)
def test_a_file_is_recognised_and_summed_up(run, content, kind, summary):
    result = run(content)
    assert (
        result.exit_code == 0 and f"--kind {kind}\n" in result.output and summary in result.output
    )


BROKEN = {
    "endpoints[1].port": "endpoints: [{address: a, port: 1}, {address: b, port: 0}]",
    "adapters[0].path": "version: 1\nadapters: [{name: a, path: here}]",
    "is not valid YAML": f"teams:\n- keys: [{SECRET}\n- name: b",
    "server.api_key": f"{LOAD}server: {{api_key: [{SECRET}]}}",
    "api.headers": f"{LOAD}api: {{headers: 'Authorization: {SECRET}'}}",
    "server: has an unknown field": f"{LOAD}server: {{api_key:{SECRET}}}",
    'Did you mean "priority"': OBJECTIVE + "spec: {prority: 3}",
    "may be cut short": "sk-Zq7",
    '"content"': json.dumps({"messages": [{"role": "user", "text": SECRET}]}),
    "cannot tell": f"my key is {SECRET}\n{SECRET}: x",
    "cannot tell what": "http://a:1\nhttp://b:1\n",
    "is empty": "\n",
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_file_gets_its_own_readers_message_which_quotes_no_secret(run, message):
    assert message in failure(run(BROKEN[message]))


def test_the_kind_can_be_named(run):
    assert "fewer than 32" in failure(run("Zq7\n", "--kind", "store-keys"))
    assert run(SECRET, "--kind", "store-keys").stdout == "keys: 1\n"


@pytest.mark.parametrize("path", sorted(INPUTS.iterdir()), ids=lambda path: path.name)
def test_every_sample_of_other_tools_files_is_valid(run, path):
    assert run(path).exit_code == 0


def test_a_traces_summary_follows_the_flags(run):
    path = INPUTS / "aiperf-sessions.jsonl"
    assert "aiperf (requests: 12; conversations: 3;" in run(path).stdout
    assert "prompt tokens: 33,360" in run(path).stdout
    assert "prompt tokens: 10,500" in run(path, "--trace-prompts", "whole").stdout


def test_a_folder_of_adapters_says_why_one_would_not_be_served(run, tmp_path):
    (folder := tmp_path / "adapters/sql").mkdir(parents=True)
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "acme/Wren"}')
    assert "sql: it has no adapter_model.safetensors" in failure(run(folder.parent))
    assert "sql: it has no weights" in failure(run(folder))
    header = b'{"w": {"data_offsets": [0, 1]}}'
    weights = len(header).to_bytes(8, "little") + header + b"x"
    (folder / "adapter_model.safetensors").write_bytes(weights)
    assert run(folder).stdout == run(folder.parent).stdout == "sql (base model: acme/Wren)\n"


def test_an_adapter_of_a_quantised_base_is_told_to_set_its_base_model(run):
    path = INPUTS / "adapter_config-quantised-base.json"
    assert "baseModel" in run(path).stdout
    engines = {"a": Engine("acme/Wren-3B-Instruct"), "b": Engine("q/Qwen")}
    router = Managed(engines, [entry(trained_on=base_model_in(path.read_bytes()))])
    call = router.ask()
    router.live(5)
    assert "set baseModel" in call.refusal.message
