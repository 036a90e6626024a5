import pytest

from tests.released import served


@pytest.fixture(scope="package")
def running(tmp_path_factory):
    with served.routers(tmp_path_factory.mktemp("released")) as routers:
        yield routers
