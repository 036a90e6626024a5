"""A file of finished runs, so that no run is made twice."""

import hashlib
import json
import sys
import time
from pathlib import Path

import warmroute
from benchmarks.agents import measure
from benchmarks.agents.policies import OURS


class Results:
    """Ours are stale after any change to warmroute, and a rival's after one to `rivals/`.

    A change to the simulator or to `measure.py` goes unnoticed: delete the file then.
    """

    def __init__(self, path, sessions_path):
        self._path, self._sessions_path = path, sessions_path
        self._our_code = _digest_of_folder(Path(warmroute.__file__).parent)
        self._rivals_code = _digest_of_folder(Path(__file__).parent / "rivals")
        rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
        self._figures = {row["key"]: row["figures"] for row in rows}

    def find(self, run, policy):
        return self._figures.get(self._key(run, policy))

    def get(self, run, policy):
        if (key := self._key(run, policy)) not in self._figures:
            self._figures[key] = figures = measure.figures(self._sessions_path, run, policy)
            label = f"{run.setup.name}, {run.sessions} sessions, seed {run.seed}, {policy.name}"
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                print(json.dumps({"key": key, "label": label, "figures": figures}), file=file)
            shown = ", ".join(f"{name} {value:.3g}" for name, value in figures.items() if value)
            print(f"{time.process_time():.0f} s of CPU: {label}: {shown}", file=sys.stderr)
        return self._figures[key]

    def _key(self, run, policy):
        code = self._our_code if policy.config == OURS.config else self._rivals_code
        return hashlib.sha256(repr((run, policy, code)).encode()).hexdigest()[:16]


def _digest_of_folder(folder):
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(folder.rglob("*.py"))))).hexdigest()
