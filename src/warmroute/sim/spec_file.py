"""Engine files. `warmroute calibrate` writes version 1, and the named profiles are version 2."""

import json
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, create_model

from warmroute.config.document import Document, read_text
from warmroute.config.validate import validate
from warmroute.core import Parameters
from warmroute.sim.spec import EngineSpec

FORMAT_VERSION = 1
MAX_TOKENS_PER_STEP = 16
MAX_STREAM_INTERVAL = 4096
_NAMES = [field.name for field in fields(EngineSpec)]
# The fields of version 1. The next two, speed and noise, describe a run and are never stored.
_CALIBRATED = _NAMES[: _NAMES.index("speed")]


class _Section(Parameters):
    model_config = ConfigDict(alias_generator=None)


def _calibrated_model() -> Any:
    declared: dict[str, Any] = {}
    for field in fields(EngineSpec)[: len(_CALIBRATED)]:
        if field.type is int:
            declared[field.name] = (int, Field(field.default, ge=1, le=1 << 40))
        else:
            least = 1e-9 if field.name == "step_seconds" else 0
            declared[field.name] = (float, Field(field.default, ge=least, le=1e6))
    return create_model("Engine", __base__=_Section, **declared)


class _Point(_Section):
    tokens: int = Field(ge=1, le=1 << 40)
    seconds: float = Field(ge=-1e6, le=1e6)


def _full_model() -> Any:
    usual = EngineSpec()
    added: dict[str, Any] = {
        "gpus": Annotated[int, Field(ge=1, le=1024)],
        "kv_token_bytes": Annotated[int, Field(ge=1, le=1 << 40)],
        "adapter_cost": Annotated[float, Field(ge=0, le=100)],
        "host_adapters": Annotated[int, Field(ge=0, le=1 << 40)],
        "adapter_read_seconds": Annotated[float, Field(ge=0, le=1e6)],
        "host_cache_tokens": Annotated[int, Field(ge=0, le=1 << 40)],
        "restore_bytes_per_second": Annotated[float, Field(ge=1e3, le=1e18)],
        "lists_host_cache": bool,
        "cache_answers": bool,
        "late_gauges": bool,
        "tokens_per_step": Annotated[float, Field(ge=1, le=MAX_TOKENS_PER_STEP)],
        "stream_interval": Annotated[int, Field(ge=1, le=MAX_STREAM_INTERVAL)],
        "latency_seconds": Annotated[float, Field(ge=0, le=1e6)],
    }
    declared: dict[str, Any] = {name: (kind, getattr(usual, name)) for name, kind in added.items()}
    return create_model("Engine", __base__=_calibrated_model(), bend=(list[_Point], []), **declared)


class _File(_Section):
    version: Literal[1, 2]
    model: str = ""
    source: str = ""
    worst_fit_error: float = 0
    engine: dict[str, Any]


def calibrated(spec: EngineSpec) -> dict[str, float]:
    return {name: getattr(spec, name) for name in _CALIBRATED}


def dumps(spec: EngineSpec, model: str, error: float) -> str:
    content = {
        "version": FORMAT_VERSION,
        "model": model,
        "worst_fit_error": error,
        "engine": calibrated(spec),
    }
    return json.dumps(content, indent=1) + "\n"


def load(path: Path) -> EngineSpec:
    """Raises ConfigError."""
    return loads(read_text(path), str(path))


def loads(text: str, name: str) -> EngineSpec:
    document = Document(text, name)
    file = validate(_File, document.data, document, ())
    model = _full_model() if file and file.version == 2 else _calibrated_model()
    engine = file and validate(model, file.engine, document, ("engine",))
    document.raise_errors()
    assert engine is not None
    values = engine.model_dump()
    bend = tuple((point["tokens"], point["seconds"]) for point in values.pop("bend", ()))
    spec = EngineSpec(**values, bend=bend)
    if spec.block_tokens > spec.cache_tokens or spec.batch_tokens < spec.max_sequences:
        message = "needs block_tokens within cache_tokens, and max_sequences within batch_tokens"
        document.error(("engine",), message)
    if any(before[0] >= after[0] for before, after in pairwise(bend)):
        document.error(("engine", "bend"), "the points must be in rising order of tokens")
    elif any(spec.step_seconds + seconds <= 0 for _, seconds in bend):
        document.error(("engine", "bend"), "a point takes away all of step_seconds, or more")
    document.raise_errors()
    return spec
