import gc
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
import uvloop
from hypothesis import settings

from tests import fork_server, processes
from tests.harness import Lab

pytest.register_assert_rewrite("tests.behaviours", "tests.clients")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=150, database=None
)
settings.load_profile("seeded")

# The slowest files, slowest first. One that started late would leave the other workers idle.
SLOW_FILES = [
    "cli/test_compare_and_tune.py",
    "proxy/test_dashboard.py",
    "test_walkthrough.py",
    "cli/test_demo.py",
    "loadgen/test_bench.py",
    "cli/test_workers.py",
    "plugins/test_pausing.py",
    "cli/test_new_workers.py",
    "test_soak.py",
    "sim/test_overload.py",
    "sim/test_planner.py",
    "released/test_stored_files.py",
    "sim/test_capacity.py",
    "sim/test_simulation.py",
    "cli/test_commands.py",
    "sim/test_plan_limit.py",
    "test_agents_benchmark.py",
    "cli/test_adapters.py",
    "loadgen/test_hub.py",
    "cli/test_recorded_setup.py",
    "cli/test_killed_commands.py",
    "sim/test_cold_start.py",
    "sim/test_ranks.py",
    "loadgen/test_inputs.py",
]


def pytest_configure(config):
    # pytest-xdist would sort the files by their number of tests, which puts the slowest last.
    config.option.loadscopereorder = False
    # At Python's own threshold of 700, collections take a fifth of some tests' CPU.
    gc.set_threshold(50_000)


def pytest_collection_modifyitems(config, items):
    """For parallel runs: the slow files, and then the others by their number of tests."""
    if hasattr(config, "workerinput"):
        ranks = {Path(__file__).parent / name: rank for rank, name in enumerate(SLOW_FILES)}
        counts = Counter(item.path for item in items)
        items.sort(key=lambda item: (ranks.get(item.path, len(ranks)), -counts[item.path]))


def pytest_collection_finish():
    """What has been imported stays to the end, so no collection needs to walk it again."""
    gc.freeze()


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def lab():
    async with AsyncExitStack() as stack:
        yield Lab(stack)


@pytest.fixture(scope="session")
def fork():
    with fork_server.running() as start:
        yield start


@pytest.fixture(scope="module")
def forked_commands(fork):
    """The module's `warmroute` processes skip their imports. `fork_server` says when they may."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processes, "fork", fork)
        yield


@pytest.fixture
def shared():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("reads other projects' files from ../shared/data, which is absent")
    return folder
