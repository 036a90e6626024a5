"""The names that clients give their sessions. `Request.session` has the result."""

import re
from collections.abc import Mapping
from typing import Any

from warmroute.core import Request
from warmroute.core.api.request import MAX_SESSION_CHARS, SUB_AGENT_MARK

# The first that a request has names its session.
_SESSION_HEADERS = (
    b"x-claude-code-session-id",
    b"x-session-affinity",  # opencode
    b"x-session-id",  # opencode, llm-d and AIBrix
    b"session-id",  # Codex
    b"session_id",  # Older builds of Codex
    b"x-litellm-session-id",  # OpenHands
)
# Claude Code and Codex give a sub-agent its parent's session, and name it in one of these.
_AGENT_HEADERS = (b"x-claude-code-agent-id", b"thread-id")
# Those of ThunderAgent and SGLang, and OpenAI's.
_SESSION_FIELDS = ("program_id", "session_id", "prompt_cache_key")
_ANY_HEADER = frozenset(_SESSION_HEADERS)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def named(request: Request, fields: Mapping[str, Any]) -> str:
    """Empty if neither the headers nor the body name one."""
    if not _ANY_HEADER.isdisjoint(request.headers):
        name = _first_header(request, _SESSION_HEADERS)
    elif "program_id" in fields or "session_id" in fields or "prompt_cache_key" in fields:
        name = _first_field(fields)
    else:
        return ""
    team = _team_prefix(request)
    # Headers that an engine reads have been given the team's name already.
    if not (name := name.removeprefix(team)[:MAX_SESSION_CHARS]):
        return ""
    agent = _first_header(request, _AGENT_HEADERS)[:MAX_SESSION_CHARS]
    return team + (f"{name}{SUB_AGENT_MARK}{agent}" if agent and agent != name else name)


def of_chain(request: Request) -> str:
    """For a turn of a `previous_response_id` chain whose client names no session."""
    return f"{_team_prefix(request)}chain-{request.chain.hex()}"


def _team_prefix(request: Request) -> str:
    return f"{request.team}:" if request.team else ""


def _first_header(request: Request, names: tuple[bytes, ...]) -> str:
    values = (request.headers.get(name, b"").strip() for name in names)
    return next(filter(None, values), b"").decode("latin-1")


def _first_field(fields: Mapping[str, Any]) -> str:
    for field in _SESSION_FIELDS:
        name = fields.get(field)
        if type(name) is not str or not (name := name[:MAX_SESSION_CHARS]):
            continue
        # Many programs give one cache key to all their conversations. Agents give their own id.
        if field != "prompt_cache_key" or _UUID.search(name):
            return name.encode("utf-8", "replace").decode()
    return ""
