"""Everything that flags can set. Times are in seconds."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from warmroute.config.document import MAX_BYTES
from warmroute.config.pool import Pool
from warmroute.config.tracing import Tracing
from warmroute.core.api.request import DEFAULT_MAX_PAUSE_SECONDS
from warmroute.core.autoscaling.demand import STARTUP_SECONDS, UTILIZATION


@dataclass(frozen=True)
class Recording:
    """Made once, before any workers. The key is never stored, so hashes cannot confirm a guess."""

    descriptor: int
    max_bytes: int
    began_at: float
    key: bytes = field(default_factory=secrets.token_bytes, repr=False)


@dataclass(frozen=True, kw_only=True)
class Settings:
    # Empty for every address, IPv4 and IPv6. So is `metrics_host`.
    host: str = "127.0.0.1"
    port: int = 8080
    metrics_host: str = "127.0.0.1"
    metrics_port: int | None = 9090
    metrics_cert_dir: Path | None = None
    metrics_client_ca_file: Path | None = None
    endpoints_file: Path | None = None
    endpoints_dns: tuple[str, ...] = ()
    pool: Pool | None = None
    store: str = field(default="", repr=False)
    store_channel: str = "warmroute"
    store_keys: tuple[str, ...] = field(default=(), repr=False)
    config_file: Path | None = None
    api_keys: frozenset[bytes] = field(default=frozenset(), repr=False)
    # If it is set, its keys take the place of `api_keys`.
    api_key_file: Path | None = None
    teams_file: Path | None = None
    metrics_token: str = field(default="", repr=False)
    debug_token: str = field(default="", repr=False)
    decisions: int = 1000
    # An open file's descriptor.
    access_log: int | None = None
    recording: Recording | None = None
    otlp_endpoint: str = ""
    tracing: Tracing = field(default_factory=Tracing)
    objectives_file: Path | None = None
    adapters_dir: Path | None = None
    adapters_file: Path | None = None
    backend_key: str = field(default="", repr=False)
    backend_ca_file: Path | None = None
    allow_route: tuple[str, ...] = ()
    name_endpoint: bool = False
    retries: int = 2
    continue_streams: bool = True
    # Seconds between the reads of a stream, after its first token. 0 reads as soon as data comes.
    relay_interval: float = 0.0
    # Load balancers commonly close a connection after 30 or 60 idle seconds. 0 sends none.
    keep_alive_interval: float = 10.0
    max_pause: float = DEFAULT_MAX_PAUSE_SECONDS
    inline_system_messages: bool = False
    connector: str = "nixlv2"
    bootstrap_port: int = 8998
    ttft_target_ms: float | None = None
    tpot_target_ms: float | None = None
    server_startup_time: float = STARTUP_SECONDS
    target_utilization: float = UTILIZATION

    refresh_metrics_interval: float | None = None
    metrics_staleness_threshold: float = 2.0
    health_interval: float = 1.0
    health_timeout: float = 3.0
    connect_timeout: float = 3.0
    response_timeout: float = 600.0
    client_timeout: float = 60.0
    drain_delay: float = 5.0
    # An answer that is not streamed may take as long as `response_timeout`.
    drain_timeout: float = response_timeout

    max_body_bytes: int = 32 << 20
    max_header_bytes: int = 64 << 10
    max_buffered_bytes: int = 512 << 20
    max_continuation_bytes: int = 256 << 20
    max_json_depth: int = 128
    # Twice the token ids of a context of a million tokens.
    max_json_values: int = 1 << 21
    max_config_bytes: int = MAX_BYTES

    @property
    def requires_keys(self) -> bool:
        return bool(self.api_keys or self.api_key_file or self.teams_file)

    @property
    def counts_tokens(self) -> bool:
        """Whether anything needs each request's tokens, so that streams are asked for them."""
        # With a relay interval, a stream's events may not tell how many tokens it had.
        return self.access_log is not None or self.teams_file is not None or self.relay_interval > 0

    @property
    def backend_lines(self) -> bytes:
        """Header lines for the router's own requests to a model server."""
        key = self.backend_key.encode()
        return b"authorization: Bearer %b\r\n" % key if key else b""
