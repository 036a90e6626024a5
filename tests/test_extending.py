"""The developer docs, against the source that they quote and the steps that they promise."""

import dataclasses
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import warmroute
from tests.harness import config, reply, until
from tests.processes import ROOT
from warmroute.core.lifecycle.phases import MOVES
from warmroute.wire import apis, prompts
from warmroute.wire.engines import GENERIC, dialect_of, llama_cpp
from warmroute.wire.engines.dialect import MetricNames

SOURCE = Path(warmroute.__file__).parent


def page(name):
    return (ROOT / "docs/develop" / f"{name}.md").read_text()


def examples(name):
    return re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)


def route_examples():
    return [
        eval(text, {"Api": apis.Api, "prompts": prompts}) for text in examples("adding-a-route")
    ]


def test_the_route_example_is_the_source_s():
    assert route_examples()[0] in apis.APIS


async def test_a_route_added_as_one_record_is_routed_by_its_model_and_prompt(lab, monkeypatch):
    added = route_examples()[1]
    monkeypatch.setattr(apis, "APIS", (*apis.APIS, added))
    servers = [await lab.scripted() for _ in range(4)]
    for server, model in zip(servers, [b"other", b"judge", b"judge", b"judge"], strict=True):
        server.pages["/v1/models"] = reply(body=b'{"data":[{"id":"%b"}]}' % model)
    router = await lab.router(*servers, config=config("prefix-cache-scorer"))
    await until(lambda: all(endpoint.models for endpoint in router.endpoints))

    async def place(number):
        body = {"model": "judge", "input": f"Text {number}. " * 200}
        return (await router.post(body, added.path)).headers["x-warmroute-endpoint"]

    first = [await place(number) for number in range(20)]
    assert len(set(first)) > 1 and not servers[0].requests
    assert [await place(number) for number in range(20)] == first


def test_the_engine_example_is_the_source_s():
    assert examples("adding-an-engine") == [Path(llama_cpp.__file__).read_text()]


def read_with_engine_file(folder, text):
    """What a copy of the package, with one more file, makes of a new engine's metrics."""
    shutil.copytree(SOURCE, folder / "warmroute")
    (folder / "warmroute/wire/engines/acme.py").write_text(text)
    program = (
        "from warmroute.wire import engine_metrics, engines\n"
        "found = engine_metrics.read(b'acme:requests_deferred 3')\n"
        "print(engines.dialect_of(found.engine).name, found.waiting)"
    )
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=60
    )


def test_an_engine_is_one_new_file_and_no_other_edit(tmp_path):
    text = re.sub(r"llama\.?cpp", "acme", examples("adding-an-engine")[0])
    assert read_with_engine_file(tmp_path, text).stdout == "acme 3.0\n"


def test_two_dialects_cannot_share_a_name(tmp_path):
    result = read_with_engine_file(tmp_path, examples("adding-an-engine")[0])
    assert 'acme.py: another dialect is already named "llama.cpp"' in result.stderr


def test_an_unknown_engine_has_the_generic_dialect():
    assert dialect_of("") is dialect_of("acme") is GENERIC
    assert dialect_of("llama.cpp") is llama_cpp.LLAMA_CPP


@pytest.mark.parametrize(
    ("name", "record"), [("adding-a-route", apis.Api), ("adding-an-engine", MetricNames)]
)
def test_a_page_explains_each_field_of_its_record(name, record):
    explained = re.findall(r"^\| `(\w+)` \|", page(name), re.MULTILINE)
    assert explained == [field.name for field in dataclasses.fields(record)]


def test_the_design_notes_have_the_legal_moves():
    rows = re.findall(r"^\| `([A-Z_]+)` \|.*\|(.*)\|$", page("design-notes"), re.MULTILINE)
    shown = {phase: set(re.findall(r"\w+", moves)) for phase, moves in rows}
    assert shown == {phase.name: {to.name for to in moves} for phase, moves in MOVES.items()}
