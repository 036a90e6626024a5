"""Follows the README and the getting-started page as a reader would, on simulated servers."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import cache

import anthropic
import openai
import pytest

from tests import processes, walkthrough

ADDRESS = re.compile(r"(?<=://)[^/\s\"']+")
HELLO = {"model": "base", "max_tokens": 2, "messages": [{"role": "user", "content": "Hello"}]}


@cache
def demo():
    """It takes a quarter of a minute, so the tests share one run."""
    with tempfile.TemporaryDirectory() as folder:
        done = processes.finished([*processes.WARMROUTE, "demo"], cwd=folder, timeout=90)
    assert done.returncode == 0, done.stderr
    return done


class Reader:
    """Runs steps as they are written, but with free loopback ports for the page's addresses."""

    def __init__(self, stack, folder):
        self.stack, self.folder, self.addresses = stack, folder, {}

    def stand_in(self, written, urls):
        self.addresses |= zip(written, (url.removeprefix("http://") for url in urls), strict=True)

    def localize(self, text):
        unknown = set(ADDRESS.findall(text)) - self.addresses.keys()
        assert not unknown, "no earlier step started a server there"
        return ADDRESS.sub(lambda address: self.addresses[address[0]], text)

    def follow(self, text):
        """The output of each step, after checking it against the page."""
        outputs = []
        for step in walkthrough.steps(text):
            if not step.is_setup:
                outputs.append(self._run(step))
                missing = shapes(step.shown_output) - shapes(outputs[-1])
                assert not missing, f"the page is out of date: {step.code} printed\n{outputs[-1]}"
        return outputs

    def _run(self, step):
        code = self.localize(step.code)
        words = shlex.split(code) if step.language == "sh" else None
        match step.language, words:
            case "python", _:
                return self._finish([sys.executable, "-c", code])
            case "sh", ["curl", *_]:
                return self._finish([*words, "--fail"])
            case "sh", ["warmroute", "fleet", *_]:
                return self._fleet(words[1:])
            case "sh", ["warmroute", "serve", *_]:
                return self._serve(words[1:])
            case "sh", ["warmroute", "demo"]:
                return demo().stdout
            case "sh", ["warmroute", "explain", _, "--url", _]:
                return self._finish([*processes.WARMROUTE, *words[1:]])
        raise AssertionError(f"no test runs this: {step.code}")

    def _finish(self, command):
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=90)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def _start(self, words):
        command = [*processes.WARMROUTE, *words]
        return self.stack.enter_context(processes.running(command, cwd=self.folder))

    def _fleet(self, words):
        count = int(words[words.index("--servers") + 1])
        fleet = self._start([*words, "--port", 0])
        fleet.wait_until(lambda: fleet.output.count("http://") == count)
        self.stand_in([f"127.0.0.1:{8000 + n}" for n in range(count)], fleet.output.split())
        return fleet.output

    def _serve(self, words):
        servers = sum(word.startswith("http://") for word in words)
        port, metrics_port = processes.free_port(), processes.free_port()
        router = self._start([*words, "--port", port, "--metrics-port", metrics_port])
        router.wait_until(lambda: router.output.count("is healthy") == servers)
        ours = [f"127.0.0.1:{port}", f"127.0.0.1:{metrics_port}"]
        self.stand_in(["127.0.0.1:8080", "127.0.0.1:9090"], ours)
        return router.output


def shapes(output):
    """Its lines, without what differs between runs: numbers, ids and the widths of columns."""
    output = re.sub(r"[0-9a-f]{32}|\d[\d.,]*", "0", output)
    output = re.sub(r"([─━])+", r"\1", output)
    return {" ".join(line.split()) for line in output.splitlines()} - {""}


@pytest.fixture
def reader(tmp_path, monkeypatch):
    for name in list(os.environ):
        if re.match(r"(WARMROUTE|OPENAI|ANTHROPIC)_|.*_PROXY$", name.upper()):
            monkeypatch.delenv(name)
    monkeypatch.setenv("COLUMNS", "200")
    with ExitStack() as stack:
        yield Reader(stack, tmp_path)


def test_the_readme_starts_a_router_that_both_clients_reach_at_the_urls_it_gives(reader):
    page = walkthrough.read("README.md")
    with processes.fleet(2) as fleet:
        reader.stand_in(["gpu-1:8000", "gpu-2:8000"], fleet.urls)
        reader.follow(page)
        urls = dict(re.findall(r"(OpenAI|Anthropic)\s+clients\s+at\s+`(.*?)`", page))
        with openai.OpenAI(base_url=reader.localize(urls["OpenAI"]), api_key="x") as client:
            assert client.chat.completions.create(**HELLO).choices[0].message.content == " the sun"
        with anthropic.Anthropic(
            base_url=reader.localize(urls["Anthropic"]), api_key="x"
        ) as client:
            assert client.messages.create(**HELLO).content[0].text == " the sun"


@pytest.mark.skipif(not shutil.which("curl"), reason="the page uses curl")
def test_getting_started_prints_what_it_shows(reader):
    page = walkthrough.read("docs/getting-started.md")
    *_, questions, explanation = reader.follow(page)
    # These numbers are the page's point, and do not depend on timing.
    assert questions in page
    cached = re.search(r"it had an estimated ([\d,]+) tokens", explanation)[1].replace(",", "")
    assert f"{int(cached):,} tokens of the prompt cached" in page


def test_a_demo_that_does_not_stay_prints_no_address(reader):
    output = demo().stdout + demo().stderr
    assert "round-robin" in output and "With --stay" in output
    assert "http://" not in output


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        ("```sh\nmake install\n```", "no test runs this"),
        ("```js\nfetch()\n```", "no test runs this"),
        ("```sh\ncurl http://127.0.0.1:1/\n```", "no earlier step"),
        ("```python\nraise ValueError('broken')\n```", "broken"),
        ("```python\nprint('new')\n```\n```text\nold\n```", "out of date"),
    ],
)
def test_a_page_fails_if_a_step_is_not_run_or_does_not_do_as_shown(reader, page, complaint):
    with pytest.raises(AssertionError, match=complaint):
        reader.follow(page)
