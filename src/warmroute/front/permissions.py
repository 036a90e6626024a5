"""Keeps a team to its own models, however a request names them."""

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import parse_qs

from warmroute.core import Refusal, Request
from warmroute.core.api.request import model_not_found
from warmroute.core.api.team import Team
from warmroute.core.fleet.models import parent_of
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.front import team_cache
from warmroute.wire import forms
from warmroute.wire.apis import UNKNOWN, Api
from warmroute.wire.body import Body, Fields

# These select an adapter by a number or a path: in SGLang, TensorRT-LLM and llama.cpp.
_UNNAMED_ADAPTER_FIELDS = ("lora_id", "lora_request", "lora")
_ADAPTER_FIELDS = frozenset({"lora_path", *_UNNAMED_ADAPTER_FIELDS})


class Permissions:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._fleet = dispatcher, dispatcher.fleet

    def check_body(self, team: Team, api: Api, request: Request, fields: Fields) -> Fields:
        """Gives the fields to replace. Like every check here, it raises Refusal."""
        if team.models is not None and "{id}" not in api.path:
            self._check_fields(team.models, api, fields)
        return team_cache.separate(team, api, request, fields)

    # `allowed` is a team's list of models.

    def visible(
        self, allowed: frozenset[str], entries: Iterable[Mapping[str, Any]]
    ) -> list[Mapping[str, Any]]:
        """The team's part of /v1/models. An entry does not name a hidden model behind it."""
        shown: list[Mapping[str, Any]] = []
        for entry in entries:
            if (name := entry["id"]) in allowed:
                if (parent := parent_of(entry)) and parent not in allowed:
                    entry = {**entry, "parent": None}
                shown.append(entry if self._fleet.lists(name) else {**entry, "root": name})
        return shown

    def check_name(self, allowed: frozenset[str], model: str) -> None:
        """A model outside the list gets the same answer as one that does not exist."""
        if model not in allowed and not self._spells_adapter(allowed, model):
            raise model_not_found(model)

    def _check_fields(self, allowed: frozenset[str], api: Api, fields: Fields) -> None:
        """Everything in a body by which an engine chooses a model."""
        if type(model := fields.get("model")) is str and model:
            self.check_name(allowed, model)
        elif model or api is UNKNOWN or not self._covers_default_models(allowed):
            raise Refusal(400, "model_required", "With this key, a request must name its model.")
        for part in _with_inner_objects(fields) if api.fields_in else (fields,):
            if not _ADAPTER_FIELDS.isdisjoint(part):
                self._check_adapter_fields(allowed, part)

    def check_unambiguous(self, api: Api, target: bytes, content_type: bytes, data: Body) -> None:
        """Refuses a request in which an engine might find another model than the router does."""
        if b"?" in target and "model" in parse_qs(target.partition(b"?")[2].decode("latin-1")):
            raise _unclear("Name the model in the body, and not in the query.")
        if api.takes_form and forms.is_form(data):
            if not forms.has_plain_names(data, _ADAPTER_FIELDS):
                raise _unclear("Each part of a form must have one plain name, and not an adapter.")
        elif api.takes_form and b"form" in content_type.lower():
            raise _unclear("The body must be JSON or a multipart form, as content-type says.")

    def _spells_adapter(self, allowed: frozenset[str], model: str) -> bool:
        """Whether it is base:adapter for one of the team's adapters."""
        base, _, name = model.rpartition(":")
        if not base or name not in allowed:
            return False
        self._fleet.resolve(alone := Request(model=name))
        self._fleet.resolve(whole := Request(model=model))
        return alone.adapter == whole.adapter == name and base in (alone.base_model, *allowed)

    def _covers_default_models(self, allowed: frozenset[str]) -> bool:
        """A request that names no model may go to any server, which uses its base model."""
        servers = self._fleet.endpoints.values()
        return bool(servers) and not any(allowed.isdisjoint(e.base_models) for e in servers)

    def _check_adapter_fields(self, allowed: frozenset[str], fields: Fields) -> None:
        for field in _UNNAMED_ADAPTER_FIELDS:
            if fields.get(field) is not None:
                raise _unclear(f"Select an adapter by its name in model, and not with {field}.")
        paths = fields.get("lora_path")
        for name in paths if type(paths) is list else [paths]:
            if name is not None and (type(name) is not str or name not in allowed):
                raise model_not_found(ascii(name).strip("'"))


def _with_inner_objects(fields: Fields) -> list[Fields]:
    """Vertex's route takes a request's fields from its parameters and its instances too."""
    instances = fields.get("instances")
    inner = [fields.get("parameters"), *(instances if type(instances) is list else ())]
    return [fields, *(part for part in inner if type(part) is dict)]


def _unclear(advice: str) -> Refusal:
    return Refusal(403, "model_unclear", f"This key may use only some models. {advice}")
