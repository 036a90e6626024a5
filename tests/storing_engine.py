"""An engine that stores responses and videos, as the engines' sources do.

vLLM, SGLang and TensorRT-LLM take a response's id from `request_id`, and keep the model's name as
it was sent. SGLang refuses an id that does not begin with "resp_", and picks a video's id itself.
"""

import json
from uuid import uuid4

from tests.harness import reply

RESPONSES, VIDEOS = "/v1/responses", "/v1/videos"
JSON = b"content-type: application/json\r\n"
EVENTS = b"content-type: text/event-stream\r\n"


async def storing(lab, how_many=1, model="m"):
    return [await _storing(lab, model) for _ in range(how_many)]


async def _storing(lab, model):
    def keep(path, made):
        server.pages[path] = reply(body=json.dumps(made).encode(), lines=JSON)
        return server.pages[path]

    def respond(ask):
        previous = ask.get("previous_response_id")
        if previous and not previous.startswith("resp_"):
            return reply(400)
        if previous and f"{RESPONSES}/{previous}" not in server.pages:
            return reply(404)
        name = ask.get("request_id") or f"resp_{uuid4().hex}"
        made = {"id": name, "model": ask["model"], "output": [{"id": "msg_1", "text": "Hello"}]}
        if ask.get("background"):
            made |= {"status": "queued", "output": [], "usage": None}
        event = json.dumps({"type": "response.completed", "response": made}).encode()
        events = reply(body=b"event: response.completed\ndata: %b\n\n" % event, lines=EVENTS)
        if ask.get("store", True):
            keep(f"{RESPONSES}/{name}", made)
            server.pages[f"{RESPONSES}/{name}?stream=true"] = events
        return events if ask.get("stream") else reply(body=json.dumps(made).encode(), lines=JSON)

    def film(ask):
        name = str(uuid4())
        server.pages[f"{VIDEOS}/{name}/content"] = reply(body=b'{"id":"%b"}' % name.encode())
        return keep(f"{VIDEOS}/{name}", {"id": name, "model": ask["model"], "status": "queued"})

    async def script(request, reader, writer):
        method, path, _ = request.start.split()
        if method == "DELETE":
            answer = server.pages.pop(path, reply(404))
        elif path == "/v1/load_lora_adapter":
            listed.append({"id": request.json["lora_name"], "parent": model})
            keep("/v1/models", {"data": listed})
            answer = reply()
        elif path.endswith("/cancel"):
            answer = server.pages.get(path.removesuffix("/cancel"), reply(404))
        else:
            answer = {RESPONSES: respond, VIDEOS: film}.get(path, lambda _: reply())(request.json)
        if server.replies_to_lose:
            server.replies_to_lose.pop()
            writer.transport.abort()
        else:
            writer.write(answer)

    server = await lab.scripted(script)
    # While it is not empty, the work starts and the connection breaks. Servers may share one list.
    server.replies_to_lose = []
    listed = [{"id": model, "owned_by": "vllm"}]
    keep("/v1/models", {"data": listed})
    return server


def lookups(servers):
    checks = (check for server in servers for check in server.checks)
    return [check for check in checks if RESPONSES in check.start or VIDEOS in check.start]
