"""What the workers of one machine tell each other. They run one release, so none has a version."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from warmroute.config.adapters import Catalog
from warmroute.core import Endpoint
from warmroute.core.admission.objectives import Objectives
from warmroute.core.api.health_state import State
from warmroute.core.fleet.drains import Order

# Id, URL, and whether it was removed: its successor may have the same id while it empties.
ServerKey = tuple[str, str, bool]


def key_of(endpoint: Endpoint) -> ServerKey:
    return endpoint.id, endpoint.url, endpoint.health.state is State.REMOVED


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
class CatalogFound:
    catalog: Catalog


@dataclass(frozen=True)
class ModelsChanged:
    """Asks the leader to read a server's list, after a load or unload there."""

    server: ServerKey


@dataclass(frozen=True)
class DrainOrders:
    """For a worker that has just started, which must know them before it takes a request."""

    orders: Mapping[str, Order]


@dataclass(frozen=True)
class FoundQuiet:
    """Asks the leader for quick scrapes."""

    server: ServerKey


@dataclass(frozen=True)
class Finding:
    """What the leader has learned about one server, as a call for each worker's fleet."""

    server: ServerKey
    # A method of `Fleet`, which is pickled by its name, and what follows the endpoint in the call.
    method: Callable[..., None]
    arguments: tuple[object, ...]


@dataclass(frozen=True)
class Asked:
    key: int
    question: object


@dataclass(frozen=True)
class Answered:
    key: int
    answer: object


News = (
    LedgerEvents
    | EndpointsFound
    | ObjectivesFound
    | CatalogFound
    | ModelsChanged
    | DrainOrders
    | FoundQuiet
    | Finding
)
Message = News | Asked | Answered
