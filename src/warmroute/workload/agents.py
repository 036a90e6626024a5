"""Agents' sessions, for a closed loop: each turn follows the answer before it by its own pause."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from random import Random
from typing import NamedTuple

from warmroute.core.api.request import SUB_AGENT_MARK
from warmroute.workload.item import Item

# Runs with names below this hold text that all sessions share: tools and system prompts.
# The others are named from here up to 1 << _REPLAY_SHIFT, and may repeat between sessions.
FIRST_OWN_RUN = 1 << 20
_REPLAY_SHIFT = 40
# Claude Code, Codex, opencode and OpenHands all give up after this long without a token.
PATIENCE_SECONDS = 300.0
# Codex and OpenHands then try this many more times.
RETRIES = 5
# Before a failed turn is sent again. It doubles each time, as in OpenAI's and Anthropic's clients.
FIRST_RETRY_SECONDS = 0.5
# People do not start their agents in the same second.
RAMP_SECONDS = 60.0


class Turn(NamedTuple):
    # Seconds since the answer before it ended, or since the last of its sub-agents did.
    pause: float
    # Its `at` means nothing.
    item: Item
    # They start together when the answer before this turn ends, and this turn waits for them all.
    sub_agents: Sequence[Session] = ()


class Session(NamedTuple):
    turns: Sequence[Turn]
    # In a replay, a unique id. A sub-agent's is its parent's, SUB_AGENT_MARK and a number.
    name: str = ""

    def items(self) -> Iterator[Item]:
        """Its sub-agents' too."""
        for turn in self.turns:
            for sub_agent in turn.sub_agents:
                yield from sub_agent.items()
            yield turn.item


@dataclass(frozen=True)
class Agents:
    """The sessions that a closed loop draws from. Each has at least one turn."""

    sessions: Sequence[Session]

    @property
    def turn_count(self) -> int:
        return sum(1 for session in self.sessions for _ in session.items())

    @property
    def adapters(self) -> list[str]:
        """Those that recorded sessions used."""
        return sorted({item.adapter for each in self.sessions for item in each.items()} - {""})

    def with_pauses_cut(self, seconds: float) -> Agents:
        return replace(self, sessions=[_cut(session, seconds) for session in self.sessions])

    def within(self, tokens: int) -> Agents:
        """Without the turns whose prompt and answer are longer. No session may be left."""
        return replace(self, sessions=_within(self.sessions, tokens))

    def replays(self, seed: int, adapters: Mapping[str, float] | None = None) -> Iterator[Session]:
        """Endless, in shuffled rounds. Replays have only the shared text in common.

        That holds between seeds too, since real servers keep their caches from run to run.
        `adapters` are shares by name. A session keeps to one adapter.
        """
        rng, numbers = Random(f"sessions {seed}"), count(1)
        names, shares = zip(*(adapters or {"": 1.0}).items(), strict=True)
        while self.sessions:
            for session in rng.sample(self.sessions, len(self.sessions)):
                number, offset = next(numbers), rng.getrandbits(59) | 1 << _REPLAY_SHIFT
                replay = _Replay(number, offset, rng.choices(names, shares)[0])
                yield replay.of(session, f"agent-{seed}-{number}")


class _Replay(NamedTuple):
    number: int
    # Added to the names of the session's own runs.
    offset: int
    adapter: str

    def of(self, session: Session, name: str) -> Session:
        names = (f"{name}{SUB_AGENT_MARK}{number}" for number in count(1))
        turns = [
            Turn(pause, self._item(item), [self.of(each, next(names)) for each in sub_agents])
            for pause, item, sub_agents in session.turns
        ]
        return Session(turns, name)

    def _item(self, item: Item) -> Item:
        offset = self.offset
        return item._replace(
            segments=[
                (run if run < FIRST_OWN_RUN else run + offset, tokens)
                for run, tokens in item.segments
            ],
            answer=None if item.answer is None else item.answer + offset,
            adapter=self.adapter or item.adapter,
            conversation=self.number,
        )


def _cut(session: Session, seconds: float) -> Session:
    turns = [
        Turn(min(pause, seconds), item, [_cut(each, seconds) for each in sub_agents])
        for pause, item, sub_agents in session.turns
    ]
    return session._replace(turns=turns)


def _within(sessions: Sequence[Session], tokens: int) -> list[Session]:
    kept = []
    for session in sessions:
        turns = [
            Turn(pause, item, _within(sub_agents, tokens))
            for pause, item, sub_agents in session.turns
            if item.prompt_tokens + item.output_tokens <= tokens
        ]
        if turns:
            kept.append(session._replace(turns=turns))
    return kept
