"""Where real tokens come from: an engine's routes, or a tokenizer in this process."""

import asyncio
import json
import struct
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from warmroute.backends.tokenizer import load as load_tokenizer
from warmroute.net.client import FetchError, Origin, fetch
from warmroute.wire.apis import CHAT, COMPLETIONS, Api
from warmroute.wire.token_cache import Fields

# Prompts of any other API can only be tokenised by an engine's render route for it.
PLAIN_APIS = (COMPLETIONS, CHAT)
# vLLM answers 403 unless it has --enable-scale-out.
_NO_ROUTE = (403, 404, 405, 501)


class BadPrompt(Exception):
    """This prompt cannot be tokenised, though the next may be."""


class SourceDown(Exception):
    pass


class NoRoute(Exception):
    """The source cannot tokenise this API's prompts, though it may another's."""


class EngineSource:
    """Asks the render route, which sees a request as generation does, or else /tokenize."""

    def __init__(self, origin: Origin, timeout: float) -> None:
        self.origin = origin
        self._timeout = timeout
        self._renders = True

    async def tokens(self, api: Api, fields: Fields, lines: bytes) -> bytes:
        is_plain = api in PLAIN_APIS
        if self._renders or not is_plain:
            path = api.path.encode() + b"/render"
            status, answer = await self._post(path, fields | {api.max_tokens_field: 1}, lines)
        if not is_plain and status in _NO_ROUTE:
            raise NoRoute(f"{api.path}/render answered {status}; vLLM needs --enable-scale-out")
        if is_plain and (not self._renders or status in _NO_ROUTE):
            status, answer = await self._post(b"/tokenize", fields, lines)
            self._renders = self._renders and status != 200
        if status in (400, 401, 413, 422):
            raise BadPrompt(f"the engine answered {status}")
        if status != 200:
            raise SourceDown(f"answered {status}")
        return await asyncio.to_thread(_read_tokens, answer)

    async def _post(self, path: bytes, fields: Fields, lines: bytes) -> tuple[int, bytes]:
        lines += b"content-type: application/json\r\n"
        try:
            return await fetch(self.origin, path, lines, self._timeout, msgspec.json.encode(fields))
        except FetchError as error:
            raise SourceDown(str(error)) from None


def _read_tokens(answer: bytes) -> bytes:
    try:
        found = msgspec.json.decode(answer)
        found = found[0] if isinstance(found, list) else found
        if tokens := found.get("token_ids") or found.get("tokens"):
            return _packed(tokens)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, struct.error):
        pass
    raise SourceDown("gave an answer without tokens")


def _packed(tokens: list[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)


class LocalSource:
    """A Hugging Face tokenizer and chat template, loaded on first use and run in a thread."""

    def __init__(self, path: Path) -> None:
        self._file = path / "tokenizer.json" if path.is_dir() else path

    async def tokens(self, api: Api, fields: Fields, lines: bytes) -> bytes:
        if api not in PLAIN_APIS:
            raise NoRoute("only an engine can turn them into a chat")
        return await asyncio.to_thread(self._encode, fields)

    def _encode(self, fields: Fields) -> bytes:
        tokenizer, is_chat = self._tokenizer, "messages" in fields
        if is_chat and ("chat_template" in fields or fields.get("continue_final_message")):
            raise BadPrompt("only an engine can apply chat_template or continue_final_message")
        try:
            text = self._render(fields) if is_chat else fields["prompt"]
            special = fields.get("add_special_tokens", not is_chat)
            return _packed(tokenizer.encode(text, add_special_tokens=special).ids)
        except Exception as error:  # Its text may quote the prompt.
            raise BadPrompt(f"the template or tokenizer raised {type(error).__name__}") from None

    def _render(self, fields: Fields) -> str:
        template, special_tokens = self._template
        messages = [m | {"content": _joined(m.get("content"))} for m in fields["messages"]]
        given = {"add_generation_prompt": True} | fields | fields.get("chat_template_kwargs", {})
        return str(template.render(special_tokens | given | {"messages": messages}))

    @cached_property
    def _tokenizer(self) -> Any:
        try:
            return load_tokenizer(self._file)
        except ValueError as error:
            raise SourceDown(f"could not be loaded: {error}") from None

    @cached_property
    def _template(self) -> tuple[Any, dict[str, str]]:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        config = json.loads(self._file.with_name("tokenizer_config.json").read_text("utf-8"))
        apart = self._file.with_name("chat_template.jinja")
        source = apart.read_text("utf-8") if apart.exists() else config["chat_template"]
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda v, **more: json.dumps(
            v, **{"ensure_ascii": False} | more
        )
        environment.globals["raise_exception"] = _raise
        named = {key: value for key, value in config.items() if key.endswith("_token")}
        special = {k: v["content"] if isinstance(v, dict) else v for k, v in named.items()}
        return environment.from_string(source), special


def _joined(content: object) -> object:
    """As vLLM hands text parts to a template that expects one string."""
    return (
        "\n".join(part["text"] for part in content) if isinstance(content, list) else content or ""
    )


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
