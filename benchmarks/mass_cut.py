"""What the router spends when a server dies under many streams, and all are continued at once.

Usage: python -m benchmarks.mass_cut [long|images]

The router runs alone in this process, and its servers and clients in another. A stall is the most
CPU time that the process used between two turns of its event loop, so other load does not count.
"""

import asyncio
import json
import logging
import multiprocessing
import resource
import sys
from contextlib import AsyncExitStack
from multiprocessing.connection import Connection
from time import process_time
from types import SimpleNamespace

import uvloop

from tests.harness import STREAM_HEAD, Lab, chunk, post, reply, until

# Streams, the tokens that each has had when it is cut, and the bytes of the image in its prompt.
CASES = {"long": (100, 12_000, 0), "images": (8, 100, 30_000_000)}
ROUTE = b"/v1/chat/completions"
HEAD = {"id": f"chatcmpl-{'0' * 32}", "object": "chat.completion.chunk", "created": 1 << 30}
WORD = " word"


def event(text, finish_reason=None):
    choice = {"index": 0, "delta": {"content": text}, "logprobs": None, "token_ids": None}
    choice["finish_reason"] = finish_reason
    return b"data: %b\n\n" % json.dumps(HEAD | {"model": "base", "choices": [choice]}).encode()


def chat(image_bytes):
    image = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{'A' * image_bytes}"},
    }
    content = [{"type": "text", "text": "Go on."}, *([image] if image_bytes else [])]
    return {"model": "base", "stream": True, "messages": [{"role": "user", "content": content}]}


async def two_servers(stack, tokens):
    """The first writes so many tokens of each answer, and no more. The second writes the rest."""

    async def dying(request, reader, writer):
        request.body = b""
        writer.write(STREAM_HEAD)
        for _ in range(tokens // 100):
            writer.write(chunk(event(WORD) * 100))
            await writer.drain()
        await reader.read()

    async def sound(request, reader, writer):
        body, request.body = request.body, b""
        if "/tokenize" in request.start:
            ids = [1] * (1 + body.count(WORD.encode()))
            writer.write(reply(200, json.dumps({"tokens": ids, "max_model_len": 1 << 20}).encode()))
        elif b"min_tokens" in body:
            writer.write(reply(400))
        else:
            writer.write(STREAM_HEAD + chunk(event("!", "stop") + b"data: [DONE]\n\n") + chunk(b""))

    servers = [await Lab(stack).scripted(script) for script in (dying, sound)]
    for server in servers:
        server.pages["/metrics"] = reply(200, b"vllm:num_requests_running 0\n")
    return servers


async def open_stream(stack, port, request):
    """Returns at its first event. The task reads the rest, and says whether it ended well."""

    async def ends_well():
        tail = b""
        while not tail.endswith(b"\r\n0\r\n\r\n") and (data := await reader.read(1 << 20)):
            tail = (tail + data)[-100:]
        return b"[DONE]" in tail

    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    stack.callback(writer.close)
    writer.write(request)
    await reader.readuntil(b"data:")
    return asyncio.create_task(ends_well())


async def play_outside(pipe: Connection, streams, tokens, image_bytes):
    async with AsyncExitStack() as stack:
        servers = await two_servers(stack, tokens)
        pipe.send([server.url for server in servers])
        port, request = await asyncio.to_thread(pipe.recv), post(chat(image_bytes), path=ROUTE)
        endings = [await open_stream(stack, port, request) for _ in range(streams)]
        await asyncio.to_thread(pipe.recv)
        servers[0].stop()
        pipe.send(sum(await asyncio.gather(*endings)))


def outside(*args):
    uvloop.run(play_outside(*args))


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


async def measure(pipe: Connection, streams, tokens):
    async with AsyncExitStack() as stack, asyncio.timeout(300):
        servers = [SimpleNamespace(url=url) for url in pipe.recv()]
        router = await Lab(stack).router(*servers, health_interval=1.0, health_timeout=60.0)
        dying, sound = router.endpoints
        await until(lambda: dying.metrics.engine and sound.metrics.engine)
        router.fleet.tick = lambda _: None  # Or the streams that wait to be cut would seem hung.
        router.fleet.drain(sound)
        pipe.send(router.port)
        await until(lambda: sum(leg.progress.events for leg in dying.legs) == streams * tokens, 300)
        router.fleet.drain(sound, False)
        before_mib, began, stall = peak_mib(), process_time(), 0.0
        pipe.send("die")
        while not pipe.poll():
            turn_began = process_time()
            await asyncio.sleep(0.001)
            stall = max(stall, process_time() - turn_began)
        spent = process_time() - began
        print(f"{pipe.recv()} of {streams} streams were continued, in {spent:.1f} s of CPU")
        print(f"longest stall: {stall * 1000:.0f} ms of CPU")
        print(f"peak memory: {before_mib:.0f} MiB before the cut, {peak_mib():.0f} MiB after")


def main():
    logging.disable(logging.WARNING)
    case = CASES[sys.argv[1] if len(sys.argv) > 1 else "long"]
    ours, theirs = multiprocessing.Pipe()
    others = multiprocessing.Process(target=outside, args=(theirs, *case), daemon=True)
    others.start()
    uvloop.run(measure(ours, *case[:2]))
    others.join()


if __name__ == "__main__":
    main()
