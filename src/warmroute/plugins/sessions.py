"""What the session affinity scorer and filter share: which endpoint a session is pinned to."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import Field
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from warmroute.core import Cycle, Endpoint, Leg, Parameters, Plugin, Request, Wiring
from warmroute.core.api.parameters import ignored
from warmroute.core.api.shares import SharedTable

HEADER_NAME = r"^[A-Za-z0-9_.-]+$"


class TokenConfig(Parameters):
    header: str = Field(
        "x-session-token", pattern=HEADER_NAME, description="Carries the token both ways."
    )


class Source(Parameters):
    header: str = Field("", description="A request header that holds the session id.")
    attribute: Any = ignored("only headers are read")
    producer: Any = ignored("only headers are read")


class IdConfig(Parameters):
    sources: list[Source] = Field(
        default_factory=list,
        description="The first that has a value wins. With none, the request's own session.",
    )
    eviction_ttl_seconds: float = Field(300, gt=0, description="An unused pin lasts this long.")
    eviction_sweep_seconds: Any = ignored("pins expire as they are read")
    max_sessions: int = Field(100_000, gt=0, description="The oldest pins go beyond this.")


class SessionAffinity(Plugin):
    sees_peers = True

    class Params(Parameters):
        strategy: Literal["encoded_endpoint_header", "session_id"] = Field(
            "encoded_endpoint_header",
            description="Clients echo a token from the reply, or name their own session.",
        )
        profile_name: str = Field("", description="Whose pick is pinned; by default the primary.")
        encoded_endpoint_header_config: TokenConfig = Field(default_factory=TokenConfig)
        session_id_config: IdConfig = Field(default_factory=IdConfig)

    params: Params

    def setup(self, wiring: Wiring) -> None:
        if self.params.profile_name and self.params.profile_name not in wiring.profiles:
            raise ValueError(f'profileName "{self.params.profile_name}" is not a profile')
        self._by_id = self.params.strategy == "session_id"
        self._header = self.params.encoded_endpoint_header_config.header
        self._pins = SharedTable[int, tuple[str, float]](self.params.session_id_config.max_sessions)

    def inherit(self, old: Self) -> None:
        self._pins = old._pins
        self._pins.shares.capacity = self.params.session_id_config.max_sessions

    def pinned(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> Endpoint | None:
        if self._by_id:
            token = self._pin(self._session(cycle.request), cycle.now)
        else:
            token = cycle.request.header(self._header)
        return next((e for e in endpoints if self._token(e) == token), None) if token else None

    def on_send(self, leg: Leg) -> None:
        cycle = leg.cycle
        if (
            leg.remote
            or not self._by_id
            or leg.profile != (self.params.profile_name or cycle.primary)
        ):
            return
        if (session := self._session(cycle.request)) is None:
            return
        # A session that load pushed elsewhere keeps its pin while its server is a candidate.
        if self.pinned(cycle, cycle.results[leg.profile].survivors) in (None, leg.endpoint):
            self._set_pin(session, leg)

    def share(self, leg: Leg) -> bytes:
        session = self._session(leg.cycle.request) if self._by_id else None
        pinned_here = self._pin(session, leg.sent_at) == self._token(leg.endpoint)
        return session.to_bytes(16) if session and pinned_here else b""

    def adopt(self, leg: Leg, data: bytes) -> None:
        if data:
            self._set_pin(int.from_bytes(data), leg)

    def on_response(self, leg: Leg, headers: dict[str, str]) -> None:
        result = leg.cycle.results.get(self.params.profile_name or leg.cycle.primary)
        if not self._by_id and result and result.picks:
            headers[self._header] = self._token(result.picks[0])

    def _set_pin(self, session: int, leg: Leg) -> None:
        self._pins.put(leg.cycle.request.team, session, (self._token(leg.endpoint), leg.sent_at))

    def _session(self, request: Request) -> int | None:
        given = (request.header(source.header) for source in self.params.session_id_config.sources)
        if not (name := next(filter(None, given), request.session)):
            return None
        # Hashed, since a long id must not cost more memory.
        return xxh3_128_intdigest(name.encode(), xxh3_64_intdigest(request.team.encode()))

    def _pin(self, session: int | None, now: float) -> str:
        if session is None or session not in self._pins.entries:
            return ""
        token, used_at = self._pins.entries[session]
        return token if now - used_at <= self.params.session_id_config.eviction_ttl_seconds else ""

    def _token(self, endpoint: Endpoint) -> str:
        if SessionAffinity not in endpoint.state:
            endpoint.state[SessionAffinity] = b64encode(endpoint.id.encode()).decode()
        token: str = endpoint.state[SessionAffinity]
        return token
