"""Writes surface/ and files/ with a release's own code. Never run it to make a test pass.

    PYTHONPATH=CHECKOUT/src python -m tests.released.write surface CHECKOUT
    PYTHONPATH=CHECKOUT/src python -m tests.released.write files NAME...

surface/ is from the previous release, 07f10de. A stored file is from the first release that had
its version of the format, and is never written again:

- 0860ffb: endpoints.yaml, engine-v1.json, recording-v1.jsonl, bench-config.yaml, and the bench,
  compare and tune reports. config.yaml and objectives.yaml were written by hand, as users do.
- 07f10de: recording-v2.jsonl and plan-report.json. engine-v2.json is one of its built-in engines,
  and teams.yaml and adapters.yaml are the examples in its manual.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import processes
from tests.released import declared, served
from tests.released.served import FILES

SURFACE = Path(__file__).parent / "surface"
COMPARE = ["--servers", 2, "--requests", 50, "--seeds", 1, "--jobs", 1, "--json"]
BENCH = ["--requests", 12, "--rate", 50, "--input-tokens", 300, "--output-tokens", 4, "--seed", 1]
BENCH += ["--split", "base=0.5,sql=0.5", "--ttft-target-ms", 2000, "--prefix-tokens", 256]
PLAN = ["round-robin", "--against", "round-robin", "--workload", "uniform", "--rate", 2]
PLAN += ["--requests", 50, "--jobs", 1, "--json"]
REPORTS = {
    "compare-report.json": ["compare", "default", *COMPARE],
    "tune-report.json": ["tune", "llm-d", *COMPARE, "--trials", 2],
    "plan-report.json": ["plan", *PLAN],
}

# What the plugin guide shows outside its tables of fields. Of a plugin, it shows every member
# that it names.
SHOWN_IN_TEXT = {
    "core.Request": {"header"},
    "core.Cycle.results[]": {"picks"},
    "core.Endpoint.health": {"state", "faults"},
    "core.Outcome": {"DONE", "REJECTED", "UNSENT", "BROKEN", "CANCELLED"},
    "core.Usage": {"prompt_tokens", "output_tokens", "cached_tokens"},
    "core.Wiring": {"plugin"},
    "core.Hold": {"until"},
    "testing.Router": {"send"},
    "testing.Call": {"endpoint", "record", "first_token", "finish"},
}
PLUGIN_KINDS = ("Plugin", "Filter", "Scorer", "Picker", "ProfileHandler", "Producer")
# The other classes are handed to users, so their constructors may change.
BUILT_BY_USERS = ("core.Hold", "core.PluginMetric", "core.Refusal", "core.Usage", "testing.Router")


def in_subprocess(*arguments, cwd=None):
    command = [str(part) for part in (*processes.WARMROUTE, *arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=cwd).stdout


def code_words(page):
    return set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", page, re.DOTALL))))


def shown_python_names(guide):
    about_plugins, tables = guide.split("## Fields that a plugin may read")
    shown = {f"core.{kind}": code_words(about_plugins) for kind in PLUGIN_KINDS}
    for table in tables.split("### ")[1:]:
        shown[f"core.{table.split()[0]}"] = set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE))
    for owner, members in SHOWN_IN_TEXT.items():
        shown[owner] = shown.get(owner, set()) | members
    for fact in declared.python_names():
        path = re.match(r"[\w.\[\]]+", fact)[0]
        owner, _, name = path.rpartition(".")
        if "." in owner:
            if name in shown.get(owner, ()):
                yield fact
        elif "()" not in fact or name.islower() or path in BUILT_BY_USERS:
            yield fact


def write_surface(checkout, folder):
    words = set().union(*(code_words(page.read_text()) for page in checkout.glob("docs/**/*.md")))
    guide = (checkout / "docs/develop/adding-a-plugin.md").read_text()
    facts = {"python_names": shown_python_names(guide)}
    # The reference pages of flags and plugins are generated from these.
    facts |= {"flags": declared.flags(), "plugins": declared.plugins()}
    with served.routers(folder) as running:
        facts["metrics"] = served.watch(served.metrics, running, wanted=None, seconds=6)
        records = served.watch(served.records, running, wanted=None, seconds=1)
    facts["records"] = [key for key in records if re.findall(r"\w+", key)[-1] in words]
    for name, lines in facts.items():
        (SURFACE / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(set(lines))))


def write_file(name, folder):
    target = FILES / name
    if name in REPORTS:
        target.write_text(in_subprocess(*REPORTS[name], cwd=folder))
    elif name == "endpoints.yaml":
        flags = ["--endpoints-file", target, "--racks", 2, "--port", served.STORED_PORTS[0]]
        with processes.fleet(2, *flags):
            pass
    elif name.startswith("engine"):
        with processes.fleet(1, "--speed", 4) as fleet:
            probes = ["--longest-prompt", 1024, "--max-sequences", 4]
            in_subprocess("calibrate", fleet.urls[0], *probes, "-o", target)
    elif name.startswith("bench-"):
        with processes.fleet(1, *served.FLEET_FLAGS) as fleet:
            in_subprocess("bench", fleet.urls[0], *BENCH, "--out", folder / name)
        shutil.copy(folder / name / name.removeprefix("bench-"), target)
    else:
        write_recording(target)


def write_recording(target):
    flags = ["--record", target, "--ttft-target-ms", 2000]
    with (
        processes.fleet(2, *served.FLEET_FLAGS) as fleet,
        processes.router(fleet.urls, *flags) as router,
    ):
        for model in ("base", "base", "sql", "sql"):
            body = {"model": model, "prompt": "Recorded. " * 410, "max_tokens": 8}
            processes.fetch(router.url + "/v1/completions", body)
        router.process.terminate()  # It writes the last lines as it stops.
        router.process.wait(30)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1] == "surface":
            write_surface(Path(sys.argv[2]), Path(scratch))
        else:
            for each in sys.argv[2:]:
                write_file(each, Path(scratch))
