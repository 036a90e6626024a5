"""What the router makes of an API server's refusals, on a virtual clock."""

import asyncio
import math

import pytest
from lightkube import ApiError
from lightkube.models.meta_v1 import Status

from warmroute.backends import kubernetes

DOWN, OK = 0, 200
END_SECONDS = 100
REFUSALS = {403: "the role does not allow it", 404: "its CRD is not installed"}


class Api:
    """`phases` gives each status with the time at which it ends. A watch lasts while it is OK."""

    def __init__(self, phases):
        self.now, self._phases = 0.0, phases

    async def sleep(self, seconds):
        self.now += seconds
        if self.now >= END_SECONDS:
            raise asyncio.CancelledError

    def _answer(self):
        status, until = next(phase for phase in self._phases if self.now < phase[1])
        if status == DOWN:
            raise ConnectionRefusedError
        if status != OK:
            raise ApiError(status=Status(code=status))
        return until

    def list(self, kind):
        self._answer()
        return Listing()

    async def watch(self, kind, resource_version):
        await self.sleep(self._answer() - self.now)
        self._answer()
        yield


class Listing:
    resourceVersion = "1"

    async def __aiter__(self):
        yield {"metadata": {"name": "only"}}


@pytest.fixture
def follow(monkeypatch):
    """Gives when the objects were listed, and when each warning or note was logged."""

    async def run(*phases):
        api, listed, logged = Api(phases), [], {}
        with monkeypatch.context() as patch, pytest.raises(asyncio.CancelledError):
            patch.setattr(kubernetes, "AsyncClient", lambda namespace: api)
            patch.setattr(kubernetes, "monotonic", lambda: api.now)
            patch.setattr(kubernetes.asyncio, "sleep", api.sleep)
            patch.setattr(kubernetes.log, "log", lambda *said: logged.setdefault(said[-1], api.now))
            watch = kubernetes.PoolWatch(kubernetes.Pool("default"), print, print)
            await watch._follow([Listing], lambda _: listed.append(api.now), optional=True)
        return listed, logged

    return run


@pytest.mark.parametrize("status", REFUSALS)
async def test_a_restarting_api_server_s_refusals_are_not_believed(follow, status):
    listed, logged = await follow((OK, 10), (DOWN, 50), (status, 58), (OK, math.inf))
    assert list(logged) == ["ConnectionRefusedError", f"status {status}"]
    assert 58 <= listed[1] <= 58 + kubernetes.LONGEST_RETRY_SECONDS


@pytest.mark.parametrize("status", REFUSALS)
async def test_a_refusal_that_lasts_is_explained(follow, status):
    _, logged = await follow((OK, 10), (status, math.inf))
    assert logged[f"status {status}"] == 10
    assert 40 <= logged[REFUSALS[status]] <= 40 + kubernetes.LONGEST_RETRY_SECONDS


@pytest.mark.parametrize("status", REFUSALS)
async def test_a_refusal_from_the_start_is_explained_at_once(follow, status):
    assert await follow((status, math.inf)) == ([], {REFUSALS[status]: 0})


async def test_a_role_that_allows_lists_but_no_watches_is_blamed_at_once(follow, monkeypatch):
    async def refuse(self, kind, resource_version):
        raise ApiError(status=Status(code=403))
        yield

    monkeypatch.setattr(Api, "watch", refuse)
    _, logged = await follow((OK, math.inf))
    assert logged == {REFUSALS[403]: 0}
