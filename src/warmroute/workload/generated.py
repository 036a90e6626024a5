"""Made-up traffic, at one request a second on average."""

import math
from collections.abc import Iterator
from itertools import accumulate, count
from random import Random

from warmroute.workload.item import Item, Segment

# Names from here on are used once; those below stand for shared text.
_UNIQUE = 1 << 32


def zipf_weights(size: int, exponent: float) -> list[float]:
    return [rank**-exponent for rank in range(1, size + 1)]


def shared_prefix(rng: Random, groups: int = 400, tokens: int = 6144) -> Iterator[Item]:
    """A system prompt drawn by Zipf 0.8, then a short question."""
    weights = list(accumulate(zipf_weights(groups, 0.8)))
    for name, at in enumerate(_poisson(rng), _UNIQUE):
        (group,) = rng.choices(range(groups), cum_weights=weights)
        yield Item(at, [(group, tokens), (name, _question(rng))], _answer(rng))


def one_system_prompt(rng: Random) -> Iterator[Item]:
    """With adapters, each has its own copy of it: their caches are separate."""
    return shared_prefix(rng, groups=1, tokens=512)


def no_reuse(rng: Random) -> Iterator[Item]:
    for name, at in enumerate(_poisson(rng), _UNIQUE):
        yield Item(at, [(name, rng.randint(512, 3584))], _answer(rng))


def chat(rng: Random, open_chats: int = 400) -> Iterator[Item]:
    """Each request continues one of the open chats, which last six turns on average."""
    names, numbers = count(_UNIQUE), count()
    chats: dict[int, tuple[int, list[Segment]]] = {}
    for at in _poisson(rng):
        seat = rng.randrange(open_chats)
        number, history = chats.pop(seat) if seat in chats else (next(numbers), [(0, 1024)])
        prompt, answer = [*history, (next(names), rng.randint(64, 1024))], _answer(rng)
        name = next(names) if rng.random() > 1 / 6 else None
        if name is not None:
            chats[seat] = number, [*prompt, (name, answer)]
        yield Item(at, prompt, answer, conversation=number, answer=name)


def _poisson(rng: Random) -> Iterator[float]:
    return accumulate(rng.expovariate(1.0) for _ in count())


def _question(rng: Random) -> int:
    return rng.randint(64, 448)


def _answer(rng: Random) -> int:
    """About 155 tokens on average."""
    return min(max(round(rng.lognormvariate(math.log(130), 0.6)), 2), 2048)
