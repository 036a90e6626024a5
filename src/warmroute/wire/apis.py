"""The routes that clients may call: one record each, with all that the router knows about it.

Any other path is closed, because engines also have routes that load adapters or put them to sleep.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from warmroute.core.request import Prompt
from warmroute.wire import prompts
from warmroute.wire.prompts import Fields


@dataclass(frozen=True, slots=True)
class Api:
    path: str
    # Its entry in `Config.apis`.
    name: str
    # Finds the prompts in a body. None if the route runs no model, and so warms no cache.
    read_prompts: Callable[[Fields], list[Prompt]] | None
    # Whether it generates tokens. Only then is there a decode to split from the prefill.
    generates: bool = False
    # Its bodies are read if the config has this parser plugin, as it does by default.
    parser: str = "openai-parser"
    # If False, it is forwarded only when --allow-route names it.
    open_by_default: bool = True
    # Errors carry a top-level type, and in a stream an event name, as Anthropic's do.
    typed_errors: bool = False
    # The field that limits the answer's length, and the object that holds it, if not the body.
    max_tokens_field: str = "max_tokens"
    sampling_field: str = ""
    # The field from which the prompt's exact tokens can be found, if there is one.
    tokenized_field: str = ""
    # Whether the media in its messages can go to encode servers.
    splits_media: bool = False


COMPLETIONS = Api(
    "/v1/completions", "completions", prompts.completions, generates=True, tokenized_field="prompt"
)
CHAT = Api(
    "/v1/chat/completions",
    "chat",
    prompts.chat,
    generates=True,
    tokenized_field="messages",
    splits_media=True,
)
APIS = (
    COMPLETIONS,
    CHAT,
    Api(
        "/v1/responses",
        "responses",
        prompts.responses,
        generates=True,
        typed_errors=True,
        max_tokens_field="max_output_tokens",
    ),
    Api("/v1/embeddings", "embeddings", prompts.embeddings),
    Api(
        "/v1/messages",
        "messages",
        prompts.messages,
        generates=True,
        parser="anthropic-parser",
        typed_errors=True,
    ),
    Api(
        "/v1/messages/count_tokens", "messages", None, parser="anthropic-parser", typed_errors=True
    ),
    Api("/tokenize", "tokenize", None),
    Api("/detokenize", "tokenize", None),
    Api(
        "/inference/v1/generate",
        "generate",
        prompts.generate,
        generates=True,
        parser="vllmhttp-parser",
        open_by_default=False,
        sampling_field="sampling_params",
        tokenized_field="token_ids",
    ),
)

# A route that only --allow-route knows. It takes any method and any body, and is routed by its
# model if the body is JSON that names one.
UNKNOWN = Api("", "", None)


def table(allowed: Iterable[str]) -> dict[bytes, Api]:
    """Whole paths only: with prefixes, "/.." would lead to the closed routes."""
    found = dict.fromkeys((path.rstrip("/") for path in allowed), UNKNOWN)
    found |= {api.path: api for api in APIS if api.open_by_default or api.path in found}
    return {path.encode(): api for path, api in found.items()}


def read_by(parser: str) -> frozenset[str]:
    """The names of the APIs whose bodies a parser plugin of this type reads."""
    return frozenset(api.name for api in APIS if api.parser == parser)
