"""The requests of one turn of the event loop go through each stage together."""

import asyncio

from tests.harness import until
from warmroute.front.intake import Intake
from warmroute.net.turn import Turn

REQUEST = b'POST /v1/completions HTTP/1.1\r\ncontent-length: 15\r\n\r\n{"prompt":"Hi"}'


async def test_work_runs_stage_by_stage_and_what_it_adds_to_an_earlier_stage_is_not_lost():
    turn, done = Turn(), []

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
    turn, done = Turn(), []
    turn.reading.add(lambda: 1 / 0, lambda: done.append("gave up"))
    turn.reading.add(lambda: done.append("read"))
    await until(lambda: len(done) == 2)
    assert done == ["read", "gave up"] and "ZeroDivisionError" in caplog.text


async def test_a_client_that_leaves_between_two_stages_leaves_nothing_behind(lab, monkeypatch):
    server = await lab.scripted()
    router, read = await lab.router(server), Intake.read
    budget = router.runtime.intake.budget
    free, left = budget.free, []

    def read_and_leave(*arguments):
        (client,) = router.proxy.connections
        router.runtime.pools.outbox.turn.admitting.add(
            lambda: left.append(client.exchange.cancel())
        )
        return read(*arguments)

    monkeypatch.setattr(Intake, "read", read_and_leave)
    _, writer = await asyncio.open_connection("127.0.0.1", router.port)
    writer.write(REQUEST)
    await until(lambda: left)
    assert budget.free == free and not router.runtime.journal.open
    assert not any(each.in_flight for each in router.runtime.fleet.endpoints.values())
    writer.close()
