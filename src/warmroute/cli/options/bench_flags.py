"""The flags of `warmroute bench`, translated into keys of its config file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from warmroute.cli.common import Between, Failed, Positive, Seconds, together
from warmroute.cli.options import agent_inputs, inputs
from warmroute.config.document import read_text
from warmroute.loadgen.schema import MAX_REQUESTS
from warmroute.loadgen.schema_base import MAX_TOKENS
from warmroute.workload import catalog, split

FILE = click.Path(exists=True, dir_okay=False)
# Long enough for agents' caches to fill, and for a paused turn to get its answer.
SESSIONS_SECONDS = 600
TOKENS = click.IntRange(1, MAX_TOKENS)

server_options = together(
    click.option("--model", help="The base model.  [default: the first that the server lists]"),
    click.option(
        "--api-key-file", type=FILE, help="A file with the server's API key. Or set OPENAI_API_KEY."
    ),
    click.option("--ca-file", type=FILE, help="Certificates to trust for HTTPS."),
)

options = together(
    click.option(
        "--split",
        "shares",
        metavar="A=0.7,B=0.3",
        help="Models or adapters, and each one's share of the requests.",
    ),
    click.option(
        "--zipf",
        type=Between(0, 20),
        help="Spread requests over all adapters by a Zipf law with this exponent.",
    ),
    click.option(
        "--rate",
        type=Positive(),
        multiple=True,
        metavar="N...",
        help="Requests a second. Each value is one stage of the test.",
    ),
    click.option(
        "--duration", type=Seconds(), help="Length of each stage.  [default: 30s; 10m for agents]"
    ),
    click.option(
        "--requests",
        type=click.IntRange(1, MAX_REQUESTS),
        help="Number of requests in each stage, in place of --duration.",
    ),
    click.option(
        "--concurrency",
        type=click.IntRange(1, 100_000),
        multiple=True,
        metavar="N...",
        help="Number of clients that each wait for their reply, in place of --rate.",
    ),
    click.option(
        "--sessions",
        type=click.IntRange(1, 100_000),
        multiple=True,
        metavar="N...",
        help="Number of agents at work, in place of --rate. Their sessions come from --workload.",
    ),
    agent_inputs.cut_option,
    click.option(
        "--session-header",
        metavar="NAME",
        help="Send the id of each chat or agent's session in this header, such as x-session-id.",
    ),
    click.option(
        "--arrivals",
        type=click.Choice(["poisson", "even", "bursty"]),
        help="How requests are spaced in time.  [default: poisson]",
    ),
    click.option(
        "--warmup",
        type=Seconds(allow_zero=True),
        help="First send traffic for this long, and leave it out of the report.",
    ),
    click.option(
        "--sweep",
        is_flag=True,
        help="Search for capacity at the targets, from --rate. With none, rise to saturation.",
    ),
    click.option(
        "--input-tokens", type=TOKENS, help="Length of each random prompt.  [default: 256]"
    ),
    click.option("--output-tokens", type=TOKENS, help="Length of each answer.  [default: 64]"),
    click.option(
        "--prefix-tokens",
        type=TOKENS,
        help="Start each prompt with one of ten shared prefixes of this length.",
    ),
    click.option("--turns", type=click.IntRange(1, 1000), help="Make chats of this many turns."),
    click.option(
        "--real-answers",
        is_flag=True,
        default=None,
        help="Make each turn of a chat wait for the answer before it, and carry that answer.",
    ),
    click.option(
        "--think-time",
        type=Seconds(allow_zero=True),
        help="With real answers, the pause between an answer and the next turn.  [default: 0s]",
    ),
    click.option(
        "--users",
        type=click.IntRange(1, 1_000_000),
        help="With real answers, the number of open chats.  [default: --concurrency, or 100]",
    ),
    click.option("--data", type=FILE, help="Take prompts from a file of ShareGPT or OpenAI chats."),
    click.option(
        "--workload",
        metavar="NAME|FILE",
        help=f"Or from {', '.join(catalog.BUILT_IN)}, or a file: a trace or a data set."
        f" With --sessions: {agent_inputs.BUILT_IN}, session files or a recording.",
    ),
    inputs.options,
    click.option(
        "--api",
        type=click.Choice(["completion", "chat", "messages", "responses"]),
        help="The API to call.  [default: completion]",
    ),
    click.option(
        "--stream/--no-stream", default=None, help="Ask for streamed replies.  [default: stream]"
    ),
    click.option(
        "--ignore-eos/--no-ignore-eos",
        default=None,
        help="Make the server produce the full answer length.  [default: on]",
    ),
    click.option("--tokenizer", metavar="NAME|PATH", help="A Hugging Face tokenizer."),
    server_options,
    click.option(
        "--ttft-target-ms",
        type=Positive(),
        help="The time to first token that counts as on target.",
    ),
    click.option(
        "--tpot-target-ms",
        type=Positive(),
        help="The time per output token that counts as on target.",
    ),
    click.option(
        "--timeout", type=Seconds(), help="Time allowed for each request.  [default: 600s]"
    ),
    click.option(
        "--workers",
        type=click.IntRange(1, 256),
        help="Number of processes that send requests.  [default: as the load needs]",
    ),
    click.option(
        "--seed",
        type=click.IntRange(0),
        help="Seed of the random traffic.  [default: a new one, which is printed]",
    ),
    click.option("--out", help="The report's folder.  [default: reports-DATE-TIME]"),
    click.option(
        "--per-request", is_flag=True, default=None, help="Also write each request's results."
    ),
)

_KEYS = {
    "url": "server.base_url",
    "model": "server.model_name",
    "ca_file": "server.ca_path",
    "ignore_eos": "server.ignore_eos",
    "api": "api.type",
    "stream": "api.streaming",
    "arrivals": "load.arrivals",
    "warmup": "load.warmup",
    "real_answers": "load.real_answers",
    "think_time": "load.think_time",
    "users": "load.users",
    "cut_pauses": "load.cut_pauses",
    "session_header": "api.session_id_header_key",
    "timeout": "load.request_timeout",
    "workers": "load.num_workers",
    "seed": "load.base_seed",
    "tokenizer": "tokenizer.pretrained_model_name_or_path",
    "out": "storage.local_storage.path",
    "per_request": "report.request_lifecycle.per_request",
}


def server_keys(given: Mapping[str, Any]) -> dict[str, Any]:
    keys = {key: given[flag] for flag, key in _KEYS.items() if given.get(flag) is not None}
    if given["api_key_file"]:
        keys["server.api_key"] = read_text(Path(given["api_key_file"])).strip()
    return keys


def key_from_environment() -> str:
    return os.environ.get("OPENAI_API_KEY", "").strip()


def keys(given: Mapping[str, Any], has_file: bool) -> dict[str, Any]:
    """Without a file, flags have defaults of their own."""
    defaults = {"api.streaming": True, "report.request_lifecycle.per_adapter_stage": True}
    found = ({} if has_file else defaults) | server_keys(given) | _split(given)
    for kind in ("ttft", "tpot"):
        if milliseconds := given[f"{kind}_target_ms"]:
            found[f"report.goodput.constraints.{kind}"] = milliseconds / 1000
    if given["sessions"]:
        found = {"api.type": "chat"} | found
        if not (given["workload"] or has_file):
            given = {**given, "workload": agent_inputs.BUILT_IN}
    elif given["workload"] and not given["data"] and inputs.is_data_set(given["workload"]):
        given = {**given, "data": given["workload"], "workload": None}
    reading = {f"data.{name}": given[name] for name in inputs.FLAGS if given[name]}
    return found | _data(given, has_file) | reading | _load(given, has_file)


def _split(given: Mapping[str, Any]) -> dict[str, Any]:
    if given["shares"] is None and given["zipf"] is None:
        return {}
    if given["shares"] is not None and given["zipf"] is not None:
        raise click.UsageError("Give --split or --zipf, not both.")
    try:
        shares = {} if given["shares"] is None else split.parse(given["shares"])
    except ValueError as error:
        raise Failed(f"--split: {error}") from None
    listed = [{"name": name, "split": share} for name, share in shares.items()]
    return {"load.lora_traffic_split": listed, "load.traffic_split": [], "load.zipf": given["zipf"]}


def _data(given: Mapping[str, Any], has_file: bool) -> dict[str, Any]:
    shaping = [name for name in ("input_tokens", "prefix_tokens", "turns") if given[name]]
    sources = [name for name in ("data", "workload") if given[name]]
    output = given["output_tokens"]
    if sources and (
        clash := sources[1:] + shaping + ["output_tokens"] * bool(output and given["workload"])
    ):
        raise click.UsageError(f"--{sources[0]} cannot go with --{clash[0].replace('_', '-')}.")
    if given["workload"]:
        return {"data": {"type": "workload", "workload": given["workload"]}, "load.trace": None}
    if given["data"]:
        return {"data": {"type": "jsonl", "path": given["data"], "output_distribution": output}}
    if has_file and not (shaping or output):
        return {}
    prompt, output = given["input_tokens"] or 256, output or 64
    if not (given["prefix_tokens"] or given["turns"]):
        return {
            "data": {"type": "random", "input_distribution": prompt, "output_distribution": output}
        }
    shape = {
        "system_prompt_len": given["prefix_tokens"] or 0,
        "question_len": prompt,
        "output_len": output,
    }
    # Without turns, enough users that a question is hardly ever asked twice.
    users = (
        {"enable_multi_turn_chat": True, "max_turns": given["turns"]}
        if given["turns"]
        else {"num_prompts_per_group": 1_000_000}
    )
    return {"data": {"type": "shared_prefix", "shared_prefix": shape | users}}


def _load(given: Mapping[str, Any], has_file: bool) -> dict[str, Any]:
    rates, levels, requests, duration = (
        given[n] for n in ("rate", "concurrency", "requests", "duration")
    )
    if given["sessions"]:
        if rates or levels or requests or given["sweep"]:
            raise click.UsageError("--sessions goes with --duration, not with another load.")
        stages = [
            {"sessions": n, "duration": duration or SESSIONS_SECONDS} for n in given["sessions"]
        ]
        return {"load.type": "sessions", "load.stages": stages, "load.sweep": None}
    if levels and (rates or duration or given["sweep"] or given["arrivals"]):
        raise click.UsageError("--concurrency goes with --requests, not with a rate or a duration.")
    if requests and (duration or given["sweep"]):
        raise click.UsageError("--requests cannot go with --duration or --sweep.")
    if given["sweep"] and len(rates) > 1:
        raise click.UsageError("--sweep starts from one --rate.")
    if levels:
        stages = [{"concurrency_level": n, "num_requests": requests or 10 * n} for n in levels]
        return {"load.type": "concurrent", "load.stages": stages, "load.sweep": None}
    if not (rates or requests or duration or given["sweep"]):
        if has_file:
            return {}
        if given["workload"] and given["workload"] not in catalog.BUILT_IN:
            return {"load.type": "trace_replay"}
    size = {"num_requests": requests} if requests else {"duration": duration or 30}
    sweep = {"stage_duration": duration or 30} if given["sweep"] else None
    stages = [{"rate": rate, **size} for rate in rates or ([] if sweep else [1])]
    return {"load.type": "poisson", "load.stages": stages, "load.sweep": sweep}
