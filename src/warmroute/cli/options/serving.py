"""What `serve`, `epp` and `sidecar` share: their common options."""

import os
import ssl
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from warmroute.cli import common
from warmroute.cli.common import PORT, Failed, Seconds, Size
from warmroute.config.document import read_text
from warmroute.config.endpoints import from_urls
from warmroute.config.settings import Settings
from warmroute.core import Endpoint
from warmroute.net.tls import renewing

KEY_VARIABLE, TOKEN_VARIABLE = "WARMROUTE_BACKEND_KEY", "WARMROUTE_DEBUG_TOKEN"
FILE = click.Path(path_type=Path, exists=True, dir_okay=False)


def setting(flag: str, kind: Any, meaning: str, **more: Any) -> Callable[[Any], Any]:
    """An option whose default is that of the `Settings` field of the same name."""
    default = getattr(Settings, flag.removeprefix("--").replace("-", "_"))
    if isinstance(kind, Seconds) and default is not None:
        default = f"{default:g}s"
    elif isinstance(kind, Size):
        default = f"{default >> 20}Mi" if default >> 20 else f"{default >> 10}Ki"
    return click.option(flag, type=kind, default=default, help=meaning, **more)


options = common.together(
    setting(
        "--host",
        str,
        "Address for clients; * is every IPv4 and IPv6 address.",
        envvar="WARMROUTE_HOST",
        show_envvar=True,
    ),
    setting(
        "--metrics-host",
        str,
        "Address for metrics, probes and debug views.",
        envvar="WARMROUTE_METRICS_HOST",
        show_envvar=True,
    ),
    click.option(
        "--backend-key-file",
        type=FILE,
        help=f"Holds the key for reading servers' models and metrics. Or set {KEY_VARIABLE}.",
    ),
    click.option(
        "--debug-token-file",
        type=FILE,
        help=f"Holds the token for debug views and the dashboard. Or set {TOKEN_VARIABLE}.",
    ),
    setting("--backend-ca-file", FILE, "Certificates to trust for HTTPS servers."),
    setting("--health-interval", Seconds(), "Time between health checks of a server."),
    setting(
        "--health-timeout", Seconds(), "Time allowed for a health check or a reading of metrics."
    ),
    setting("--connect-timeout", Seconds(), "Time allowed for connecting to a server."),
    setting(
        "--drain-delay",
        Seconds(allow_zero=True),
        "After SIGTERM, keep accepting requests for this long.",
    ),
    setting(
        "--drain-timeout",
        Seconds(allow_zero=True),
        "After the drain delay, give open requests this long to finish. Unless it is set, it"
        " follows --response-timeout.",
    ),
    setting("--max-body-bytes", Size(), "Largest request body."),
    setting(
        "--max-buffered-bytes",
        Size(),
        "Largest total size of the request bodies that await a reply.",
    ),
    setting("--max-json-depth", click.IntRange(1, 256), "Deepest nesting in a body."),
    setting(
        "--max-json-values",
        click.IntRange(1),
        "Most values in a body. A string, list or object counts as 8.",
    ),
    common.config_limit_option,
)
proxy_options = common.together(
    setting(
        "--bootstrap-port",
        PORT,
        "The prefill servers' bootstrap port, for mooncake, and for SGLang servers that name none.",
    ),
    setting("--retries", click.IntRange(0, 100), "Other servers to try before a reply has begun."),
    setting("--response-timeout", Seconds(), "Longest silence from a server."),
    setting("--client-timeout", Seconds(), "Longest stall of a client, sending or reading."),
    setting("--max-header-bytes", Size(), "Largest size of a request's first line and headers."),
)


def settings(
    backend_key_file: Path | None, debug_token_file: Path | None, **given: Any
) -> Settings:
    key, token = secret(backend_key_file, KEY_VARIABLE), secret(debug_token_file, TOKEN_VARIABLE)
    given |= {name: "" for name in ("host", "metrics_host") if given.get(name) == "*"}
    if "response_timeout" in given and _is_default("drain_timeout"):
        given["drain_timeout"] = given["response_timeout"]
    return Settings(backend_key=key, debug_token=token, **given)


def _is_default(parameter: str) -> bool:
    return click.get_current_context().get_parameter_source(parameter) is ParameterSource.DEFAULT


def secret(file: Path | None, variable: str) -> str:
    if len(found := secrets(file, variable)) > 1:
        raise Failed(f"{file or variable}: the key must be one line of ASCII text")
    return "".join(found)


def secrets(file: Path | None, variable: str) -> list[str]:
    """One on each line of the file, or else of the environment variable."""
    text = read_text(file) if file else os.environ.get(variable, "")
    found = list(filter(None, map(str.strip, text.splitlines())))
    if not all(key.isascii() and key.isprintable() for key in found) or (file and not found):
        raise Failed(f"{file or variable}: the key must be one line of ASCII text")
    return found


def tls(folder: Path | None) -> ssl.SSLContext | None:
    try:
        return renewing(folder, ["http/1.1"]) if folder else None
    except ValueError as error:
        raise Failed(str(error)) from None


def endpoints(flag: str, urls: Iterable[str]) -> list[Endpoint]:
    try:
        return from_urls(url for given in urls for url in given.split(",") if url.strip())
    except ValueError as error:
        raise Failed(f"{flag}: {error}") from None
