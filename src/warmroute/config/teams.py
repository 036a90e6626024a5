"""The teams file and the file of plain API keys. No message about either quotes a key."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Literal

from pydantic import Field, field_validator

from warmroute.config import cuts
from warmroute.config.document import ConfigError, Document, Place, Problem, printable
from warmroute.config.validate import fields, validate, without_secrets
from warmroute.core import Parameters
from warmroute.core.api.parameters import Quantity
from warmroute.core.api.team import DEFAULT_CACHED_TOKEN_WEIGHT, Team

# Each is a label value of several metrics.
MAX_TEAMS = 1000
_NAME = re.compile(r"\w([\w .@/&-]{0,62}\w)?")
# The fields whose default may give a team more than its owner meant to write.
_LIMITS = (
    "priority",
    "ttftTargetMs",
    "tpotTargetMs",
    "tokensPerMinute",
    "maxOpenRequests",
    "cachedTokenWeight",
)
_HASH_PREFIX = "sha256:"
_HASH = re.compile(r"[0-9a-fA-F]{64}")
_KEY = re.compile(r"[!-~]+")
_TEAMS_FIELD = re.compile(r"""\b(teams|keys)["']? ?:""", re.IGNORECASE)
# What hashing an unset shell variable gives.
_HASHES_OF_NOTHING = (sha256(b"").digest(), sha256(b"\n").digest())


@dataclass(frozen=True)
class Teams:
    listed: Sequence[Team] = ()
    # By the SHA-256 digest of a key.
    by_key: Mapping[bytes, Team] = field(default_factory=dict, repr=False)
    # False if its file would look the same had it lost its last lines.
    is_surely_whole: bool = True


class _Entry(Parameters):
    name: str
    keys: list[Any]
    priority: int = Field(0, ge=-(1 << 31), lt=1 << 31, strict=True)
    models: list[str] | None = None
    ttft_target_ms: float | None = Field(None, gt=0, lt=1e7)
    tpot_target_ms: float | None = Field(None, gt=0, lt=1e7)
    tokens_per_minute: Quantity | None = None
    cached_token_weight: float = Field(DEFAULT_CACHED_TOKEN_WEIGHT, ge=0, le=1, strict=True)
    max_open_requests: int | None = Field(None, ge=1, strict=True)
    share_cache: Any = False

    @field_validator("share_cache")
    @classmethod
    def _check_sharing(cls, shares: object) -> bool | frozenset[str]:
        if isinstance(shares, list) and all(isinstance(model, str) for model in shares):
            return frozenset(shares)
        if shares is not None and not isinstance(shares, bool):
            raise ValueError("should be true, false or a list of models")
        return bool(shares)

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not _NAME.fullmatch(name := unicodedata.normalize("NFC", name)):
            raise ValueError("should be 1 to 64 letters and digits, with spaces or _.-@/& between")
        return name

    @field_validator("tokens_per_minute", mode="before")
    @classmethod
    def _check_spelling(cls, rate: object) -> object:
        # 600.000 may be six hundred thousand, and 1m is a thousandth to Kubernetes.
        if isinstance(rate, float) or not re.fullmatch(r"[1-9]\d*|[\d.]+[kKMG]", str(rate)):
            raise ValueError("should be a whole number above 0, such as 600000, 600k or 1.5M")
        return rate

    @field_validator("tokens_per_minute")
    @classmethod
    def _check_rate(cls, rate: int) -> int:
        if not rate:
            raise ValueError("should be above 0")
        return rate


class _File(Parameters):
    # They differ only in that version 2 must mark its end.
    version: Literal[1, 2]
    teams: list[Any] = Field(max_length=MAX_TEAMS)


def digest(key: bytes) -> bytes:
    """Keys are looked up by this, so the time that a lookup takes says nothing about one."""
    return sha256(key).digest()


def is_teams_file(text: str) -> bool:
    """By its look alone, so that a broken one is still reported without its keys."""
    return "EndpointPickerConfig" not in text and _TEAMS_FIELD.search(text) is not None


def from_text(text: str, name: str) -> Teams:
    """Raises ConfigError. One bad entry spoils the file, as skipping it would lock a team out."""
    try:
        return _read(Document(text, name), cuts.marks_its_end(text))
    except ConfigError as error:
        known = {*fields(_File), *fields(_Entry)}
        raise ConfigError(without_secrets(each, known) for each in error.problems) from None


def keys_from_text(text: str, name: str) -> frozenset[bytes]:
    """The keys of a file that has one on each line. Raises ConfigError."""
    keys = [line.strip() for line in text.splitlines()]
    for line, key in enumerate(keys, 1):
        if not (key.isascii() and key.isprintable()):
            raise ConfigError([Problem(name, line, (), "a key must be one line of ASCII text")])
    return frozenset(key.encode() for key in keys if key)


def describe(teams: Teams) -> str:
    """A line for each team."""
    keys = Counter(team.name for team in teams.by_key.values())
    lines = []
    for team in teams.listed:
        models = "all" if team.models is None else ", ".join(sorted(team.models)) or "none"
        facts = [f"keys: {keys[team.name]}", f"priority: {team.priority}", f"models: {models}"]
        optional = {
            "tokens a minute": team.tokens_per_minute,
            "open requests": team.max_open_requests,
            "TTFT target in ms": team.ttft_target * 1000,
            "TPOT target in ms": team.tpot_target * 1000,
        }
        facts += [f"{what}: {value:,.12g}" for what, value in optional.items() if value]
        if team.cached_token_weight != DEFAULT_CACHED_TOKEN_WEIGHT:
            facts.append(f"weight of cached tokens: {team.cached_token_weight:g}")
        if shares := team.shares_cache:
            shared = "all models" if shares is True else ", ".join(sorted(shares))
            facts.append(f"shares the cache of: {shared}")
        lines.append(printable(f"{team.name} ({'; '.join(facts)})"))
    return "\n".join(lines) or "No teams."


def _read(document: Document, marks_its_end: bool) -> Teams:
    if document.data is None:  # Also what a reader sees while an editor is saving.
        document.error((), "is empty", 'For no teams, write "version: 1" and "teams: []".')
        document.raise_errors()
    file = validate(_File, document.data, document, ())
    if file and file.version > 1 and not marks_its_end:
        message = "may be cut short, as it lacks the mark of its end"
        document.error((), message, f'If it is whole, end it with a line "{cuts.END_MARK}".')
    teams: dict[str, Team] = {}
    by_key: dict[bytes, Team] = {}
    for index, raw in enumerate(file.teams if file else ()):
        place = ("teams", index)
        if not (entry := validate(_Entry, _with_empty_lists(raw), document, place)):
            continue
        _refuse_empty_limits(raw, document, place)
        team = _team(entry)
        if teams.setdefault(team.name, team) is not team:
            document.error((*place, "name"), "an earlier team has the same name")
        for number, key in enumerate(entry.keys):
            where = (*place, "keys", number)
            found = _digest_of(key, document, where)
            if found and (first := by_key.setdefault(found, team)) is not team:
                message = f"is also a key of the team {first.name}"
                document.error(where, message, "A key can belong to only one team.")
    document.raise_errors()
    return Teams(list(teams.values()), by_key, marks_its_end)


def _with_empty_lists(raw: object) -> object:
    """Deleting a list's last line leaves null. That must mean none, and not the default of all."""
    if not isinstance(raw, dict):
        return raw
    lists = ("keys", "models")
    return {k: [] if v is None and k.lower() in lists else v for k, v in raw.items()}


def _refuse_empty_limits(raw: dict[str, object], document: Document, place: Place) -> None:
    """An unset template variable or a cut leaves null, which must not lift the limit."""
    empty = {name.lower() for name, value in raw.items() if value is None}
    for name in _LIMITS:
        if name.lower() in empty:
            hint = "Give it one, or remove the field to get the default."
            document.error((*place, name), "has no value", hint)


def _team(entry: _Entry) -> Team:
    return Team(
        entry.name,
        entry.priority,
        None if entry.models is None else frozenset(entry.models),
        (entry.ttft_target_ms or 0) / 1000,
        (entry.tpot_target_ms or 0) / 1000,
        entry.tokens_per_minute or 0,
        entry.max_open_requests or 0,
        entry.share_cache,
        cached_token_weight=entry.cached_token_weight,
    )


def _digest_of(key: object, document: Document, place: Place) -> bytes | None:
    if not isinstance(key, str):  # YAML reads 0123 as 83.
        hint = "Put it in quotes. A hash has no space after sha256:."
        document.error(place, "should be text", hint)
    elif not _KEY.fullmatch(key := key.strip()):
        document.error(place, "should be one or more ASCII characters, with no space")
    elif not key.lower().startswith(_HASH_PREFIX):
        return digest(key.encode())
    elif not _HASH.fullmatch(digits := key[len(_HASH_PREFIX) :]):
        document.error(place, f"should have 64 hexadecimal digits after {_HASH_PREFIX}")
    elif bytes.fromhex(digits) in _HASHES_OF_NOTHING:
        document.error(place, "is the hash of an empty key")
    else:
        return bytes.fromhex(digits)
    return None
