"""What OpenTelemetry's standard variables say about the router's spans.

An operator often injects them into every pod, for other programs. So, as the specification asks,
a value that we cannot use is ignored with a warning, and never keeps the router from starting.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

TRACES_PATH = "/v1/traces"
_GRPC_PORT = 4317
_SAMPLERS = ("always_on", "always_off", "traceidratio")
_DEFAULT_SAMPLER = "parentbased_always_on"


@dataclass(frozen=True, kw_only=True)
class Tracing:
    # After the collector's base URL.
    path: str = TRACES_PATH
    resource: Mapping[str, str] = field(default_factory=lambda: {"service.name": "warmroute"})
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Of the traces for which no caller has decided, or of all if `follows_parent` is False.
    sampled_share: float = 1.0
    follows_parent: bool = True
    # PEM files. Without the first, the system's authorities are trusted.
    ca_file: str = ""
    client_cert_file: str = ""
    client_key_file: str = ""


def read(flag_url: str, variables: Mapping[str, str]) -> tuple[str, Tracing, list[str]]:
    """The collector's base URL, or "" for no spans; the rest; and warnings."""

    def exporter(name: str) -> str:
        stem = "OTEL_EXPORTER_OTLP"
        return variables.get(f"{stem}_TRACES_{name}") or variables.get(f"{stem}_{name}", "")

    url, path = flag_url or exporter("ENDPOINT"), TRACES_PATH
    kind = variables.get("OTEL_TRACES_EXPORTER", "").lower() or "otlp"
    is_off = variables.get("OTEL_SDK_DISABLED", "").lower() == "true" or kind == "none"
    if not flag_url and (is_off or not url):
        return "", Tracing(), []
    if not flag_url and "otlp" not in kind.split(","):
        return "", Tracing(), [f"no spans are sent: OTEL_TRACES_EXPORTER is {kind}, not otlp"]
    if not flag_url and not _is_http(url):
        return "", Tracing(), ["no spans are sent: OTEL_EXPORTER_OTLP_ENDPOINT is no HTTP URL"]
    if not flag_url and variables.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
        parts = urlsplit(url)  # This variable is the whole URL, and the other only its base.
        url, path = parts._replace(path="").geturl(), parts.path or "/"
    url, warnings = url.rstrip("/").removesuffix(TRACES_PATH), []
    if url.endswith(f":{_GRPC_PORT}") or exporter("PROTOCOL") == "grpc":
        warnings.append(
            "the collector seems to speak OTLP over gRPC, but spans are sent over HTTP; "
            "name its HTTP port, which is usually 4318"
        )
    named = {"service.name": name} if (name := variables.get("OTEL_SERVICE_NAME")) else {}
    resource = variables.get("OTEL_RESOURCE_ATTRIBUTES", "")
    attributes = _pairs("OTEL_RESOURCE_ATTRIBUTES", resource, warnings)
    sampler = _sampler(variables.get("OTEL_TRACES_SAMPLER", "").lower(), warnings)
    tracing = Tracing(
        path=path,
        resource={**Tracing().resource, **attributes, **named},
        headers=_pairs("OTEL_EXPORTER_OTLP_HEADERS", exporter("HEADERS"), warnings),
        sampled_share=_share(sampler, variables.get("OTEL_TRACES_SAMPLER_ARG") or "1", warnings),
        follows_parent=sampler.startswith("parentbased_"),
        ca_file=exporter("CERTIFICATE"),
        client_cert_file=exporter("CLIENT_CERTIFICATE"),
        client_key_file=exporter("CLIENT_KEY"),
    )
    return url, tracing, warnings


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _sampler(name: str, warnings: list[str]) -> str:
    if name.removeprefix("parentbased_") in _SAMPLERS:
        return name
    if name:
        choices = f"{', '.join(_SAMPLERS)}, or one after parentbased_"
        warnings.append(f"OTEL_TRACES_SAMPLER should be {choices}; using {_DEFAULT_SAMPLER}")
    return _DEFAULT_SAMPLER


def _share(sampler: str, argument: str, warnings: list[str]) -> float:
    kind = sampler.removeprefix("parentbased_")
    if kind != "traceidratio":
        return float(kind == "always_on")
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-\d+)?", argument) or float(argument) > 1:
        warnings.append("OTEL_TRACES_SAMPLER_ARG should be a number from 0 to 1; using 1")
        return 1.0
    return float(argument)


def _pairs(variable: str, text: str, warnings: list[str]) -> dict[str, str]:
    """The warning quotes nothing, since a header may hold a key."""
    entries = [entry.partition("=") for entry in text.split(",") if entry.strip()]
    if not all(key.strip() and mark for key, mark, _ in entries):
        warnings.append(f"{variable} should be like name=value,other=value; ignoring it")
        return {}
    return {key.strip(): unquote(value.strip()) for key, _, value in entries}
