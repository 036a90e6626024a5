"""The requests of one turn of the event loop go through each stage together."""

import asyncio

import pytest

from tests.harness import hang, until
from warmroute.front.handler import RequestHandler
from warmroute.net.loop_batch import LoopBatch, Stage

REQUEST = b'POST /v1/completions HTTP/1.1\r\ncontent-length: 15\r\n\r\n{"prompt":"Hi"}'


async def test_work_runs_stage_by_stage_and_what_it_adds_to_an_earlier_stage_is_not_lost():
    turn, done = LoopBatch(), []

    def read(name):
        done.append(f"read {name}")
        turn.placing.add(lambda: place(name))

    def place(name):
        done.append(f"place {name}")
        turn.accounting.add(lambda: done.append(f"count {name}"))

    turn.reading.add(lambda: read("a"))
    turn.reading.add(lambda: read("b"))
    await until(lambda: len(done) == 6)
    assert done == ["read a", "read b", "place a", "place b", "count a", "count b"]


async def test_an_error_in_one_request_s_stage_ends_that_request_alone(caplog):
    turn, done = LoopBatch(), []
    turn.reading.add(lambda: 1 / 0, lambda: done.append("gave up"))
    turn.reading.add(lambda: done.append("read"))
    await until(lambda: len(done) == 2)
    assert done == ["read", "gave up"] and "ZeroDivisionError" in caplog.text


async def test_a_client_that_leaves_between_two_stages_leaves_nothing_behind(lab, monkeypatch):
    server = await lab.scripted()
    router, read = await lab.router(server), RequestHandler.handle
    budget = router.runtime.handler.budget
    free, left, turn = budget.free, [], router.runtime.connections.outbox.turn

    def read_and_leave(*arguments):
        (client,) = router.proxy.connections
        turn.placing.add(lambda: left.append(client.exchange.cancel()))
        return read(*arguments)

    monkeypatch.setattr(RequestHandler, "handle", read_and_leave)
    _, writer = await asyncio.open_connection("127.0.0.1", router.port)
    writer.write(REQUEST)
    await until(lambda: left and not turn.is_due)  # It is accounted for one turn later.
    assert budget.free == free and not router.runtime.request_log.open
    assert not any(each.in_flight for each in router.runtime.fleet.endpoints.values())
    writer.close()


@pytest.mark.parametrize("stage", ["reading", "placing", "finishing"])
async def test_draining_does_not_cut_a_request_that_is_between_stages(lab, monkeypatch, stage):
    router = await lab.router(await lab.scripted())
    waiting, add = getattr(router.runtime.connections.outbox.turn, stage), Stage.add

    def add_and_drain(self, *work):
        add(self, *work)
        if self is waiting:
            for connection in list(router.proxy.connections):
                connection.close_if_idle()

    monkeypatch.setattr(Stage, "add", add_and_drain)
    assert (await router.raw(REQUEST)).status == 200


@pytest.mark.parametrize("front", ["router", "picker"])
async def test_a_request_that_is_open_at_exit_is_in_the_access_log(lab, tmp_path, front):
    with (tmp_path / "log").open("w") as log:
        router = await getattr(lab, front)(await lab.scripted(hang), access_log=log.fileno())
        asked = asyncio.create_task(router.post())
        await until(lambda: any(router.in_flight))
        await router.proxy.stop()
        router.runtime.stop()
    assert len((tmp_path / "log").read_text().splitlines()) == 1
    asked.cancel()
