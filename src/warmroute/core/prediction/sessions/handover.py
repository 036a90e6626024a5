"""The idle sessions in one server's cache, as a router tells them to one that has just started.

It learns of the running ones from their open requests.
"""

from typing import Annotated

import msgspec

from warmroute.core.api.request import MOST_TOKENS
from warmroute.core.api.shares import SharedTable
from warmroute.core.prediction.sessions.cache import Context, Session, SessionCache

# No agent is expected back after a day.
_LONGEST_IDLE_SECONDS = 86_400.0

_Tokens = Annotated[int, msgspec.Meta(ge=0, lt=MOST_TOKENS)]


class IdleSession(msgspec.Struct, array_like=True):
    """Peers of other releases read it, so a new field must come last and have a default."""

    team: str
    keys: Annotated[tuple[int, ...], msgspec.Meta(min_length=1, max_length=2)]
    name: str
    family: int
    shared_tokens: _Tokens
    prompt_tokens: Annotated[int, msgspec.Meta(gt=0, lt=MOST_TOKENS)]
    tokens: _Tokens
    kept_tokens: _Tokens
    admitted: bool
    idle_seconds: Annotated[float, msgspec.Meta(ge=0, le=_LONGEST_IDLE_SECONDS)]


def tell(cache: SessionCache, by_key: SharedTable[int, Session], now: float) -> list[IdleSession]:
    """The last to be evicted comes first. One that no key leads to could never be recognised."""
    told = []
    for context in reversed(cache.idle):
        session = context.session
        if session and session.keys and by_key.entries.get(session.keys[0]) is session:
            idle_seconds = min(max(now - (context.idle_since or 0.0), 0.0), _LONGEST_IDLE_SECONDS)
            told.append(
                IdleSession(
                    by_key.owner(session.keys[0]),
                    session.keys,
                    session.name,
                    session.family,
                    session.shared_tokens,
                    session.prompt_tokens,
                    session.tokens,
                    int(context.tokens),
                    session.admitted,
                    idle_seconds,
                )
            )
    return told


def take_over(
    data: object, server: str, cache: SessionCache, by_key: SharedTable[int, Session], now: float
) -> None:
    """Raises ValueError. What this router has seen for itself is newer, and stands."""
    for idle in msgspec.convert(data, list[IdleSession]):
        if any(key in by_key.entries for key in idle.keys):
            continue
        session = Session(
            idle.name,
            idle.family,
            idle.shared_tokens,
            idle.prompt_tokens,
            idle.tokens,
            server,
            keys=idle.keys,
            admitted=idle.admitted,
        )
        since = now - idle.idle_seconds
        session.context = context = Context(
            cache, session, idle.kept_tokens, idle.family, idle.shared_tokens, since
        )
        cache.add_oldest(context)
        for key in idle.keys:
            by_key.put(idle.team, key, session)
