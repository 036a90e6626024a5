"""Checks warmroute_desired_replicas against `warmroute plan`, over HTTP, at a steady load.

The fleet has half, and then twice, the planned number of simulated servers. It does not scale.
"""

import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median_low

import click
import uvloop

from benchmarks import live
from benchmarks.plan import planned
from tests import processes
from warmroute.cli.options.scenario import load_workload
from warmroute.core.autoscaling.demand import STARTUP_SECONDS

# The signal is read each second over this last share of the run.
READ_SHARE = 0.25
# It agrees if it is within either of these.
SERVERS_APART, SHARE_APART = 1, 0.15


async def readings(router, items, rate, seconds):
    sending = asyncio.create_task(live.replay(router.url, items, rate, usage=True))
    await asyncio.sleep((1 - READ_SHARE) * seconds)
    found, ends_at = [], time.monotonic() + READ_SHARE * seconds
    while time.monotonic() < ends_at:
        value = await asyncio.to_thread(router.metric, "warmroute_desired_replicas", role="both")
        found.append(round(value))
        await asyncio.sleep(1)
    sending.cancel()
    return found


@click.command(help=__doc__)
@click.option("--workload", "source", default="uniform")
@click.option("--engine", default="llama8b-a100")
@click.option("--rate", default=26.0)
@click.option("--startup-seconds", default=STARTUP_SECONDS, help="The router's own default.")
@click.option("--seconds", default=300, help="The signal needs two start-up times to settle.")
@click.option("--seed", default=101)
def main(source, engine, rate, startup_seconds, seconds, seed):
    plan, _ = planned(source, engine, rate, ["--no-disaggregate", "--against", "none"])
    workload, wanted, wrong = load_workload(source), plan["servers"], False
    items = workload.items(round(1.2 * rate * seconds), seed)
    servers = ["--engine", engine, "--batch-tokens", plan["batch_tokens"], "--tokens-per-event", 8]
    flags = ["--ttft-target-ms", 1000 * workload.ttft_target]
    flags += ["--tpot-target-ms", 1000 * workload.tpot_target]
    flags += ["--server-startup-time", f"{startup_seconds}s"]
    print(f"| Workload | Rate /s | `plan` | Fleet | Signal | Its range | Agrees |\n{'|---' * 7}|")

    def signals(size):
        with (
            processes.fleet(size, *servers) as fleet,
            processes.router(fleet.urls, *flags) as router,
        ):
            return uvloop.run(readings(router, items, rate, seconds))

    sizes = max(wanted // 2, 1), 2 * wanted
    with ThreadPoolExecutor() as pool:  # The load is light, so both fit on two cores.
        results = list(pool.map(signals, sizes))
    for size, found in zip(sizes, results, strict=True):
        signal = median_low(found)
        agrees = abs(signal - wanted) <= max(SERVERS_APART, SHARE_APART * wanted)
        wrong |= not agrees
        cells = [f"`{source}`", f"{rate:g}", wanted, size, signal, f"{min(found)} to {max(found)}"]
        print("|", " | ".join(map(str, [*cells, "yes" if agrees else "no"])), "|", flush=True)
    sys.exit(wrong)


if __name__ == "__main__":
    main()
