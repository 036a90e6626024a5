import json

import pytest

from warmroute.core import Request
from warmroute.wire import apis, body, conversations

UUID = "0199a213-81c0-7800-8aa1-bbab2a035a53"
CLIENTS = {  # headers, body fields, session
    "Claude Code": ({"x-claude-code-session-id": "s"}, {}, "s"),
    "its sub-agent": (
        {"x-claude-code-session-id": "s", "x-claude-code-agent-id": "a"},
        {},
        "s > a",
    ),
    "Codex": ({"session-id": "s", "thread-id": "s"}, {"prompt_cache_key": UUID}, "s"),
    "its thread": ({"session-id": "s", "thread-id": "t"}, {}, "s > t"),
    "opencode": ({"x-session-affinity": "s", "x-session-id": "s"}, {}, "s"),
    "OpenHands": ({"x-litellm-session-id": "s"}, {}, "s"),
    "a cache key for one conversation": ({}, {"prompt_cache_key": UUID}, UUID),
    "a cache key for a whole program": ({}, {"prompt_cache_key": "support-bot-v2"}, ""),
    "ThunderAgent": ({}, {"program_id": "p"}, "p"),
    "a field that is not text": ({}, {"program_id": 7}, ""),
    "an agent without a session": ({"thread-id": "t"}, {}, ""),
}


def read(headers, fields, team=""):
    request = Request(headers={k.encode(): v.encode() for k, v in headers.items()}, team=team)
    data = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Hi"}], **fields})
    body.read(data.encode(), apis.CHAT, request, 64)
    return request


@pytest.mark.parametrize(("headers", "fields", "session"), CLIENTS.values(), ids=CLIENTS)
def test_a_session_is_known_by_what_its_client_sends(headers, fields, session):
    assert read(headers, fields).session == session


def test_one_team_cannot_name_the_session_of_another():
    theirs = read({"session-id": "s"}, {}, "a").session
    assert theirs not in {read({"session-id": name}, {}, "b").session for name in ("s", theirs)}


def test_a_sub_agent_gets_the_model_version_of_its_session():
    parent, child = read({"session-id": "s"}, {}), read({"session-id": "s", "thread-id": "t"}, {})
    assert conversations.key(parent, b"", 64) == conversations.key(child, b"", 64)
