from contextlib import AsyncExitStack
from pathlib import Path

import pytest
import uvloop
from hypothesis import settings

from tests.harness import Lab

pytest.register_assert_rewrite("tests.behaviours", "tests.clients")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=150, database=None
)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def lab():
    async with AsyncExitStack() as stack:
        yield Lab(stack)


@pytest.fixture
def shared():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("reads other projects' files from ../shared/data, which is absent")
    return folder
