"""What `serve` and `epp` share: finding servers, the config, and running as workers or replicas."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from warmroute.app import lifecycle, process, supervisor
from warmroute.cli import common
from warmroute.cli.common import PORT, Failed, Positive, Seconds
from warmroute.cli.options import discovery, serving
from warmroute.cli.options.serving import FILE, setting
from warmroute.config import Config, key_edits, load_file, load_text, store_keys, tracing
from warmroute.config.document import read_text
from warmroute.config.loader import preset_text
from warmroute.config.pool import Pool
from warmroute.config.settings import Recording, Settings
from warmroute.observe.admin import server
from warmroute.observe.requests.recorder import new_recording
from warmroute.workload import traces

KEYS_VARIABLE, METRICS_TOKEN_VARIABLE = "WARMROUTE_API_KEYS", "WARMROUTE_METRICS_TOKEN"


def _not_too_often(_: click.Context, __: click.Parameter, seconds: float) -> float:
    """The timer behind it visits every connection, several times in each interval."""
    if 0 < seconds < 1:
        raise click.BadParameter("It must be at least 1s, or 0 for no keep-alives.")
    return seconds


record_option = click.option(
    "--record",
    type=click.Path(path_type=Path),
    help="Record the traffic for replay, without its text, to this file or a new one in this"
    " folder.",
)

options = common.together(
    click.option("--endpoints", multiple=True, metavar="URL...", help="The model servers."),
    setting(
        "--endpoints-file",
        FILE,
        "A file that lists model servers. Changes apply without a restart.",
    ),
    discovery.options,
    setting(
        "--objectives-file",
        FILE,
        "A file of priorities and model rewrites. Changes apply without a restart.",
    ),
    setting(
        "--adapters-dir",
        click.Path(path_type=Path, exists=True, file_okay=False),
        "Serve each LoRA adapter in this folder, which the servers see under the same path.",
    ),
    setting(
        "--adapters-file",
        FILE,
        "A file that lists LoRA adapters to serve. Changes apply without a restart.",
    ),
    click.option(
        "--config-file",
        type=click.Path(path_type=Path),
        help="The routing policy, as an EndpointPickerConfig. Changes apply without a restart.",
    ),
    click.option("--config-text", help="The text of a config file, in place of --config-file."),
    setting("--ttft-target-ms", Positive(), "Time to first token that requests should meet."),
    setting("--tpot-target-ms", Positive(), "Time per output token that requests should meet."),
    setting(
        "--max-pause",
        Seconds(allow_zero=True),
        "Longest that an agent's turn waits for room in the servers' caches. 0 never pauses.",
    ),
    click.option(
        "--inline-system-messages",
        is_flag=True,
        help="On /v1/messages, append each system message in mid-conversation to the message before"
        " it, so that vLLM cannot move it to the front and miss its cache. It changes the prompt.",
    ),
    setting(
        "--keep-alive-interval",
        Seconds(allow_zero=True),
        "Send a silent stream a keep-alive at least this often. 0 sends none.",
        callback=_not_too_often,
    ),
    setting(
        "--server-startup-time",
        Seconds(allow_zero=True),
        "How long a new model server takes to be ready. warmroute_desired_replicas looks this far"
        " ahead.",
    ),
    setting(
        "--target-utilization",
        common.Between(0.05, 1),
        "The share of its time that warmroute_desired_replicas lets a server work, where no"
        " latency target says.",
    ),
    click.option(
        "--workers",
        "count",
        type=click.IntRange(1, 64),
        default=1,
        help="Number of router processes.",
    ),
    click.option(
        "--store",
        default="",
        show_default=False,
        envvar="WARMROUTE_STORE",
        show_envvar=True,
        metavar="URL",
        help="A Valkey or Redis through which replicas share what they know.",
    ),
    click.option(
        "--store-channel",
        help="The store's channel, which no other fleet may use. By default warmroute, followed by"
        " the pool's name or selector if any.",
    ),
    click.option(
        "--store-key-file",
        type=FILE,
        help="Keys that encrypt what replicas share, one a line. The first encrypts, and any "
        f"decrypts. --store needs one, or the word none. Or set {store_keys.VARIABLE}.",
    ),
    click.option(
        "--api-key-file",
        type=FILE,
        help=f"Keys that clients must give, one a line. Changes apply without a restart. "
        f"Or set {KEYS_VARIABLE}.",
    ),
    setting(
        "--teams-file",
        FILE,
        "A file of teams, with their keys, models and limits. Changes apply without a restart.",
    ),
    click.option(
        "--metrics-token-file",
        type=FILE,
        help=f"Holds a token that /metrics then requires. Or set {METRICS_TOKEN_VARIABLE}.",
    ),
    setting(
        "--decisions",
        click.IntRange(0, 1_000_000),
        "Recent requests that `explain` can show. Failed and slow ones are kept besides.",
    ),
    click.option(
        "--access-log",
        metavar="FILE",
        help="Append one JSON line for each request to this file; - is stdout.",
    ),
    click.option(
        "--otlp-endpoint",
        default="",
        show_default=False,
        metavar="URL",
        help="Send OpenTelemetry spans to this collector, by OTLP over HTTP. "
        "Or set OTEL_EXPORTER_OTLP_ENDPOINT.",
    ),
    record_option,
    click.option(
        "--record-max-bytes",
        type=common.Size(),
        default=f"{traces.MAX_BYTES >> 20}Mi",
        help="Stop recording when the file reaches this size.",
    ),
    setting("--metrics-port", PORT, "Port for metrics, probes and debug views."),
    click.option(
        "--allow-route",
        multiple=True,
        metavar="PATH...",
        help="Also forward these exact paths to the servers.",
    ),
    click.option(
        "--name-endpoint",
        is_flag=True,
        help="Name the server in each reply's x-warmroute-endpoint header.",
    ),
    setting(
        "--refresh-metrics-interval",
        Seconds(),
        "Time between scrapes of a busy server.  [default: 50ms if a plugin needs it, else 1s]",
    ),
    setting("--metrics-staleness-threshold", Seconds(), "Older metrics count as unknown."),
)


def run(
    make_fronts: lifecycle.MakeFronts,
    ports: Mapping[str, int],
    *,
    endpoints: Sequence[str],
    config_file: Path | None,
    config_text: str | None,
    count: int,
    store_channel: str | None,
    store_key_file: Path | None,
    api_key_file: Path | None,
    metrics_token_file: Path | None,
    access_log: str | None,
    record: Path | None,
    record_max_bytes: int,
    **given: Any,
) -> None:
    """`ports` are the front end's, by flag."""
    config = _config(config_file, config_text, given["max_config_bytes"])
    pool = discovery.read_pool(given, has_file_discovery=config.discovery is not None)
    if store_channel and not given["store"]:
        common.show_warnings(["--store-channel has no effect without --store"])
    given["store_keys"] = _store_keys(store_key_file, has_store=bool(given["store"]))
    given["api_keys"] = frozenset(map(str.encode, serving.secrets(api_key_file, KEYS_VARIABLE)))
    # A pipe, as from `<(vault read ...)`, can be read only once, so it is not watched.
    given["api_key_file"] = api_key_file if api_key_file and api_key_file.is_file() else None
    given["metrics_token"] = serving.secret(metrics_token_file, METRICS_TOKEN_VARIABLE)
    if path := given["teams_file"]:  # Here, so that its problems are told once, not by each worker.
        key_edits.read_teams(read_text(path, given["max_config_bytes"]), str(path))
    given |= _tracing(given["otlp_endpoint"], given.pop("tracing", True))
    settings = serving.settings(pool=pool, store_channel=store_channel or channel_of(pool), **given)
    if server.metrics_lack_a_token(settings):
        common.show_warnings([server.METRICS_NEED_A_TOKEN])
    common.show_warnings(config.warnings)
    fixed = serving.endpoints("--endpoints", endpoints)
    if not (fixed or settings.endpoints_file or settings.endpoints_dns or pool or config.discovery):
        ways = "--endpoints, --endpoints-file, --endpoints-dns, --pool-name or --endpoint-selector"
        raise click.UsageError(f"Name the model servers with {ways}.")
    _check_flags(settings, config, count)
    settings = replace(settings, config_file=config_file, access_log=_open_log(access_log))

    process.prepare_to_serve()
    with recording(record, record_max_bytes) as begun:
        settings = replace(settings, recording=begun)
        work = partial(lifecycle.serve, config, fixed, settings, make_fronts)
        if count == 1:
            work()
        else:
            supervisor.supervise(count, work, settings.host, ports, bind="--port" in ports)


@contextmanager
def recording(path: Path | None, max_bytes: int) -> Iterator[Recording | None]:
    with ExitStack() as stack:
        try:
            begun = stack.enter_context(new_recording(path, max_bytes)) if path else None
        except OSError as error:
            raise Failed(f"cannot record to {path}: {error.strerror}") from None
        yield begun


def channel_of(pool: Pool | None) -> str:
    """The default channel in the store. Routers of different pods are different fleets."""
    if pool and pool.name:
        return f"warmroute:{pool.namespace}/{pool.name}"
    if pool and pool.selection:
        return f"warmroute:{pool.namespace}/{pool.selection.selector}"
    return "warmroute"


def _store_keys(file: Path | None, *, has_store: bool) -> tuple[str, ...]:
    try:
        keys = store_keys.from_lines(serving.secrets(file, store_keys.VARIABLE))
    except ValueError as error:
        raise Failed(f"{file or store_keys.VARIABLE}: {error}") from None
    if has_store and not keys:
        raise Failed(store_keys.KEY_NEEDED)
    common.show_warnings(store_keys.warnings(keys, has_store))
    return keys


def _tracing(flag_url: str, is_on: bool) -> dict[str, Any]:
    """Its fields of `Settings`."""
    url, found, warnings = tracing.read(flag_url, os.environ if is_on else {})
    common.show_warnings(warnings)
    source = "--otlp-endpoint" if flag_url else "OTEL_EXPORTER_OTLP_ENDPOINT"
    return {"otlp_endpoint": url and serving.endpoints(source, [url])[0].url, "tracing": found}


def _open_log(name: str | None) -> int | None:
    if name is None or name == "-":
        return None if name is None else sys.stdout.fileno()
    try:
        return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o640)
    except OSError as error:
        raise Failed(f"cannot write {name}: {error.strerror}") from None


def _check_flags(settings: Settings, config: Config, count: int) -> None:
    plugins = config.scheduler.plugins
    if settings.endpoints_file and config.discovery:
        common.show_warnings(["--endpoints-file replaces the config's file-discovery"])
    has_targets = settings.ttft_target_ms or settings.tpot_target_ms
    if has_targets and not any(plugin.reads_targets for plugin in plugins):
        common.show_warnings(["latency targets have no effect: no plugin here reads them"])
    if bad := [path for path in settings.allow_route if not path.startswith("/")]:
        raise Failed(f'--allow-route: "{bad[0]}" should be a path such as /v1/moderations')
    if settings.store:
        common.require("redis", "replicas")
    for module, extra in config.needs.extras.items():
        common.require(module, extra)
    if count > 1 and config.needs.listens_for_events:
        raise Failed("workers cannot share one zmqEndpoint; remove it, and each will dial")


def _config(file: Path | None, text: str | None, max_bytes: int) -> Config:
    if file and text is not None:
        raise click.UsageError("Give --config-file or --config-text, not both.")
    if file:
        return load_file(file, max_bytes)
    return load_text(preset_text("default")) if text is None else load_text(text, "--config-text")
