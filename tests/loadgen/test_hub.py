"""Named data sets, through the real `huggingface_hub` and a stand-in for the hub."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from tests import processes
from warmroute.loadgen.hub import Published, fetch

pytestmark = pytest.mark.usefixtures("forked_commands")

# Each type's repository, its file there, and the file that stands in for it.
SETS = {
    "shareGPT": (
        "anon8231489123/ShareGPT_Vicuna_unfiltered",
        "ShareGPT_V3_unfiltered_cleaned_split.json",
        "chats.json",
    ),
    "cnn_dailymail": ("abisee/cnn_dailymail", "3.0.0/train-00000-of-00003.parquet", "news.parquet"),
    "billsum_conversations": ("FiscalNote/billsum", "data/train-00000.parquet", "bills.parquet"),
    "infinity_instruct": ("BAAI/Infinity-Instruct", "7M/train-00000.parquet", "chats.parquet"),
    "visionarena": ("lmarena-ai/VisionArena-Chat", "data/train-00000.parquet", "arena.parquet"),
}


@pytest.fixture
def hub(data_sets):
    pages = {}
    for repository, name, file in SETS.values():
        names = ["README.md", "data/test-00000.parquet", name.replace("00000", "00001"), name]
        about = {"id": repository, "siblings": [{"rfilename": each} for each in names]}
        pages[f"/api/datasets/{repository}"] = json.dumps(about).encode()
        pages[f"/datasets/{repository}/resolve/main/{name}"] = (data_sets / file).read_bytes()

    class Pages(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = pages.get(self.path.partition("?")[0], b"")
            self.send_response(200 if body else 404)
            self.send_header("content-length", len(body))
            self.send_header("etag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("x-repo-commit", "c" * 40)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Pages) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


def test_data_sets_are_fetched_once_and_without_the_hub_the_file_is_named(hub, engine, tmp_path):
    def bench(home, **config):
        (tmp_path / "config").write_text(yaml.safe_dump(config))
        env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "127.0.0.1"}
        env |= {"HF_HOME": str(tmp_path / home), "HF_HUB_DISABLE_TELEMETRY": "1"}
        flags = ["-c", "config", "--requests", "5", "--rate", "100", "--out", "out", "--force"]
        command = [*processes.WARMROUTE, "bench", engine.url, *flags]
        return processes.finished(command, env, tmp_path)

    engine.adapters.roots |= dict.fromkeys(SETS, "")
    split = [{"name": name, "split": 0.2, "data": {"type": name}} for name in SETS]
    config = {"api": {"type": "chat"}, "load": {"lora_traffic_split": split}}
    done = bench("cache", **config)
    assert done.returncode == 0, done.stderr
    asked = {body["model"]: json.dumps(body["messages"]) for body in engine.bodies}
    for name, text in zip(SETS, ["Hello", "new new", "an act", "More?", "image/png"], strict=True):
        assert text in asked[name]

    hub.shutdown()
    hub.server_close()
    assert bench("cache", **config).returncode == 0 and len(engine.seen) == 10
    failed = bench("empty", data={"type": "shareGPT"})
    assert failed.returncode == 2 and "Traceback" not in failed.stderr
    assert all(word in failed.stderr for word in (*SETS["shareGPT"][:2], "data.path"))


def test_a_partly_downloaded_data_set_is_used_offline(tmp_path, monkeypatch):
    tree_cache = pytest.importorskip("huggingface_hub._tree_cache", reason="it keeps no listings")
    repository, name, _ = SETS["cnn_dailymail"]
    folder, commit = tmp_path / f"datasets--{repository.replace('/', '--')}", "c" * 40
    for path, text in ((folder / "refs/main", commit), (folder / "snapshots" / commit / name, "")):
        path.parent.mkdir(parents=True)
        path.write_text(text)
    listing = [name, name.replace("00000", "00001"), "README.md"]
    entry = tree_cache.TreeCacheEntry(size=0, blob_id="b" * 40)
    tree_cache.write_tree_cache(str(folder), commit, dict.fromkeys(listing, entry))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert fetch(Published(repository, "3.0.0/train-*.parquet")).endswith(name)
