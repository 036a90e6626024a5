"""A catalog of adapters in a live router, against servers that act as vLLM and SGLang do."""

import asyncio
import json
import os
import shutil
import zlib

import pytest
from click.testing import CliRunner

from tests.adapter_files import CONFIG, WEIGHTS, link, weights, write
from tests.harness import PROMPT, STREAM_HEAD, TOKEN, chunk, reply, until
from tests.proxy.test_disaggregation import ALWAYS
from warmroute.backends import adapters
from warmroute.cli import main
from warmroute.core.adapters import Action, Result, catalog, controller
from warmroute.sim.faults import InjectedFault, Kind
from warmroute.wire.adapter_calls import judge
from warmroute.wire.engines import dialect_of


@pytest.fixture(autouse=True)
def quick_plans(monkeypatch):
    monkeypatch.setattr(controller, "PLAN_SECONDS", 0.0)
    monkeypatch.setattr(catalog, "LINGER_SECONDS", 0.1)


async def ask(router, model, **more):
    return await router.post(PROMPT | {"model": model, "max_tokens": 16} | more)


async def text(router, model):
    answer = await ask(router, model)
    assert (answer.status, answer.json.get("model")) == (200, model), answer.body
    return answer.json["choices"][0]["text"]


def row(router, name):
    return next(iter(router.runtime.views.adapters.rows(name)), {})


async def command(router, *args):
    args = ["adapters", *args, "--url", router.admin_url]
    return await asyncio.to_thread(CliRunner().invoke, main, args)


@pytest.mark.parametrize("front", ["router", "picker"])
async def test_a_folder_is_served_and_a_burst_causes_one_load(lab, tmp_path, front):
    write(tmp_path / "sql")
    servers = await lab.vllm(2)
    router = await getattr(lab, front)(*servers, adapters_dir=tmp_path)
    assert len(set(await asyncio.gather(*(text(router, "sql") for _ in range(3))))) == 1
    assert sum(server.adapters.loads for server in servers) == 1
    assert [each["id"] for each in (await router.get("/v1/models")).json["data"]] == ["base", "sql"]
    stream = await ask(router, "sql", stream=True)
    assert b'"sql"' in stream.body
    assert b"--wr" not in stream.body
    version = row(router, "sql")["version"]
    assert await router.metric("warmroute_adapter_answers_total", version=version) == 4
    assert await router.metric("warmroute_adapter_loads_total", result="done") == 1
    assert await router.metric("warmroute_adapter_load_seconds_total") > 0
    logged = router.runtime.request_log.recent(1)[0]
    assert (logged["model"], logged["client_model"], logged["version"]) == ("sql", None, version)


async def test_a_clients_name_never_becomes_a_path(lab, tmp_path):
    write(tmp_path / "outside")
    write(tmp_path / "root" / ".hidden")
    (server,) = await lab.vllm()
    router = await lab.router(server, adapters_dir=tmp_path / "root")
    for name in ("../outside", str(tmp_path / "outside"), ".hidden"):
        assert (await ask(router, name)).status == 404
    assert server.adapters.loads == 0


async def test_the_list_of_models_is_read_at_once_after_a_load(lab, tmp_path):
    file = tmp_path / "adapters.yaml"
    file.write_text(f"version: 1\nadapters: [{{name: sql, path: {settled_files(tmp_path / 'a')}}}]")
    router = await lab.router(*await lab.vllm(), adapters_file=file, health_interval=60)
    await text(router, "sql")
    await until(lambda: len(router.endpoints[0].models) == 2)


async def test_the_file_is_followed_and_a_bad_edit_changes_nothing(lab, tmp_path, caplog):
    file, servers = tmp_path / "adapters.yaml", await lab.vllm(2)
    file.write_text("version: 1\nadapters: []")
    router = await lab.router(*servers, adapters_file=file)
    entry = {"name": "sql", "path": str(write(tmp_path / "a")), "minCopies": 2}
    file.write_text(json.dumps({"version": 1, "adapters": [entry]}))
    await until(lambda: all(server.adapters.roots for server in servers))
    file.write_text("version: 1\nadapters: [{name: sql}]")
    await until(lambda: '"path" is missing' in caplog.text)
    await text(router, "sql")


async def test_a_moved_link_changes_the_answers_and_frees_the_old_folder(lab, tmp_path):
    link(tmp_path / "sql", old := write(tmp_path / ".v" / "1"))
    (server,) = await lab.vllm()
    router = await lab.router(server, adapters_dir=tmp_path)
    before = await text(router, "sql")
    link(tmp_path / "sql", new := write(tmp_path / ".v" / "2", fill=2))
    await until(lambda: row(router, "sql")["path"] == str(new))
    assert await text(router, "sql") != before
    await until(lambda: row(router, "sql")["versions"][0]["safe_to_delete"])
    assert list(server.adapters.roots) == [row(router, "sql")["versions"][1]["engine_name"]]
    assert f"sql: {old} is safe to delete" in (await command(router)).output


@pytest.fixture
def no_snapshots(tmp_path):
    """As with a read-only folder, which permissions cannot make for root."""
    (tmp_path / ".warmroute-snapshots").touch()


async def evicted(lab, tmp_path, **settings):
    """The server has "sql", but will read its files again for the next request."""
    for name in ("sql", "other"):
        settled_files(tmp_path / name)
    (server,) = await lab.vllm(adapter_slots=1)
    router = await lab.router(server, adapters_dir=tmp_path, **settings)
    before = await text(router, "sql")
    await text(router, "other")
    return server, router, before


async def test_a_save_in_place_never_reaches_a_server_under_the_old_version(lab, tmp_path):
    server, router, before = await evicted(lab, tmp_path)
    (version,) = (name for name in server.adapters.roots if name.startswith("sql"))
    (tmp_path / "sql" / CONFIG).write_text("")
    (tmp_path / "sql" / WEIGHTS).write_bytes(weights(2)[:-9])
    # As a request does that was in the engine's queue when the save began.
    assert server.adapters.use(version) == f"{zlib.crc32(weights(1)):08x}"
    await until(lambda: row(router, "sql")["last_error"])
    await text(router, "other")
    assert await text(router, "sql") == before
    write(tmp_path / "sql", fill=2)
    await until(lambda: version not in server.adapters.roots)
    assert await text(router, "sql") != before
    assert server.fault is None


async def test_without_snapshots_a_request_sees_a_save_before_the_next_scan_does(
    lab, tmp_path, no_snapshots, caplog
):
    server, router, before = await evicted(lab, tmp_path, health_interval=0.4)
    (tmp_path / "sql" / CONFIG).write_text("")
    waiting = asyncio.create_task(text(router, "sql"))
    await until(lambda: row(router, "sql")["state"] == "copying")
    write(tmp_path / "sql", fill=2)
    assert await waiting != before
    assert server.fault is None
    assert caplog.text.count("no snapshot can be written") == 1


async def test_a_first_request_during_a_save_waits_for_the_new_version(lab, tmp_path):
    for file in write(tmp_path / "sql").iterdir():
        os.utime(file, (1e9, 1e9))
    (server,) = await lab.vllm()
    router = await lab.router(server, adapters_dir=tmp_path, health_interval=0.2)
    old = row(router, "sql")["version"]
    write(tmp_path / "sql", fill=2)
    await text(router, "sql")
    assert not [name for name in server.adapters.roots if old in name]


async def test_a_deleted_snapshot_is_made_again(lab, tmp_path):
    server, router, before = await evicted(lab, tmp_path)
    await until(lambda: len(router.endpoints[0].models) == 3)
    shutil.rmtree(tmp_path / ".warmroute-snapshots")
    await until(lambda: not server.adapters.roots)
    assert await text(router, "sql") == before
    assert server.fault is None


async def test_a_server_with_its_own_copy_of_the_folder_loads_from_that(lab, tmp_path, caplog):
    folder, (server,) = write(tmp_path / "sql"), await lab.vllm()
    load = server.adapters.load
    server.adapters.load = lambda name, path, base: load(
        name, path.replace("shots/", "shots/x"), base
    )
    await text(await lab.router(server, adapters_dir=tmp_path), "sql")
    assert list(server.adapters.roots.values()) == [str(folder)]
    assert "cannot read the snapshots" in caplog.text


async def test_requests_wait_out_an_overwrite_and_never_get_the_old_name(
    lab, tmp_path, monkeypatch, no_snapshots
):
    monkeypatch.setattr(controller, "PLAN_SECONDS", 60.0)  # So that no load comes ahead of need.
    folder, (server,) = write(tmp_path / "sql"), await lab.vllm()
    router = await lab.router(server, adapters_dir=tmp_path, health_interval=0.2)
    before = await text(router, "sql")
    (folder / WEIGHTS).write_bytes(weights(2)[:-9])
    await until(lambda: row(router, "sql")["state"] == "copying")
    waiting = asyncio.create_task(text(router, "sql"))
    write(folder, fill=2)
    assert await waiting != before
    assert server.adapters.loads == 2


async def test_an_old_version_that_stands_in_stops_when_its_files_go(lab, tmp_path, no_snapshots):
    """Its successor cannot load, and it is out of the engine's memory."""
    link(tmp_path / "sql", old := write(tmp_path / ".v" / "1"))
    write(tmp_path / "other")
    (server,) = await lab.vllm(adapter_slots=1)
    router = await lab.router(server, adapters_dir=tmp_path)
    before = await text(router, "sql")
    link(tmp_path / "sql", write(tmp_path / ".v" / "2", r=64))
    await until(lambda: "rank 64" in (row(router, "sql")["last_error"] or ""))
    assert await text(router, "sql") == before
    await text(router, "other")
    shutil.rmtree(old)
    await until(lambda: row(router, "sql")["path"] != str(old))
    assert (await ask(router, "sql")).status == 503
    await until(lambda: str(old) not in server.adapters.roots.values())
    assert server.fault is None


async def test_a_deleted_adapter_gets_no_request_that_would_kill_its_server(
    lab, tmp_path, no_snapshots
):
    folder, (server,) = write(tmp_path / "sql"), await lab.vllm(adapter_slots=1)
    write(tmp_path / "other")
    router, direct = await lab.router(server, adapters_dir=tmp_path), await lab.router(server)
    await text(router, "sql")
    await text(router, "other")
    server.adapters.load("by-hand", str(folder), "base")
    await text(router, "other")
    shutil.rmtree(folder)
    await until(lambda: row(router, "sql")["version"] is None)
    assert (await ask(router, "sql")).status == 404
    await until(lambda: len(server.adapters.roots) == 2)
    assert server.fault is None
    await ask(direct, "by-hand")  # What a router without the catalog does to it.
    assert server.fault.kind is Kind.DEATH


async def test_a_restarted_server_gets_its_adapters_back(lab, tmp_path):
    write(tmp_path / "sql")
    (server,) = await lab.vllm()
    router = await lab.router(server, adapters_dir=tmp_path)
    before = await text(router, "sql")
    server.adapters.restart()
    assert await text(router, "sql") == before
    assert not router.endpoints[0].health.faults


async def test_a_cut_stream_goes_on_where_the_adapter_must_first_be_loaded(lab, tmp_path):
    write(tmp_path / "sql")
    servers = await lab.vllm(2, speed=2)
    router = await lab.router(*servers, adapters_dir=tmp_path)
    await until(lambda: all(e.metrics.engine for e in router.endpoints))
    body = PROMPT | {"model": "sql", "max_tokens": 60, "stream": True, "temperature": 0}
    async with router.session.post(router.url + "/v1/completions", json=body) as response:
        events = await response.content.readuntil(b"\n\n")
        next(s for s in servers if s.adapters.roots).fault = InjectedFault(kind=Kind.DEATH)
        events += await response.read()
    *parts, last = (line[6:] for line in events.split(b"\n\n") if line)
    assert ({json.loads(part)["model"] for part in parts}, last) == ({"sql"}, b"[DONE]")
    assert [server.adapters.loads for server in servers] == [1, 1]


async def test_a_split_request_has_its_adapter_loaded_for_both_legs(lab, tmp_path):
    write(tmp_path / "sql")
    servers = await lab.vllm(2)
    router = await lab.router(*servers, config=ALWAYS, adapters_dir=tmp_path)
    for endpoint, role in zip(router.endpoints, ("prefill", "decode"), strict=True):
        router.fleet.set_labels(endpoint, {"llm-d.ai/role": role})
    await text(router, "sql")
    assert [(s.adapters.loads, s.requests) for s in servers] == [(1, 1), (1, 1)]
    assert not any(endpoint.health.faults for endpoint in router.endpoints)


async def test_what_cannot_load_gives_its_cause_and_costs_no_server_its_health(lab, tmp_path):
    write(tmp_path / "wide", r=64)
    (write(tmp_path / "cut") / WEIGHTS).write_bytes(weights()[:-1])
    router = await lab.router(*await lab.vllm(), adapters_dir=tmp_path)
    for name, cause in (("wide", "rank 64 is greater"), ("cut", "its header says")):
        answer = await ask(router, name)
        assert (answer.status, answer.json["error"]["code"]) == (503, "adapter_unavailable")
        assert cause in answer.json["error"]["message"]
        assert cause in (await command(router, name)).output
    assert not router.endpoints[0].health.faults
    await router.settled()


@pytest.mark.parametrize(
    ("trained_on", "served", "home"),
    [
        ("org/Big", ["small", "/models/big"], 1),
        ("small", ["small", "/models/big"], 0),
        ("org/unknown", ["small"], None),
        ("/checkpoints/unknown", ["small"], 0),
        ("org/unknown", ["small", "big"], None),
    ],
)
async def test_the_base_model_of_a_folder(lab, tmp_path, trained_on, served, home):
    write(tmp_path / "sql", base_model_name_or_path=trained_on)
    servers = await lab.vllm(len(served))
    for server, name in zip(servers, served, strict=True):
        server.model = name
    router = await lab.router(*servers, adapters_dir=tmp_path)
    await until(lambda: row(router, "sql").get("base_model") in (*served, trained_on))
    await asyncio.sleep(0.15)
    assert (await ask(router, "sql")).status == (503 if home is None else 200)
    assert [s.adapters.loads for s in servers] == [n == home for n in range(len(servers))]


async def test_a_listed_adapter_s_config_is_obeyed_until_base_model_overrules_it(
    lab, tmp_path, caplog
):
    folder = str(write(tmp_path / "a", base_model_name_or_path="mistralai/Mistral-7B-v0.1"))
    entries = [
        {"name": "foreign", "path": folder},
        {"name": "vouched", "path": folder, "baseModel": "base"},
        {"name": "silent", "path": str(write(tmp_path / "b"))},
    ]
    (file := tmp_path / "list.yaml").write_text(json.dumps({"version": 1, "adapters": entries}))
    router = await lab.router(*await lab.vllm(), adapters_file=file)
    refused = await ask(router, "foreign")
    assert refused.status == 503 and b"set baseModel" in refused.body
    await text(router, "vouched")
    assert "only base model" not in caplog.text
    await text(router, "silent")
    assert "'silent' is loaded on 'base', the only base model" in caplog.text


class Sglang:
    """It lists bare names, runs the base model for one, and guards updates with a key."""

    def __init__(self):
        self.loaded, self.ran = {}, []

    async def __call__(self, request, reader, writer):
        fields, path = request.json, request.start.split()[1]
        if path == "/load_lora_adapter":
            if request.headers.get("authorization") != "Bearer key":
                return writer.write(reply(401, b'{"error":"Unauthorized"}'))
            self.loaded[fields["lora_name"]] = fields["lora_path"]
            answer = 200, {"success": True, "error_message": "", "loaded_adapters": self.loaded}
        elif (adapter := fields["model"].partition(":")[2]) and adapter not in self.loaded:
            message = f"Got LoRA adapter that has never been loaded: {adapter}"
            answer = 400, {"object": "error", "message": message}
        else:
            self.ran.append(self.loaded.get(adapter))
            answer = 200, {"model": fields["model"], "choices": [{"text": "hi"}]}
        return writer.write(reply(answer[0], json.dumps(answer[1]).encode()))


async def sglang(lab):
    server = await lab.scripted(Sglang())
    listing = {"data": [{"id": "base", "owned_by": "sglang", "root": "base"}]}
    server.pages["/v1/models"] = reply(body=json.dumps(listing).encode())
    return server


async def test_sglang_is_sent_base_and_adapter_and_reloads_what_it_has_lost(
    lab, tmp_path, no_snapshots
):
    folder, server = write(tmp_path / "sql"), await sglang(lab)
    router = await lab.router(server, adapters_dir=tmp_path, backend_key="key")
    await text(router, "sql")
    server.script.loaded.clear()
    await text(router, "base:sql")
    assert server.script.ran == [str(folder)] * 2


async def test_a_versions_own_name_is_refused_in_every_field(lab, tmp_path):
    write(tmp_path / "sql")
    server = await sglang(lab)
    router = await lab.router(server, adapters_dir=tmp_path, backend_key="key")
    await text(router, "sql")
    (version,) = server.script.loaded
    for model, fields in [
        ("base", {"lora_path": version}),
        ("base", {"lora_path": [None, "other", version]}),
        ("base", {"lora_path": "sql", "lora_request": {"lora_name": version}}),
        ("base:sql", {"lora_path": version}),
    ]:
        assert (await ask(router, model, **fields)).status == 404, fields
    assert len(server.script.ran) == 1


async def test_a_missing_backend_key_is_named(lab, tmp_path):
    write(tmp_path / "sql")
    router = await lab.router(await sglang(lab), adapters_dir=tmp_path)
    assert b"--backend-key-file" in (await ask(router, "sql")).body


def vllm_error(message):
    return {"error": {"message": message}}


def sglang_error(message):
    return {"success": False, "error_message": message}


ANSWERS = [
    ("vllm", "load", 200, "Success", "done"),
    ("vllm", "load", 400, vllm_error("The lora adapter 'a' has already been loaded."), "done"),
    ("vllm", "unload", 404, vllm_error("The lora adapter 'a' cannot be found."), "done"),
    ("vllm", "load", 404, vllm_error("No adapter found for /a"), "bad_adapter"),
    ("vllm", "load", 500, vllm_error("LoRA rank 64 is greater than 16."), "bad_adapter"),
    ("vllm", "load", 404, {"detail": "Not Found"}, "unsupported"),
    ("vllm", "unload", 404, vllm_error("Not Found"), "unsupported"),
    ("vllm", "load", 503, "no healthy upstream", "unreachable"),
    ("sglang", "load", 400, sglang_error("LoRA with name a already exists."), "done"),
    ("sglang", "unload", 400, sglang_error("LoRA with name a does not exist."), "done"),
    ("sglang", "load", 400, sglang_error("Path /a does not exist."), "bad_adapter"),
    ("sglang", "load", 200, sglang_error("Out of memory"), "bad_adapter"),
    ("sglang", "load", 400, sglang_error("LoRA is not enabled."), "unsupported"),
]


@pytest.mark.parametrize(("engine", "action", "status", "body", "result"), ANSWERS)
def test_what_an_engines_answer_means(engine, action, status, body, result):
    data = (body if isinstance(body, str) else json.dumps(body)).encode()
    assert judge(dialect_of(engine).adapters, Action(action), status, data)[0] is Result(result)


async def test_the_command_explains_a_missing_catalog_or_name(lab, tmp_path):
    servers = await lab.vllm()
    without = await command(await lab.router(*servers))
    assert (without.exit_code, "no --adapters-dir" in without.output) == (2, True)
    router = await lab.router(*servers, adapters_dir=tmp_path)
    assert "no adapter of that name" in (await command(router, "sql")).output
    assert json.loads((await command(router, "--json")).output) == {"version": 1, "adapters": []}


def settled_files(folder, fill=1):
    for file in write(folder, fill).iterdir():
        os.utime(file, (1e9, 1e9))
    return folder


def listing_of(folder):
    file = folder.with_name("adapters.yaml")
    file.write_text(f"version: 1\nadapters: [{{name: sql, path: {folder}}}]")
    return file


@pytest.mark.parametrize("has_folder", [False, True])
async def test_a_save_at_a_listed_path_makes_a_new_version(lab, tmp_path, has_folder):
    folder, (server,) = settled_files(tmp_path / ".elsewhere"), await lab.vllm()
    more = {"adapters_dir": tmp_path} if has_folder else {}
    router = await lab.router(server, adapters_file=listing_of(folder), **more)
    before = await text(router, "sql")
    ((version, root),) = server.adapters.roots.items()
    assert ("snapshots" in root) == has_folder
    write(folder, fill=2)
    await until(lambda: version not in server.adapters.roots)
    assert await text(router, "sql") != before


async def test_a_path_that_only_the_servers_see_is_still_served(lab, tmp_path):
    server = await sglang(lab)
    file = listing_of(absent := tmp_path / "absent")
    await text(await lab.router(server, adapters_file=file, backend_key="key"), "sql")
    assert list(server.script.loaded.values()) == [str(absent)]


@pytest.mark.parametrize("weights_file", [WEIGHTS, "adapter_model.bin"])
@pytest.mark.parametrize("stream", [False, True])
async def test_no_answer_passes_if_its_files_changed_while_the_server_had_the_request(
    lab, tmp_path, monkeypatch, stream, weights_file
):
    monkeypatch.setattr(adapters, "MAX_REPLY_CHECK_SECONDS", 10)
    folder, server, shown = settled_files(tmp_path / "a"), await sglang(lab), asyncio.Event()
    (folder / WEIGHTS).rename(folder / weights_file)
    router = await lab.router(
        server, adapters_file=listing_of(folder), backend_key="key", health_interval=60
    )
    await text(router, "sql")

    async def saves(request, reader, writer):
        if stream:
            writer.write(STREAM_HEAD + chunk(TOKEN))
            await shown.wait()
        (folder / weights_file).write_bytes(weights(2))
        end = b'data: {"choices":[{"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'
        writer.write(chunk(end) + chunk(b"") if stream else reply())

    server.script = saves
    body = PROMPT | {"model": "sql", "stream": stream}
    async with router.session.post(router.url + "/v1/completions", json=body) as response:
        shown.set()
        got = await response.read()
    assert response.status == (200 if stream else 503)
    assert b"changed while it ran" in got and b'"stop"' not in got
    await router.settled()


async def test_a_request_sees_that_a_sync_deleted_its_snapshot_before_the_next_look_does(
    lab, tmp_path, monkeypatch
):
    monkeypatch.setattr(adapters, "SNAPSHOT_CHECK_SECONDS", 0)
    server, router, before = await evicted(lab, tmp_path, health_interval=0.4)
    await until(lambda: len(router.runtime.handler.adapters._snapshotted) == 2)
    shutil.rmtree(tmp_path / ".warmroute-snapshots")
    assert await text(router, "sql") == before
    assert server.fault is None
