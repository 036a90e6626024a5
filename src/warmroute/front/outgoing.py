"""What changes in a request's body once it is known which engine gets it."""

import msgspec

from warmroute.core import Leg
from warmroute.core.lifecycle.result import estimate_prompt
from warmroute.front.budget import HeldBody
from warmroute.wire import hidden_usage, weights
from warmroute.wire.apis import Api
from warmroute.wire.body import Body, raw_fields, with_model
from warmroute.wire.engines import dialect_at
from warmroute.wire.engines.dialect import Selection
from warmroute.wire.headers import SAGEMAKER_ADAPTER
from warmroute.wire.hidden_usage import UsageStripper


def name_adapter(leg: Leg, body: HeldBody, named: str) -> str:
    """Gives the body's new `model`, or "" if that is the client's. `leg` answers the client.

    `named` is what an earlier attempt gave, which may have been for another engine. The other legs
    of a split, and a continued stream, take their bodies from this one.
    """
    request = leg.cycle.request
    selection = weights.selection_at(leg.endpoint, request.route)
    model = weights.model_for(leg.endpoint, selection, request)
    if model != named:
        body.data = with_model(body.data, model or weights.written_model(request))
    if path := weights.lora_path_for(selection, request):
        body.data = _with_lora_path(body.data, path, selection is Selection.VERTEX_PARAMETERS)
    return model


def _with_lora_path(data: Body, path: str, in_parameters: bool) -> bytes:
    fields = raw_fields(data)
    if in_parameters:
        fields["parameters"] = raw_fields(fields.get("parameters", b"")) | {"lora_path": path}
    else:
        fields["lora_path"] = path
    return msgspec.json.encode(fields)


def model_header(leg: Leg) -> dict[str, str]:
    """For /invocations, where vLLM reads no `model` in the body."""
    request = leg.cycle.request
    model = weights.model_for(leg.endpoint, Selection.SAGEMAKER_HEADER, request)
    model = model or weights.written_model(request)
    return {SAGEMAKER_ADAPTER.decode(): model} if weights.fits_header(model) else {}


def ask_for_tokens(leg: Leg, api: Api, body: HeldBody) -> UsageStripper | None:
    """Before the first attempt. Gives what the reply must pass through, if the body was changed."""
    request = leg.cycle.request
    request.prompt_estimate = estimate_prompt(request)
    if not (request.stream and api.usage_on_request):
        return None
    if api.takes_form:
        asking = hidden_usage.asking_in_form(body.data)
    else:
        asking = hidden_usage.asking(body.data, request.stream_options, dialect_at(leg.endpoint))
    if asking is None:
        return None
    body.data = asking
    return UsageStripper()
