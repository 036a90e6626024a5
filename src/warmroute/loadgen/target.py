"""The server under test: how to reach it, what it serves, and what to send."""

import json
import ssl
from collections.abc import Iterable, Mapping
from typing import Any

import uvloop

from warmroute.config.document import printable, suggest
from warmroute.config.endpoints import from_url
from warmroute.loadgen import translation
from warmroute.loadgen.call import Call
from warmroute.loadgen.request_spec import BenchError, RequestSpec
from warmroute.loadgen.schema import BenchConfig, ResponseFormat
from warmroute.loadgen.typed_call import TypedCall
from warmroute.net.client import FetchError, Origin, fetch
from warmroute.net.outbox import Outbox
from warmroute.wire import headers, models

CONNECT_SECONDS = 10.0

_PATHS = {
    "completion": b"/v1/completions",
    "chat": b"/v1/chat/completions",
    "messages": b"/v1/messages",
    "responses": b"/v1/responses",
}


class Target:
    def __init__(self, config: BenchConfig) -> None:
        server, self._api = config.server, config.api
        self.url = from_url(server.base_url).url
        kind, shape = self._api.type, self._api.response_format
        self.streaming, self.path = self._api.streaming, _PATHS[kind]
        self.call_type = TypedCall if kind in ("messages", "responses") else Call
        lines = {"content-type": "application/json"}
        if server.api_key:
            lines["authorization"] = f"Bearer {server.api_key}"
        if kind == "messages":
            lines["anthropic-version"] = "2023-06-01"
        lines |= {name.lower(): value for name, value in self._api.headers.items()}
        self._lines = headers.lines(lines)
        self._fixed: dict[str, Any] = {"stream": self.streaming}
        if self.streaming and kind in ("completion", "chat"):
            self._fixed["stream_options"] = {"include_usage": True}
        if kind == "responses":
            self._fixed["store"] = False  # Or vLLM's store would keep each one for ever.
        if shape:
            self._fixed |= _format_fields(kind, shape)
        # Messages has no such field.
        ignores_eos = server.ignore_eos and kind != "messages"
        # An answer ends with its JSON value, however long it was meant to be.
        self.forces_length = ignores_eos and not shape
        if self.forces_length or (ignores_eos and "ignore_eos" in server.model_fields_set):
            self._fixed["ignore_eos"] = True
        self._tls = None
        if self.url.startswith("https:"):
            try:
                self._tls = ssl.create_default_context(cafile=server.ca_path or None)
                if server.cert_path:
                    self._tls.load_cert_chain(server.cert_path, server.key_path or None)
            except OSError as error:
                raise BenchError(f"cannot load a certificate file: {error}") from None
        elif server.ca_path or server.cert_path:
            raise BenchError(f"certificates are given, but {self.url} is not an https URL")

    def connect(self) -> Origin:
        """Inside the event loop that is to use it."""
        return Origin(self.url, self._tls, CONNECT_SECONDS, Outbox())

    def request(self, model: str, ask: RequestSpec, token: str = "") -> tuple[bytes, bytes]:
        """Header lines and body."""
        limit = "max_output_tokens" if self._api.type == "responses" else "max_tokens"
        fields = {"model": model, limit: ask.output_tokens, **self._fixed}
        fields |= _prompt_fields(self._api.type, ask)
        body = json.dumps(fields, separators=(",", ":")).encode()
        lines = b"%bcontent-length: %d\r\n" % (self._lines, len(body))
        if ask.session and self._api.session_id_header_key:
            lines += headers.lines({self._api.session_id_header_key: ask.session})
        if token:
            lines += headers.lines({self._api.session_token_header_key: token})
        return lines, body

    def session_token(self, reply_headers: Mapping[bytes, bytes]) -> str:
        name = self._api.session_token_header_key.lower().encode()
        token = reply_headers.get(name, b"").decode("latin-1") if name else ""
        return token if token.isascii() and token.isprintable() else ""

    def get(self, path: str) -> tuple[int, bytes]:
        async def once() -> tuple[int, bytes]:
            origin = self.connect()
            try:
                return await fetch(origin, path.encode(), self._lines, CONNECT_SECONDS)
            finally:
                origin.close()

        try:
            return uvloop.run(once())
        except FetchError as error:
            raise BenchError(f"{self.url} {error}") from None

    def models(self) -> dict[str, dict[str, Any]] | None:
        """None if the server has no such list."""
        status, body = self.get("/v1/models")
        if status in (401, 403):
            hint = "Set OPENAI_API_KEY, --api-key-file or server.api_key."
            raise BenchError(f"{self.url}/v1/models gave {status}. {hint}")
        return (models.read(body) if status == 200 else None) or None


def _prompt_fields(api: str, ask: RequestSpec) -> dict[str, Any]:
    if ask.original and ask.original.api == api and ask.original.prompt_fields:
        return ask.original.prompt_fields
    if api == "completion":
        return {"prompt": "".join([str(text) for _, text in ask.messages])}
    messages = [
        {"role": role, "content": said}
        for role, said in ask.messages
        # An empty answer stays, as chat templates insist that roles alternate.
        if said or role == "assistant"
    ]
    chat = {"messages": messages, **(ask.verbatim or {})}
    if api == "messages":
        return translation.to_messages(chat)
    return translation.to_responses(chat) if api == "responses" else chat


def _format_fields(api: str, shape: ResponseFormat) -> dict[str, Any]:
    schema = {} if shape.json_schema is None else {"name": shape.name, "schema": shape.json_schema}
    if api == "messages":
        wanted = {"type": "json_schema", "schema": shape.json_schema or translation.ANY_OBJECT}
        return {"output_config": {"format": wanted}}
    if api == "responses":
        return {"text": {"format": {"type": shape.type} | schema}}
    return {"response_format": {"type": shape.type} | ({"json_schema": schema} if schema else {})}


def context_tokens(name: str, listed: Mapping[str, Mapping[str, Any]]) -> int:
    """0 if the server lists none. vLLM gives an adapter's only under its base model."""
    entry = listed.get(name, {})
    limit = entry.get("max_model_len") or listed.get(str(entry.get("parent")), {}).get(
        "max_model_len"
    )
    return limit if type(limit) is int and limit > 0 else 0


def check_names(wanted: Iterable[str], listed: Iterable[str]) -> None:
    names = list(listed)
    listing = "It lists" if len(names) <= 20 else ""
    problems = [
        printable(f'the server has no model "{name}". {suggest(name, names, listing)}')
        for name in wanted
        if name not in names
    ]
    if problems:
        raise BenchError("\n".join(problems[:10]))
