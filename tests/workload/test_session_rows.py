"""aiperf's session traces, and those of other tools that look the same."""

from itertools import islice, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness import config
from tests.workload.test_reader import lines, read, sample, shared_tokens
from warmroute.config import load_text
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.spec import EngineSpec
from warmroute.sim.world import Clients
from warmroute.workload import recorded_agents, traces
from warmroute.workload.rows import TraceError

PROMPTS, PAUSES = [2000, 2520, 3040, 3560], [0.3005, 0.8, 0.1502]


def turn(tokens, **more):
    return {"session_id": "s", "input_length": tokens, "output_length": 5} | more


def sizes(reading):
    return [item.prompt_tokens for item in reading.items]


def test_a_row_gives_what_its_turn_adds():
    reading = sample("aiperf-sessions.jsonl")
    items = reading.items
    assert (reading.format, sizes(reading), list(reading.notes())) == ("aiperf", PROMPTS * 3, [])
    assert [item.conversation for item in items] == [0] * 4 + [4] * 4 + [8] * 4
    assert [shared_tokens(*pair) for pair in pairwise(items[:5])] == [*PROMPTS[:3], 3 * 512]
    assert items[1].text().startswith(items[0].text() + items[0].answer_text(0))


def test_hashes_that_differ_show_added_tokens_without_a_delay():
    reading = sample("aiperf-sessions-with-timestamps.jsonl")
    assert (sizes(reading), list(reading.notes())) == ([2000, 2505, 3010], [])
    assert [(item.at, item.conversation) for item in reading.items] == [(0, 0), (0.3, 0), (0.6, 0)]


@pytest.mark.parametrize("session", ["s", None])
def test_a_bad_row_moves_no_later_turn_to_another_session(session):
    bad = turn(9, timestamp=1, hash_ids="none", session_id=session)
    other = turn(70, timestamp=2000, session_id="other")
    reading = read(lines(turn(100, timestamp=0), bad, turn(10, delay=5), other))
    assert (reading.bad_rows, sizes(reading)) == (1, [100, 115, 70])
    assert [item.conversation for item in reading.items] == [0, 0, 2]


FIRST = turn(600, timestamp=0, hash_ids=[1, 2])
MEANINGS = {  # the rows, the second prompt's size, and whether the rows leave that open
    "hashes repeat": ([FIRST, turn(900, timestamp=9, hash_ids=[1, 3])], 900, False),
    "they repeat, with a delay": ([FIRST, turn(900, delay=9, hash_ids=[1, 3])], 900, True),
    "no hashes, longer": ([turn(600, timestamp=0), turn(900, timestamp=9)], 900, True),
    "no hashes, shorter": ([turn(600, timestamp=0), turn(90, timestamp=9)], 695, True),
    "no hashes, a delay": ([turn(600, timestamp=0), turn(900, delay=9)], 1505, False),
    "no whole block": (
        [turn(60, timestamp=0, hash_ids=[1]), turn(90, timestamp=9, hash_ids=[2])],
        90,
        True,
    ),
    "the rows say": (
        [FIRST, turn(90, delay=9, context_mode="message_array_with_responses")],
        90,
        False,
    ),
}


@pytest.mark.parametrize(("rows", "size", "is_open"), MEANINGS.values(), ids=MEANINGS)
def test_a_meaning_that_the_rows_leave_open_is_said_and_the_flag_settles_it(rows, size, is_open):
    reading = read(lines(*rows))
    assert (sizes(reading)[1], "--trace-prompts" in "".join(reading.notes())) == (size, is_open)
    first, second = (row["input_length"] for row in rows)
    for prompts, size in {"whole": second, "added": first + 5 + second}.items():
        reading = read(lines(*rows), prompts=prompts)
        assert sizes(reading)[1] == size and "--trace-prompts" not in "".join(reading.notes())


def test_sessions_without_any_timestamp_are_read_with_a_note():
    reading = read(lines(turn(8), turn(8), turn(8, session_id=2)))
    assert sizes(reading) == [8, 21, 8] and "has no timestamps" in "".join(reading.notes())


BAD = {
    "timestamp is missing": [turn(8, timestamp=0), turn(8, session_id="t", delay=5)],
    "delay must be a number": [turn(8, timestamp=0), turn(8, delay="2s")],
    "context_mode must be": [turn(8, timestamp=0), turn(8, context_mode="other")],
    "adds up to": [turn(6_000_000, timestamp=0), turn(6_000_000, delay=1)],
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_turn_is_named(message):
    with pytest.raises(TraceError, match=message):
        read(lines(*BAD[message]))


@settings(max_examples=25, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 1200), st.booleans()), min_size=1))
def test_interleaved_sessions_keep_their_order_and_add_up(drawn):
    rows = [turn(9, session_id=name, timestamp=name) for name in range(3)]
    expected = {name: [9] for name in range(3)}
    for name, tokens, is_timed in drawn:
        rows.append(turn(tokens, session_id=name, **{"timestamp" if is_timed else "delay": tokens}))
        expected[name].append(expected[name][-1] + 5 + tokens)
    trace = traces.in_order(read(lines(*rows), prompts="added").items)
    assert {
        n: [i.prompt_tokens for i in trace if i.conversation == n] for n in range(3)
    } == expected


def test_as_agents_the_sessions_keep_their_prompts_and_pauses():
    agents = recorded_agents.agents_of(traces.in_order(sample("aiperf-sessions.jsonl").items))
    one = list(agents.sessions[0].items())
    assert [item.prompt_tokens for item in one] == PROMPTS
    assert [each.pause for each in agents.sessions[0].turns] == pytest.approx([0, *PAUSES])
    assert one[1].text().startswith(one[0].text() + one[0].answer_text(0))
    replays = agents.replays(seed=1)
    assert shared_tokens(*(next(replays).turns[0].item for _ in "ab")) == 3 * 512


@pytest.mark.parametrize("stretch", [1, 4])
def test_a_simulated_turn_leaves_its_delay_after_the_answer_before_it(stretch):
    trace = traces.in_order(sample("aiperf-sessions.jsonl").items)
    items = list(islice(traces.replay(trace, 0), 24))
    simulation = Simulation(
        load_text(config("queue-scorer")), [SimulatedServer(EngineSpec())], Clients(), 1
    )
    records = simulation.run(items, 11 / trace[-1].at / stretch)
    for conversation in {item.conversation for item in items}:
        own = [r for r, i in zip(records, items, strict=True) if i.conversation == conversation]
        pauses = [after.arrived_at - before.finished_at for before, after in pairwise(own)]
        assert pauses == pytest.approx([pause * stretch for pause in PAUSES])
