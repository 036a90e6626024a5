"""Tells the kind of a user's file by its look, so that a broken one still goes to its reader."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from warmroute.backends.adapter_folder import CONFIG
from warmroute.config import teams
from warmroute.config.document import ConfigError, Document
from warmroute.workload import reader, session_files
from warmroute.workload.rows import Text, TraceError

# The first that has one of a file's top-level keys is its kind. Those that hold secrets come first,
# as only their readers take care to quote nothing.
_BY_KEYS = {
    "teams": ("teams",),
    "bench": ("load", "loadgen", "server", "api", "tokenizer"),
    "config": ("apiversion", "plugins", "schedulingprofiles"),
    "endpoints": ("endpoints",),
    "adapters": ("adapters",),
    "engine": ("engine",),
    "adapter-config": ("peft_type", "base_model_name_or_path"),
}
_OBJECT_KINDS = re.compile(
    r"""\bkind["']?:\s*["']?(InferenceObjective|InferenceModelRewrite|List)\b""", re.I
)
_KEY = re.compile(r"""(?:^|[{,])\s*["']?(\w+)["']? ?:""", re.MULTILINE)
_COMMENT = re.compile(r"(?:^|\s)#.*")
# What base64, hexadecimal digits and the usual prefixes are made of.
_SECRET = re.compile(r"[\w.~+/=:-]+", re.ASCII)


def of_path(path: Path) -> str:
    """Of what may be too large to read as text. Otherwise ""."""
    if path.is_dir() and ((path / CONFIG).exists() or any(path.glob(f"*/{CONFIG}"))):
        return "adapters-dir"
    if session_files.holds_sessions(path):
        return "sessions"
    if path.suffix.lower() == ".parquet":
        return "trace"
    if path.is_file():
        with suppress(TraceError), reader.opened(path) as text:
            return "trace" * bool(reader.format_name(text))
    return ""


def of_text(text: str) -> str:
    """Or "" if nothing tells."""
    with suppress(TraceError):
        if reader.format_name(Text.of(text.encode(errors="replace"))):
            return "trace"
    plain = _COMMENT.sub("", text)
    keys = _top_keys(text) or {key.lower() for key in _KEY.findall(plain)}
    kind = next((kind for kind, marks in _BY_KEYS.items() if any(m in keys for m in marks)), "")
    if kind in ("", "config") and _OBJECT_KINDS.search(plain):
        return "objectives"
    if kind:
        return kind
    if teams.is_teams_file(plain):
        return "teams"
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return "keys" * (bool(lines) and all(map(_may_be_key, lines)))


def _top_keys(text: str) -> Collection[str]:
    with suppress(ConfigError):
        mappings = [each for each in Document(text, "", many=True).data if isinstance(each, dict)]
        return {key.lower() for mapping in mappings for key in mapping}
    return ()


def _may_be_key(line: str) -> bool:
    is_address = "://" in line or re.search(r":\d{0,5}$", line)
    return bool(_SECRET.fullmatch(line)) and not is_address and line not in ("---", "...")
