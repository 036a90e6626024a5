"""The engine file that `warmroute calibrate` writes."""

import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field, create_model

from warmroute.config.document import Document, read_text
from warmroute.config.validate import validate
from warmroute.core import Parameters
from warmroute.sim.spec import EngineSpec

FORMAT_VERSION = 1
# These describe a run, not a server.
_NOT_STORED = ("speed", "noise")


class _Section(Parameters):
    model_config = ConfigDict(alias_generator=None)


def _engine_model() -> Any:
    declared: dict[str, Any] = {}
    for field in fields(EngineSpec):
        if field.type is int:
            declared[field.name] = (int, Field(field.default, ge=1, le=1 << 40))
        elif field.name not in _NOT_STORED:
            least = 1e-9 if field.name == "step_seconds" else 0
            declared[field.name] = (float, Field(field.default, ge=least, le=1e6))
    return create_model("Engine", __base__=_Section, **declared)


class _File(_Section):
    version: Literal[1]
    model: str = ""
    worst_fit_error: float = 0
    engine: dict[str, Any]


def dumps(spec: EngineSpec, model: str, error: float) -> str:
    engine = {name: value for name, value in asdict(spec).items() if name not in _NOT_STORED}
    content = {
        "version": FORMAT_VERSION,
        "model": model,
        "worst_fit_error": error,
        "engine": engine,
    }
    return json.dumps(content, indent=1) + "\n"


def load(path: Path) -> EngineSpec:
    """Raises ConfigError."""
    document = Document(read_text(path), str(path))
    file = validate(_File, document.data, document, ())
    engine = file and validate(_engine_model(), file.engine, document, ("engine",))
    document.raise_errors()
    assert engine is not None
    spec = EngineSpec(**engine.model_dump())
    if spec.block_tokens > spec.cache_tokens or spec.batch_tokens < spec.max_sequences:
        message = "needs block_tokens within cache_tokens, and max_sequences within batch_tokens"
        document.error(("engine",), message)
    document.raise_errors()
    return spec
