"""What one client, or a stuck log, must not do to the others."""

import asyncio
import errno
import json
import os
import subprocess
from urllib.error import HTTPError

import pytest

from tests import processes
from tests.harness import PROMPT, post, read_message, until
from warmroute.observe import logs
from warmroute.observe.logs import LineFile

KEYS, KEY = frozenset([b"one"]), b"authorization: Bearer one\r\n"
DROPPED = "warmroute_dropped_lines_total"
HEADS = {
    "no key": (b"/v1/completions", b"", 401),
    "a wrong key": (b"/v1/completions", b"x-api-key: two\r\n", 401),
    "a closed route": (b"/sleep", KEY, 404),
    "the route that needs no key": (b"/health", b"", 405),
}


@pytest.fixture(params=["proxy", "envoy"])
def start(request, lab):
    return lab.router if request.param == "proxy" else lab.picker


async def test_a_head_is_refused_before_its_body_and_takes_no_buffer_room(lab, start):
    router = await start(await lab.scripted(), api_keys=KEYS, max_buffered_bytes=10_000)
    for path, lines, status in HEADS.values():
        reader, writer = await router.connect()
        writer.write(post(b" " * 9_999, lines, path)[:-1])
        assert (await read_message(reader)).status == status
        assert router.runtime.handler.budget.free == 10_000
    assert (await router.raw(post(lines=KEY))).status == 200


async def test_a_refused_body_is_skipped_and_the_connection_serves_the_next_request(lab):
    router = await lab.router(server := await lab.scripted(), api_keys=KEYS)
    reader, writer = await router.connect()
    offer = b"connection: upgrade\r\nupgrade: h2c\r\n"
    writer.write(post(post(lines=KEY) * 5000) + post(lines=KEY + offer) + post(lines=offer))
    assert [(await read_message(reader)).status for _ in range(3)] == [401, 200, 401]
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "rest",
    [
        b"content-length: 9\r\nexpect: 100-continue\r\n\r\n",
        b"content-length: 99999999999\r\n\r\n",
        b"transfer-encoding: chunked\r\n\r\nnot a chunk",
        b"content-length: 9\r\n\r\nstall",
    ],
)
async def test_a_refused_body_that_may_never_end_gets_one_answer_and_a_close(lab, rest):
    router = await lab.router(await lab.scripted(), api_keys=KEYS, client_timeout=0.1)
    reader, writer = await router.connect()
    writer.write(b"POST /v1/completions HTTP/1.1\r\n" + rest)
    assert (await read_message(reader)).status == 401
    assert await asyncio.wait_for(reader.read(), 10) == b""


async def test_a_body_of_tiny_values_is_refused_and_a_million_token_ids_pass(lab, start):
    router = await start(await lab.scripted())
    for field, value in ((b"prompt", b'"a",'), (b"unknown", b"[],")):
        answer = await router.raw(post(b'{"%b":[%b0]}' % (field, value * 300_000)))
        assert (answer.status, answer.json["error"]["code"]) == (413, "too_many_values")
    assert (await router.post(PROMPT | {"prompt": [1234] * (1 << 20)})).status == 200
    await router.settled()


async def test_the_access_log_resumes_after_a_failed_write(lab, tmp_path, monkeypatch):
    path, room, write = tmp_path / "access.log", [10], os.write
    file = lab.stack.enter_context(path.open("ab"))

    def write_to_a_small_disk(descriptor, data):
        if descriptor != file.fileno():
            return write(descriptor, data)
        if not room[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        room[0] -= (written := write(descriptor, data[: room[0]]))
        return written

    monkeypatch.setattr(os, "write", write_to_a_small_disk)
    router = await lab.router(await lab.scripted(), access_log=file.fileno())
    for _ in range(2):
        await router.post()
    await until(lambda: router.runtime.telemetry.outputs["access_log"].dropped == 2)
    room[0] = 1 << 20
    await router.post(headers={"x-request-id": "after"})
    await until(lambda: path.read_bytes().count(b"\n") == 2)
    stump, whole = path.read_bytes().splitlines()
    assert len(stump) == 10 and "after" in json.loads(whole).values()
    assert await router.metric(DROPPED, output="access_log") == 2


def test_every_line_is_either_written_or_counted(monkeypatch):
    monkeypatch.setattr(logs, "MAX_WAITING", 5)
    reading, writing = os.pipe()
    lines = LineFile(writing, "log")
    for _ in range(100):
        lines.write_line(b"x" * 100_000)
    assert lines.dropped > 80
    with open(reading, "rb") as pipe:
        assert all(len(pipe.readline()) == 100_001 for _ in range(100 - lines.dropped))
        lines.close()
        os.close(writing)
        assert pipe.read() == b""


@pytest.mark.parametrize("workers", [1, 2])
def test_routing_goes_on_while_nobody_reads_the_output(workers, tmp_path):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with pytest.raises(BlockingIOError):
        for _ in range(1 << 20):
            os.write(writing, b"x" * 4096)
    os.set_blocking(writing, True)
    port, admin = processes.free_port(), processes.free_port()
    short_queue = "from warmroute.observe import logs; logs.MAX_WAITING = 1"
    command = [processes.WARMROUTE[0], "-c", f"{short_queue}; import warmroute.cli as c; c.main()"]
    command += ["serve", f"--port={port}", f"--metrics-port={admin}", f"--workers={workers}"]
    command += [f"--endpoints=127.0.0.1:{processes.free_port()}", "--access-log=-"]
    process = subprocess.Popen(command, stdout=writing, stderr=writing, start_new_session=True)
    with open(reading), open(writing, "w"), (tmp_path / "unused").open("w+") as no_log:
        router = processes.Program(process, no_log)
        try:
            router.wait_for(f"http://127.0.0.1:{admin}/healthz")
            for _ in range(8):
                with pytest.raises(HTTPError, match="503"):
                    processes.fetch(f"http://127.0.0.1:{port}/v1/completions", PROMPT, timeout=10)
            page = processes.fetch(f"http://127.0.0.1:{admin}/metrics", timeout=10)
        finally:
            router.kill()
    assert processes.metric(page, DROPPED, output="access_log") >= 4
    assert processes.metric(page, DROPPED, output="log") >= 1
