"""Endpoint lists: URLs from flags, and llm-d's endpoints file."""

import re
from collections.abc import Iterable
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field

from warmroute.config.document import Document, Problem
from warmroute.config.validate import validate
from warmroute.core import Endpoint, Parameters

_HOST = re.compile(r"[A-Za-z0-9_.:%-]{1,253}")


class _Entry(Parameters):
    name: str = Field("", pattern=r"^[^\x00-\x1f\x7f]*$", max_length=253)
    namespace: str = Field("default", pattern=r"^[!-~]+$", max_length=253)
    address: str = Field(min_length=1)
    port: int = Field(ge=1, le=65535)
    scheme: Literal["http", "https"] = "http"
    labels: dict[str, Any] = Field(default_factory=dict)
    rank: int | None = Field(None, ge=0, le=9999)


class _File(Parameters):
    version: Literal[1] = 1
    endpoints: list[Any] = Field(default_factory=list)


def from_url(text: str) -> Endpoint:
    """Raises ValueError. A trailing /v1 is dropped: it is how OpenAI clients name a server."""
    text = text.strip()
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        port = url.port
    except ValueError as error:
        shown = text.rpartition("@")[2]
        raise ValueError(f'"{shown}" is not a URL such as http://host:8000') from error
    if url.username is not None:
        raise ValueError("an endpoint URL cannot hold credentials; use --backend-key-file")
    path = url.path.rstrip("/").removesuffix("/v1")
    well_formed = _HOST.fullmatch(url.hostname or "") and re.fullmatch(r"[!-~]*", path)
    if url.scheme not in ("http", "https") or not well_formed or url.query or port == 0:
        raise ValueError(f'"{text}" is not a URL such as http://host:8000')
    host = f"[{url.hostname}]" if ":" in (url.hostname or "") else url.hostname
    address = f"{host}:{port or (443 if url.scheme == 'https' else 80)}"
    return Endpoint(address + path, f"{url.scheme}://{address}{path}")


def at(host: str, port: int, scheme: str = "http") -> Endpoint:
    return from_url(f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}")


def from_urls(texts: Iterable[str]) -> list[Endpoint]:
    endpoints: dict[str, Endpoint] = {}
    for endpoint in map(from_url, texts):
        if endpoints.setdefault(endpoint.name, endpoint) is not endpoint:
            raise ValueError(f"{endpoint.url} is given twice")
    return list(endpoints.values())


def from_text(text: str, name: str) -> tuple[list[Endpoint], list[Problem]]:
    """The good entries and what is wrong with the others.

    Raises ConfigError if the file as a whole is unusable. That includes an empty one, which is
    what a reader sees while an editor is saving.
    """
    document = Document(text, name)
    keys = map(str.lower, document.data) if isinstance(document.data, dict) else ()
    if "endpoints" not in keys:
        hint = 'Write "endpoints:", then entries with "address" and "port"; [] for none.'
        document.error((), 'has no "endpoints" list', hint)
        document.raise_errors()
    listing = validate(_File, document.data, document, ())
    document.raise_errors()
    assert listing is not None
    endpoints: dict[str, Endpoint] = {}
    for index, raw in enumerate(listing.endpoints):
        place = ("endpoints", index)
        if not (entry := validate(_Entry, raw, document, place)):
            continue
        try:
            endpoint = _endpoint(entry)
        except ValueError as error:
            document.error(place, str(error))
            continue
        if endpoints.setdefault(endpoint.id, endpoint) is not endpoint:
            document.error(place, f'another endpoint is already named "{endpoint.name}"')
    if not endpoints:
        document.raise_errors()
    return list(endpoints.values()), document.errors


def _endpoint(entry: _Entry) -> Endpoint:
    host = entry.address.strip().strip("[]")
    if not _HOST.fullmatch(host) or host.count(":") == 1:
        raise ValueError("address must be a host name or IP address, without scheme or port")
    endpoint = at(host, entry.port, entry.scheme)
    endpoint.name, endpoint.namespace = entry.name or endpoint.name, entry.namespace
    endpoint.labels = {key: _label(key, value) for key, value in entry.labels.items()}
    endpoint.rank = entry.rank
    return endpoint


def _label(key: str, value: object) -> str:
    if isinstance(value, dict | list):
        raise ValueError(f'label "{key}" must be text')
    return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)
