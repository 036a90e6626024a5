"""An agent's turns through the whole router, where nothing may ask for their earlier text."""

import json

import pytest

from benchmarks import rig
from benchmarks.agent_requests import APIS
from tests.harness import post
from tests.wire.test_repeats import decoded, session  # noqa: F401

# ruff: noqa: F811


@pytest.mark.parametrize("name", APIS)
async def test_later_turns_are_hardly_decoded_and_go_whole_to_their_server(
    lab, tmp_path, decoded, name
):
    (teams := tmp_path / "teams.json").write_text(json.dumps(rig.TEAMS))
    servers = [await lab.scripted() for _ in range(3)]
    router = await lab.router(*servers, teams_file=teams, ttft_target_ms=2000)
    agent, key = session(name, calls=60), b"authorization: Bearer %b\r\n" % rig.KEY.encode()
    sent = []
    for turn in range(4):
        agent.grow()
        sent.append(agent.body().replace(b'"stream":true', b'"stream":false'))
        decoded.clear()
        assert (await router.raw(post(sent[-1], key, agent.path.encode()))).status == 200
        assert not turn or sum(decoded) < len(sent[-1]) / 5
    [received] = [server.requests for server in servers if server.requests]
    for data, request in zip(sent, received, strict=True):
        assert request.json == json.loads(data) | {"cache_salt": request.json["cache_salt"]}
