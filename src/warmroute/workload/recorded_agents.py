"""Finds agents' sessions in a recording, or in any trace with block hashes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import count, takewhile

from warmroute.workload.agents import FIRST_OWN_RUN, Agents, Session, Turn
from warmroute.workload.item import Item
from warmroute.workload.prompt_runs import PromptRuns

# A client may rewrite the end of its last prompt, as Claude Code does to move its cache marks.
_END_BLOCKS = 4
# A block is shared text if it opens this share of the sessions, and at least this many.
# Fewer may be forks of one session, whose replays must not find each other's cache.
_SHARED_BY, _LEAST_SHARERS = 0.1, 3


def agents_of(trace: Sequence[Item]) -> Agents:
    """`trace` is in order of time. A request that continues no other is a session of one turn."""
    threads = _threads(trace)
    block_tokens = max((item.segments[0][1] for item in trace if len(item.segments) > 1), default=1)
    sharers = Counter(block for thread in threads for block in _whole_blocks(thread[0]))
    least = max(_SHARED_BY * len(threads), min(_LEAST_SHARERS, max(len(threads), 2)))
    openings, sessions = PromptRuns(block_tokens, count()), []
    for thread in threads:
        shared = list(takewhile(lambda block: sharers[block] >= least, _whole_blocks(thread[0])))
        opening = openings.add(shared, len(shared) * block_tokens)
        names = count(FIRST_OWN_RUN)
        prompts, turns = PromptRuns(block_tokens, names), list[Turn]()
        idle_since = thread[0].at
        for item in thread:
            if turns and (before := turns[-1].item).answer is not None:
                # The file gave only what this turn adds, so its hashes are not those of prefixes.
                added = item.prompt_tokens - before.prompt_tokens - before.output_tokens
                said = [(before.answer, before.output_tokens), (next(names), added)]
                segments = [*before.segments, *said]
            else:
                segments = prompts.add(_whole_blocks(item), item.prompt_tokens, opening)
            answer = None if item.answer is None else next(names)
            made = item._replace(segments=segments, answer=answer)
            turns.append(Turn(max(item.at - idle_since, 0.0), made))
            idle_since = item.at + item.duration
        sessions.append(Session(turns))
    return Agents(sessions)


def _whole_blocks(item: Item) -> list[int]:
    """The last may be partial, and its hash then says nothing of the next turn."""
    return [name for name, _ in item.segments[:-1]]


def _threads(trace: Sequence[Item]) -> list[list[Item]]:
    """A turn is longer than the one before it, and has one of the last blocks that that added."""
    threads: dict[int, list[Item]] = defaultdict(list)
    seen: set[int] = set()
    thread_ending_in: dict[int, int] = {}
    ends: dict[int, list[int]] = {}
    for number, item in enumerate(trace):
        blocks = _whole_blocks(item)
        thread = next(
            (thread_ending_in[b] for b in reversed(blocks) if b in thread_ending_in), None
        )
        if item.conversation is not None:
            thread = item.conversation
        elif thread is None or threads[thread][-1].prompt_tokens > item.prompt_tokens:
            thread = number
        threads[thread].append(item)
        if added := [block for block in blocks[-_END_BLOCKS:] if block not in seen]:
            for block in ends.get(thread, ()):
                thread_ending_in.pop(block, None)
            ends[thread] = added
            thread_ending_in |= dict.fromkeys(added, thread)
        seen.update(blocks)
    return list(threads.values())
