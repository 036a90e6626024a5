import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from warmroute.app import fronts, lifecycle, process
from warmroute.cli import common
from warmroute.cli.common import Failed, switch
from warmroute.cli.options import discovery, serving
from warmroute.config.pool import Pool
from warmroute.proxy import sidecar
from warmroute.wire.connectors import CONNECTORS

PORT = click.IntRange(1, 65535)
_UNSUPPORTED = {
    r"--(kv-)?connector[= ]offloading\b": "the offloading connector",
    r"(^| )--moriio-": "the MoRI-IO connector (--moriio-*)",
}
_HAS_NO_EFFECT = {
    "enable-ssrf-protection": "the allow-list always applies",
    "ec-connector": "ec_transfer_params are passed on whenever an encoder returns them",
    "prefill-max-retries": "see --retries",
    "prefill-retry-backoff": "a retry goes to another server at once",
    "max-idle-conns-per-host": "idle connections are closed by their age",
    "p2p-connector-port": "only the offloading connector uses it",
    "mooncake-bootstrap-port": "see --bootstrap-port",
    "decode-chunk-size": "an answer is decoded in one request",
    "tls-insecure-skip-verify": "certificates are verified; see --backend-ca-file",
    "tracing": "the sidecar passes traceparent on, and sends no spans",
    "zap-log-level": "there is one log level",
    "zap-encoder": "there is one log format",
    "v": "there is one log level",
}


class _Command(common.ListCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Without its connector a split would fail or be redone, so these are not ignored."""
        line = " ".join(args)
        for pattern, name in _UNSUPPORTED.items():
            if re.search(pattern, line):
                raise Failed(f"{name} is not supported; keep llm-d's sidecar on these pods")
        return super().parse_args(ctx, args)


@click.command(cls=_Command)
@click.option("--port", type=PORT, default=8000, help="Port for the router.")
@click.option(
    "--model-server-port",
    "--vllm-port",
    type=PORT,
    default=8200,
    help="The port of the decode server beside this sidecar.",
)
@click.option(
    "--peers",
    multiple=True,
    metavar="HOST:PORT...",
    help="The prefill and encode servers that the sidecar may call.",
)
@click.option(
    "--peers-file",
    "endpoints_file",
    type=serving.FILE,
    help="An endpoints file of the servers that the sidecar may call.",
)
@click.option(
    "--inference-pool",
    default="",
    show_default=False,
    metavar="[NAMESPACE/]NAME",
    envvar="INFERENCE_POOL",
    show_envvar=True,
    help="An InferencePool whose pods the sidecar may call.",
)
@click.option("--inference-pool-name", default="", show_default=False, hidden=True)
@click.option("--inference-pool-namespace", default="", show_default=False, hidden=True)
@discovery.options
@click.option(
    "--kv-connector",
    "--connector",
    "connector",
    type=click.Choice([name for name in CONNECTORS if name != "sidecar"]),
    default="nixlv2",
    help="How a prefill server hands its KV cache to this decode server.",
)
@click.option(
    "--data-parallel-size",
    type=click.IntRange(1, 64),
    default=1,
    help="Number of data-parallel ranks. Each has its own port.",
)
@switch(
    "--enable-prefiller-sampling",
    "Of several prefill servers in the header, take one at random rather than the first.",
    envvar="ENABLE_PREFILLER_SAMPLING",
    show_envvar=True,
)
@switch("--secure-proxy", "Serve TLS, with tls.crt and tls.key from --cert-path.")
@click.option(
    "--cert-path", type=click.Path(path_type=Path), help="A folder with tls.crt and tls.key."
)
@switch("--prefiller-use-tls", "Use HTTPS for --peers that name no scheme.")
@switch("--decoder-use-tls", "Use HTTPS for the engine.")
@click.option("--enable-tls", multiple=True, hidden=True)
@click.option("--metrics-port", type=common.PORT, help="Port for the sidecar's own metrics.")
@serving.options
@serving.proxy_options
@common.ignored_options(_HAS_NO_EFFECT)
def command(
    model_server_port: int,
    peers: Sequence[str],
    data_parallel_size: int,
    secure_proxy: bool,
    cert_path: Path | None,
    prefiller_use_tls: bool,
    decoder_use_tls: bool,
    enable_tls: Sequence[str],
    enable_prefiller_sampling: bool,
    **given: Any,
) -> None:
    """Run encode and prefill legs beside a decode server, as the router's headers say."""
    pool = _pool(given)
    settings, ranks = serving.settings(pool=pool, **given), range(data_parallel_size)
    if abs(settings.port - model_server_port) < data_parallel_size:
        raise Failed("--port and --model-server-port must be at least --data-parallel-size apart")
    stages = {stage for each in enable_tls for stage in each.split(",")}
    if not stages <= {"prefiller", "decoder", "encoder"}:
        raise Failed("--enable-tls takes prefiller, decoder and encoder")
    peers_use_tls = prefiller_use_tls or bool(stages - {"decoder"})
    if peers_use_tls and not peers:
        common.show_warnings(["TLS to prefill and encode servers has no effect without --peers"])
    scheme = "https" if decoder_use_tls or "decoder" in stages else "http"
    local = [f"{scheme}://127.0.0.1:{model_server_port + rank}" for rank in ranks]
    decoders = serving.endpoints("--model-server-port", local)
    for decoder in decoders:
        decoder.namespace = "this host"  # So that no peer can take its name.
    named = [peer for each in peers for peer in each.split(",")]
    prefix = "https://" if peers_use_tls else ""
    allowed = serving.endpoints("--peers", [p if "://" in p else prefix + p for p in named if p])
    if not (allowed or settings.endpoints_file or settings.endpoints_dns or pool):
        ways = "--peers, --peers-file or --inference-pool"
        common.show_warnings([f"without {ways}, every split request gets 403"])
    if secure_proxy != bool(cert_path):
        raise Failed("--secure-proxy and --cert-path go together; no certificate is made up")
    tls = serving.tls(cert_path)
    picker = sidecar.AsTold(decoders, settings.port, enable_prefiller_sampling)
    ports = [settings.port + rank for rank in ranks]
    process.prepare_to_serve()
    lifecycle.serve(
        sidecar.config(picker),
        [*decoders, *allowed],
        settings,
        lambda runtime: fronts.sidecars(runtime, picker, ports, tls),
    )


def _pool(given: dict[str, Any]) -> Pool | None:
    """llm-d's sidecar has names of its own for the pool's flags."""
    namespace, _, name = given.pop("inference_pool").rpartition("/")
    for key, value in (("name", name), ("namespace", namespace)):
        older = given.pop(f"inference_pool_{key}")
        given[f"pool_{key}"] = given[f"pool_{key}"] or value or older
    pool = discovery.read_pool(given)
    return pool and pool._replace(with_objectives=False)
