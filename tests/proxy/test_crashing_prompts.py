"""A prompt that kills its engine, in each way that an engine dies."""

import pytest

from tests.harness import PROMPT, STREAM_HEAD, chunk, ok, reply, until

ERROR = b'{"error":{"message":"EngineCore encountered an issue.","code":500}}'
# Whether the request is streamed, and the server's last words.
DEATHS = {
    "before a whole reply": (False, b""),
    "before a first token": (True, STREAM_HEAD),
    "after a 500": (False, reply(500, ERROR)),
    "after an error event": (True, STREAM_HEAD + chunk(b"data: %b\n\n" % ERROR) + chunk(b"")),
}


@pytest.mark.parametrize(("stream", "last_words"), DEATHS.values(), ids=DEATHS)
async def test_it_is_refused_after_two_crashes(lab, stream, last_words):
    servers, crashed = [await lab.scripted() for _ in range(4)], []

    def dies_of_poison(server):
        async def script(request, reader, writer):
            if request.json["prompt"] != "poison":
                await ok(request, reader, writer)
                return
            crashed.append(server)
            writer.write(last_words)
            if not last_words.endswith((ERROR, chunk(b""))):
                server.stop()

        return script

    for server in servers:
        server.script = dies_of_poison(server)
    router = await lab.router(*servers, config="round-robin")
    for _ in servers:  # So that the prompt goes out on connections that are reused.
        await router.post()
    poison = PROMPT | {"prompt": "poison", "stream": stream}
    await router.post(poison)
    for server in crashed:
        server.stop()
    await until(lambda: sum(endpoint.healthy for endpoint in router.endpoints) == 2)
    again = await router.post(poison)
    assert (again.status, again.json["error"]["code"]) == (422, "crashes_servers")
    assert len(crashed) == 2 and (await router.post()).status == 200
