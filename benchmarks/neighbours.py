"""A team that misbehaves, for `live_background`. It has a process of its own.

Through a pipe it tells the URLs of any servers that it adds, is told the router's addresses when it
is to begin, and at the end tells how many of the other team's requests it saw lost.
"""

import asyncio
import json
from contextlib import AsyncExitStack
from urllib.parse import quote

import uvloop

from benchmarks import mass_cut
from tests.harness import post, read_message, reply
from warmroute.cli import admin_client
from warmroute.config.settings import Settings

CARELESS, INTERACTIVE = (b"authorization: Bearer %b\r\n" % k for k in (b"careless", b"interactive"))
UPLOADS, NAMES, NAME_BYTES = 16, 60, 8_000_000
# The model of the server that dies, and how many streams the other team has there.
OTHER_MODEL, BYSTANDERS = "other", 4


async def stuck_uploads(stack, port, seconds):
    """They fill the whole buffer, and again at half time, in case the router has dropped some."""
    upload = post(bytes(Settings().max_body_bytes), CARELESS)[:-1]
    for _ in range(2):
        for _ in range(UPLOADS):
            _, writer = await asyncio.open_connection("127.0.0.1", port)
            stack.callback(writer.close)  # Which also keeps it open until then.
            writer.write(upload)
            await writer.drain()
        await asyncio.sleep(seconds / 2)


async def long_names(stack, port, seconds):
    name = "n" * NAME_BYTES
    for number in range(NAMES):
        named = {"lora_path": name} if number % 2 else {"model": f"base:{name}"}
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(post({"model": "base", "prompt": "Hi", "max_tokens": 1} | named, CARELESS))
        await read_message(reader)
        writer.close()
        await asyncio.sleep(seconds / NAMES / 2)


async def dying_server(stack, port, admin_url, servers, case):
    """Gives how many of the other team's streams on that server were lost."""
    streams, _, image_bytes = mass_cut.CASES[case]
    dying, sound = servers
    drain = f"/admin/drains/{quote(sound.url.removeprefix('http://'), safe='')}"

    def request(image_bytes, team):
        return post(mass_cut.chat(image_bytes) | {"model": OTHER_MODEL}, team, mass_cut.ROUTE)

    await asyncio.to_thread(admin_client.call, admin_url, drain, "drained", "PUT")
    requests = [request(image_bytes, CARELESS)] * streams + [request(0, INTERACTIVE)] * BYSTANDERS
    endings = [await mass_cut.open_stream(stack, port, each) for each in requests]
    await asyncio.to_thread(admin_client.call, admin_url, drain, "drained", "DELETE")
    await asyncio.sleep(3)  # For the router to relay the rest of what was written.
    dying.stop()
    return (await asyncio.gather(*endings))[streams:].count(False)


async def _play(pipe, kind, seconds):
    async with AsyncExitStack() as stack:
        servers, lost = [], 0
        if kind in mass_cut.CASES:
            servers = await mass_cut.two_servers(stack, mass_cut.CASES[kind][1])
        for server in servers:
            listing = {"data": [{"id": OTHER_MODEL, "owned_by": "vllm"}]}
            server.pages["/v1/models"] = reply(body=json.dumps(listing).encode())
        pipe.send([server.url for server in servers])
        port, admin_url = await asyncio.to_thread(pipe.recv)
        async with asyncio.timeout(300):
            if servers:
                lost = await dying_server(stack, port, admin_url, servers, kind)
            else:
                await {"uploads": stuck_uploads, "names": long_names}[kind](stack, port, seconds)
        pipe.send(lost)


def play(pipe, kind, seconds):
    uvloop.run(_play(pipe, kind, seconds))
