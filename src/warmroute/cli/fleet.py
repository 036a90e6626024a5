import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack

import click
import uvloop

from warmroute.cli import common
from warmroute.mock.server import MockServer
from warmroute.sim.spec import EngineSpec

log = logging.getLogger(__name__)


@click.command(cls=common.ListCommand)
@click.option("--servers", type=click.IntRange(1, 1000), default=4, help="How many.")
@click.option("--host", default="127.0.0.1", help="Address to listen on.")
@click.option("--port", type=common.PORT, default=8000, help="The first; 0 takes any free ones.")
@click.option("--model", default="base", help="Name of the base model.")
@click.option("--adapters", multiple=True, metavar="NAME...", help="LoRA adapters to serve.")
@click.option("--adapter-slots", type=click.IntRange(1), default=4, help="Adapters in one batch.")
@click.option("--cache-tokens", type=click.IntRange(64), default=409_600, help="KV cache size.")
@click.option("--block-tokens", type=click.IntRange(1), default=64, help="KV block size.")
@click.option("--speed", type=common.Positive(), default=1.0, help="1 is an 8B model on an H100.")
def command(
    servers: int,
    host: str,
    port: int,
    model: str,
    adapters: Sequence[str],
    adapter_slots: int,
    cache_tokens: int,
    block_tokens: int,
    speed: float,
) -> None:
    """Run simulated vLLM servers, and print their URLs."""
    if port + servers > 65536:
        raise common.Failed(f"{servers} servers from --port {port} would pass port 65535")
    if block_tokens > cache_tokens:
        raise common.Failed("--block-tokens cannot exceed --cache-tokens")
    spec = EngineSpec(
        cache_tokens=cache_tokens,
        block_tokens=block_tokens,
        adapter_slots=adapter_slots,
        speed=speed,
    )
    names = [name for given in adapters for name in given.split(",") if name]
    common.prepare_to_serve()
    uvloop.run(_run([MockServer(spec, model, names, seed) for seed in range(servers)], host, port))


async def _run(servers: Sequence[MockServer], host: str, first_port: int) -> None:
    signals = common.stop_signals()
    async with AsyncExitStack() as stack:
        for index, server in enumerate(servers):
            port = first_port and first_port + index
            try:
                await server.start(port, host)
            except OSError as error:
                raise common.cannot_listen(host, port, "--port", error) from None
            stack.push_async_callback(server.stop)
        click.echo("\n".join(f"http://{host}:{server.port}" for server in servers))
        await signals.get()
