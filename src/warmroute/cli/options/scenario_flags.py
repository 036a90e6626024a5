"""The flags that describe simulated traffic and servers. `scenario` gives them their effect."""

from collections.abc import Callable
from typing import Any

import click
from click.core import ParameterSource

from warmroute.cli.common import (
    Between,
    OneValueEach,
    Positive,
    Seconds,
    together,
)
from warmroute.cli.options import agent_inputs, inputs, recording
from warmroute.core.api.request import DEFAULT_MAX_PAUSE_SECONDS
from warmroute.sim import faults, profiles, spec_file
from warmroute.sim.agent_experiment import MOST_SESSIONS
from warmroute.workload import catalog

MAX_ADAPTERS = 10_000
# That of most open models.
CONTEXT_TOKENS = 131_072
_FRACTION = Between(0, 1, min_open=True, max_open=True)


def fault_option(times: str) -> Callable[[Any], Any]:
    return click.option(
        "--fault",
        "fault_texts",
        multiple=True,
        metavar="KIND[,NAME=VALUE...]",
        help="Make a server fail, as in 500,server=1,share=0.5,from=0.2,until=0.6."
        f" Times are {times}. Kinds: {', '.join(faults.Kind)}.",
    )


engine_options = together(
    click.option(
        "--engine",
        cls=OneValueEach,
        multiple=True,
        metavar="NAME|FILE",
        help=f"Model the servers on {', '.join(profiles.names())}, or a file from `calibrate`."
        " Repeat it for a mixed fleet: the servers take the engines in turn.",
    ),
    click.option(
        "--batch-tokens",
        type=click.IntRange(1),
        help="The most tokens in one step. Longer prompts go in chunks.  [default: 8192]",
    ),
    click.option(
        "--cache-tokens",
        type=click.IntRange(64),
        help="Size of each server's KV cache, in tokens.  [default: the engine's; 409600]",
    ),
    click.option(
        "--host-cache-tokens",
        type=click.IntRange(0, 1 << 40),
        help="Size of each server's CPU tier, in tokens. It copies the GPU's cache, so the two"
        " do not add.  [default: 0]",
    ),
    click.option(
        "--restore-gbps",
        type=Between(0.001, 1e9),
        help="Speed of restores from the CPU tier, in Gb/s.  [default: 168]",
    ),
    click.option(
        "--hide-host-cache", is_flag=True, help="The servers' metrics do not show the CPU tier."
    ),
    click.option(
        "--no-cached-tokens",
        is_flag=True,
        help="Replies do not say how much of the prompt was cached.",
    ),
    click.option(
        "--block-tokens", type=click.IntRange(1), help="Size of a KV cache block, in tokens."
    ),
    click.option(
        "--adapter-slots",
        type=click.IntRange(1),
        help="Number of adapters that a server runs at once.  [default: 4]",
    ),
    click.option(
        "--adapter-cost",
        type=Between(0, 100),
        help="Extra time of a step that runs an adapter, as a share of it.  [default: 0]",
    ),
    click.option(
        "--tokens-per-event",
        "stream_interval",
        type=click.IntRange(1, spec_file.MAX_STREAM_INTERVAL),
        help="Tokens that a stream event waits for, after the first.  [default: 1]",
    ),
    click.option(
        "--speculate",
        "tokens_per_step",
        type=Between(1, spec_file.MAX_TOKENS_PER_STEP),
        help="Speculative decoding that gives this many tokens a step, on average.",
    ),
    click.option(
        "--latency-ms",
        type=Between(0, 60_000),
        help="Time before the engine sees a request.  [default: 0]",
    ),
    click.option(
        "--cache-answers/--no-cache-answers",
        default=None,
        help="Keep generated tokens in the prefix cache.  [default: only in the named engines]",
    ),
    click.option(
        "--late-gauges",
        is_flag=True,
        default=None,
        help="Load metrics change only when a step ends, and miss what arrived during it.",
    ),
)

rack_speed_option = click.option(
    "--rack-gbps",
    type=Positive(),
    default=400.0,
    help="Speed of KV transfers within a rack, in Gb/s.",
)
noise_option = click.option(
    "--noise",
    type=Between(0, 1),
    default=0.05,
    help="Random variation of each step's time, as a share of it.",
)

layout_options = together(
    click.option(
        "--ranks",
        type=click.IntRange(1, 64),
        default=1,
        help="Data-parallel ranks in each server. Each is a whole engine, with its own cache.",
    ),
    click.option(
        "--prefill",
        type=click.IntRange(0),
        default=0,
        help="How many of the servers have the prefill role.",
    ),
    click.option(
        "--racks",
        type=click.IntRange(1),
        default=1,
        help="Number of racks. Servers are spread evenly over them.",
    ),
    rack_speed_option,
    click.option(
        "--cross-rack-gbps",
        type=Positive(),
        default=50.0,
        help="Speed of KV transfers between racks, in Gb/s.",
    ),
)


def _take_workload(ctx: click.Context, option: click.Parameter, workload: str) -> str:
    is_unset = ctx.get_parameter_source("workload") is ParameterSource.DEFAULT
    if is_unset and ctx.params.get("sessions"):
        return agent_inputs.BUILT_IN
    return recording.take_defaults(ctx, option, workload)


_agent_options = together(
    click.option(
        "--sessions",
        type=click.IntRange(1, MOST_SESSIONS),
        is_eager=True,
        help="Keep this many agents at work, each sending a turn when its last is answered."
        f" The workload is then {agent_inputs.BUILT_IN}, unless you give one.",
    ),
    click.option(
        "--max-pause",
        type=Seconds(allow_zero=True),
        default=DEFAULT_MAX_PAUSE_SECONDS,
        help="The longest that the router pauses a session's turn, as in `serve`.",
    ),
    agent_inputs.cut_option,
    click.option(
        "--context-tokens",
        type=click.IntRange(2),
        help=f"Leave out agents' turns that are longer than this.  [default: {CONTEXT_TOKENS}]",
    ),
    click.option(
        "--duration",
        type=Seconds(),
        help="Simulated time of a run of agents.  [default: 1h, or more to reach --requests]",
    ),
    click.option("--no-session-ids", is_flag=True, help="Agents do not name their sessions."),
    click.option(
        "--chat-rate",
        type=Between(0, 10_000, min_open=True),
        help="Short chats a second, beside the agents.  [default: none]",
    ),
)

traffic_options = together(
    click.option(
        "--workload",
        default="lora",
        is_eager=True,
        callback=_take_workload,
        metavar="NAME|FILE",
        help=f"{', '.join(catalog.BUILT_IN)}, {agent_inputs.BUILT_IN}, or a file: a trace, a data"
        " set, a recording, or a folder or archive of agents' sessions."
        " A recording brings its own targets, fleet and engine, which other flags override.",
    ),
    inputs.options,
    _agent_options,
    click.option(
        "--split",
        "shares",
        metavar="A=0.7,B=0.3",
        help="Adapters, and each one's share of the requests.",
    ),
    click.option(
        "--adapters",
        type=click.IntRange(0, MAX_ADAPTERS),
        help="Spread requests over this many adapters, by a Zipf law.",
    ),
    click.option(
        "--zipf",
        type=Between(0, 20),
        help="The exponent of the Zipf law for --adapters.  [default: 1]",
    ),
    click.option(
        "--shift-every",
        type=click.IntRange(1),
        metavar="REQUESTS",
        help="Shuffle the adapters' popularity after each this many requests.  [default: never]",
    ),
    click.option(
        "--start-empty",
        is_flag=True,
        help="Servers start with no adapters, and the router loads them as from a catalog.",
    ),
    click.option(
        "--host-adapters",
        type=click.IntRange(1),
        help="Adapters that fit in a server's host memory; others are on disk.  [default: all]",
    ),
    click.option(
        "--adapter-read-ms",
        type=Between(0, 600_000),
        help="Time for which reading an adapter from disk stalls a server.  [default: 200]",
    ),
    click.option(
        "--burst",
        type=Between(1, 1000),
        default=1.0,
        help="Half the requests come at this many times the mean rate.",
    ),
    click.option(
        "--ttft-target-ms",
        type=Positive(),
        help="Time to first token that requests should meet.  [default: 2000; 5000 for a trace]",
    ),
    click.option(
        "--tpot-target-ms",
        type=Positive(),
        help="Time per output token that requests should meet.  [default: 50]",
    ),
    click.option(
        "--hide-targets", is_flag=True, help="Score by the targets; do not tell the router."
    ),
    click.option("--no-stream", is_flag=True, help="The router sees only whole replies."),
    click.option("--no-usage", is_flag=True, help="Streams end without their token counts."),
    click.option(
        "--wait-for-answers",
        is_flag=True,
        help="A chat's next turn waits until the answer before it has ended.",
    ),
)

run_options = together(
    click.option(
        "--client-timeout",
        type=Seconds(),
        help="Clients leave if their whole answer has not come by then.  [default: never]",
    ),
    click.option(
        "--requests",
        type=click.IntRange(50, 2_000_000),
        default=3000,
        help="Number of requests in each run.",
    ),
    click.option("--seed", type=int, default=1, help="The first seed."),
    click.option(
        "--jobs",
        type=click.IntRange(1, 1024),
        help="Number of processes that run simulations.  [default: one a core]",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table."),
)

options = together(
    traffic_options,
    click.option(
        "--servers", type=click.IntRange(1, 1000), default=8, help="Number of simulated servers."
    ),
    click.option(
        "--speeds",
        type=Positive(),
        multiple=True,
        metavar="X...",
        help="Speeds, given to the servers in turn, as multiples of their engine's.",
    ),
    layout_options,
    noise_option,
    engine_options,
    click.option(
        "--die-at",
        type=_FRACTION,
        multiple=True,
        help="One server dies when this share of a run has passed.",
    ),
    click.option(
        "--join-at",
        type=_FRACTION,
        multiple=True,
        help="One more server joins when this share of a run has passed.",
    ),
    fault_option("shares of the run"),
    run_options,
)
