import asyncio
import json
import logging
import statistics
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from random import Random
from time import monotonic

import aiohttp
import click
import uvloop
from rich.console import Console
from rich.table import Table

from warmroute.app import fronts, lifecycle, process
from warmroute.app.runtime import Runtime
from warmroute.cli import common
from warmroute.cli.options import routing
from warmroute.config import load_text
from warmroute.config.endpoints import from_urls
from warmroute.config.loader import preset_text
from warmroute.config.settings import Settings
from warmroute.mock import replies
from warmroute.mock.server import MockServer
from warmroute.sim.spec import EngineSpec
from warmroute.wire.replies import StreamWatcher
from warmroute.workload import traces

SERVERS = 4
ADAPTERS = ("legal", "medical", "support", "sql", "french", "poetry")
SPEC = EngineSpec(block_tokens=64, adapter_slots=2)
SETTINGS = Settings(port=0, metrics_port=0, ttft_target_ms=1000, tpot_target_ms=50)
STAY_MINUTES = 30
CHATS, TURNS, ANSWER_TOKENS = 18, 5, 16

# Agents in miniature, so that seconds show what takes real ones a quarter of an hour.
AGENT_SERVERS, AGENTS_THAT_FIT, AGENT_SECONDS = 2, 8, 5
AGENT_SPEC = EngineSpec(
    block_tokens=64, cache_tokens=32_000, batch_tokens=1024, cache_answers=True, speed=2
)
# A session starts with a task, and each later turn adds a tool's result.
AGENT_TURNS, TASK_TOKENS, RESULT_TOKENS = 12, 6000, 100
TOOL_SECONDS = (0.03, 0.1)

Messages = list[dict[str, str]]


@click.command()
@click.option("--port", type=common.PORT, default=0, help="The router's port; 0 takes a free one.")
@click.option(
    "--stay/--no-stay",
    default=None,
    help="Keep running afterwards, to be tried.  [default: only at a terminal]",
)
@click.option(
    "--metrics-port", type=common.PORT, default=0, help="The dashboard's port; 0 takes a free one."
)
@routing.record_option
def command(port: int, stay: bool | None, metrics_port: int, record: Path | None) -> None:
    """Run a simulated fleet, the router, agents and chats. It needs no GPU and no download."""
    process.prepare_to_serve(logging.ERROR)
    with routing.recording(record, traces.MAX_BYTES) as recording:
        ours = replace(SETTINGS, port=port, metrics_port=metrics_port, recording=recording)
        uvloop.run(_demo(ours, sys.stdout.isatty() if stay is None else stay))


async def _demo(settings: Settings, stay: bool) -> None:
    await _compare_agents()
    click.echo(
        f"{CHATS} chats of {TURNS} turns with {len(ADAPTERS)} LoRA adapters, on {SERVERS} simulated"
        f" vLLM servers that fit {SPEC.adapter_slots} adapters each..."
    )
    table = Table("policy", "cache hit rate", "median TTFT", "P90 TTFT", "adapter loads")
    table.caption = "simulated servers, real router"
    async with _stack("round-robin", SETTINGS) as (url, _, servers):
        table.add_row("round-robin", *await _measure(url, servers))
    async with _stack("default", settings) as (url, dashboard, servers):
        table.add_row("warmroute", *await _measure(url, servers))
        Console().print(table)
        if stay:
            await _stay(url, dashboard)
        else:
            click.echo("The demo has ended. With --stay, its router and dashboard keep running.")


async def _compare_agents() -> None:
    click.echo(
        f"Coding agents on {AGENT_SERVERS} simulated vLLM servers, whose caches fit about"
        f" {AGENTS_THAT_FIT} of them..."
    )
    table = Table("policy", "agents", "turns a second", "cache hit rate")
    table.caption = "simulated servers, real router"
    too_many = 2 * AGENTS_THAT_FIT
    runs = [("cache-aware", AGENTS_THAT_FIT), ("cache-aware", too_many), ("default", too_many)]
    rows = await asyncio.gather(*(_measure_agents(*run) for run in runs))
    for (preset, agents), row in zip(runs, rows, strict=True):
        table.add_row("warmroute" if preset == "default" else preset, str(agents), *row)
    Console().print(table)


async def _stay(url: str, dashboard: str) -> None:
    chat = {"model": "sql", "stream": True, "messages": [{"role": "user", "content": "Hi"}]}
    stops = process.stop_signals()
    click.echo(f"The router and the chats keep running until Ctrl-C or for {STAY_MINUTES} minutes.")
    click.echo(f"\n  Dashboard: {dashboard}\n  curl -N {url} -d '{json.dumps(chat)}'\n")
    chatting = asyncio.create_task(_keep_chatting(url))
    with suppress(TimeoutError):
        await asyncio.wait_for(stops.get(), STAY_MINUTES * 60)
    chatting.cancel()
    await asyncio.wait([chatting])
    click.echo("The demo has ended.")


@asynccontextmanager
async def _stack(
    preset: str, settings: Settings, spec: EngineSpec = SPEC, size: int = SERVERS
) -> AsyncIterator[tuple[str, str, list[MockServer]]]:
    """Cold servers behind a new router. Gives its chat URL, its dashboard's, and the servers."""
    servers = [MockServer(spec, adapters=ADAPTERS) for _ in range(size)]
    async with AsyncExitStack() as stack:
        for server in servers:
            await server.start()
            stack.push_async_callback(server.stop)
        endpoints = from_urls(server.url for server in servers)
        for number, endpoint in enumerate(endpoints, 1):
            endpoint.name = f"vllm-{number}"
        runtime = Runtime(load_text(preset_text(preset)), endpoints, settings)
        proxy = fronts.proxy(runtime)
        port = await lifecycle.start(runtime, [proxy], stack)
        async with asyncio.timeout(30):
            while not all(e.healthy and e.scraped_at for e in endpoints):
                await asyncio.sleep(0.01)
        chat = f"http://127.0.0.1:{proxy.port}/v1/chat/completions"
        yield chat, f"http://127.0.0.1:{port}/", servers


async def _keep_chatting(url: str) -> None:
    async def one_after_another() -> None:
        for number in numbers:
            await _chat(session, url, number)

    numbers = count(CHATS)
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(one_after_another() for _ in range(CHATS // 2)))


async def _measure(url: str, servers: list[MockServer]) -> list[str]:
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        chats = await asyncio.gather(*(_chat(session, url, number) for number in range(CHATS)))
    deciles = statistics.quantiles([ttft for chat in chats for ttft in chat], n=10)
    loads = sum(server.engine.adapter_loads for server in servers)
    return [
        _hit_rate(servers),
        f"{deciles[4] * 1e3:.0f} ms",
        f"{deciles[8] * 1e3:.0f} ms",
        str(loads),
    ]


async def _measure_agents(preset: str, agents: int) -> list[str]:
    turns = 0

    async def work(rng: Random) -> None:
        nonlocal turns
        while True:
            messages: Messages = []
            for _ in range(AGENT_TURNS):
                await asyncio.sleep(rng.uniform(*TOOL_SECONDS))
                text = rng.randbytes(2 * (RESULT_TOKENS if messages else TASK_TOKENS)).hex()
                await _turn(session, url, "base", messages, text)
                turns += 1

    settings = Settings(port=0, metrics_port=0)
    async with (
        _stack(preset, settings, AGENT_SPEC, AGENT_SERVERS) as (url, _, servers),
        aiohttp.ClientSession(raise_for_status=True) as session,
    ):
        with suppress(TimeoutError):
            async with asyncio.timeout(AGENT_SECONDS), asyncio.TaskGroup() as tasks:
                for number in range(agents):
                    tasks.create_task(work(Random(number)))
        return [f"{turns / AGENT_SECONDS:.0f}", _hit_rate(servers)]


def _hit_rate(servers: list[MockServer]) -> str:
    engines = [server.engine for server in servers]
    return f"{sum(e.cached_tokens for e in engines) / sum(e.prompt_tokens for e in engines):.0%}"


async def _chat(session: aiohttp.ClientSession, url: str, number: int) -> list[float]:
    """The TTFT of each turn."""
    rng, adapter = Random(number), ADAPTERS[number % len(ADAPTERS)]
    messages = [{"role": "system", "content": Random(adapter).randbytes(2000).hex()}]
    ttfts: list[float] = []
    await asyncio.sleep(rng.uniform(0, 1.0))
    for turn in range(TURNS):
        # The first turn brings a document of 3,000 tokens.
        text = rng.randbytes(200 if turn else 6000).hex()
        ttfts.append(await _turn(session, url, adapter, messages, text))
        await asyncio.sleep(rng.uniform(0.05, 0.3))
    return ttfts


async def _turn(
    session: aiohttp.ClientSession, url: str, model: str, messages: Messages, text: str
) -> float:
    """Adds the text and its answer to `messages`, and gives the TTFT."""
    messages.append({"role": "user", "content": text})
    request = {"model": model, "messages": messages, "max_tokens": ANSWER_TOKENS}
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    began_at, watcher, ttft = monotonic(), StreamWatcher(), 0.0
    async with session.post(url, json=request) as response:
        async for data in response.content.iter_any():
            watcher.feed(data)
            if watcher.has_text and not ttft:
                ttft = monotonic() - began_at
    messages.append({"role": "assistant", "content": replies.text(ANSWER_TOKENS)})
    return ttft
