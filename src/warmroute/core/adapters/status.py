"""The controller's state as plain data. `dataclasses.asdict` makes it fit for JSON."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(slots=True)
class Counters:
    """Since this process started, and of its own commands and requests only."""

    # By the value of each command's `Result`.
    loads: Counter[str] = field(default_factory=Counter)
    unloads: Counter[str] = field(default_factory=Counter)
    # Of the loads that succeeded.
    load_seconds: float = 0.0
    # Times that a request waited in the router for a load, and how long in all.
    load_waits: int = 0
    load_wait_seconds: float = 0.0
    # Requests that were sent to a server whose adapter slots were all taken by others.
    slot_waits: int = 0


@dataclass(frozen=True, slots=True)
class VersionStatus:
    engine_name: str
    # Empty for a version that is known only from a server's list.
    fingerprint: str
    path: str
    # "serving", "next" until it has loaded somewhere, or "old".
    role: str
    servers: list[str]
    # No server can read `path` any more, for this or any other adapter.
    safe_to_delete: bool


@dataclass(frozen=True, slots=True)
class AdapterStatus:
    name: str
    # "idle" (loaded nowhere), "loading", "ready", "updating", "failed", "retiring" or "retired".
    state: str
    # These four are of the version that new requests get, and empty once there is none.
    version: str
    path: str
    base_model: str
    servers: list[str]
    min_copies: int
    # This process's requests so far, and every router's requests that are on servers now.
    requests: int
    in_flight: int
    last_error: str
    # It is retired, and that holds for all of its versions.
    safe_to_delete: bool
    versions: list[VersionStatus]
