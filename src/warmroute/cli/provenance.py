"""What a report records of how it was made."""

from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click
from pydantic import BaseModel

from warmroute.loadgen.schema import BenchConfig
from warmroute.loadgen.schema_base import Distribution

# These change no figure.
_OUTPUT_FLAGS = ("html", "force", "jobs", "as_json")
# These change none either, or have a place of their own in the report.
_KEYS_LEFT_OUT = ("version", "storage", "report", "server.base_url", "load.base_seed")
# Flags and config files differ in their defaults, so these are recorded even if nobody set them.
_KEYS_ALWAYS = (
    *("load", "load.type", "load.arrivals", "load.warmup", "load.request_timeout"),
    *("data", "data.type", "api", "api.type", "api.streaming", "server.ignore_eos"),
    "load.sweep.stage_duration",
)


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")


def made() -> dict[str, str]:
    return {"Date": now(), "warmroute": version("warmroute")}


def flags() -> dict[str, Any]:
    """Each flag of the running command that has a value, given or by default."""
    context, found = click.get_current_context(), {}
    for option in context.command.params:
        value = context.params.get(option.name or "")
        if isinstance(option, click.Argument) or option.name in _OUTPUT_FLAGS:
            continue
        # A flag whose default is None can also be switched off.
        if value is None or value == () or (value is False and not option.secondary_opts):
            continue
        found[option.opts[0]] = str(value) if isinstance(value, Path) else value
    return found


def load_test(config: BenchConfig, url: str, seed: int) -> dict[str, Any]:
    """Call it as the run starts."""
    return {
        "url": url,
        "started_at": now(),
        "seed": seed,
        "prompts": _origin_of_prompts(config),
        "warmroute": version("warmroute"),
        "config": dict(_keys(config)),
    }


def _origin_of_prompts(config: BenchConfig) -> str:
    """Whether a server can have seen them: never, in a run with the same seed, or in any run."""
    load = config.load
    own = [share.data for share in load.lora_traffic_split or load.traffic_split if share.data]
    for data in (config.data, *own):
        has_own_seed = (data.shared_prefix.seed, data.conversation_replay.seed) != (None, None)
        if data.is_data_set or data.corpus_file_path or has_own_seed:
            return "fixed"
    return "new" if load.base_seed is None else "seeded"


def _keys(section: BaseModel, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in type(section).model_fields.items():
        key, value = prefix + name, getattr(section, name)
        # Keys, tokens and headers are the fields with no `repr`.
        if not field.repr or field.exclude or key in _KEYS_LEFT_OUT or value in (None, [], ""):
            continue
        if name not in section.model_fields_set and key not in _KEYS_ALWAYS:
            continue
        if isinstance(value, Distribution) and value.type == "fixed":
            yield key, value.mean
        elif isinstance(value, BaseModel):
            yield from _keys(value, f"{key}.")
        elif isinstance(value, list):
            yield key, [dict(_keys(v)) if isinstance(v, BaseModel) else v for v in value]
        else:
            yield key, value
