"""The default policy against real vllm-router over HTTP, on simulated servers, from a cold start.

Usage: python -m benchmarks.live TRACES_FOLDER [WORKLOAD...]

Every run starts a new router and new servers. vllm-router tries each of its settings at the first
event size, and keeps the best for the others. It reads no usage, so it runs only with usage.
"""

import asyncio
import json
import time
from statistics import mean

import click
import uvloop

from benchmarks import rig
from tests import processes
from warmroute.cli.options.scenario import load_workload
from warmroute.report.stats import Record, spread
from warmroute.workload.catalog import adapter_names

SERVERS = 8
# Rate and requests.
LOADS = {
    "conversation": (10, 800),
    "synthetic": (10, 800),
    "lora": (80, 2800),
    "prefix": (80, 2800),
}
# The second is what `warmroute tune` found for the same rule on `conversation`.
PEER_SETTINGS = {
    "its defaults": [],
    "tuned": [
        *("--cache-threshold", 0.177),
        *("--balance-abs-threshold", 7),
        *("--balance-rel-threshold", 2.59),
    ],
}
# After the last request is sent. Those still open then count as misses.
LONGEST_DRAIN_SECONDS = 60


class TimedClient(rig.Client):
    """One request. It counts no tokens, since the servers make as many as they are asked for."""

    def __init__(self, request, record):
        super().__init__(iter([request]))
        self.record, self.ended_well = record, False

    def on_body(self, data):
        if self.record.first_token_at is None and b'"text":" ' in data:
            self.record.first_token_at = time.monotonic()
        self.ended_well = self.ended_well or b'"finish_reason":"length"' in data

    def on_message_complete(self):
        if self.ended_well:
            self.record.finished_at = time.monotonic()
        self.transport.close()

    def connection_lost(self, error):
        if not self.done.done():
            self.done.set_result(None)


def http_request(item, usage):
    fields = {
        "model": item.adapter or "base",
        "prompt": item.text().decode(),
        "max_tokens": item.output_tokens,
        "ignore_eos": True,
        "stream": True,
    }
    body = json.dumps(fields | ({"stream_options": {"include_usage": True}} if usage else {}))
    head = "POST /v1/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json"
    return f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()


async def replay(url, items, rate, usage):
    """TTFT counts from when a request was due, so a client that falls behind hides nothing."""
    loop, port = asyncio.get_running_loop(), int(url.rpartition(":")[2])
    began_at, clients = time.monotonic() - items[0].at / rate, []
    for item in items:
        request, due_at = http_request(item, usage), began_at + item.at / rate
        await asyncio.sleep(max(due_at - time.monotonic(), 0))
        client = TimedClient(request, Record(due_at, item.prompt_tokens, item.output_tokens))
        await loop.create_connection(lambda client=client: client, "127.0.0.1", port)
        clients.append(client)
    await asyncio.wait([client.done for client in clients], timeout=LONGEST_DRAIN_SECONDS)
    for client in clients:
        client.transport.close()
    return [client.record for client in clients]


def run(workload, items, rate, fleet_flags, usage, peer_flags=None):
    """The share of all requests that missed a target, and the P99 TTFT in seconds."""
    ttft, tpot = workload.ttft_target, workload.tpot_target
    targets = ["--ttft-target-ms", ttft * 1000, "--tpot-target-ms", tpot * 1000]
    adapters = ["--adapters", *adapter_names(64)] if workload.adapters else []
    with (
        processes.fleet(SERVERS, "--block-tokens", 512, *fleet_flags, *adapters) as fleet,
        processes.router(fleet.urls, *targets)
        if peer_flags is None
        else rig.peer("vllm-router", fleet.urls, flags=peer_flags) as router,
    ):
        records = uvloop.run(replay(router.url, items, rate, usage))
    missed = mean(not record.meets(ttft, tpot) for record in records)
    return missed, spread([record.ttft for record in records])["p99"]


def cell(result):
    return "" if result is None else "{:.1%}, {:.2g} s".format(*result)


@click.command()
@click.argument("traces")
@click.argument("names", nargs=-1, type=click.Choice(list(LOADS)))
@click.option("--tokens-per-event", "sizes", multiple=True, type=int, default=(1, 4, 48))
@click.option("--usage", type=click.Choice(["both", "with", "without"]), default="both")
@click.option("--peer-setting", "settings", multiple=True, type=click.Choice(list(PEER_SETTINGS)))
@click.option("--batch-tokens", default=8192, help="Of the servers, for both routers.")
@click.option("--share", default=1.0, help="Send only this share of each workload's requests.")
@click.option("--seed", default=101)
def main(traces, names, sizes, usage, settings, batch_tokens, share, seed):
    columns = ["Missed targets, P99 TTFT", "tokens an event", "warmroute", "without usage"]
    print(f"| {' | '.join(columns)} | vllm-router | its setting |\n{'|---' * 6}|")
    for name in names or LOADS:
        source = name if name in ("lora", "prefix") else f"{traces}/{name}_trace.jsonl"
        workload, (rate, requests) = load_workload(source), LOADS[name]
        items, to_try = workload.items(round(requests * share), seed), settings or PEER_SETTINGS
        for size in sizes:
            case = (
                workload,
                items,
                rate,
                ["--tokens-per-event", size, "--batch-tokens", batch_tokens],
            )
            with_usage = run(*case, usage=True) if usage != "without" else None
            without = run(*case, usage=False) if usage != "with" else None
            peer, best = min((run(*case, True, PEER_SETTINGS[each]), each) for each in to_try)
            to_try = [best]
            cells = " | ".join(map(cell, (with_usage, without, peer)))
            print(f"| {name}, {rate}/s | {size} | {cells} | {best} |", flush=True)


if __name__ == "__main__":
    main()
