import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from warmroute.app import fronts
from warmroute.cli import common
from warmroute.cli.common import PORT, Failed, switch
from warmroute.cli.options import routing, serving
from warmroute.front.keep_alive import LONGEST_SILENCE_SECONDS
from warmroute.net import tls

_ENGINE_IS_RECOGNISED = "the engine is recognised from its metrics"
_HAS_NO_EFFECT = {
    "relay-interval": "Envoy relays the tokens, not the picker",
    "ha-enable-leader-election": "all replicas are active; give them --store",
    "metrics-endpoint-auth": "close /metrics with --metrics-token-file",
    "enable-grpc-stream-metrics": "no metric is optional",
    "enable-pprof": "there is no profiler",
    "enable-cert-reload": "a certificate is always reloaded",
    "health-checking": "health is always served on both gRPC ports",
    "emit-endpoint-scores": "scores are not sent to the gateway",
    "allow-experimental-plugins": "they are always allowed",
    "grpc-max-send-msg-size": "bodies are sent in small pieces",
    "refresh-prometheus-metrics-interval": "metrics are current when they are read",
    **dict.fromkeys(("zap-encoder", "zap-time-encoding", "zap-devel"), "there is one log format"),
    **dict.fromkeys(("v", "zap-log-level", "zap-stacktrace-level"), "there is one log level"),
    **{
        f"model-server-metrics-{name}": "set it on a metrics-data-source in the config"
        for name in ("path", "port", "scheme", "https-insecure-skip-verify")
    },
    **{
        f"{name}-metric": _ENGINE_IS_RECOGNISED
        for name in (
            "total-queued-requests",
            "total-running-requests",
            "kv-cache-usage-percentage",
            "lora-info",
            "cache-info",
        )
    },
}


class _GoCommand(common.ListCommand):
    """Older charts write -pool-name, as Go allows."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        doubled = [re.sub(r"^-(?=[a-z][a-z-]+(=|$)|v=)", "--", arg) for arg in args]
        return super().parse_args(ctx, doubled)


@click.command(cls=_GoCommand)
@routing.options
@click.option("--grpc-port", type=PORT, default=9002, help="Port for Envoy.")
@click.option("--grpc-health-port", type=PORT, default=9003, help="Port for gRPC health, no TLS.")
@switch("--secure-serving", "Serve TLS; --secure-serving=false does not.", default=True)
@click.option(
    "--cert-path",
    type=click.Path(path_type=Path),
    help="A folder with tls.crt and tls.key. Without it, the certificate is self-signed.",
)
@click.option(
    "--tls-min-version",
    type=click.Choice(list(tls.VERSIONS)),
    help="The oldest TLS that a gateway may use. By default 1.2.",
)
@click.option(
    "--tls-cipher-suites",
    multiple=True,
    metavar="NAME...",
    help="The TLS 1.2 cipher suites that a gateway may use, by their IANA names.",
)
@click.option(
    "--metrics-cert-dir",
    type=click.Path(path_type=Path),
    help="Serve the metrics port by TLS, with tls.crt and tls.key from this folder.",
)
@click.option(
    "--metrics-client-ca-file",
    type=serving.FILE,
    help="Clients of the metrics port need a certificate that one of these has signed.",
)
@switch("--tracing", "Read the OTEL_* variables; --tracing=false does not.", default=True)
@switch("--disable-endpoint-subset-filter", "Ignore the gateway's subset hints.")
@click.option(
    "--grpc-max-recv-msg-size",
    type=common.Size(),
    default="4Mi",
    help="Largest gRPC message to accept.",
)
@serving.options
@common.ignored_options(_HAS_NO_EFFECT)
def command(**given: Any) -> None:
    """Pick endpoints for Envoy, by the Gateway API Inference Extension's protocol."""
    for module in ("hpack", "grpc_health", "envoy"):
        common.require(module, "envoy")
    from warmroute.extproc.server import Options

    given["tls_rules"] = _tls_rules(given)
    if given["metrics_client_ca_file"] and not given["metrics_cert_dir"]:
        raise Failed("--metrics-client-ca-file needs --metrics-cert-dir")
    options = Options(**{field.name: given.pop(field.name) for field in fields(Options)})
    if options.cert_path and not options.secure_serving:
        common.show_warnings(["--cert-path has no effect with --secure-serving=false"])
    if any(
        re.search(r"^[^\[]*[A-Za-z]", e.address)
        for e in serving.endpoints("--endpoints", given["endpoints"])
    ):
        common.show_warnings(["Envoy takes only IP addresses as destinations; see --endpoints-dns"])
    if given["max_pause"] > LONGEST_SILENCE_SECONDS:
        most = f"{LONGEST_SILENCE_SECONDS:g}s"
        common.show_warnings(
            [f"--max-pause is cut to {most}: Envoy lets no keep-alive through a pause"]
        )
    ports = {"--grpc-port": options.grpc_port, "--grpc-health-port": options.grpc_health_port}
    # Envoy sends the request, so only Envoy can send it again, and a sidecar runs any other legs.
    routing.run(
        lambda runtime: [fronts.ext_proc(runtime, options)],
        ports,
        retries=0,
        connector="sidecar",
        **given,
    )


def _tls_rules(given: dict[str, Any]) -> tls.Rules:
    """Takes their flags out of `given`."""
    version = given.pop("tls_min_version")
    suites = [name for each in given.pop("tls_cipher_suites") for name in each.split(",") if name]
    if (version or suites) and not given["secure_serving"]:
        common.show_warnings(["the --tls flags have no effect with --secure-serving=false"])
    older = [name for name in suites if name not in tls.TLS13_SUITES]
    if suites != older or (suites and version == "VersionTLS13"):
        common.show_warnings(["--tls-cipher-suites has no effect on TLS 1.3"])
    try:
        ciphers = [tls.cipher_named(name) for name in older]
    except ValueError as error:
        raise Failed(f"--tls-cipher-suites: {error}") from None
    return tls.Rules(tls.VERSIONS[version or "VersionTLS12"], ciphers)
