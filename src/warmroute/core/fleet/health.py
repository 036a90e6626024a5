"""Decides which servers are in service. Nothing else does.

It hears from health checks, from scrapes, and above all from how requests end, here and in other
workers and replicas. It answers in three steps of growing weight:

1. A server that has just failed a request is passed by for a few turns (`misses.py`). So it
   never draws traffic by looking idle, whatever the policy.
2. A server that fails more than its peers (`outliers.py`), or has hung (`stalls.py`), is ejected
   for a while. One guard stands before every ejection. Failures that follow a team or an adapter
   (`parties.py`) eject nobody.
3. It returns through a few trial requests, one at a time.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from warmroute.core.api.faults import Fault
from warmroute.core.api.health_state import ANYONE, Party, State
from warmroute.core.api.records import NOT_CHECKED, Endpoint, Leg, Metrics
from warmroute.core.fleet import misses, outliers, parties, stalls
from warmroute.core.fleet.pools import is_covered, peers_of

log = logging.getLogger(__name__)

# How often a front end calls `tick`: twice in the shortest silence that counts.
TICK_SECONDS = 0.25
# Past half, it is likelier that the traffic or the judgement is wrong than the servers.
MAX_EJECTED_SHARE = 0.5
# Bans of 1, 4, 16 and then 30 s: one accident costs little, and a lasting fault few trials.
FIRST_BAN_SECONDS, BAN_GROWTH, LONGEST_BAN_SECONDS = 1.0, 4.0, 30.0
TRIALS = 3
# A trial's stream is kept from the client for this many events, so that a stall loses nothing.
TRIAL_EVENTS = 8
# A server that fails half of its requests passes three trials by luck, but not twenty.
PROBATION_ANSWERS = 20
# A server that showed work this recently may well be full when it says so.
WORKING_SECONDS = 2.0
# Client errors in a row, with no answer between, after which the server itself is doubted.
REJECTIONS_TO_DOUBT = 3
# A new server's queues are empty and its speed unknown. For this long it takes no more than its
# peers' mean load, with a margin. A guess: about the time for which a request stays.
NEW_SECONDS, NEW_LOAD_FACTOR, NEW_LOAD_SLACK = 10.0, 1.25, 2
# A request that cannot move is ended after this much silence on a hung server, so that its
# client can try another.
LAST_RESORT_SECONDS = 30.0

_SERVING = (State.IN_SERVICE, State.ON_TRIAL)


class Health:
    def __init__(self, endpoints: Mapping[str, Endpoint], on_change: Callable[[], None]) -> None:
        """`on_change` is called when a server enters or leaves service."""
        # By the new state, and the cause as a short label.
        self.changes: Counter[tuple[State, str]] = Counter()
        # Servers that `narrow` may pass by. While it is empty, `narrow` need not be called.
        self.wary_of: dict[Endpoint, None] = {}
        # Tells other workers and replicas of each `blame`.
        self.on_blame: Callable[[Endpoint, Fault, bool, Party], None] | None = None
        # Requests on a server that is down are given up on after this much silence.
        self.down_silence_seconds = 3.0
        # The latest time that it has been told, for callers that have none.
        self.now = 0.0
        self._endpoints, self._on_change = endpoints, on_change

    # What checks, scrapes and operators report

    def added(self, endpoint: Endpoint) -> None:
        if endpoint.healthy:
            endpoint.health.checked, endpoint.health.state = True, State.IN_SERVICE

    def removed(self, endpoint: Endpoint) -> None:
        endpoint.health.removed = True
        self.died(endpoint, self.now)
        self.wary_of.pop(endpoint, None)
        self._settle(endpoint, "removed")

    def died(self, endpoint: Endpoint, now: float) -> None:
        endpoint.health.deaths.append(now)

    def passed_check(self, endpoint: Endpoint, now: float) -> None:
        health_state, self.now = endpoint.health, now
        health_state.checked, health_state.down_because = True, ""
        if health_state.ejected_because and now >= endpoint.banned_until:
            health_state.ejected_because = ""
        self._settle(endpoint, "passed_check")

    def failed_check(self, endpoint: Endpoint, trouble: str, gone: bool) -> None:
        """`gone` means that its process has ended, so that what returns is a new server."""
        health_state = endpoint.health
        timed_out = trouble == Fault.SILENT.value
        if timed_out and endpoint.healthy and stalls.may_be_computing(endpoint, self.now):
            return
        if not health_state.down_because:
            self.died(endpoint, self.now)
        if gone:
            endpoint.banned_until = 0.0
        elif endpoint.healthy:
            health_state.trials_left = TRIALS
        health_state.checked, health_state.down_because = True, trouble
        self._settle(endpoint, "failed_check")

    def scraped(self, endpoint: Endpoint, old: Metrics, now: float) -> None:
        health_state, new = endpoint.health, endpoint.metrics
        if has_worked := new.shows_work_since(old):
            stalls.note_count(endpoint, now)
        # The work of an engine that is now empty says nothing for the requests that are still open.
        if not has_worked or (endpoint.legs and new.running == new.waiting == 0):
            health_state.no_work_at = now
        else:
            health_state.work_at = now
            # The first scrape of a silence may still show work from before it.
            if health_state.quiet_scrapes or not health_state.quiet:
                health_state.heard_at = now
        health_state.quiet_scrapes += 1
        if new.asleep != health_state.asleep:
            health_state.asleep, self.now = new.asleep, now
            self._settle(endpoint, "asleep" if new.asleep else "awake")

    def began_load(self, endpoint: Endpoint, now: float) -> None:
        """The router has asked for an adapter, and all of the server's ranks stop to read it."""
        for rank in endpoint.server.endpoints:
            rank.health.loading_since = now

    def ended_load(self, endpoint: Endpoint, answered_at: float = -math.inf) -> None:
        for rank in endpoint.server.endpoints:
            rank.health.loading_since = math.inf
            rank.health.heard_at = max(rank.health.heard_at, answered_at)

    def drain(self, endpoint: Endpoint, on: bool) -> None:
        endpoint.health.draining = on
        self._settle(endpoint, "drain" if on else "undrain")

    # What requests report

    def answered(self, endpoint: Endpoint, now: float, party: Party = ANYONE) -> None:
        health_state = endpoint.health
        health_state.outcomes.append((now, False, party))
        health_state.answers += 1
        health_state.answered_at = health_state.heard_at = now
        health_state.misses_in_a_row = endpoint.failures_in_a_row = 0
        health_state.streaks.clear()
        if health_state.answers > health_state.probation_until:
            endpoint.ejections_in_a_row = 0
        if health_state.trials_left:
            self._passed_trial(endpoint, now)

    def doubts(self, endpoint: Endpoint, now: float) -> bool:
        """After a status that blames the client: whether it may be the server's fault instead."""
        health_state = endpoint.health
        unproven = not health_state.answers or health_state.trials_left
        if not unproven and health_state.misses_in_a_row + 1 < REJECTIONS_TO_DOUBT:
            return False
        since = (
            health_state.missing_since if health_state.misses_in_a_row else now - WORKING_SECONDS
        )
        return any(peer.health.answered_at >= since for peer in self._peers(endpoint))

    def rejected(self, endpoint: Endpoint, party: Party, now: float) -> None:
        """A status that blames the client. It counts for nothing, unless no answer follows."""
        self._missed(endpoint, party, now, after=REJECTIONS_TO_DOUBT - 1)

    def faulted(self, leg: Leg, fault: Fault, now: float) -> bool:
        """Takes the first step at once. True if `blame` may follow, False if it is excused."""
        endpoint, self.now = leg.endpoint, now
        endpoint.health.faults[fault] += 1
        if fault is Fault.LOCAL:
            return False
        self._missed(endpoint, parties.party_of(leg.cycle.request) if fault.sent else ANYONE, now)
        return not (fault.may_be_load and self._is_working(leg, now))

    def blame(
        self, endpoint: Endpoint, fault: Fault, certain: bool, now: float, party: Party = ANYONE
    ) -> None:
        """`certain` means that the request cannot be the cause: another server answered it."""
        if self.on_blame:
            self.on_blame(endpoint, fault, certain, party)
        self.weigh(endpoint, fault, certain, now, party)

    def weigh(
        self, endpoint: Endpoint, fault: Fault, certain: bool, now: float, party: Party = ANYONE
    ) -> None:
        """A `blame`, our own or a peer's."""
        health_state, peers = endpoint.health, self._peers(endpoint)
        parties.note_failure(endpoint, party, now)
        if outliers.is_excused(endpoint, peers, party, certain):
            return
        health_state.failures += 1
        endpoint.failures_in_a_row += certain
        if not endpoint.healthy:
            return
        if health_state.trials_left or (
            certain and health_state.answers < health_state.probation_until
        ):
            evidence = "it failed again after its return"
        elif endpoint.failures_in_a_row >= outliers.FAILURES_TO_EJECT:
            evidence = f"{endpoint.failures_in_a_row} requests in a row failed"
        else:
            evidence = outliers.stands_out(endpoint, peers, certain)
        if evidence:
            self._eject(endpoint, fault, f"{evidence}; the last time, it {fault.value}", now)

    def was_overdue(self, leg: Leg, now: float) -> bool:
        """For a leg whose client has just left."""
        endpoint = leg.endpoint
        if now - leg.heard_at < stalls.MIN_OVERDUE_SECONDS:
            return False
        stalls.listen(endpoint, now)
        peers = self._peers(endpoint)
        if stalls.seems_forgotten(leg, peers, now):
            return True
        is_silent = stalls.silent_seconds(leg, now) >= stalls.MIN_OVERDUE_SECONDS
        return is_silent and leg in stalls.overdue(endpoint, peers, now)

    # What routing asks

    def narrow(
        self, candidates: Sequence[Endpoint], party: Party, now: float
    ) -> Sequence[Endpoint]:
        """Without those that should not get the next request, as long as others can take it."""
        kept = candidates
        for endpoint in list(self.wary_of):
            health_state = endpoint.health
            if not (self._is_doubted(endpoint, now) or misses.is_passed_by(health_state)):
                del self.wary_of[endpoint]
            elif endpoint in candidates and self._passes_by(endpoint, candidates, party, now):
                others = [other for other in kept if other is not endpoint]
                kept = others if is_covered(endpoint, others) else kept
        return kept

    def tick(self, now: float, leaving: Sequence[Endpoint] = ()) -> None:
        """Looks for silence, and rescues the requests that are caught in it."""
        self.now = now
        watched = [e for e in (*self._endpoints.values(), *leaving) if e.legs or e.health.quiet]
        for endpoint in watched:
            stalls.listen(endpoint, now)
        for endpoint in watched:
            if endpoint.health.trials_left:
                self._count_flowing_trials(endpoint, now)
            if endpoint.health.down_because or endpoint.health.asleep:
                self._rescue_from_outage(endpoint, now)
            else:
                self._watch(endpoint, now)
                if stalls.is_short(endpoint):
                    self._rescue_forgotten(endpoint, now)

    # Silence

    def _watch(self, endpoint: Endpoint, now: float) -> None:
        health_state, late, peers = endpoint.health, [], []
        if now - health_state.heard_at >= stalls.MIN_OVERDUE_SECONDS:
            peers = self._peers(endpoint)
            late = stalls.overdue(endpoint, peers, now)
        if not (late and (health_state.quiet or stalls.is_suspect(endpoint, late, now))):
            health_state.quiet_since = None
        elif not health_state.quiet:
            health_state.quiet_since, health_state.quiet_scrapes = now, 0
            self.wary_of[endpoint] = None
        elif stalls.is_hung(endpoint, peers, late, now):
            if endpoint.healthy and len(late) >= stalls.OVERDUE_TO_SUSPECT:
                evidence = f"it has hung: {len(late)} requests are overdue, and it shows no work"
                self._eject(endpoint, Fault.SILENT, evidence, now)
            for leg in late if endpoint.healthy else list(endpoint.legs):
                if leg.flight and not leg.paused:
                    waited = stalls.silent_seconds(leg, now) >= LAST_RESORT_SECONDS
                    leg.flight.rescue(leg, now, last_resort=waited and self._has_other_place(leg))

    def _rescue_forgotten(self, endpoint: Endpoint, now: float) -> None:
        """It may only be slow after all, so a request that cannot move is left to run."""
        for leg in stalls.forgotten(endpoint, self._peers(endpoint), now):
            if leg.flight:
                leg.flight.rescue(leg, now, last_resort=False)

    def _rescue_from_outage(self, endpoint: Endpoint, now: float) -> None:
        """A server that shuts down may stop its checks first and still finish its requests."""
        health_state = endpoint.health
        health_state.quiet_since = None
        # An engine that says that it is asleep leaves no doubt to wait out.
        limit = (
            self.down_silence_seconds if health_state.down_because else stalls.MIN_OVERDUE_SECONDS
        )
        for leg in list(endpoint.legs):
            if leg.flight and stalls.silent_seconds(leg, now) >= limit:
                last_resort = bool(health_state.down_because) and self._has_other_place(leg)
                leg.flight.rescue(leg, now, last_resort)

    def _has_other_place(self, leg: Leg) -> bool:
        """Without one, ending it would gain nothing, and the server may yet answer."""
        request = leg.cycle.request
        name = request.base_model if request.catalog_name else request.adapter or request.model
        peers = self._peers(leg.endpoint)
        is_listed = name in (leg.endpoint.models or ())
        return any(not (is_listed and peer.models) or name in (peer.models or ()) for peer in peers)

    # Passing a server by

    def _missed(self, endpoint: Endpoint, party: Party, now: float, after: int = 0) -> None:
        health_state = endpoint.health
        if not health_state.misses_in_a_row:
            health_state.missing_since = now
        health_state.misses_in_a_row += 1
        misses.note(health_state, party, len(self._peers(endpoint)), now, after)
        if not health_state.removed:
            self.wary_of[endpoint] = None

    def _is_doubted(self, endpoint: Endpoint, now: float) -> bool:
        """Whether every request has a reason to be wary of it."""
        health_state = endpoint.health
        return bool(health_state.trials_left) or health_state.quiet or now < health_state.new_until

    def _passes_by(
        self, endpoint: Endpoint, candidates: Sequence[Endpoint], party: Party, now: float
    ) -> bool:
        health_state = endpoint.health
        if misses.skips_turn(health_state, party):
            return True
        if not self._is_doubted(endpoint, now):
            return False
        if health_state.quiet:
            return True
        if health_state.trials_left:
            return any(leg.on_trial or leg.remote for leg in endpoint.legs)
        loads = [peer.in_flight for peer in peers_of(endpoint, candidates)]
        mean_load = sum(loads) / max(len(loads), 1)
        return endpoint.in_flight >= NEW_LOAD_FACTOR * mean_load + NEW_LOAD_SLACK

    def _is_working(self, leg: Leg, now: float) -> bool:
        """Whether the leg's server has work in hand, which makes "full" believable."""
        endpoint = leg.endpoint
        oldest = next(iter(endpoint.legs), leg)
        return bool(
            now - endpoint.health.heard_at < WORKING_SECONDS
            or endpoint.metrics.running
            or oldest.sent_at < leg.sent_at - (now - leg.sent_at)
        )

    # Ejection and return

    def _eject(self, endpoint: Endpoint, fault: Fault, evidence: str, now: float) -> None:
        if not self._can_spare(endpoint):
            return
        health_state, self.now = endpoint.health, now
        ban = FIRST_BAN_SECONDS * BAN_GROWTH ** min(endpoint.ejections_in_a_row, 10)
        endpoint.banned_until = now + min(ban, LONGEST_BAN_SECONDS)
        endpoint.ejections_in_a_row += 1
        endpoint.failures_in_a_row = 0
        for streak in health_state.streaks.values():
            streak.turns_to_skip = 0
        health_state.ejected_because, health_state.trials_left = evidence, TRIALS
        health_state.probation_until = health_state.answers + PROBATION_ANSWERS
        self._settle(endpoint, fault.label)

    def _can_spare(self, endpoint: Endpoint) -> bool:
        """The guard: the last server of a model and role stays, and so do half of its peers."""
        peers = peers_of(endpoint, self._endpoints.values())
        serving = [peer for peer in peers if peer.healthy]
        out = 1 + sum(peer.health.state is State.EJECTED for peer in peers)
        return out <= MAX_EJECTED_SHARE * (out + len(serving)) and is_covered(endpoint, serving)

    def _count_flowing_trials(self, endpoint: Endpoint, now: float) -> None:
        """A stream that flows has passed, however long it has still to run."""
        for leg in list(endpoint.legs):
            if leg.on_trial and leg.events_heard > TRIAL_EVENTS:
                leg.on_trial = False
                self._passed_trial(endpoint, now)

    def _passed_trial(self, endpoint: Endpoint, now: float) -> None:
        health_state = endpoint.health
        if health_state.state is State.ON_TRIAL:
            health_state.trials_left, self.now = health_state.trials_left - 1, now
            if not health_state.trials_left:
                health_state.outcomes.clear()
                self._settle(endpoint, "passed_trials")

    def _peers(self, endpoint: Endpoint) -> list[Endpoint]:
        return peers_of(endpoint, (each for each in self._endpoints.values() if each.healthy))

    # The state

    def _settle(self, endpoint: Endpoint, cause: str) -> None:
        """Works out its state anew. Every change of state passes through here."""
        health_state, was_healthy = endpoint.health, endpoint.healthy
        state, trouble = _state_of(endpoint)
        if (state, trouble) == (health_state.state, endpoint.trouble):
            return
        _log_change(endpoint.name, state, trouble)
        if state is not health_state.state:
            self.changes[state, cause] += 1
            health_state.state, health_state.since = state, self.now
        endpoint.healthy, endpoint.trouble = state in _SERVING, trouble
        if endpoint.healthy and (not was_healthy or state is State.IN_SERVICE):
            self._welcome(endpoint, was_healthy)
        if endpoint.healthy != was_healthy:
            self._on_change()
        if was_healthy and not endpoint.healthy and state is not State.EJECTED:
            self._recall_if_needed()

    def _welcome(self, endpoint: Endpoint, was_healthy: bool) -> None:
        if not was_healthy:
            endpoint.ready_at = self.now
        # Servers that start together are none of them new to the others.
        joins_work = any(each.health.answers for each in self._endpoints.values() if each.legs)
        if joins_work:
            endpoint.health.new_until = self.now + NEW_SECONDS
        if joins_work or endpoint.health.trials_left:
            self.wary_of[endpoint] = None

    def _recall_if_needed(self) -> None:
        """A server has gone, and with it perhaps the reason why another could be spared."""
        for endpoint in self._endpoints.values():
            if endpoint.health.state is State.EJECTED and not self._can_spare(endpoint):
                endpoint.health.ejected_because = ""
                self._settle(endpoint, "needed")


def _state_of(endpoint: Endpoint) -> tuple[State, str]:
    health_state = endpoint.health
    if health_state.removed:
        return State.REMOVED, "removed"
    if health_state.draining:
        return State.DRAINING, "draining"
    if not health_state.checked:
        return State.UNCHECKED, NOT_CHECKED
    if health_state.down_because:
        return State.DOWN, health_state.down_because
    if health_state.asleep:
        return State.ASLEEP, "its engine is asleep"
    if health_state.ejected_because:
        return State.EJECTED, health_state.ejected_because
    return (State.ON_TRIAL if health_state.trials_left else State.IN_SERVICE), ""


def _log_change(name: str, state: State, trouble: str) -> None:
    if state is State.IN_SERVICE:
        log.info("%s is healthy", name)
    elif state is State.ON_TRIAL:
        log.info("%s is on trial: it takes one request at a time", name)
    else:
        level = logging.INFO if state in (State.REMOVED, State.DRAINING) else logging.WARNING
        log.log(level, "%s is out of service: %s", name, trouble)
