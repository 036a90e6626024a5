"""Whether a server would run the weights that a request names, and how it must be told.

Most engines answer a name that they do not understand with their base model and status 200.
"""

import re

from warmroute.core import Endpoint, Request
from warmroute.wire.engines import GENERIC, dialect_at
from warmroute.wire.engines.dialect import Selection

# What a header carries unchanged. Servers take heads of 64 KiB, and no real name comes near.
_FITS_HEADER = re.compile(r"[!-~]([ -~]{0,1022}[!-~])?")

_BY_NAME = (Selection.CHECKED_NAME, Selection.SAGEMAKER_HEADER, Selection.LISTED_NAME)
_BY_COLON = (Selection.COLON, Selection.COLON_OR_LORA_PATH)
_TAKE_LISTS = (Selection.COLON_OR_LORA_PATH, Selection.LORA_PATH)


def selection_at(endpoint: Endpoint, route: str) -> Selection:
    dialect = dialect_at(endpoint)
    return dialect.routes.get(route, dialect.other_routes)


def honours(endpoint: Endpoint, request: Request, has_lists: bool) -> bool:
    """Whether the server would run what the request names, or else refuse it.

    `has_lists` is False while no server has ever listed a model.
    """
    # In a fleet that knows no names, the router only stands in for its servers. A list that is
    # behind a key is another matter: the names are there, and the router has not been given them.
    is_nameless = not (has_lists or endpoint.needs_key)
    if is_nameless and dialect_at(endpoint) is GENERIC:
        return True
    if request.adapter_field and not request.route:
        return True  # A route that --allow-route opened may mean a file by `lora_path`.
    selection = selection_at(endpoint, request.route)
    adapter = request.adapter or request.adapter_field
    if selection is Selection.SAGEMAKER_HEADER and not fits_header(adapter or request.model):
        return not adapter and (not request.model or _lists(endpoint, request.model))
    if adapter and request.runs_model:
        return _applies(endpoint, selection, request, adapter, is_nameless)
    if request.adapter_field_names and request.runs_model and selection not in _TAKE_LISTS:
        return False  # It names an adapter for each prompt.
    if adapter:  # An adapter has its base model's tokeniser.
        names = (adapter, request.base_model)
        return bool(request.catalog_name) or selection.checks_names or _lists(endpoint, *names)
    return selection.checks_names or is_nameless or _is_own(endpoint, request.model)


def _applies(
    endpoint: Endpoint, selection: Selection, request: Request, adapter: str, is_nameless: bool
) -> bool:
    match selection:
        case Selection.BASE_ONLY:
            return False
        case Selection.LISTED_NAME:
            return bool(request.catalog_name) or _lists(endpoint, adapter)
        case Selection.LORA_REQUEST:  # It needs the adapter's path too, which only the client has.
            is_chosen = request.has_lora_request and request.adapter_field_names == (adapter,)
            return is_chosen and (is_nameless or _is_own(endpoint, written_model(request)))
        case _:  # The others refuse an adapter that they lack.
            return True


def _is_own(endpoint: Endpoint, model: str) -> bool:
    """Naming no model asks for the server's own. llama.cpp lists further names as `aliases`."""
    if not model or _lists(endpoint, model):
        return True
    aliases = (entry.get("aliases") for entry in (endpoint.models or {}).values())
    return any(type(each) is list and model in each for each in aliases)


def _lists(endpoint: Endpoint, *names: str) -> bool:
    return any(name in (endpoint.models or ()) for name in names)


def fits_header(name: str) -> bool:
    return _FITS_HEADER.fullmatch(name) is not None


def written_model(request: Request) -> str:
    """The request's `model`, without the adapter that was joined to it from another field."""
    field = request.adapter_field
    return request.model.removesuffix(f":{field}") if field else request.model


def model_for(endpoint: Endpoint, selection: Selection, request: Request) -> str:
    """The `model` that this server needs for the request's adapter, or "" if the client's does."""
    adapter, written = request.adapter or request.adapter_field, written_model(request)
    if selection is Selection.COLON_OR_LORA_PATH and _in_lora_path(request):
        return ""
    if selection in _BY_NAME:
        is_known = request.catalog_name or _lists(endpoint, adapter)
        # It would ignore the field. In `model`, it refuses an adapter that it lacks.
        is_in_field = request.adapter_field and selection.checks_names
        wanted = adapter if is_known or is_in_field else written
    elif selection in _BY_COLON and (request.adapter_field or request.model == adapter):
        wanted = f"{_before_colon(endpoint)}:{adapter}"
    else:
        return ""
    return wanted if request.catalog_name or wanted != written else ""


def lora_path_for(selection: Selection, request: Request) -> str:
    """The `lora_path` to write, or "" if the route reads none or the client's will do."""
    is_missing = selection is Selection.LORA_PATH and not _in_lora_path(request)
    if is_missing or selection is Selection.VERTEX_PARAMETERS:
        return request.adapter or request.adapter_field
    return ""


def _in_lora_path(request: Request) -> bool:
    """Whether the client's own `lora_path` has the name that the engine knows."""
    return bool(request.adapter_field) and not (request.has_lora_request or request.catalog_name)


def _before_colon(endpoint: Endpoint) -> str:
    """The served name, which SGLang matches whole even if it has a colon of its own."""
    return endpoint.base_models[0] if endpoint.base_models else "base"
