"""An earlier commit's source, to run beside today's."""

import os
import subprocess
import tempfile
from contextlib import contextmanager

from tests import processes


@contextmanager
def environments(commit):
    """By name, the environments in which Python imports that commit, if any, and today's code."""
    with tempfile.TemporaryDirectory() as folder:
        found = {"warmroute": dict(os.environ)}
        if commit:
            source = subprocess.check_output(["git", "archive", commit, "src"], cwd=processes.ROOT)
            subprocess.run(["tar", "-x", "-C", folder], input=source, check=True)
            found = {commit: os.environ | {"PYTHONPATH": f"{folder}/src"}} | found
        yield found
