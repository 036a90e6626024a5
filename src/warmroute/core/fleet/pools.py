"""The servers of each base model. Queues, limits and budgets are kept for each such group."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from warmroute.core.api.records import Endpoint
from warmroute.core.api.request import Request
from warmroute.core.fleet.retry_budget import RetryBudget


@dataclass(eq=False)
class ServerGroup:
    # Its base model. "" is the whole fleet, for requests whose base model is not known.
    name: str
    healthy: list[Endpoint] = field(default_factory=list)
    retry_budget: RetryBudget = field(default_factory=RetryBudget)


class _Listed(NamedTuple):
    """What a server's list of models says. Reading one with many adapters takes a while."""

    source: object
    bases: set[str]
    # What its adapters call their base model, which may differ from any name that it lists.
    parents: set[str]


class Groups:
    """Only servers' lists make groups, so clients cannot add any."""

    def __init__(self, endpoints: Mapping[str, Endpoint]) -> None:
        self._endpoints = endpoints
        self._groups: dict[str, ServerGroup] = {}
        # Several names may stand for one group.
        self._by_model: dict[str, ServerGroup] = {}
        self._whole_fleet = self._for_unknown = ServerGroup("")
        self._lists: dict[Endpoint, _Listed] = {}
        # It rises at each change. The groups are worked out again when they are next asked for.
        self.version = 0
        self._built_version = 0

    def changed(self) -> None:
        self.version += 1

    def of(self, request: Request) -> ServerGroup:
        """After `Fleet.resolve`. If there is only one group, every request belongs to it."""
        if self._built_version != self.version:
            self._build()
        return self._by_model.get(request.base_model, self._for_unknown)

    @property
    def by_name(self) -> Mapping[str, ServerGroup]:
        """Empty while no server lists a model."""
        if self._built_version != self.version:
            self._build()
        return self._groups

    def healthy(self, name: str) -> list[Endpoint]:
        """Empty for a group whose servers have all left."""
        group = self.by_name.get(name, None if name else self._whole_fleet)
        return group.healthy if group else []

    def _build(self) -> None:
        self._built_version = self.version
        healthy = self._whole_fleet.healthy = [e for e in self._endpoints.values() if e.healthy]
        may_serve_any = [endpoint for endpoint in healthy if endpoint.models is None]
        # Names that the very same servers list, as with vLLM's --served-model-name, are one group.
        names_of: dict[tuple[Endpoint, ...], list[str]] = defaultdict(list)
        for model, servers in sorted(self._servers_by_model().items()):
            names_of[tuple(servers)].append(model)
        before, self._groups, self._by_model = self._groups, {}, {}
        for members, names in names_of.items():
            group = self._groups[names[0]] = before.get(names[0]) or ServerGroup(names[0])
            group.healthy = [each for each in members if each.healthy] + may_serve_any
            self._by_model |= dict.fromkeys(names, group)
        for listed in self._lists.values():
            for parent in listed.parents:
                self._by_model.setdefault(parent, self._by_model[min(listed.bases)])
        self._for_unknown = self._whole_fleet
        if len(self._groups) == 1:
            (self._for_unknown,) = self._groups.values()
            self._for_unknown.healthy = healthy

    def _servers_by_model(self) -> dict[str, list[Endpoint]]:
        found = defaultdict(list)
        before, self._lists = self._lists, {}
        for endpoint in self._endpoints.values():
            known = before.get(endpoint)
            if known is None or known.source is not endpoint.models:
                known = _read_list(endpoint)
            self._lists[endpoint] = known
            for model in known.bases:
                found[model].append(endpoint)
        return found


def _read_list(endpoint: Endpoint) -> _Listed:
    bases, parents = set(), set()
    for name, entry in (endpoint.models or {}).items():
        if not (parent := entry.get("parent")):
            bases.add(name)
        elif isinstance(parent, str):
            parents.add(parent)
    return _Listed(endpoint.models, bases or parents, parents)
