"""From an HTTP request to its lifecycle: what the proxy and the Envoy picker have in common."""

import asyncio
import secrets
from collections.abc import Mapping
from functools import partial
from itertools import count
from time import monotonic
from typing import Any
from urllib.parse import unquote

import msgspec

from warmroute.backends.adapters import Adapters
from warmroute.backends.tokenizing import Tokenizing
from warmroute.config.settings import Settings
from warmroute.core import Refusal, Request
from warmroute.core.api.request import model_not_found
from warmroute.core.api.team import Team
from warmroute.core.fleet.readiness import Readiness
from warmroute.core.scheduling import candidates
from warmroute.front.aliases import Aliases
from warmroute.front.budget import Budget, HeldBody
from warmroute.front.charges import Charges, check_countable
from warmroute.front.engine_key import EngineKey
from warmroute.front.keep_alive import longest_silent_pause
from warmroute.front.keys import NO_TEAM, Keys, wrong_key
from warmroute.front.permissions import Permissions
from warmroute.front.routed import RoutedRequest, Shared, Transport
from warmroute.front.stored import NO_NAMING, Naming, StoredObjects
from warmroute.observe.requests.early_refusals import EarlyRefusals
from warmroute.wire import (
    apis,
    body,
    content_codings,
    errors,
    headers,
    json_size,
    keep_alives,
    ranks,
    splitting,
    weights,
)
from warmroute.wire.apis import Api
from warmroute.wire.body import Body
from warmroute.wire.engines import dialect_at
from warmroute.wire.repeats import Repeats

MAX_REQUEST_ID_BYTES = 256
# The routes that the router answers by itself.
_OWN_PATHS = (b"/health", b"/v1/models")
_ONE_MODEL = b"/v1/models/"


class RequestHandler:
    def __init__(
        self,
        settings: Settings,
        shared: Shared,
        readiness: Readiness,
        read_apis: frozenset[str],
        keys: Keys | None,
        stored: StoredObjects,
    ) -> None:
        self.routes = apis.table(settings.allow_route)
        self.budget = Budget(settings.max_buffered_bytes, settings.max_body_bytes)
        # The names of the APIs whose bodies are read. A reload may change them.
        self.read_apis = read_apis
        # Set if prompts are tokenised before they are placed.
        self.tokenizing: Tokenizing | None = None
        # Set if there is a catalog of adapters.
        self.adapters: Adapters | None = None
        # None in a sidecar, whose gateway has already chosen the server.
        self.stored: StoredObjects | None = stored
        # None if clients need no key.
        self.keys = keys
        self.charges = Charges(shared.dispatcher.team_limits)
        self._permissions = Permissions(shared.dispatcher)
        self._shared, self._dispatcher, self._readiness = shared, shared.dispatcher, readiness
        shared.dispatcher.fleet.honours = weights.honours
        shared.dispatcher.fleet.can_choose_rank = ranks.can_choose
        self.refusals = EarlyRefusals(shared.request_log, shared.telemetry.usage)
        self._backend_key = settings.backend_key
        self.engine_key = None if self.keys else EngineKey(settings, shared.dispatcher.fleet)
        self._depth, self._max_values = settings.max_json_depth, settings.max_json_values
        self._aliases = Aliases(shared.dispatcher, self._depth)
        self._repeats = Repeats(secrets.token_bytes(32), self._depth)
        self._safe_bytes = self._max_values // json_size.MOST_PER_BYTE
        self._ttft_target = (settings.ttft_target_ms or 0) / 1000
        self._tpot_target = (settings.tpot_target_ms or 0) / 1000
        self._max_pause, self._keeps_alive = settings.max_pause, settings.keep_alive_interval > 0
        self._inlines_system = settings.inline_system_messages
        # As unique as a UUID for each request, at a fraction of the cost.
        self._ids = map((secrets.token_hex(10) + "{:012x}").format, count())

    def find_route(self, target: bytes) -> tuple[Api | None, bytes]:
        """Also respells the target, so that the server gets the very path that was checked."""
        path, mark, query = target.partition(b"?")
        if not path.startswith(b"/"):  # The absolute form. Its host is not ours to contact.
            path = b"/" + path.partition(b"://")[2].partition(b"/")[2]
        path = path.rstrip(b"/")
        return apis.find(self.routes, path), (path or b"/") + mark + query

    def preflight(
        self, api: Api | None, target: bytes, given: Mapping[bytes, bytes]
    ) -> tuple[Api | None, bytes]:
        """For OPTIONS, after `find_route`. Gives PREFLIGHT, which needs no key, if it is one."""
        if b"origin" not in given or b"access-control-request-method" not in given:
            return api, target
        if api:
            return apis.PREFLIGHT, target
        if not self.answers(target):
            return None, target
        # A model's name may hold anything, so it is never part of a path that we forward.
        return apis.PREFLIGHT, b"/v1/models"

    def check_key(self, target: bytes, given: dict[bytes, bytes]) -> Team:
        """Call it if there are `keys`. The client's key is replaced by the backend key, if any."""
        assert self.keys is not None
        scheme, _, bearer = given.pop(b"authorization", b"").partition(b" ")
        other = given.pop(b"x-api-key", b"")
        team = self.keys.team_of(bearer.strip()) if scheme.lower() == b"bearer" else None
        team = team or self.keys.team_of(other.strip())
        if not team and target.partition(b"?")[0] != b"/health":
            raise wrong_key()
        if self._backend_key:
            given[b"authorization"] = b"Bearer " + self._backend_key.encode()
        return team or NO_TEAM

    def answers(self, target: bytes) -> bool:
        """Whether it is one of the router's own routes."""
        path = target.partition(b"?")[0].rstrip(b"/")
        return path in _OWN_PATHS or path.startswith(_ONE_MODEL)

    def answer(
        self, method: bytes, target: bytes, given: Mapping[bytes, bytes], team: Team = NO_TEAM
    ) -> bytes:
        """The JSON for a request without a route. Raises Refusal, unless it is one of our own."""
        path = target.partition(b"?")[0]
        if not self.answers(path):
            raise self._no_such_route(path)
        if method not in (b"GET", b"HEAD"):
            raise Refusal(405, "method_not_allowed", "This route takes GET.")
        if self.engine_key and path != b"/health":
            self.engine_key.check(given)
        if path == b"/v1/models":
            return msgspec.json.encode({"object": "list", "data": self._models(team)})
        if path.startswith(_ONE_MODEL):
            return self._one_model(unquote(path.removeprefix(_ONE_MODEL)), team)
        if self._readiness.ready:
            return b'{"status":"ok"}'
        if self._readiness.draining:
            raise Refusal(503, "shutting_down", "The router is draining.")
        raise Refusal(503, "no_endpoints", "No model server is healthy.")

    def handle(
        self,
        api: Api,
        method: bytes,
        target: bytes,
        given: dict[bytes, bytes],
        held: HeldBody,
        team: Team,
        transport: Transport,
    ) -> None:
        """One request's way, until its lifecycle starts. Leaves in `held` the body to forward.

        Raises Refusal if it cannot be read. Any later refusal goes to `transport`, and is logged.
        """
        if method not in api.methods and (api is not apis.UNKNOWN or method == b"HEAD"):
            raise Refusal(405, "method_not_allowed", "This route does not take that method.")
        if team.name:
            held.check_kept()
        if coding := given.pop(content_codings.HEADER, None):
            held.unpack(coding)
        request = self._new_request(api, given, len(held.data))

        # Authenticate. `check_key` has found the team already, before the body took any memory.
        if self.engine_key and api.path in self.engine_key.unguarded:
            self.engine_key.guard(request)
        if self.engine_key and self.adapters and api is not apis.PREFLIGHT:
            self.engine_key.check(given)  # The engine would, but only after an adapter was loaded.

        # Parse.
        naming = self._parse(api, target, given, held, team, request)
        routed = RoutedRequest(self._shared, api, request, held, naming, transport)

        try:
            # Limit.
            if request.team and (request.runs_model or api is apis.UNKNOWN):
                self.charges.admit(routed.lifecycle, monotonic())
                routed.on_placed = self.charges.placed
            if len(self._dispatcher.fleet.pools.by_name) > 1:
                self._charge_pool(request, held)
            request.max_pause_seconds = self._longest_pause(request, transport)

            # Tokenise, and look up what else a decision needs. Most requests need nothing.
            preparing = self._prepare(api, request, held)
            if self.adapters and request.runs_model:
                routed.check_weights = self.adapters.check_weights
        except Refusal as refusal:
            routed.abort(refusal.with_traceback(None))
        else:
            # Start.
            routed.start(preparing)

    def wind_down(self, drain_seconds: float) -> None:
        """Requests that wait keep their places for half of the drain, and have the rest to run."""
        asyncio.get_running_loop().call_later(drain_seconds / 2, self.stop_holding)

    def stop_holding(self) -> None:
        """For draining: every request that waits goes on or is refused, and no other will wait."""
        self._dispatcher.admission.timers.close(monotonic())

    def _new_request(self, api: Api, given: dict[bytes, bytes], size: int) -> Request:
        name = given.get(b"x-request-id")
        usable = name and len(name) <= MAX_REQUEST_ID_BYTES
        request = Request(name.decode("latin-1") if name and usable else next(self._ids))
        request.route, request.headers, request.size = api.path, given, size
        request.runs_model, request.generates = api.read_prompts is not None, api.generates
        request.ttft_target, request.tpot_target = self._ttft_target, self._tpot_target
        request.arrived_at = monotonic()
        return request

    def _parse(
        self,
        api: Api,
        target: bytes,
        given: dict[bytes, bytes],
        held: HeldBody,
        team: Team,
        request: Request,
    ) -> Naming:
        """Fills in `request` from the headers and the body, as far as the team may set them."""
        if request.size > self._safe_bytes:
            json_size.check(held.data, self._max_values)
        rewrite_to, check = "", None
        if team.name:
            headers.confine(given, team)
            rewrite_to = self._join_team(request, team)
            check = partial(self._permissions.check_body, team, api, request)
        elif not headers.OURS.isdisjoint(given):
            rewrite_to = headers.read_ours(request, self._dispatcher.objectives.priorities)
        request.decoders_prefill = self._decoders_prefill()
        rules = splitting.in_vllm if request.decoders_prefill else splitting.in_sglang
        if api is apis.INVOCATIONS and (named := given.get(headers.SAGEMAKER_ADAPTER, b"").strip()):
            body.parse(held.data, self._depth)  # Or bad JSON would pass for an empty object.
            held.data = body.with_model(held.data, named.decode("latin-1"))
        if self._inlines_system and api.name == apis.MESSAGES.name:  # Counting tokens too.
            held.data = body.with_system_messages_inlined(held.data, self._depth)
        if api is apis.PREFLIGHT:
            held.data = b""
        elif team.models is not None and "{id}" not in api.path:
            # Whatever the config reads: the model decides which servers the team may reach.
            kind = given.get(b"content-type", b"")
            self._permissions.check_unambiguous(api, target, kind, held.data)
            self._read_body(api, request, held, rules, check, rewrite_to)
        elif self._reads(api):
            self._read_body(api, request, held, rules, check, rewrite_to)
        else:
            held.data = body.skim(held.data, api, request, self._depth, rules, check)
        if request.outlives_reply:
            check_countable(team, request)
        if not self.stored:
            request.stored_path, request.needs_stored_id = "", False
        elif not api.is_standard:
            request.may_be_absent = True
            return self.stored.read(api, target, request, team)
        return NO_NAMING

    def _charge_pool(self, request: Request, held: HeldBody) -> None:
        """With several models, the bodies of one may not fill the whole buffer."""
        fleet = self._dispatcher.fleet
        fleet.resolve(request)
        if not held.charge_to(fleet.pools.of(request).name):
            raise errors.buffer_full()

    def _longest_pause(self, request: Request, transport: Transport) -> float:
        if not self.budget.has_room_to_pause(request.team):
            return 0.0
        if (
            self._keeps_alive
            and transport.holds_connection
            and keep_alives.may_open_stream(request)
        ):
            return self._max_pause
        return min(self._max_pause, longest_silent_pause(request))

    def _prepare(self, api: Api, request: Request, held: HeldBody) -> asyncio.Task[None] | None:
        task = None
        if self.adapters and self.adapters.is_unfit(request.model):
            task = asyncio.create_task(self.adapters.settled(request.model))
        elif self.tokenizing and request.prompts:
            self._dispatcher.fleet.resolve(request)
            fields = body.parse(held.data, self._depth)
            task = self.tokenizing.begin(request, api, fields)
        if self.adapters and self.adapters.needs_check(request.model):
            task = asyncio.create_task(self.adapters.settled(request.model, task))
        if (
            request.stored_path
            and self.stored
            and not candidates.holder(self._dispatcher.fleet, request)
        ):
            task = asyncio.create_task(self.stored.find(request, task))
        return task

    def _reads(self, api: Api) -> bool:
        """/invocations whatever the config, since its model has to be copied into a header."""
        if api.name in self.read_apis or api is apis.INVOCATIONS:
            return True
        return api is apis.UNKNOWN and bool(self.read_apis)

    def _join_team(self, request: Request, team: Team) -> str:
        """Gives it what its key decides. Returns the model that a header rewrites it to, if any."""
        request.team = request.tenant = team.name
        request.priority = team.priority
        request.ttft_target = team.ttft_target or request.ttft_target
        request.tpot_target = team.tpot_target or request.tpot_target
        if headers.OURS.isdisjoint(request.headers):
            return ""
        model = headers.read_within(request, self._dispatcher.objectives.priorities, team)
        if model and team.models is not None:
            self._permissions.check_name(team.models, model)
        return model

    def _read_body(
        self,
        api: Api,
        request: Request,
        held: HeldBody,
        rules: splitting.Rules,
        check: body.Check,
        rewrite_to: str,
    ) -> None:
        decoded = self._repeats.read(held.data, api, request.team)
        data = body.read(held.data, api, request, self._depth, rules, check, decoded, held.extend)
        held.data = self._rewritten(request, data, rewrite_to)
        if request.adapter_field:
            self._dispatcher.fleet.join_adapter_field(request)

    def _decoders_prefill(self) -> bool:
        """A sidecar's connector is not known here, so the engine behind it tells."""
        handoff, healthy = self._dispatcher.handoff, self._dispatcher.fleet.healthy
        if handoff.delegated and healthy:
            return dialect_at(healthy[0]).name != "sglang"
        return handoff.local_fallback

    def _rewritten(self, request: Request, data: Body, model: str) -> Body:
        """`model` is what a header asked for. A rewrite rule comes before it."""
        if request.model and self._dispatcher.objectives.rewrites:
            model = self._aliases.target(request, data) or model
        if not (model and request.model) or model == request.model:
            return data
        request.client_model, request.model = request.model, model
        return body.with_model(data, model)

    def _models(self, team: Team) -> list[Mapping[str, Any]]:
        entries = self._aliases.models()
        return entries if team.models is None else self._permissions.visible(team.models, entries)

    def _one_model(self, name: str, team: Team) -> bytes:
        for entry in self._models(team):
            if entry["id"] == name:
                return msgspec.json.encode(entry)
        raise model_not_found(name)

    def _no_such_route(self, path: bytes) -> Refusal:
        known = (*self.routes, *_OWN_PATHS)
        if b"/v1" + path in known:
            hint = f"Did you mean /v1{path.decode()}? An OpenAI client's base URL must end in /v1."
        elif path.startswith(b"/v1/v1/") and path[3:] in known:
            hint = f"Did you mean {path[3:].decode()}? This client adds /v1 to its base URL itself."
        else:
            hint = "Other engine routes are closed unless --allow-route names them."
        return Refusal(404, "unknown_route", f"No such route. {hint}")
