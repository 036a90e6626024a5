"""Made-up coding agents, shaped like the published sessions of Claude Code.

Medians and spreads are fitted to the first 252 files of callanjfox/kv-cache-tester.
"""

import math
from collections.abc import Iterator
from functools import cache
from itertools import count
from random import Random
from typing import NamedTuple

from warmroute.workload.agents import FIRST_OWN_RUN, Agents, Session, Turn
from warmroute.workload.item import Item, Segment


class _LogNormal(NamedTuple):
    median: float
    sigma: float
    most: float

    def draw(self, rng: Random) -> int:
        return math.ceil(min(rng.lognormvariate(math.log(self.median), self.sigma), self.most))


class _Kind(NamedTuple):
    tools_and_system_prompt: Segment
    turns: _LogNormal
    # What a session starts with, and what a compaction leaves.
    opening_tokens: _LogNormal
    # What a tool or the user adds to each turn.
    result_tokens: _LogNormal
    pause_seconds: _LogNormal
    sub_agent_chance: float


_MAIN = _Kind(
    tools_and_system_prompt=(0, 14_000),
    turns=_LogNormal(26, 1.1, 200),
    opening_tokens=_LogNormal(40_000, 0.8, 100_000),
    result_tokens=_LogNormal(600, 1.3, 20_000),
    # Half are under 10 s and a tenth over 166 s, in all 710 files.
    pause_seconds=_LogNormal(10, 2.2, 3600),
    sub_agent_chance=0.003,
)
_SUB_AGENT = _Kind(
    tools_and_system_prompt=(1, 9000),
    turns=_LogNormal(10, 0.5, 24),
    opening_tokens=_LogNormal(2000, 1.0, 10_000),
    result_tokens=_LogNormal(2500, 1.0, 20_000),
    pause_seconds=_LogNormal(3, 0.3, 10),
    sub_agent_chance=0.0,
)
_ANSWER_TOKENS = _LogNormal(240, 0.9, 4000)
# The usual context of open models. An agent compacts its history before it outgrows that.
_CONTEXT_TOKENS = 131_072
_MOST_SUB_AGENTS = 3
_SESSIONS = 256


@cache
def coding_agents() -> Agents:
    """Always the same sessions, as from a folder. A run's seed sets their order."""
    rng = Random("coding agents")
    return Agents([_session(_MAIN, rng, count(FIRST_OWN_RUN)) for _ in range(_SESSIONS)])


def _session(kind: _Kind, rng: Random, runs: Iterator[int]) -> Session:
    turns: list[Turn] = []
    history: list[Segment] = []
    for _ in range(kind.turns.draw(rng)):
        prompt = [*history, (next(runs), kind.result_tokens.draw(rng))]
        item = Item(0.0, prompt, _ANSWER_TOKENS.draw(rng), answer=(answer := next(runs)))
        if not history or item.prompt_tokens + item.output_tokens > _CONTEXT_TOKENS:
            opening = next(runs), kind.opening_tokens.draw(rng)
            item = item._replace(segments=[kind.tools_and_system_prompt, opening])
        delegates = turns and rng.random() < kind.sub_agent_chance
        started = rng.randint(1, _MOST_SUB_AGENTS) if delegates else 0
        sub_agents = [_session(_SUB_AGENT, rng, runs) for _ in range(started)]
        turns.append(Turn(kind.pause_seconds.draw(rng) if turns else 0.0, item, sub_agents))
        history = [*item.segments, (answer, item.output_tokens)]
    return Session(turns)
