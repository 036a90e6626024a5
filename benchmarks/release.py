"""An earlier commit's source, to run beside today's."""

import os
import subprocess
import tempfile
from contextlib import contextmanager

from tests import processes


@contextmanager
def tree(commit):
    """A folder with that commit's files, and the environment in which Python imports them."""
    with tempfile.TemporaryDirectory() as folder:
        source = subprocess.check_output(["git", "archive", commit], cwd=processes.ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=source, check=True)
        yield folder, os.environ | {"PYTHONPATH": f"{folder}/src"}


@contextmanager
def environments(commit):
    """By name, the environments of that commit, if one is given, and of today's code."""
    today = {"warmroute": dict(os.environ)}
    if not commit:
        yield today
        return
    with tree(commit) as (_, environment):
        yield {commit: environment} | today
