"""The server under test: how to reach it, what it serves, and what to send."""

import json
import ssl
from collections.abc import Iterable
from typing import Any

import uvloop

from warmroute.config.document import printable, suggest
from warmroute.config.endpoints import from_url
from warmroute.loadgen.data import Ask
from warmroute.loadgen.schema import BenchConfig
from warmroute.net.client import FetchError, Origin, fetch
from warmroute.net.outbox import Outbox
from warmroute.wire import headers, models

CONNECT_SECONDS = 10.0


class BenchError(Exception):
    """Why a run cannot start or go on, in words for the user."""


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

    def request(self, model: str, ask: Ask) -> tuple[bytes, bytes]:
        """Header lines and body."""
        fields = {"model": model, "max_tokens": ask.output_tokens, **self._fixed}
        if self._api.type == "chat":
            fields["messages"] = [{"role": r, "content": text} for r, text in ask.messages if text]
            if ask.verbatim:
                fields |= ask.verbatim
        else:
            fields["prompt"] = "".join([text for _, text in ask.messages])
        body = json.dumps(fields, separators=(",", ":")).encode()
        lines = b"%bcontent-length: %d\r\n" % (self._lines, len(body))
        if ask.session and self._api.session_id_header_key:
            lines += headers.lines({self._api.session_id_header_key: ask.session})
        return lines, body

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
