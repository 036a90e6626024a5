"""A fleet that shrinks, down to no servers, and routers that stop."""

import asyncio
from time import monotonic

import click
import pytest

from tests.harness import STREAM_HEAD, TOKEN, chunk, config, until
from warmroute.cli.options import serving
from warmroute.config.endpoints import from_urls
from warmroute.observe.metrics.stop_cuts import NOTICE_SECONDS
from warmroute.observe.requests.recorder import new_recording


async def test_a_router_without_servers_is_ready_so_that_a_request_can_raise_the_demand(lab):
    router = await lab.router()
    assert (await router.get("/readyz", admin=True)).status == 200
    assert (await router.post()).status == 503
    await until(lambda: router.runtime.dispatcher.demand.desired())
    page = (await router.get("/metrics", admin=True)).body
    assert b'warmroute_desired_replicas{model_name="",role=""} 1' in page


@pytest.mark.parametrize(("leaves", "count"), [("before", 1), ("after", 1), ("much later", 0)])
async def test_a_server_that_cuts_a_stream_as_it_stops_is_reported(lab, caplog, leaves, count):
    stop = asyncio.Event()

    async def script(request, reader, writer):
        writer.write(STREAM_HEAD + chunk(TOKEN))
        await stop.wait()
        writer.close()

    router = await lab.router(await lab.scripted(script), continue_streams=False)
    cuts = router.runtime.telemetry.stop_cuts
    stream = asyncio.create_task(router.post())
    await until(lambda: any(leg.first_token_at for leg in router.endpoints[0].legs))
    if leaves == "before":
        router.runtime.set_endpoints([])
    stop.set()
    await stream
    if leaves == "much later":
        router.fleet.drain(router.endpoints[0])  # So that it cannot count as down meanwhile.
        cuts.tick(monotonic() + NOTICE_SECONDS)
    router.runtime.set_endpoints([])
    cuts.tick(monotonic())
    page = (await router.get("/metrics", admin=True)).body
    assert b"warmroute_stop_cuts_total %d.0" % count in page
    assert caplog.text.count("--shutdown-timeout") == count


async def test_a_request_that_is_queued_when_the_router_stops_is_still_served(lab):
    router = await lab.router(config=config("queue-scorer", featureGates=["flowControl"]))
    queued = asyncio.create_task(router.post())
    await until(lambda: router.runtime.dispatcher.admission.waiting)
    draining = asyncio.create_task(router.proxy.drain(delay=0))
    await until(lambda: not router.proxy._server.is_serving())
    router.runtime.set_endpoints(from_urls(server.url for server in await lab.vllm()))
    assert (await queued).status == 200
    await draining


def test_each_start_records_to_a_new_file_in_a_folder(tmp_path):
    with new_recording(tmp_path, 1000), new_recording(tmp_path, 1000):
        assert [each.suffix for each in tmp_path.iterdir()] == [".jsonl"] * 2


WAITS = {
    "": 600,
    "--response-timeout 1800s": 1800,
    "--response-timeout 1800s --drain-timeout 600s": 600,
    "--drain-timeout 0": 0,
}


@pytest.mark.parametrize(("flags", "seconds"), WAITS.items())
def test_a_stopping_router_waits_as_long_as_an_answer_may_take(flags, seconds):
    command = click.command()(serving.options(serving.proxy_options(serving.settings)))
    assert command.main(flags.split(), standalone_mode=False).drain_timeout == seconds
