"""How commands call a running router's metrics port."""

import json
import os
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Any

import click

from warmroute.cli.common import Failed
from warmroute.config.document import printable
from warmroute.config.endpoints import from_url

url_option = click.option(
    "--url", default="http://127.0.0.1:9090", help="The URL of the router's metrics port."
)


class Unreachable(Failed):
    """No router answered, as opposed to one that refused."""


def call(url: str, path: str, expect: str, method: str = "GET") -> dict[str, Any]:
    """The JSON of the reply, which has the key `expect`. Raises Failed."""
    token = os.environ.get("WARMROUTE_DEBUG_TOKEN", "").strip()
    try:
        request = urllib.request.Request(from_url(url).url + path, method=method)
        if token:
            request.add_unredirected_header("authorization", f"Bearer {token}")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            reply = opener.open(request, timeout=10)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            if reply.headers.get_content_type() != "application/json":
                raise ValueError(f"it answered {reply.status}; is it an older release?")
            found: dict[str, Any] = json.load(reply)
        if expect in found:
            return found
        if found["error"].get("code"):
            raise ValueError("that is the serving port")
        hint = " This command reads it from WARMROUTE_DEBUG_TOKEN." * (reply.status == 401)
        raise Failed(printable(found["error"]["message"]) + hint)
    except (OSError, HTTPException, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = printable(str(getattr(error, "reason", error)))
        raise Unreachable(f"no router's metrics port at --url {url}: {cause}") from None
