"""What the workers of one machine tell each other. They run one release, so none has a version."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from warmroute.core import Endpoint, Metrics
from warmroute.core.objectives import Objectives


@dataclass(frozen=True)
class LedgerEvents:
    """A peer message, as replicas exchange them too."""

    data: bytes


@dataclass(frozen=True)
class EndpointsFound:
    endpoints: Sequence[Endpoint]


@dataclass(frozen=True)
class ObjectivesFound:
    objectives: Objectives


@dataclass(frozen=True)
class PassedCheck:
    endpoint_id: str
    at: float


@dataclass(frozen=True)
class Ejected:
    endpoint_id: str
    trouble: str
    cache_lost: bool


@dataclass(frozen=True)
class ModelsListed:
    endpoint_id: str
    models: Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Scraped:
    endpoint_id: str
    metrics: Metrics
    at: float
    next_due_at: float


@dataclass(frozen=True)
class Asked:
    key: int
    question: object


@dataclass(frozen=True)
class Answered:
    key: int
    answer: object


# What the leader has learned about one server.
Finding = PassedCheck | Ejected | ModelsListed | Scraped
News = LedgerEvents | EndpointsFound | ObjectivesFound | Finding
Message = News | Asked | Answered
