from random import Random

import pytest

from warmroute.core.prediction.sessions.cache import Session, SessionCache
from warmroute.core.prediction.sessions.pauses import Pauses
from warmroute.sim.kv_cache import KvCache

BLOCK = 100


def learned(lengths):
    """One spell begins every 5 s. None never ends."""
    pauses = Pauses()
    for number, length in enumerate(lengths):
        spell = pauses.began(5.0 * number)
        spell.ended_at = None if length is None else spell.began_at + length
    pauses.refresh(5.0 * len(lengths) + 100)
    return pauses


def test_a_session_idle_for_longer_than_any_pause_is_not_expected_back():
    pauses = learned([4, 8, 9, None] * 40)
    assert pauses.return_chance(0, 10) == pytest.approx(0.75, abs=0.01)
    assert pauses.return_chance(8.5, 10) == pytest.approx(0.5, abs=0.02)
    assert pauses.return_chance(9.5, 1000) == 0
    assert pauses.mean_seconds(10) == pytest.approx((4 + 8 + 9 + 10) / 4, rel=0.01)


def test_sessions_that_have_only_just_gone_idle_do_not_count_as_over():
    pauses = Pauses()
    for number in range(100):
        spell = pauses.began(float(number))
        spell.ended_at = number + 50.0 if number < 50 else None
    pauses.refresh(99.5)
    assert pauses.return_chance(0, 60) > 0.95


def test_a_few_returns_teach_nothing():
    assert learned([1, 2, 3] + [None] * 50).return_chance(0, 10) == 0


@pytest.mark.parametrize("seed", range(20))
def test_it_evicts_what_an_engine_would(seed):
    rng, capacity, shared = Random(seed), 200 * BLOCK, 10
    engine, cache = KvCache(capacity, BLOCK), SessionCache()
    sessions = {Session(str(n), 1, shared * BLOCK): list(range(shared)) for n in range(10)}
    running, names = {}, iter(range(shared, 1 << 30))
    for now in range(300):
        session = rng.choice(list(sessions))
        blocks = sessions[session]
        if session in running:
            engine.release(blocks, 0, len(blocks))
            cache.finish(running.pop(session), session.own_tokens, now)
        elif len(running) < 2 and len(blocks) < 70:
            blocks += [next(names) for _ in range(rng.randint(1, 6))]
            session.tokens = len(blocks) * BLOCK
            engine.take(blocks, 0)
            running[session] = cache.start(session, capacity)
        for each, its_blocks in sessions.items():
            if each.context:
                assert cache.kept(each) == engine.leading(its_blocks) * BLOCK
