"""Work that goes on after its reply starts once at most, and never escapes a team's limits."""

import asyncio
from time import monotonic

import pytest

from tests.harness import answers, hang, reply, until
from tests.proxy.test_stored_responses import ASK, key, teams  # noqa: F401
from tests.storing_engine import RESPONSES, VIDEOS, storing

BACKGROUND = ASK | {"background": True}
JOBS = {
    "a background response": (RESPONSES, BACKGROUND),
    "one that says so with a string": (RESPONSES, ASK | {"background": "true"}),
    "a streamed one": (RESPONSES, BACKGROUND | {"stream": True}),
    "SGLang's own route": ("/generate", {"text": "Hi", "background": True}),
    "its Vertex route": ("/vertex_generate", {"instances": [], "parameters": {"background": 1}}),
    "a video": (VIDEOS, ASK),
}
each_job = pytest.mark.parametrize(("path", "ask"), JOBS.values(), ids=JOBS)


def started(servers):
    return sum(len(server.requests) for server in servers)


@each_job
async def test_a_job_whose_reply_is_lost_is_not_started_again(lab, path, ask):
    servers = await storing(lab, 2)
    router = await lab.router(*servers, config="round-robin")
    for _ in servers:  # Now each has an idle connection, on which a request could be sent again.
        await router.post(ASK, RESPONSES)
    servers[0].replies_to_lose = servers[1].replies_to_lose = [1]
    answer = await router.post(ask, path)
    assert (answer.status, started(servers)) == (502, 3)
    assert answer.headers["x-should-retry"] == "false"


@pytest.mark.parametrize(("status", "attempts"), [(429, 2), (503, 2), (500, 1), (504, 1)])
async def test_a_job_moves_on_only_if_it_was_turned_down(lab, status, attempts):
    servers = [await lab.scripted(answers(reply(status))) for _ in range(2)]
    router = await lab.router(*servers)
    answer = await router.post(BACKGROUND, RESPONSES)
    assert (answer.status, started(servers)) == (status, attempts)
    assert ("x-should-retry" in answer.headers) == (attempts == 1)


async def test_a_job_is_not_moved_off_a_server_that_seems_to_hang(lab):
    servers = [await lab.scripted(hang) for _ in range(2)]
    router = await lab.router(*servers)
    answer = asyncio.create_task(router.post(BACKGROUND, RESPONSES))
    await until(lambda: started(servers))
    (leg,) = (leg for endpoint in router.endpoints for leg in endpoint.legs)
    leg.flight.rescue(leg, monotonic(), last_resort=False)
    assert leg.outcome is None
    leg.flight.rescue(leg, monotonic(), last_resort=True)
    assert ((await answer).status, started(servers)) == (504, 1)


@each_job
async def test_a_team_cannot_start_work_that_its_limits_would_not_see(lab, teams, path, ask):  # noqa: F811
    servers = await storing(lab)
    limits = {"few": {"maxOpenRequests": 1}, "slow": {"tokensPerMinute": 60_000}, "free": {}}
    file = teams(**{name: each | {"shareCache": True} for name, each in limits.items()})
    router = await lab.router(*servers, teams_file=file, backend_key="k")
    few, slow, free = [await router.post(ask, path, key(team)) for team in ("few", "slow", "free")]
    assert (few.status, few.json["error"]["code"]) == (403, "background_not_allowed")
    # A video has no tokens to count after its reply.
    assert (slow.status, free.status) == (200 if path == VIDEOS else 403, 200)


async def test_a_background_response_is_counted_as_the_tokens_that_it_may_use(lab, teams):  # noqa: F811
    router = await lab.router(*await storing(lab), teams_file=teams(a={}))
    ended = []
    router.runtime.request_log.on_end.append(ended.append)
    await router.post(BACKGROUND | {"max_output_tokens": 30_000}, RESPONSES, key("a"))
    await until(lambda: ended)
    used = ended[0].tokens()
    assert (used.output, used.estimated) == (30_000, True)
