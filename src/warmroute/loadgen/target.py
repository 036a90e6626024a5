"""The server under test: how to reach it, what it serves, and what to send."""

import json
import ssl
from collections.abc import Iterable, Mapping
from typing import Any

import uvloop

from warmroute.config.document import printable, suggest
from warmroute.config.endpoints import from_url
from warmroute.loadgen.request_spec import BenchError, RequestSpec
from warmroute.loadgen.schema import BenchConfig
from warmroute.net.client import FetchError, Origin, fetch
from warmroute.net.outbox import Outbox
from warmroute.wire import headers, models

CONNECT_SECONDS = 10.0


class Target:
    def __init__(self, config: BenchConfig) -> None:
        server, self._api = config.server, config.api
        self.url = from_url(server.base_url).url
        self.streaming, self.forces_length = self._api.streaming, server.ignore_eos
        self.path = b"/v1/chat/completions" if self._api.type == "chat" else b"/v1/completions"
        given = {name.lower(): value for name, value in self._api.headers.items()}
        key = {"authorization": f"Bearer {server.api_key}"} if server.api_key else {}
        self._lines = headers.lines({"content-type": "application/json"} | key | given)
        self._fixed: dict[str, Any] = {"stream": self.streaming}
        if self.streaming:
            self._fixed["stream_options"] = {"include_usage": True}
        if server.ignore_eos:
            self._fixed["ignore_eos"] = True
        if shape := self._api.response_format:
            self._fixed["response_format"] = {"type": shape.type}
            if shape.json_schema is not None:
                schema = {"name": shape.name, "schema": shape.json_schema}
                self._fixed["response_format"]["json_schema"] = schema
            # An answer ends with its JSON value, however long it was meant to be.
            self.forces_length = False
            if "ignore_eos" not in server.model_fields_set:
                del self._fixed["ignore_eos"]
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
        fields = {"model": model, "max_tokens": ask.output_tokens, **self._fixed}
        if self._api.type == "chat":
            fields["messages"] = [
                {"role": role, "content": said}
                for role, said in ask.messages
                # An empty answer stays, as chat templates insist that roles alternate.
                if said or role == "assistant"
            ]
            if ask.verbatim:
                fields |= ask.verbatim
        else:
            fields["prompt"] = "".join([str(text) for _, text in ask.messages])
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
