"""Agents over HTTP: the default policy against real vllm-router with program scheduling.

Usage: python -m benchmarks.live_agents SESSIONS

Every run starts new simulated servers and a new router. It replays a condition of `bench-agents`
in miniature, so that one minute stands for twenty, and two cores have time to spare.
"""

import json
import math
import os
import tempfile
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import click
import yaml
from pydantic.alias_generators import to_snake

from benchmarks import rig
from benchmarks.agents import conditions, measure, policies
from benchmarks.agents.rivals import ProgressTtl
from tests import processes
from warmroute.cli.commands.bench import read_config
from warmroute.config.settings import Settings
from warmroute.loadgen.plan import Plan
from warmroute.loadgen.runner import Runner
from warmroute.loadgen.tokens import Counter
from warmroute.report import turns
from warmroute.sim import spec_file
from warmroute.workload.agents import Agents, Turn

# Every time is divided by the first, and every number of tokens by the second.
FASTER, SMALLER = 20, 8
BLOCK_TOKENS, TOKENS_PER_EVENT = 32, 8
SETUPS = {setup.name: setup for setup in conditions.SETUPS}
# The peer's defaults for those of its settings that are times.
PEER_SECONDS = {
    "metrics_interval_seconds": 1,
    "queue_timeout_seconds": 600,
    "force_resume_timeout_seconds": 300,
    "paused_retention_ttl_seconds": 1800,
    "shared_prefix_freshness_warmup_seconds": 100,
    "max_acting_ttl_seconds": 10,
}
PEER_DECODE_BUFFER_TOKENS = 100


def small_engine(spec):
    """A step stands for SMALLER steps, and so gives a sequence one token for as many."""
    slower = SMALLER / FASTER
    return replace(
        spec,
        step_seconds=spec.step_seconds * slower,
        prefill_token_seconds=spec.prefill_token_seconds * slower,
        prefill_position_seconds=spec.prefill_position_seconds * slower * SMALLER,
        prefill_chunk_seconds=spec.prefill_chunk_seconds * slower,
        decode_seconds=spec.decode_seconds * slower,
        decode_context_seconds=spec.decode_context_seconds * slower * SMALLER,
        bend=tuple((tokens, seconds * slower) for tokens, seconds in spec.bend),
        cache_tokens=spec.cache_tokens // SMALLER,
        host_cache_tokens=spec.host_cache_tokens // SMALLER,
        restore_bytes_per_second=spec.restore_bytes_per_second / slower,
        block_tokens=BLOCK_TOKENS,
        stream_interval=TOKENS_PER_EVENT,
    )


def small_session(session):
    def small_turn(pause, item, sub_agents):
        segments = [(run, math.ceil(tokens / SMALLER)) for run, tokens in item.segments]
        small = item._replace(
            segments=segments, output_tokens=math.ceil(item.output_tokens / SMALLER)
        )
        return Turn(pause / FASTER, small, [small_session(each) for each in sub_agents])

    return session._replace(turns=[small_turn(*turn) for turn in session.turns])


@contextmanager
def fleet(spec, *flags):
    """Its file has every field in which the engine differs from the usual one."""
    usual = asdict(type(spec)())
    engine = {name: value for name, value in asdict(spec).items() if value != usual[name]}
    engine["bend"] = [{"tokens": tokens, "seconds": seconds} for tokens, seconds in spec.bend]
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        print(json.dumps({"version": 2, "engine": engine}), file=file, flush=True)
        assert spec_file.load(Path(file.name)) == spec
        with processes.fleet(conditions.SERVERS, "--engine", file.name, *flags) as program:
            yield program


def peer(urls, spec, settings):
    given = PEER_SECONDS | {to_snake(name): value for name, value in settings.items()}
    costs, factor = policies.true_costs(spec), given.pop("miss_cost_factor", 1)
    costs |= {name: cost * factor for name, cost in costs.items() if name.startswith("prefill")}
    config = given | {name: given[name] / FASTER for name in PEER_SECONDS}
    config |= {
        "program_scheduling_enable_key": "auto",
        "token_capacity_per_dp_rank": spec.cache_tokens,
        "decode_buffer_tokens": PEER_DECODE_BUFFER_TOKENS // SMALLER,
        "prefill_cost_model": {
            "intercept_seconds": costs["prefillSeconds"],
            "linear_seconds_per_1k_tokens": costs["prefillTokenSeconds"] * 1e3,
            "quadratic_seconds_per_1k_tokens_squared": costs["prefillSquaredTokenSeconds"] * 1e6,
            "decode_throughput_alpha": 0.15,
        },
        "decode_throughput_model": {
            "fixed_step_seconds": costs["stepSeconds"],
            "batch_step_seconds_per_request": costs["stepRequestSeconds"],
            "context_step_seconds_per_token": costs["stepContextTokenSeconds"],
        },
    }
    flags = ["--enable-program-scheduling", "--program-scheduling-config-json", json.dumps(config)]
    return rig.peer("vllm-router", urls, flags=flags)


def ours(urls, workers):
    # Keep-alives cannot come more often than this.
    flags = ["--max-pause", Settings().max_pause / FASTER, "--keep-alive-interval", 1]
    return processes.router(urls, "--workers", workers, *flags)


def load_test(url, agents, sessions, seconds, seed, sends_ids):
    """As `warmroute bench --sessions` does."""
    keys = {
        "server.base_url": url,
        "server.model_name": "base",
        "api": {"type": "chat", "streaming": True},
        "api.session_id_header_key": "x-session-id" if sends_ids else "",
        "data": {"type": "workload", "workload": "agent"},
        "load": {"type": "sessions", "base_seed": seed, "request_timeout": 600 / FASTER},
        "load.stages": [{"sessions": sessions, "duration": seconds}],
    }
    config = read_config(None, keys)
    plan = Plan(config, Counter(), None, click.echo)
    plan.agents = agents
    results = Runner(plan, lambda *_: None).run(config.load.stages)
    if results.stopped_by:
        raise click.ClickException(results.stopped_by)
    rows = results.table()
    return turns.summarize(rows, results.windows[0]) | {"failed": int((rows["cause"] != 0).sum())}


def mean(runs, figure):
    return fmean(run[figure] for run in runs)


def cells(runs):
    """In the time of the real agents."""
    return [
        f"{mean(runs, 'per_second') / FASTER:.2f}",
        "not told" if runs[0]["cached_share"] is None else f"{mean(runs, 'cached_share'):.0%}",
        f"{mean(runs, 'mean_wait') * FASTER:.1f} s",
        f"{max(run['longest_wait'] for run in runs) * FASTER:.0f} s",
        str(sum(run["failed"] for run in runs)),
    ]


def print_table(runs, peer_names):
    best = max((runs[name] for name in peer_names), key=lambda each: mean(each, "per_second"))
    columns = "Router | Over the peer | Turns a second | Cached | Mean TTFT | Longest | Failed"
    print(f"| {columns} |\n{'|---' * 7}|")
    for name, each in runs.items():
        ratios = [a["per_second"] / b["per_second"] for a, b in zip(each, best, strict=True)]
        ratio = f"{fmean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {'1' if each is best else ratio} | {' | '.join(cells(each))} |")


@click.command()
@click.argument("sessions_path", type=click.Path(exists=True, path_type=Path))
@click.option("--setup", "name", type=click.Choice(list(SETUPS)), default=next(iter(SETUPS)))
@click.option("--load", default=2.0, help="The number of agents, as a multiple of the knee.")
@click.option("--seconds", default=60.0)
@click.option("--seed", "seeds", multiple=True, default=(301, 302))
@click.option("--workers", "worker_counts", multiple=True, default=(1, 2))
def main(sessions_path, name, load, seconds, seeds, worker_counts):
    setup = SETUPS[name]
    chosen = yaml.safe_load((policies.TUNED / "agents.yaml").read_text())[name]
    spec, sessions = small_engine(setup.spec()), round(load * chosen["knee"])
    peers = {
        "vllm-router, tuned over HTTP": policies.PROGRESS_TTL,
        "vllm-router, tuned in the simulator": chosen["settings"][ProgressTtl.type],
    }
    routers = {label: partial(peer, spec=spec, settings=each) for label, each in peers.items()}
    routers |= {f"warmroute, `--workers {n}`": partial(ours, workers=n) for n in worker_counts}
    runs = {label: [] for label in routers}
    for seed in seeds:
        is_held_out = seed >= measure.FIRST_HELD_OUT_SEED
        real = measure.replayed_sessions(sessions_path, is_held_out, setup.pause_seconds)
        agents = Agents([small_session(session) for session in real])
        for label, start in routers.items():
            with fleet(spec) as servers, start(servers.urls) as router:
                # Only the peer needs to be told the sessions.
                run = load_test(router.url, agents, sessions, seconds, seed, label in peers)
                cores = sum(map(rig.cpu_seconds, (servers, router))) / seconds
            runs[label].append(run)
            click.echo(
                f"{sessions} agents, seed {seed}, {label}: {', '.join(cells([run]))}. The fleet and"
                f" the router took {cores:.2f} cores, at a load of {os.getloadavg()[0]:.1f}.",
                err=True,
            )
    print_table(runs, peers)


if __name__ == "__main__":
    main()
