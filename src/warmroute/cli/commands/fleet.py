import re
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import click
import uvloop
import yaml

from warmroute.app import process
from warmroute.app.errors import cannot_listen
from warmroute.cli import common, output
from warmroute.cli.options import scenario, scenario_flags
from warmroute.mock.server import MockServer
from warmroute.sim.faults import InjectedFault
from warmroute.sim.network import Network, labels
from warmroute.sim.spec import EngineSpec


@click.command(cls=common.ListCommand)
@click.option(
    "--servers", type=click.IntRange(1, 1000), default=4, help="Number of simulated servers."
)
@scenario_flags.layout_options
@click.option(
    "--encode",
    type=click.IntRange(0),
    default=0,
    help="How many of the servers have the encode role.",
)
@click.option(
    "--endpoints-file",
    type=click.Path(path_type=Path),
    help="Write an endpoints file that lists the servers.",
)
@output.force_option
@click.option("--host", default="127.0.0.1", help="Address to listen on.")
@click.option(
    "--port", type=common.PORT, default=8000, help="The first server's port; 0 takes free ports."
)
@click.option("--model", default="base", help="Name of the base model.")
@click.option("--adapters", multiple=True, metavar="NAME...", help="LoRA adapters to serve.")
@click.option(
    "--kv-events",
    is_flag=False,
    flag_value="",
    metavar="[tcp://HOST:PORT]",
    help="Publish KV events: on free ports, or to a listener.",
)
@scenario_flags.engine_options
@click.option(
    "--speed",
    type=common.Positive(),
    default=1.0,
    help="The servers' speed, as a multiple of their engine's.",
)
@scenario_flags.fault_option("seconds since the servers started")
def command(
    servers: int,
    ranks: int,
    prefill: int,
    encode: int,
    racks: int,
    rack_gbps: float,
    cross_rack_gbps: float,
    endpoints_file: Path | None,
    force: bool,
    host: str,
    port: int,
    model: str,
    adapters: Sequence[str],
    speed: float,
    kv_events: str | None,
    fault_texts: Sequence[str],
    **engine: Any,
) -> None:
    """Run simulated vLLM servers, and print their URLs."""
    if port + servers > 65536:
        raise common.Failed(f"{servers} servers from --port {port} would pass port 65535")
    if prefill + encode >= servers:
        raise common.Failed(f"--prefill and --encode must leave some of the {servers} to decode")
    if endpoints_file:
        output.check_writable(endpoints_file, force)
    elif prefill or encode or racks > 1:
        raise common.Failed("roles and racks are labels, which need --endpoints-file to be seen")
    if kv_events is not None:
        common.require("zmq", "events")
        if not re.fullmatch(r"(tcp://[\w.-]+:\d{1,5})?", kv_events):
            raise common.Failed(f'--kv-events: "{kv_events}" should be like tcp://127.0.0.1:5557')
    specs = scenario.engine_specs(engine, EngineSpec(block_tokens=64, speed=speed), servers)
    names = [name for given in adapters for name in given.split(",") if name]
    faults = scenario.injected_faults(fault_texts, servers)
    process.prepare_to_serve()
    network = Network(rack_gbps, cross_rack_gbps, bytes_per_token=specs[0].kv_token_bytes)
    mocks = [
        MockServer(
            spec, model, names, n, labels(n, prefill, encode, racks), network, kv_events, ranks
        )
        for n, spec in enumerate(specs)
    ]
    for mock in mocks:
        mock.gives_cached_tokens = not engine["no_cached_tokens"]
    uvloop.run(_run(mocks, faults, host, port, endpoints_file))


async def _run(
    servers: Sequence[MockServer],
    faults: Sequence[InjectedFault],
    host: str,
    first_port: int,
    file: Path | None,
) -> None:
    signals = process.stop_signals()
    async with AsyncExitStack() as stack:
        for index, server in enumerate(servers):
            port = first_port and first_port + index
            try:
                await server.start(port, host)
            except OSError as error:
                raise cannot_listen(host, port, "--port", error) from None
            stack.push_async_callback(server.stop)
        for fault in faults:
            servers[fault.server].schedule(fault)
        if file:
            entries = [{"address": host, "port": s.port, "labels": s.labels} for s in servers]
            output.write(
                file, yaml.safe_dump({"version": 1, "endpoints": entries}, sort_keys=False)
            )
        shown = f"[{host}]" if ":" in host else host
        click.echo("\n".join(f"http://{shown}:{server.port}" for server in servers))
        await signals.get()
