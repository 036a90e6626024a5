"""An adapter's whole life on real vLLM, under constant load, with no call to an engine."""

import json
import shutil
import subprocess
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice

from tests import processes
from tests.adapter_files import link
from tests.real import servers

FLAGS = ["--enable-lora", "--max-loras", "2", "--max-cpu-loras", "2", "--max-lora-rank", "8"]
LOADING = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
# Longer than a block, so that it is cached, and open enough for untrained adapters to differ on.
PROMPT = (
    "The harbour town had kept its records in one long ledger, year after year, until the clerk "
    "retired and his niece came up from the coast to sort through the boxes in the attic. On the "
    "third evening she opened the last of them, and to her great surprise she found"
)
MAX_REQUESTS = 5000


def ask(router, model, prompt=PROMPT, tokens=12):
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    reply = json.loads(processes.fetch(router.url + "/v1/completions", body, timeout=180))
    assert reply["model"] == model
    return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def listed(server):
    return {each["id"] for each in json.loads(processes.fetch(server.url + "/v1/models"))["data"]}


def shown(router, name):
    page = processes.fetch(f"{router.admin_url}/admin/adapters?name={name}")
    return json.loads(page)["adapters"][0]


@contextmanager
def constant_load(router, models):
    """Two clients go round `models`, which may change meanwhile. Gives the count of outcomes."""
    outcomes, stop = Counter(), threading.Event()

    def client(first):
        for turn in range(first, first + MAX_REQUESTS):
            if stop.wait(0.2):
                return
            now = list(models)
            try:
                ask(router, now[turn % len(now)], "Hello", 2)
                outcomes["answered"] += 1
            except Exception as error:
                outcomes[f"{now[turn % len(now)]}: {error!r}"] += 1

    threads = [threading.Thread(target=client, args=(first,)) for first in (0, 3)]
    for thread in threads:
        thread.start()
    try:
        yield outcomes
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def test_add_outgrow_memory_update_restart_and_retire(tmp_path):
    def copy(source, name):
        return shutil.copytree(servers.REAL / "adapters" / source, tmp_path / name)

    with ExitStack() as stack:
        engines = [stack.enter_context(servers.start_vllm(FLAGS, LOADING)) for _ in range(2)]
        urls = [servers.ready(engine).url for engine in engines]
        router = stack.enter_context(processes.router(urls, "--adapters-dir", tmp_path))
        models = [servers.MODEL]
        with constant_load(router, models) as outcomes:
            # Add one.
            link(tmp_path / "sql", copy("lora-a", ".versions/sql-1"))
            router.wait_until(lambda: "sql" in listed(router))
            old_text, _ = ask(router, "sql")
            assert old_text != ask(router, servers.MODEL)[0]
            models.append("sql")

            # More than both servers can keep in memory.
            others = {f"other-{n}": a for n, a in enumerate(islice(cycle(servers.ADAPTERS), 5))}
            for name, source in others.items():
                copy(source, name)
            router.wait_until(lambda: others.keys() <= listed(router))
            models += others
            texts = {name: ask(router, name)[0] for name in others}
            assert texts["other-0"] == old_text != texts["other-1"]
            assert max(len(listed(engine)) - 1 for engine in engines) > 2

            # Update one whose prompt is cached. other-1 has the same new weights.
            router.wait_until(lambda: ask(router, "sql")[1] > 0, timeout=120)
            link(tmp_path / "sql", copy("lora-b", ".versions/sql-2"))
            router.wait_until(lambda: shown(router, "sql")["path"].endswith("sql-2"))
            assert ask(router, "sql") == (texts["other-1"], 0)
            router.wait_until(lambda: shown(router, "sql")["versions"][0]["safe_to_delete"], 120)
            shutil.rmtree(tmp_path / ".versions/sql-1")

            # Save over one in place, and leave it half written while the servers evict and read it.
            saved = tmp_path / "other-0" / "adapter_model.safetensors"
            new = (tmp_path / "other-1" / saved.name).read_bytes()
            saved.write_bytes(new[: len(new) // 2])
            assert {name: ask(router, name)[0] for name in reversed(others)} == texts
            saved.write_bytes(new)
            texts["other-0"] = texts["other-1"]
            router.wait_until(lambda: ask(router, "other-0")[0] == texts["other-0"], 120)

            # Kill a server and start it again. Then drain the other, so that it must serve all.
            engines[0].kill()
            port = int(urls[0].rpartition(":")[2])
            engines[0] = servers.ready(
                stack.enter_context(servers.start_vllm(FLAGS, LOADING, port))
            )
            router.wait_until(lambda: all(each["healthy"] for each in router.endpoints()), 120)
            drain = [*processes.WARMROUTE, "drain", urls[1].removeprefix("http://")]
            subprocess.run([*drain, "--url", router.admin_url], check=True, timeout=180)
            assert {name: ask(router, name)[0] for name in others} == texts
            subprocess.run([*drain, "--url", router.admin_url, "--undo"], check=True, timeout=60)

            # Retire one, and delete its folder.
            models.remove("other-2")
            ask(router, "other-2")
            (tmp_path / "other-2" / "RETIRED").touch()
            router.wait_until(lambda: shown(router, "other-2")["safe_to_delete"], 120)
            assert not [n for e in (*engines, router) for n in listed(e) if "other-2" in n]
            shutil.rmtree(tmp_path / "other-2")
            before = outcomes["answered"]
            router.wait_until(lambda: outcomes["answered"] > before + 2 * len(models), 180)

        print(dict(outcomes), router.metric("warmroute_adapter_loads_total"), "loads")
        assert list(outcomes) == ["answered"]
        assert all(engine.process.poll() is None and listed(engine) for engine in engines)
