"""Mocks that choose weights as each engine's source does. A reply's `ran` says which they chose.

They are written without the router's dialects, so that the two check each other.
"""

import json

from tests.harness import reply

SAGEMAKER_HEADER = "x-amzn-sagemaker-adapter-identifier"


class Refused(Exception):
    """With the status and the engine's message."""


def checked(server, fields, headers):
    """vLLM's `_check_model` and `_maybe_get_adapters`. Triton's front end checks names too."""
    model = fields.get("model") or server.base
    if model != server.base and model not in server.loaded:
        raise Refused(404, f"The model `{model}` does not exist.")
    return model


def sagemaker(server, fields, headers):
    return checked(server, {"model": headers.get(SAGEMAKER_HEADER)}, headers)


def base(server, fields, headers):
    return server.base


def lora_path(server, fields, headers):
    names = fields.get("lora_path")
    names = names if isinstance(names, list) else [names]
    for name in filter(None, names):
        if name not in server.loaded:
            raise Refused(400, f"Got LoRA adapter that has never been loaded: {name}")
    return "+".join(dict.fromkeys(name or server.base for name in names))


def after_colon(server, fields):
    """SGLang's `_parse_model_parameter`."""
    return fields.get("model", "").removeprefix(server.base).partition(":")[2]


def colon(server, fields, headers):
    return lora_path(server, {"lora_path": after_colon(server, fields)}, headers)


def colon_or_lora_path(server, fields, headers):
    return (colon if after_colon(server, fields) else lora_path)(server, fields, headers)


def vertex(server, fields, headers):
    return lora_path(server, fields.get("parameters") or {}, headers)


def sglang_responses(server, fields, headers):
    if fields.get("model", server.base).partition(":")[0] not in (server.base, *server.loaded):
        raise Refused(404, "The model does not exist")
    return server.base


def lora_request(server, fields, headers):
    return fields.get("lora_request", {}).get("lora_name", server.base)


def each(choose, paths):
    return dict.fromkeys(paths.split(), choose)


TEXT = "/v1/completions /v1/chat/completions"
PICTURES = "/v1/images/generations /v1/images/edits /v1/videos"
# By dialect: the `owned_by` of its models, a line of its metrics, and its routes.
ENGINES = {
    "vllm": (
        "vllm",
        b"vllm:num_requests_running 0\n",
        each(
            checked,
            f"""{TEXT} /v1/chat/completions/batch /v1/responses /v1/messages /cohere/v2/chat
            /inference/v1/generate /v1/embeddings /v2/embed /pooling /classify /rerank /v1/rerank
            /v2/rerank /score /v1/score /generative_scoring /v1/systemone /v1/audio/transcriptions
            /v1/audio/translations /tokenize /detokenize /v1/messages/count_tokens
            /v1/messages/render /v1/completions/render /v1/completions/derender
            /v1/chat/completions/render /v1/chat/completions/derender /v1/responses/render
            /cohere/v2/chat/render""",
        )
        | {"/invocations": sagemaker},
    ),
    "sglang": (
        "sglang",
        b"sglang:num_running_reqs 0\n",
        each(colon_or_lora_path, f"{TEXT} /v1/embeddings /invocations")
        | each(colon, "/v1/messages /v1/score /v2/embed /v1/decisions /v1/systemone")
        | each(lora_path, "/generate /encode /classify")
        | {"/vertex_generate": vertex, "/v1/responses": sglang_responses}
        | each(
            base,
            f"""/api/chat /api/generate /v1/rerank /v1/classify /v1/audio/transcriptions {PICTURES}
            /tokenize /detokenize /v1/tokenize /v1/detokenize /v1/messages/count_tokens""",
        ),
    ),
    "trtllm-serve": (
        "tensorrt_llm",
        b"trtllm_num_requests_running 0\n",
        each(lora_request, TEXT) | each(base, f"/v1/responses {PICTURES}"),
    ),
    "triton-tensorrt-llm": (
        "Triton Inference Server",
        b'nv_trt_llm_request_metrics{request_type="waiting"} 0\n',
        each(checked, TEXT),
    ),
    "llama.cpp": (
        "llamacpp",
        b"llamacpp:requests_processing 0\n",
        each(base, f"{TEXT} /v1/responses /v1/messages /v1/embeddings /rerank /v1/rerank")
        | {"/v1/responses/input_tokens": base},
    ),
    # An engine that the router does not know, at its worst: it has routes that no other has, and
    # answers to any name.
    "": ("someone", b"", each(base, f"{TEXT} /v1/audio/speech /v1/conversations")),
}
LIST_ADAPTERS = ("vllm", "sglang")


def page(fields, status=200):
    return reply(status, json.dumps(fields).encode(), b"content-type: application/json\r\n")


async def start(lab, engine, base="base", adapters=(), metrics=True):
    owner, metrics_page, routes = ENGINES[engine]

    async def script(request, reader, writer):
        path, fields = request.start.split()[1], request.json
        try:
            if path.endswith("/load_lora_adapter"):
                server.loaded.add(fields["lora_name"])
                answer = {"success": True}
            elif path in routes:
                answer = {"ran": routes[path](server, fields, request.headers)}
                answer["model"] = fields.get("model")
            else:
                raise Refused(404, "Not Found")
            writer.write(page(answer))
        except Refused as refused:
            status, message = refused.args
            writer.write(page({"object": "error", "message": message}, status))

    server = await lab.scripted(script)
    server.base, server.loaded = base, set(adapters if engine in LIST_ADAPTERS else ())
    entries = [{"id": base}, *({"id": name, "parent": base} for name in sorted(server.loaded))]
    server.pages["/v1/models"] = page({"data": [each | {"owned_by": owner} for each in entries]})
    if metrics:
        server.pages["/metrics"] = server.pages["/prometheus/metrics"] = reply(body=metrics_page)
    return server
