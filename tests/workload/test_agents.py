import io
import json
import tarfile
import zipfile
from itertools import count, islice, takewhile
from operator import eq
from random import Random
from statistics import median

import pytest

from warmroute.core.api import hashing
from warmroute.workload import session_files, traces
from warmroute.workload.agents import FIRST_OWN_RUN
from warmroute.workload.generated_agents import coding_agents
from warmroute.workload.item import Item
from warmroute.workload.prompt_runs import PromptRuns
from warmroute.workload.recorded_agents import agents_of
from warmroute.workload.session_files import SessionFileError


def common_length(one, other):
    return sum(takewhile(bool, map(eq, one, other)))


def shared_tokens(one, other):
    return common_length(one.text(), other.text()) // 4


def request(hashes, think_time=0.0):
    return {"in": 64 * len(hashes) + 5, "out": 9, "hash_ids": hashes, "think_time": think_time}


def session_file(*requests):
    head = {"block_size": 64, "hash_id_scope": "local", "tool_tokens": 100, "system_tokens": 28}
    return json.dumps(head | {"requests": requests}).encode()


def read_one(folder, *requests):
    (folder / "one.json").write_bytes(session_file(*requests))
    return session_files.read(folder)


def test_replays_share_only_the_system_prompt_also_between_seeds(tmp_path):
    agents = read_one(tmp_path, request([1, 2, 3, 4]))
    first, second = islice(agents.replays(1), 2)
    third = next(agents.replays(2))
    assert len({first.name, second.name, third.name}) == 3
    for other in (second, third):
        assert shared_tokens(first.turns[0].item, other.turns[0].item) == 128
    assert next(agents.replays(1)) == first


def test_interleaved_threads_each_continue_their_own_prompt(tmp_path):
    lists = [1, 2, 3], [1, 2, 7, 8], [1, 2, 3, 4], [1, 2, 7, 9, 10]
    (session,) = read_one(tmp_path, *map(request, lists)).sessions
    a, b, c, d = session.items()
    assert [item.prompt_tokens for item in (a, b, c, d)] == [197, 261, 261, 325]
    assert (shared_tokens(a, b), shared_tokens(a, c), shared_tokens(b, d)) == (128, 197, 192)


def test_prompts_share_exactly_the_blocks_that_their_hashes_say():
    rng, ids, runs = Random(1), count(), PromptRuns(8, count(FIRST_OWN_RUN))
    prompts = [([], Item(0, [], 1))]
    for _ in range(40):
        earlier = rng.choice(prompts)[0]
        hashes = earlier[: rng.randint(0, len(earlier))] + list(islice(ids, rng.randint(1, 5)))
        prompts.append((hashes, Item(0, runs.add(hashes, 8 * len(hashes) + rng.randrange(8)), 1)))
    for hashes, item in prompts:
        for other_hashes, other in prompts:
            assert shared_tokens(item, other) // 8 == common_length(hashes, other_hashes)


def test_the_wait_for_sub_agents_is_not_also_a_pause(tmp_path):
    sub_agent = {"type": "subagent", "duration_ms": 40_000, "requests": [request([50, 51])]}
    agents = read_one(tmp_path, request([1, 2]), sub_agent, sub_agent, request([1, 2, 3], 45))
    replay = next(agents.replays(1))
    assert replay.turns[1].pause == 5
    names = [each.name for each in replay.turns[1].sub_agents]
    assert names == [f"{replay.name} > 1", f"{replay.name} > 2"]


def test_long_turns_are_left_out_and_long_pauses_cut(tmp_path):
    agents = read_one(tmp_path, request([1, 2], 500), request([1, 2, 3], 4), request([1, 2, 3, 4]))
    (session,) = agents.within(210).with_pauses_cut(10).sessions
    assert [turn.pause for turn in session.turns] == [10, 4]
    assert not agents.within(100).sessions


def write_tar(path, files):
    with tarfile.open(path, "w:xz") as tar:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, data in files.items():
            zipped.writestr(name, data)


@pytest.mark.parametrize(("name", "write"), [("s.tar.xz", write_tar), ("s.zip", write_zip)])
def test_an_archive_is_read_in_place_and_a_cut_one_is_an_error(tmp_path, name, write):
    good = session_file(request([1, 2, 3]))
    files = {"t/b.json": good, "t/a.json": good, "t/._a.json": b"\0", "README": b"Hello"}
    write(path := tmp_path / name, files)
    assert [session.name for session in session_files.read(path).sessions] == ["a", "b"]
    assert list(tmp_path.iterdir()) == [path]
    path.write_bytes(path.read_bytes()[:120])
    with pytest.raises(SessionFileError, match="cannot be unpacked"):
        session_files.read(path)


def test_a_zip_with_a_damaged_name_is_an_error(tmp_path):
    write_zip(path := tmp_path / "s.zip", {"é.json": session_file(request([1]))})
    path.write_bytes(path.read_bytes().replace("é.json".encode(), b"\xff\xff.json"))
    with pytest.raises(SessionFileError, match="cannot be unpacked"):
        session_files.read(path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "truncated"),
        (b"\xff\xfe", "decode"),
        (b'{"requests": []}', "block_size"),
        (session_file({"out": 1}), 'request 1 has no "in"'),
        (session_file({"in": -1}), r"requests\[0\].in"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, data, cause):
    (tmp_path / "bad.json").write_bytes(data)
    with pytest.raises(SessionFileError, match=f"bad.json: .*{cause}"):
        session_files.read(tmp_path)


@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_TOTAL_BYTES", "MAX_RUNS"])
def test_reading_stops_at_its_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(session_files, limit, 1)
    with pytest.raises(SessionFileError, match=r"is over|too many"):
        read_one(tmp_path, request([1, 2, 3]))


def test_generated_agents_are_shaped_like_the_published_ones():
    turns = [turn for session in coding_agents().sessions for turn in session.turns]
    assert 60_000 < median(turn.item.prompt_tokens for turn in turns) < 110_000
    assert 200 < median(turn.item.output_tokens for turn in turns) < 280
    assert 8 < median(turn.pause for turn in turns) < 12
    assert any(turn.sub_agents for turn in turns)
    assert coding_agents().within(131_072) == coding_agents()


def test_a_recording_gives_back_its_sessions_pauses_and_system_prompt():
    rows = [{"format": traces.RECORDING, "version": 3, "block_tokens": 128}]
    for session in range(4):
        for turn in range(3):
            # Each turn rewrites the last whole block of the one before.
            own = [(session + 1, 2000 + 1000 * turn), (100 + 10 * session + turn, 200)]
            text = Item(0, [(0, 1024), *own], 1).text()
            row = {"timestamp": 100 * session + 10_000 * turn, "duration_ms": 3000}
            row |= {"input_length": len(text) // 4, "output_length": 5}
            rows.append(row | {"hash_ids": hashing.chain(text, 0, 512, len(text))})
    agents = agents_of(traces.parse("\n".join(map(json.dumps, rows))))
    pauses = [[turn.pause for turn in session.turns] for session in agents.sessions]
    assert pauses == [pytest.approx([0, 7, 7])] * 4
    firsts = [session.turns[0].item for session in islice(agents.replays(1), 5)]
    assert {shared_tokens(firsts[-1], other) for other in firsts[:-1]} == {1024}


def test_published_sessions_are_read_whole(shared):
    agents = session_files.read(shared / "agent-sessions/traces.tar.xz")
    assert len(agents.sessions) == 252
    assert sum(len(session.turns) for session in agents.sessions) >= 12_427
