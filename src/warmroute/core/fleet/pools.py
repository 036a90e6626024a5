"""Which servers can stand in for each other: those of one base model, and of one role."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from warmroute.core.api.records import Endpoint
from warmroute.core.api.request import Request
from warmroute.core.fleet.models import Meaning
from warmroute.core.fleet.retry_budget import RetryBudget

ROLE_LABEL = "llm-d.ai/role"
# The role of a server that has no label.
BOTH = "both"


@dataclass(eq=False)
class ModelPool:
    """The servers that list a base model. Queues, limits and budgets are kept for each pool."""

    # Its base model. "" is the whole fleet, for requests whose base model is not known.
    name: str
    members: list[Endpoint] = field(default_factory=list)
    # Also those whose list has not been read, since they may have the model.
    healthy: list[Endpoint] = field(default_factory=list)
    retry_budget: RetryBudget = field(default_factory=RetryBudget)


class ModelPools:
    """Only servers' lists make pools, so clients cannot add any.

    A server is a member of the pool of each base model that it lists. For its speed and for
    autoscaling it must count once, and `endpoint.pool` is where it does.
    """

    def __init__(self) -> None:
        # Empty while no server lists a model.
        self.by_name: dict[str, ModelPool] = {}
        # Several names may stand for one pool.
        self._by_model: dict[str, ModelPool] = {}
        self._whole_fleet = self._for_unknown = ModelPool("")
        # It rises at each change.
        self.version = 0

    def of(self, request: Request) -> ModelPool:
        """After `Fleet.resolve`. If there is only one pool, every request belongs to it."""
        return self._by_model.get(request.base_model, self._for_unknown)

    def healthy(self, name: str) -> list[Endpoint]:
        """Empty for a pool whose servers have all left."""
        pool = self.by_name.get(name, None if name else self._whole_fleet)
        return pool.healthy if pool else []

    def counted_as(self, model: str) -> str:
        """The name under which this model's servers are counted. "" if none lists it."""
        pool = self._by_model.get(model)
        if pool is None:
            return ""
        names = {member.pool.name for member in pool.members}
        return pool.name if pool.name in names else min(names)

    def regroup(self, adapters: Mapping[Endpoint, Mapping[str, Meaning]]) -> None:
        """Takes every server, with the adapters that it lists. Call `set_healthy` next."""
        # What adapters call their base model may differ from any name that their server lists.
        parents = {e: {base for base, _ in own.values() if base} for e, own in adapters.items()}
        models = {e: frozenset(e.base_models or parents[e]) for e in adapters}
        self._make_pools(models)
        lists = set(models.values()) - {frozenset()}
        pool_of = {names: self._by_model[_main_name(names, lists)] for names in lists}
        for endpoint, names in models.items():
            endpoint.pool = pool = pool_of.get(names, self._whole_fleet)
            for parent in parents[endpoint]:
                self._by_model.setdefault(parent, pool)

    def set_healthy(self, healthy: list[Endpoint]) -> None:
        self.version += 1
        may_serve_any = [endpoint for endpoint in healthy if endpoint.models is None]
        for pool in self.by_name.values():
            pool.healthy = [each for each in pool.members if each.healthy] + may_serve_any
        self._whole_fleet.healthy = self._for_unknown.healthy = healthy

    def _make_pools(self, models: Mapping[Endpoint, Iterable[str]]) -> None:
        """Names that the very same servers list, as with vLLM's --served-model-name, share one."""
        servers_of = defaultdict(list)
        for endpoint, names in models.items():
            for name in names:
                servers_of[name].append(endpoint)
        first_name: dict[tuple[Endpoint, ...], str] = {}
        before, self.by_name, self._by_model = self.by_name, {}, {}
        for name, servers in sorted(servers_of.items()):
            if (first := first_name.setdefault(tuple(servers), name)) == name:
                pool = self.by_name[name] = before.get(name) or ModelPool(name)
                pool.members = servers
            self._by_model[name] = self.by_name[first]
        self._for_unknown = self._whole_fleet
        if len(self.by_name) == 1:
            (self._for_unknown,) = self.by_name.values()


def _main_name(names: frozenset[str], lists: Iterable[frozenset[str]]) -> str:
    """A server that lists all that another does, and more, runs that model under more names.

    One name in common says less: servers of different models may share an alias.
    """
    _, name = min((len(other), min(other)) for other in lists if other <= names)
    return name


def role_of(endpoint: Endpoint) -> str:
    return endpoint.labels.get(ROLE_LABEL) or BOTH


def stages(endpoint: Endpoint) -> set[str]:
    """What it runs of a split request. A server with no label is never asked only to prefill."""
    role = endpoint.labels.get(ROLE_LABEL) or "decode"
    return {"prefill", "decode"} if role == BOTH else set(role.split("-"))


def peers_of(endpoint: Endpoint, among: Iterable[Endpoint]) -> list[Endpoint]:
    """Those that share a stage and a pool with it. A server that lists no models may have any."""
    own_stages, bases = stages(endpoint), endpoint.base_models
    return [
        other
        for other in among
        if other is not endpoint
        and own_stages & stages(other)
        and (not bases or any(_may_have(other, base) for base in bases))
    ]


def is_covered(endpoint: Endpoint, others: Iterable[Endpoint]) -> bool:
    """Whether each of its base models has, for each of its stages, a server among `others`."""
    return not uncovered(endpoint, endpoint.base_models, others)


def uncovered(endpoint: Endpoint, models: Iterable[str], others: Iterable[Endpoint]) -> list[str]:
    """Those of `models` for which no other server could run one of its stages. "" is any model."""
    peers = [(other, stages(other)) for other in others if other is not endpoint]
    return [
        model
        for model in list(models) or [""]
        if not all(
            any(stage in runs and (not model or _may_have(peer, model)) for peer, runs in peers)
            for stage in stages(endpoint)
        )
    ]


def _may_have(endpoint: Endpoint, model: str) -> bool:
    return not endpoint.models or model in endpoint.models
