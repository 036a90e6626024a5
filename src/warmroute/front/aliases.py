"""Model rewrites as they apply to the fleet of the moment."""

import logging
from collections.abc import Mapping
from typing import Any

from warmroute.core import Request
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.core.scheduling import candidates
from warmroute.wire import conversations, stored_ids
from warmroute.wire.body import Body

log = logging.getLogger(__name__)


class Aliases:
    def __init__(self, dispatcher: Dispatcher, max_json_depth: int) -> None:
        self._dispatcher, self._depth = dispatcher, max_json_depth
        # The targets that were warned about, since `_rules` came into force.
        self._missing: set[str] = set()
        self._rules = dispatcher.objectives.rewrites

    def target(self, request: Request, data: Body) -> str:
        """The model to serve in place of the request's, or "" if no rule matches."""
        objectives = self._dispatcher.objectives
        if not (split := objectives.split_for(request.model)):
            return ""
        if objectives.rewrites is not self._rules:
            self._rules, self._missing = objectives.rewrites, set()
        # With no target left, the engine can judge: it may load adapters that it does not list.
        split = split.among(self._check) or split.among(bool) or split
        if request.stored_path and (holder := candidates.holder(self._dispatcher.fleet, request)):
            split = split.among((holder.endpoints[0].models or {}).__contains__) or split
        if version := request.chain_version:
            split = split.among(lambda name: stored_ids.version_of(name) == version) or split
        if len(split.models) == 1:
            model = split.models[0]
        else:
            model = split.pick(conversations.key(request, data, self._depth))
        if request.needs_stored_id:
            request.chain_version = stored_ids.version_of(model)
        return model

    def models(self) -> list[Mapping[str, Any]]:
        """The fleet's models, and then each alias, described as its heaviest listed target is."""
        entries = self._dispatcher.fleet.models()
        listed = {entry.get("id"): entry for entry in entries}
        for alias, split in self._dispatcher.objectives.rewrites.items():
            usable = split.among(lambda name: name in listed or _adapter_in(name) in listed)
            if alias and usable and alias not in listed:
                name = usable.models[usable.weights.index(max(usable.weights))]
                entries.append({**(listed.get(name) or listed[_adapter_in(name)]), "id": alias})
        return entries

    def _check(self, target: str) -> bool:
        """Whether it is served. Warns once each time that it goes missing."""
        fleet = self._dispatcher.fleet
        if fleet.lists(target) or fleet.lists(_adapter_in(target)) or fleet.may_serve(target):
            self._missing.discard(target)
            return True
        if target not in self._missing:
            self._missing.add(target)
            log.warning(
                "no server has %r, a target of a model rewrite; the rule's other targets get "
                "its share, if any of them is served",
                target,
            )
        return False


def _adapter_in(model: str) -> str:
    """SGLang selects an adapter as base:adapter, but lists the two apart."""
    return model.partition(":")[2]
