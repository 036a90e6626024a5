"""One request's attempts: where it may go next, and who is to blame for those that failed.

Blame waits for the request's end. If another server answers it, the earlier failures were the
servers'. If it fails on several and none answers, the request is the likelier cause.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from warmroute.core.api.faults import Fault
from warmroute.core.api.records import Endpoint, Leg, Outcome, Server
from warmroute.core.api.request import Refusal, Request
from warmroute.core.fleet import stalls
from warmroute.core.fleet.parties import party_of
from warmroute.core.fleet.pools import is_covered, stages
from warmroute.core.lifecycle import quarantine
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.core.scheduling import candidates

# For a route that only some engines have. Most fleets have at most two kinds of engine.
MAX_ASKED_FOR_ROUTE = 16


@dataclass(slots=True, eq=False, repr=False)
class Attempts:
    _dispatcher: Dispatcher
    _request: Request
    tried: tuple[Endpoint, ...] = ()
    # Faults whose blame is still open.
    unsettled: tuple[tuple[Endpoint, Fault], ...] = ()
    _seen: tuple[Leg, ...] = ()
    # The latest leg whose 400 or 404 was nobody's fault.
    _excused: Leg | None = None
    # Those that did not find a model that no server lists. They use up no retries.
    _asked_in_vain: tuple[Server, ...] = ()
    # The largest context limit that an engine has found too short.
    _outgrown: float = 0.0
    # Failures that may have been crashes, and its prompt's name in the quarantine.
    _strikes: tuple[quarantine.Strike, ...] = ()
    _prompt_key: quarantine.Key | None = None

    @property
    def has_retries_left(self) -> bool:
        return len(self.tried) < self._dispatcher.retries

    @property
    def met_silence(self) -> bool:
        return any(leg.fault is Fault.SILENT and not leg.on_trial for leg in self._seen)

    @property
    def is_searching(self) -> bool:
        """Whether it is looking for a server that knows a model that none lists."""
        return bool(self._asked_in_vain) and not self.tried

    def candidates(self, now: float) -> Sequence[Endpoint]:
        """The healthy servers for the request, never empty. Raises Refusal."""
        fleet, adapters = self._dispatcher.fleet, self._dispatcher.adapters
        found = candidates.narrow(fleet, adapters, self._request, self._outgrown, now)
        if not self._dispatcher.quarantine.suspects:
            return found
        self._prompt_key = self._prompt_key or quarantine.key_of(self._request)
        return self._dispatcher.quarantine.confine(self._prompt_key, found, now)

    def untried(self, now: float) -> list[Endpoint]:
        tried, asked = self.tried, self._asked_in_vain
        try:
            return [e for e in self.candidates(now) if e not in tried and e.server not in asked]
        except Refusal:
            return []

    def others_for(self, leg: Leg, fault: Fault, now: float) -> Sequence[Endpoint]:
        """Where the request may go after `leg`, within every bound on retries."""
        others, cycle = self._on_other_servers(self._allowed_after(leg, fault, now)), leg.cycle
        if len(cycle.results) > 1 or cycle.prefill or cycle.encoders:
            return others
        # The picker's own fallbacks come first.
        return [e for e in cycle.results[leg.profile].picks if e in others] or others

    def without_helper(self, failed: Leg, now: float) -> tuple[Sequence[Endpoint], bool]:
        """Where a split request may go next, and whether it may be split again."""
        again = failed.outcome is not Outcome.REJECTED and self.has_retries_left
        self.tried += (failed.endpoint,)
        others = self._on_other_servers(self.untried(now))
        return others if again or self._dispatcher.handoff.local_fallback else (), again

    def _on_other_servers(self, others: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """Ranks mostly fail together, so those of a server that has failed are the last resort."""
        failed = {endpoint.server for endpoint in self.tried}
        elsewhere = [endpoint for endpoint in others if endpoint.server not in failed]
        needed = {server for server in failed if not is_covered(server.endpoints[0], elsewhere)}
        return [e for e in others if e.server not in failed or e.server in needed]

    def _allowed_after(self, leg: Leg, fault: Fault, now: float) -> Sequence[Endpoint]:
        if leg is self._excused:
            return self.untried(now) if self._dispatcher.retries else ()
        if not self.has_retries_left or (self._request.outlives_reply and fault.may_have_begun):
            return ()
        if quarantine.must_stop(self._strikes):
            return ()
        others = [endpoint for endpoint in self.untried(now) if endpoint is not leg.endpoint]
        if fault.sent:  # A request that never arrived has added no load.
            decoders = [endpoint for endpoint in others if "decode" in stages(endpoint)]
            budget = self._dispatcher.fleet.pools.of(self._request).retry_budget
            allowed = budget.allow(leg, decoders or others, now)
            others = [e for e in others if allowed and (e in allowed or "decode" not in stages(e))]
        if others:
            self.tried += (leg.endpoint,)
        return others

    def fault_of(self, leg: Leg, status: int, now: float) -> Fault | None:
        """What a status of 300 or more says about the server. None if it blames the client."""
        endpoint, fleet, request = leg.endpoint, self._dispatcher.fleet, self._request
        if leg.fault:
            return None
        if status in (429, 503):
            return Fault.BUSY
        if status >= 500 or status == 408:
            return Fault.SERVER_ERROR
        if (
            status == 404
            and request.stored_path
            and not candidates.holder(self._dispatcher.fleet, request)
        ):
            return None
        if status == 404 and self.lost_its_adapter(leg, now):
            return Fault.NOT_FOUND
        is_made_up = request.model and not fleet.may_serve(request.model)
        if status in (404, 405) and request.may_be_absent and not is_made_up:
            return Fault.NOT_FOUND if self._asks_another_for_route(leg, now) else None
        if status == 404 and not (request.runs_model or request.model):
            return None  # Such as a gateway that looks for /metrics through a sidecar.
        if status == 404 and fleet.lists(request.adapter or request.model):
            return Fault.NOT_FOUND
        if status == 404 and not fleet.may_serve(request.model):
            # It may be a mistyped name, so it says nothing about any server.
            return Fault.NOT_FOUND if self._searches_on(leg, now) else None
        # One second opinion settles whose mistake it is.
        asked_twice = any(each.fault is Fault.REJECTED for each in self._seen)
        if not asked_twice and fleet.health.doubts(endpoint, now):
            return Fault.REJECTED
        if asked_twice:
            self.unsettled = ()
        fleet.health.rejected(endpoint, party_of(request), now)
        return None

    def lost_its_adapter(self, leg: Leg, now: float) -> bool:
        """A server may lose a catalog adapter at any time. It can load it and be asked again."""
        adapters = self._dispatcher.adapters
        if not (adapters and self._request.catalog_name):
            return False
        # A second 404 from one server is about something else, such as the route.
        server = leg.endpoint.server
        if any(e.endpoint.server is server and e.fault is Fault.NOT_FOUND for e in self._seen):
            return False
        adapters.missing(self._request, leg.endpoint, now)
        self._excused = leg
        return True

    def outgrew(self, leg: Leg, now: float) -> bool:
        """Whether a server with a longer context is left to try."""
        limit_of, request = self._dispatcher.fleet.context_limits.of, self._request
        limit = limit_of(leg.endpoint, request)
        if any(limit_of(each, request) > limit for each in self._untried_decoders(now)):
            self._excused, self._outgrown = leg, limit
        return leg is self._excused

    def _untried_decoders(self, now: float) -> list[Endpoint]:
        untried = self.untried(now) if self._dispatcher.retries else ()
        return [endpoint for endpoint in untried if "decode" in stages(endpoint)]

    def _asks_another_for_route(self, leg: Leg, now: float) -> bool:
        self._asked_in_vain += (leg.endpoint.server,)
        if len(self._asked_in_vain) < MAX_ASKED_FOR_ROUTE and self._untried_decoders(now):
            self._excused = leg
        return leg is self._excused

    def _searches_on(self, leg: Leg, now: float) -> bool:
        """Another server's resolver plugin may find an adapter that this one's did not."""
        search, request = self._dispatcher.name_search, self._request
        if not (request.model and self._dispatcher.retries):
            return False
        self._asked_in_vain += (leg.endpoint.server,)
        if not any("decode" in stages(endpoint) for endpoint in self.untried(now)):
            search.found_nowhere(request, now)
        elif search.may_try_another(request, now):
            self._excused = leg
        return leg is self._excused

    def faulted(self, leg: Leg, fault: Fault, now: float) -> None:
        """Only the first call for a leg counts."""
        if leg in self._seen:
            return
        endpoint, health = leg.endpoint, self._dispatcher.fleet.health
        leg.fault = fault
        self._seen += (leg,)
        if leg is self._excused:
            return
        if strike := quarantine.strike_of(leg, fault, self._dispatcher.fleet.healthy, now):
            self._strikes += (strike,)
            self._prompt_key = self._prompt_key or quarantine.key_of(self._request)
        if not health.faulted(leg, fault, now):
            return
        if fault.sent:
            self.unsettled += ((endpoint, fault),)
        else:
            health.blame(endpoint, fault, True, now)

    def answered(self, leg: Leg, now: float) -> None:
        health = self._dispatcher.fleet.health
        if self._request.runs_model:
            stalls.learn_wait(leg, now)
            health.answered(leg.endpoint, now, party_of(self._request))
        if (self.unsettled or self._prompt_key) and leg.stage == "decode":
            self.clear_request(now)

    def clear_request(self, now: float) -> None:
        """A server has begun to answer it, so the earlier failures were not the request's."""
        self._strikes = ()
        if self._prompt_key:
            self._dispatcher.quarantine.clear(self._prompt_key)
        unsettled, self.unsettled = self.unsettled, ()
        for endpoint, fault in unsettled:
            self._dispatcher.fleet.health.blame(endpoint, fault, True, now, party_of(self._request))

    def ended_unanswered(self, now: float) -> None:
        if self._strikes and self._prompt_key:
            self._dispatcher.quarantine.add(self._prompt_key, self._strikes, now)
        unsettled, self.unsettled = self.unsettled, ()
        if len(unsettled) == 1:
            self._dispatcher.fleet.health.blame(*unsettled[0], False, now, party_of(self._request))
