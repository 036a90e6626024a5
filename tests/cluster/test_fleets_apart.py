"""Which routers hear each other. tests/real runs two fleets on one real Valkey."""

import asyncio

from tests.harness import until
from warmroute.cli.options.routing import channel_of
from warmroute.config.pool import Pool, Selection


def test_routers_of_different_pods_have_different_channels():
    pools = [
        None,
        Pool("a", "pool"),
        Pool("b", "pool"),
        Pool("a", selection=Selection("app=x", (8000,))),
        Pool("a", selection=Selection("app=y", (8000,))),
        Pool("b", selection=Selection("app=x", (8000,))),
    ]
    assert len(set(map(channel_of, pools))) == len(pools)


async def test_each_database_has_its_own_channel(lab):
    subscribed = []

    async def store(reader, writer):
        """Enough of the protocol to be subscribed to: every command gets OK."""
        while line := await reader.readline():
            words = []
            for _ in range(int(line[1:])):
                await reader.readline()
                words.append((await reader.readline()).strip())
            if words[0] == b"SUBSCRIBE":
                subscribed.append(words[1])
            writer.write(b"+OK\r\n")
        writer.close()

    server = await asyncio.start_server(store, "127.0.0.1", 0)
    lab.stack.callback(server.close)
    url = f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    for database in ("/0?", "/1?", "?db=2&"):
        await lab.router(store=f"{url}{database}protocol=2", store_keys=("none",))
    await until(lambda: len(subscribed) >= 3)
    assert set(subscribed) == {b"warmroute", b"warmroute@1", b"warmroute@2"}
