"""`warmroute bench` inside the test's process, against one of `fleet`'s servers in a thread."""

import asyncio
import json
import threading
from itertools import count
from random import Random
from typing import NamedTuple

import pytest
import yaml
from click.testing import CliRunner

from warmroute.app import process
from warmroute.cli import main
from warmroute.loadgen import encoders
from warmroute.mock.server import MockServer
from warmroute.sim.spec import EngineSpec

CONTEXT_TOKENS = 40_000


class Seen(NamedTuple):
    at: float
    body: dict
    answer: str


class Witness(MockServer):
    def __init__(self):
        spec = EngineSpec(
            speed=200, block_tokens=16, cache_tokens=CONTEXT_TOKENS, cache_answers=True
        )
        super().__init__(spec, adapters=["a", "b"])
        self.seen = []

    def _job(self, request, api, fields):
        job, words = super()._job(request, api, fields)
        self.seen.append(Seen(asyncio.get_running_loop().time(), fields, "".join(words)))
        return job, words

    @property
    def bodies(self):
        return [each.body for each in self.seen]


@pytest.fixture
def engine():
    loop, server = asyncio.new_event_loop(), Witness()
    loop.run_until_complete(server.start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield server
    asyncio.run_coroutine_threadsafe(server.stop(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(scope="session")
def data_sets(tmp_path_factory):
    """A folder of small files with the columns of the published sets."""
    import pyarrow.parquet

    def chat(name):
        said = [f"Hello {name}", "one two six", "More?", "one two six ten"]
        roles = ["human", "gpt"] * 2
        return {
            "conversations": [{"from": r, "value": v} for r, v in zip(roles, said, strict=True)]
        }

    def pictured(*files):
        turns = [[{"role": "user", "content": "What is this?"}]]
        return {"conversation": turns, "images": [{"bytes": f, "path": None} for f in files]}

    folder, chats = tmp_path_factory.mktemp("data"), [chat("x"), chat("y")]
    images = [encoders.png(8, 8)(Random(seed)) for seed in range(4)]
    (folder / "chats.json").write_text(json.dumps(chats))
    for name, rows in {
        "chats": chats,
        "news": [{"article": "new " * n, "highlights": "in short", "id": "1"} for n in (20, 50)],
        "bills": [{"text": "an act", "summary": "in short", "title": "t"}],
        "arena": [pictured(b"GIF89a"), pictured(*images[:2]), *map(pictured, images[2:])],
    }.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{name}.parquet")
    return folder


class Outcome(NamedTuple):
    code: int
    output: str
    report: dict | None
    folder: object

    @property
    def counts(self):
        return tuple(self.report["summary"][kind]["count"] for kind in ("successes", "failures"))


@pytest.fixture
def run(engine, tmp_path, monkeypatch):
    """Takes flags, and the sections of a config file by name."""
    monkeypatch.setattr(process, "prepare_to_serve", lambda _: None)
    monkeypatch.chdir(tmp_path)
    numbers = count()

    def bench(*flags, **sections):
        folder = tmp_path / f"out{next(numbers)}"
        if sections:
            (tmp_path / "config").write_text(yaml.safe_dump(sections))
            flags = ("-c", "config", *flags)
        arguments = map(str, ["bench", engine.url, *flags, "--out", folder])
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        file = folder / "report.json"
        report = json.loads(file.read_text()) if file.exists() else None
        return Outcome(result.exit_code, result.output, report, folder)

    return bench
