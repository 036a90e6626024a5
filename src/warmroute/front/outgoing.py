"""What changes in a request's body once it is known which engine gets it."""

from warmroute.core import Leg
from warmroute.core.tokens import estimate_prompt
from warmroute.front.budget import HeldBody
from warmroute.wire import adapter_calls, hidden_usage
from warmroute.wire.apis import Api
from warmroute.wire.body import with_model
from warmroute.wire.engines import dialect_at
from warmroute.wire.hidden_usage import Hider


def name_adapter(leg: Leg, body: HeldBody, named: str) -> str:
    """Gives what the body now calls the adapter, or "" if that is still the client's name.

    `named` is what an earlier attempt gave, which may have been for another engine. Later legs of
    a split, and a continued stream, take their bodies from this one.
    """
    request = leg.cycle.request
    if request.catalog_name:
        model = adapter_calls.model_field(leg.endpoint, request.model)
    else:
        model = adapter_calls.respelled(leg.endpoint, request) or (named and request.model)
    if model != named:
        body.data = with_model(body.data, model)
    return model


def ask_for_tokens(leg: Leg, api: Api, body: HeldBody) -> Hider | None:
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
    return Hider()
