"""How much of a long prompt's cache match will still be there when a full server starts on it.

An engine counts the cached blocks that no request is using as free memory, and gives them to the
prompts in its queue. The prefix index learns of that too late. Taken at its word, it keeps sessions
on a server where they only evict each other, while other servers stand idle.
"""

from bisect import bisect
from collections.abc import Sequence

from warmroute.core import Cycle
from warmroute.core.api.cache_match import CacheMatch
from warmroute.core.prediction.load import ServerLoad
from warmroute.plugins.default_policy.tracker import Tracker
from warmroute.plugins.prefix.approx import ApproxPrefixCache


def lasting_match(cycle: Cycle, match: CacheMatch, tracker: Tracker) -> CacheMatch:
    """A server keeps the blocks that its requests are using, and as many more as it has free."""
    index = tracker.prefix
    if not isinstance(index, ApproxPrefixCache):
        return match
    lasting = {}
    for endpoint, matched in match.blocks.items():
        if matched * match.block_tokens <= endpoint.kv.free_tokens:
            continue
        server = tracker.servers.get(endpoint)
        # With a CPU tier, what the GPU evicts is not lost.
        if server and server.tier_depth == 1:
            free = int(max(endpoint.kv.free_tokens, 0) / match.block_tokens)
            beyond_free = index.chains(cycle)[0][: matched - free]
            lasting[endpoint] = free + _blocks_in_use(beyond_free, server, index)
    if not lasting:
        return match
    return match._replace(blocks={e: n for e, n in (match.blocks | lasting).items() if n})


def _blocks_in_use(chain: Sequence[int], server: ServerLoad, index: ApproxPrefixCache) -> int:
    """The most leading blocks of `chain` that any request on the server has too."""
    most = 0
    for placed in server.placed:
        chains = placed.leg.cycle.request.derived.get(index)
        if not chains:  # A peer's request, whose prompt may be the same.
            return len(chain)
        most = max(most, _common_blocks(chain, chains[0]))
        if most == len(chain):
            break
    return most


def _common_blocks(one: Sequence[int], other: Sequence[int]) -> int:
    """A block's hash covers all before it, so chains that have parted never meet again."""
    places = range(min(len(one), len(other)))
    return bisect(places, False, key=lambda place: one[place] != other[place])
