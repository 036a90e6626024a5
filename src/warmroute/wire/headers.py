"""Which headers pass through the router."""

import re
from collections.abc import Mapping

from warmroute.core import Leg, Refusal, Request
from warmroute.core.api.team import Team

# For an objective, a tenant, or a model to rewrite to.
MAX_NAME_CHARS = 256

# On /invocations vLLM reads it in place of the body's `model`. The router sends only its own.
SAGEMAKER_ADAPTER = b"x-amzn-sagemaker-adapter-identifier"

HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
        b"http2-settings",
    }
)

# These name a server to contact. Only the router may set them.
ROUTING = frozenset(
    {
        b"x-prefiller-host-port",
        b"x-encoder-hosts-ports",
        b"x-kv-cache-source-host-port",
        b"x-data-parallel-host-port",
        b"x-data-parallel-rank",
        b"x-gateway-destination-endpoint",
        b"x-gateway-destination-endpoint-scores",
        b"x-gateway-destination-endpoint-served",
        b"x-gateway-destination-endpoint-subset",
        b"x-llm-d-request-dropped-reason",
        b"x-sgl-supernode-peer",
    }
)
# Each of SGLang's overrides replaces a field of the body. The others are for TensorRT-LLM's router.
_ROUTING_PREFIXES = (b"x-override-", b"x-trtllm-")
# With it SGLang unpacks a body, which the router could then not have checked.
_UNPACK = b"x-body-compressed"

# Removed from a team's request: a place in the engine's queue, and a session without an owner.
NOT_FOR_TEAMS = frozenset(
    {b"x-vllm-priority", b"x-sgl-routing-key", b"x-amzn-sagemaker-session-id"}
)
# The engines' names for a conversation's id. A team's are kept apart from those of other teams.
_SESSIONS = frozenset(
    {b"x-session-id", b"x-correlation-id", b"x-session-affinity", b"x-multi-turn-session-id"}
)

# These are addressed to the router, under llm-d's current and earlier names.
TARGETS = frozenset(
    {b"x-llm-d-slo-ttft-ms", b"x-llm-d-slo-tpot-ms", b"x-slo-ttft-ms", b"x-slo-tpot-ms"}
)
OURS = TARGETS | frozenset(
    {
        b"x-llm-d-inference-objective",
        b"x-llm-d-inference-fairness-id",
        b"x-llm-d-model-name-rewrite",
        b"x-gateway-inference-objective",
        b"x-gateway-inference-fairness-id",
        b"x-gateway-model-name-rewrite",
    }
)
CONSUMED = OURS | frozenset(
    {
        SAGEMAKER_ADAPTER,
        b"x-llm-d-video-fps",
        b"x-llm-d-video-duration-seconds",
        b"x-llm-d-video-resolution",
    }
)

# Without accept-encoding the reply comes uncompressed, so its usage can be read.
_REPLACED = frozenset({b"host", b"content-length", b"expect", b"accept-encoding", b"x-request-id"})
_NOT_FORWARDED = HOP_BY_HOP | ROUTING | CONSUMED | _REPLACED | {_UNPACK}
_NOT_RELAYED = HOP_BY_HOP | {b"content-length", b"x-request-id"}
_UNSAFE = re.compile(r"[^ -~]")


def read_ours(request: Request, priorities: Mapping[str, int]) -> str:
    """Fills in its own latency targets, priority and tenant. Gives the model to rewrite it to."""
    request.ttft_target = _target(request, "ttft") or request.ttft_target
    request.tpot_target = _target(request, "tpot") or request.tpot_target
    request.priority = priorities.get(_name(request, "inference-objective"), 0)
    request.tenant = _name(request, "inference-fairness-id") or request.tenant
    return _name(request, "model-name-rewrite")


def read_within(request: Request, priorities: Mapping[str, int], team: Team) -> str:
    """`read_ours` for a team's request, whose headers can only ask for less than the key gives."""
    ttft, tpot = request.ttft_target, request.tpot_target
    model = read_ours(request, priorities)
    # No target at all is the loosest.
    request.ttft_target = ttft and max(ttft, request.ttft_target)
    request.tpot_target = tpot and max(tpot, request.tpot_target)
    asked = priorities.get(_name(request, "inference-objective"), team.priority)
    request.priority, request.tenant = min(asked, team.priority), team.name
    return model


def confine(given: dict[bytes, bytes], team: Team) -> None:
    """Edits the headers of a team's request."""
    for name in NOT_FOR_TEAMS:
        given.pop(name, None)
    for name in _SESSIONS:
        if session := given.get(name):
            given[name] = team.scoped(session.decode("latin-1")).encode("latin-1")


def refuse_websocket(given: Mapping[bytes, bytes]) -> None:
    """At 426 Codex changes to HTTP at once. After any other status it first tries again."""
    if b"websocket" in given.get(b"upgrade", b"").lower():
        raise Refusal(426, "websocket_not_supported", "WebSockets are not served. Use HTTP.")


def reserved(given: Mapping[bytes, bytes]) -> set[bytes]:
    """Those that only the router may send to an engine."""
    return {
        name for name in given if name in ROUTING or name.startswith((*_ROUTING_PREFIXES, _UNPACK))
    }


def _name(request: Request, kind: str) -> str:
    text = request.header(f"x-llm-d-{kind}") or request.header(f"x-gateway-{kind}")
    if len(text) > MAX_NAME_CHARS:
        raise Refusal(400, "invalid_header", f"x-llm-d-{kind} exceeds {MAX_NAME_CHARS} bytes.")
    return text.encode("latin-1").decode("utf-8", "replace")


def _target(request: Request, kind: str) -> float:
    for name in (f"x-llm-d-slo-{kind}-ms", f"x-slo-{kind}-ms"):
        if text := request.header(name):
            if not re.fullmatch(r"[0-9]{1,7}(\.[0-9]{1,20})?", text):
                message = f"{name} must be a number of milliseconds below 10,000,000."
                raise Refusal(400, "invalid_header", message)
            return float(text) / 1000
    return 0.0


def for_sidecar(leg: Leg) -> dict[str, str]:
    """The headers that tell a sidecar which helpers to use."""
    cycle = leg.cycle
    named = {
        "x-prefiller-host-port": cycle.prefill.address if cycle.prefill else "",
        "x-encoder-hosts-ports": ",".join(encoder.address for encoder in cycle.encoders),
        "x-kv-cache-source-host-port": cycle.kv_source.address if cycle.kv_source else "",
        "x-data-parallel-host-port": leg.endpoint.address if cycle.primary_port else "",
    }
    return {name: value for name, value in named.items() if value}


def forwarded(headers: Mapping[bytes, bytes], traceparent: str = "") -> bytes:
    """The lines of a client's headers that go on to the server."""
    drop = _NOT_FORWARDED
    if traceparent:
        headers = {**headers, b"traceparent": traceparent.encode()}
    if b"connection" in headers:
        drop = _with_named(drop, headers[b"connection"])
    return b"".join(
        [
            b"%b: %b\r\n" % pair
            for pair in headers.items()
            if pair[0] not in drop and not pair[0].startswith(_ROUTING_PREFIXES)
        ]
    )


def relayed(headers: list[tuple[bytes, bytes]], connection: bytes) -> bytes:
    """The lines of a server's headers that go back to the client."""
    drop = _with_named(_NOT_RELAYED, connection) if connection else _NOT_RELAYED
    return b"".join([b"%b: %b\r\n" % pair for pair in headers if pair[0] not in drop])


def safe(headers: Mapping[str, str]) -> dict[str, bytes]:
    """Headers of our own. Whatever text they were given, each stays one line."""
    return {_UNSAFE.sub("?", k): _UNSAFE.sub("?", v).encode() for k, v in headers.items()}


def lines(headers: Mapping[str, str]) -> bytes:
    return b"".join(b"%b: %b\r\n" % (name.encode(), value) for name, value in safe(headers).items())


def _with_named(drop: frozenset[bytes], connection: bytes) -> frozenset[bytes]:
    if connection in (b"keep-alive", b"close"):
        return drop
    return drop.union(name.strip() for name in connection.lower().split(b","))
