"""Which servers can stand in for each other: those of one base model and role."""

from collections.abc import Iterable

from warmroute.core.api.records import Endpoint

ROLE_LABEL = "llm-d.ai/role"


def stages(endpoint: Endpoint) -> set[str]:
    """Its role, as the stages that it runs."""
    role = endpoint.labels.get(ROLE_LABEL) or "decode"
    return {"prefill", "decode"} if role == "both" else set(role.split("-"))


def peers_of(endpoint: Endpoint, among: Iterable[Endpoint]) -> list[Endpoint]:
    """A server that lists no models may have any."""
    own_stages, bases = stages(endpoint), _base_models(endpoint)
    return [
        other
        for other in among
        if other is not endpoint
        and own_stages & stages(other)
        and (not bases or any(_may_have(other, base) for base in bases))
    ]


def is_covered(endpoint: Endpoint, others: Iterable[Endpoint]) -> bool:
    """Whether each of its base models has, for each of its stages, a server among `others`."""
    peers = peers_of(endpoint, others)
    return all(
        any(stage in stages(peer) and (not base or _may_have(peer, base)) for peer in peers)
        for stage in stages(endpoint)
        for base in _base_models(endpoint) or [""]
    )


def _base_models(endpoint: Endpoint) -> list[str]:
    return [name for name, entry in (endpoint.models or {}).items() if not entry.get("parent")]


def _may_have(endpoint: Endpoint, model: str) -> bool:
    return not endpoint.models or model in endpoint.models
