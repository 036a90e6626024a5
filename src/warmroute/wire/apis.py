"""The routes that clients may call: one record each, with all that the router knows about it.

Any other path is closed, because engines also have routes that load adapters or put them to sleep.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from warmroute.core.api.request import Prompt
from warmroute.wire import prompts
from warmroute.wire.prompts import Fields

# An id that is safe in a path: it has no slash or escape, and cannot be a dot segment.
ID = rb"[\w-][\w.:-]{0,999}"
_WITH_ID = re.compile(rb"(/v1/[a-z]+/)(%b)(/[a-z_]+|)" % ID)
_GET, _POST_OR_PUT = (b"GET",), (b"POST", b"PUT")


@dataclass(frozen=True, slots=True)
class Api:
    # A segment "{id}" stands for the id of something that a server has stored.
    path: str
    # Its entry in `Config.apis`. Empty if it has no body to read.
    name: str
    # Finds the prompts in a body. None if the route runs no model, and so warms no cache.
    read_prompts: Callable[[Fields], list[Prompt]] | None
    # Whether it generates tokens. Only then is there a decode to split from the prefill.
    generates: bool = False
    # Its bodies are read if the config has this parser plugin, as it does by default.
    parser: str = "openai-parser"
    methods: tuple[bytes, ...] = (b"POST",)
    # Whether every engine has it. If not, a 404 is no fault of the server's.
    is_standard: bool = False
    # Whether its body may be a multipart form.
    takes_form: bool = False
    # Whether its reply may be other than JSON or text events. It is then relayed unjudged.
    raw_reply: bool = False
    # Whether the server keeps the reply, to be asked for at `path`/{id}.
    stores: bool = False
    # Errors carry a top-level type, and in a stream an event name, as Anthropic's do.
    typed_errors: bool = False
    # The field that limits the answer's length, and the object that holds it, if not the body.
    max_tokens_field: str = "max_tokens"
    sampling_field: str = ""
    # The object that holds the request's options, if the body itself does not.
    fields_in: str = ""
    # The field from which the prompt's exact tokens can be found, if there is one.
    tokenized_field: str = ""
    # The field that lists a conversation's turns, if agents use the route.
    turns_field: str = ""
    # Whether the media in its messages can go to encode servers.
    splits_media: bool = False
    # Whether its streams tell their token counts only if the request asks.
    usage_on_request: bool = False


COMPLETIONS = Api(
    "/v1/completions",
    "completions",
    prompts.completions,
    generates=True,
    is_standard=True,
    tokenized_field="prompt",
    usage_on_request=True,
)
CHAT = Api(
    "/v1/chat/completions",
    "chat",
    prompts.chat,
    generates=True,
    is_standard=True,
    tokenized_field="messages",
    turns_field="messages",
    splits_media=True,
    usage_on_request=True,
)
RESPONSES = Api(
    "/v1/responses",
    "responses",
    prompts.responses,
    generates=True,
    stores=True,
    typed_errors=True,
    max_tokens_field="max_output_tokens",
    tokenized_field="input",
    turns_field="input",
)
MESSAGES = Api(
    "/v1/messages",
    "messages",
    prompts.messages,
    generates=True,
    parser="anthropic-parser",
    typed_errors=True,
    tokenized_field="messages",
    turns_field="messages",
)
VLLM_GENERATE = Api(
    "/inference/v1/generate",
    "generate",
    prompts.generate,
    generates=True,
    parser="vllmhttp-parser",
    sampling_field="sampling_params",
    tokenized_field="token_ids",
    usage_on_request=True,
)
SGLANG_GENERATE = Api(
    "/generate",
    "sglang",
    prompts.sglang,
    generates=True,
    parser="sglanghttp-parser",
    methods=_POST_OR_PUT,
    max_tokens_field="max_new_tokens",
    sampling_field="sampling_params",
)
TRANSCRIPTIONS = Api(
    "/v1/audio/transcriptions",
    "audio",
    prompts.uncached,
    takes_form=True,
    raw_reply=True,
    usage_on_request=True,
)
INPUT_TOKENS = Api("/v1/responses/input_tokens", "responses", None, typed_errors=True)
INVOCATIONS = Api("/invocations", "invocations", prompts.invocations)
APIS = (
    # Text
    COMPLETIONS,
    CHAT,
    RESPONSES,
    MESSAGES,
    VLLM_GENERATE,
    SGLANG_GENERATE,
    Api("/v1/chat/completions/batch", "chat", prompts.chats, generates=True),
    Api("/cohere/v2/chat", "chat", prompts.chat, generates=True),
    Api("/api/chat", "chat", prompts.chat, generates=True, raw_reply=True),
    Api("/api/generate", "completions", prompts.completions, generates=True, raw_reply=True),
    INVOCATIONS,
    Api(
        "/vertex_generate",
        "sglang",
        prompts.vertex,
        generates=True,
        parser="sglanghttp-parser",
        fields_in="parameters",
    ),
    # Vectors, labels and scores
    Api("/v1/embeddings", "embeddings", prompts.embeddings),
    Api("/v2/embed", "embeddings", prompts.cohere_embed),
    Api("/pooling", "embeddings", prompts.embeddings),
    Api("/encode", "sglang", prompts.sglang, parser="sglanghttp-parser", methods=_POST_OR_PUT),
    Api("/classify", "classify", prompts.classify, methods=_POST_OR_PUT),
    Api("/v1/classify", "classify", prompts.classify),
    Api("/rerank", "score", prompts.pairs),
    Api("/v1/rerank", "score", prompts.pairs, methods=_POST_OR_PUT),
    Api("/v2/rerank", "score", prompts.pairs),
    Api("/score", "score", prompts.pairs),
    Api("/v1/score", "score", prompts.pairs),
    Api("/generative_scoring", "score", prompts.pairs),
    Api("/v1/systemone", "decisions", prompts.decisions),
    Api("/v1/decisions", "decisions", prompts.decisions),
    # Sound and pictures
    TRANSCRIPTIONS,
    replace(TRANSCRIPTIONS, path="/v1/audio/translations"),
    Api("/v1/audio/speech", "audio", prompts.uncached, raw_reply=True),
    Api("/v1/images/generations", "images", prompts.uncached, raw_reply=True),
    Api("/v1/images/edits", "images", prompts.uncached, takes_form=True, raw_reply=True),
    Api("/v1/videos", "videos", prompts.uncached, takes_form=True, raw_reply=True, stores=True),
    # What a server has stored
    Api("/v1/responses/{id}", "", None, methods=(b"GET", b"DELETE"), typed_errors=True),
    Api("/v1/responses/{id}/input_items", "", None, methods=_GET, typed_errors=True),
    Api("/v1/responses/{id}/cancel", "", None, typed_errors=True),
    Api("/v1/videos/{id}", "", None, methods=(b"GET", b"DELETE")),
    Api("/v1/videos/{id}/content", "", None, methods=_GET, raw_reply=True),
    # Text in and out, with no model run
    INPUT_TOKENS,
    Api("/v1/conversations", "conversations", None),
    Api(
        "/v1/messages/count_tokens", "messages", None, parser="anthropic-parser", typed_errors=True
    ),
    Api("/v1/messages/render", "messages", None, parser="anthropic-parser", typed_errors=True),
    Api("/tokenize", "tokenize", None),
    Api("/detokenize", "tokenize", None),
    Api("/v1/tokenize", "tokenize", None),
    Api("/v1/detokenize", "tokenize", None),
    Api("/v1/completions/render", "render", None),
    Api("/v1/completions/derender", "render", None),
    Api("/v1/chat/completions/render", "render", None),
    Api("/v1/chat/completions/derender", "render", None),
    Api("/v1/responses/render", "render", None),
    Api("/cohere/v2/chat/render", "render", None),
)

# A route that only --allow-route knows. It takes any method but HEAD and any body, and is routed
# by its model if the body is JSON or a form that names one.
UNKNOWN = Api("", "", None, is_standard=True, takes_form=True)
# A browser's question whether it may call a route. The engine's own CORS settings answer it.
PREFLIGHT = Api("", "", None, methods=(b"OPTIONS",), is_standard=True)

# It only looks like an id. No engine has the route, so it is closed.
_COMPACT = b"/v1/responses/compact"
# Apart from the table, so that no request's path can be a literal "{id}".
_BY_PATTERN = {api.path.encode(): api for api in APIS if "{id}" in api.path}


def table(allowed: Iterable[str]) -> dict[bytes, Api]:
    """Whole paths only: with prefixes, "/.." would lead to the closed routes."""
    found = dict.fromkeys((path.rstrip("/") for path in allowed), UNKNOWN)
    found |= {api.path: api for api in APIS if "{id}" not in api.path}
    return {path.encode(): api for path, api in found.items()}


def find(routes: Mapping[bytes, Api], path: bytes) -> Api | None:
    """The route at exactly this path. `routes` is a `table`."""
    if api := routes.get(path):
        return api
    found = _WITH_ID.fullmatch(path) if path != _COMPACT else None
    return _BY_PATTERN.get(b"%b{id}%b" % (found[1], found[3])) if found else None


def stored_at(api: Api, target: bytes) -> str:
    """For a route with an id: the path of what it is about. `target` may have a prefix."""
    before, _, after = api.path.partition("{id}")
    path = target.partition(b"?")[0].decode("latin-1").removesuffix(after)
    return before + path.rpartition("/")[2]


def read_by(parser: str) -> frozenset[str]:
    """The names of the APIs whose bodies a parser plugin of this type reads."""
    return frozenset(api.name for api in APIS if api.parser == parser and api.name)


def unguarded(allowed: Iterable[str]) -> frozenset[str]:
    """The open paths that vLLM's --api-key leaves to anyone."""
    guarded = ("/v1/", "/v2/", "/inference/", "/cohere/")
    paths = {api.path for api in APIS if not api.path.startswith(guarded)}
    return frozenset(paths.difference(path.rstrip("/") for path in allowed))
