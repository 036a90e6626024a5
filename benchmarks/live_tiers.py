"""Agents over HTTP on servers with a CPU tier: the default policy against vllm-router's pin.

Usage: python -m benchmarks.live_tiers SESSIONS

Every run starts new simulated servers and a new router, and is a condition of `bench-agents` in
the miniature of `live_agents`.
"""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import yaml

from benchmarks import live_agents, rig
from benchmarks.agents import measure, policies, tiers
from benchmarks.live_agents import FASTER, SMALLER
from warmroute.workload.agents import Agents

CONDITIONS = {condition.name: condition for condition in tiers.CONDITIONS}
PEER = "vllm-router, `sticky_least_loaded`"
# The most and the least that servers may tell.
VARIANTS = (tiers.VARIANTS[0], tiers.VARIANTS[-1])


def fleet(setup):
    spec = setup.spec()
    small = replace(
        live_agents.small_engine(spec),
        host_cache_tokens=spec.host_cache_tokens // SMALLER,
        restore_bytes_per_second=spec.restore_bytes_per_second * FASTER / SMALLER,
    )
    return live_agents.fleet(small, *([] if setup.cached_tokens else ["--no-cached-tokens"]))


def pin(urls):
    return rig.peer("vllm-router", urls, policy="sticky_least_loaded")


@click.command()
@click.argument("sessions_path", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--condition",
    "names",
    type=click.Choice(list(CONDITIONS)),
    multiple=True,
    default=("tier4-fits", "tier4-twice"),
)
@click.option("--seconds", default=60.0)
@click.option("--seed", default=301)
def main(sessions_path, names, seconds, seed):
    choices = yaml.safe_load((policies.TUNED / "agents.yaml").read_text())
    is_held_out = seed >= measure.FIRST_HELD_OUT_SEED
    real = measure.replayed_sessions(sessions_path, is_held_out, tiers.WITHOUT_TIER.pause_seconds)
    agents = Agents([live_agents.small_session(session) for session in real])
    routers = {PEER: (pin, tiers.EVERYTHING)}
    for told in VARIANTS:
        routers[f"warmroute, {told.name}"] = (partial(live_agents.ours, workers=1), told)
    for name in names:
        condition, runs = CONDITIONS[name], {}
        sessions = condition.run(choices, seed).sessions
        for label, (start, told) in routers.items():
            with fleet(condition.setup(told)) as servers, start(servers.urls) as router:
                # Only the peer needs to be told the sessions.
                run = live_agents.load_test(
                    router.url, agents, sessions, seconds, seed, label == PEER
                )
            runs[label] = [run]
        print(f"\n{name}, {sessions} agents, at a load of {os.getloadavg()[0]:.1f}:\n")
        live_agents.print_table(runs, [PEER])


if __name__ == "__main__":
    main()
