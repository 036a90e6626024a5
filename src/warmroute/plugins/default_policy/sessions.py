"""Recognises each turn's session by its prompt, and follows the sessions through the caches."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import xor
from typing import NamedTuple, Self

from xxhash import xxh3_64_intdigest

from warmroute.core import Cycle, Endpoint, Leg, Outcome, Producer, Wiring
from warmroute.core.admission.session_line import PausedTurn
from warmroute.core.api import hashing
from warmroute.core.api.miss_causes import MissCause
from warmroute.core.api.request import MOST_TOKENS, History
from warmroute.core.api.shares import SharedTable
from warmroute.core.prediction.load import ServerLoad
from warmroute.core.prediction.sessions import handover
from warmroute.core.prediction.sessions.cache import Context, Session
from warmroute.core.prediction.sessions.traffic import SessionTraffic
from warmroute.core.prediction.tier_probe import Probe
from warmroute.plugins.default_policy.tracker import Tracker
from warmroute.plugins.prefix.approx import ApproxPrefixCache

# A shorter prompt is no session: computing it again takes less than a wait would. In a small cache,
# the limit is this share of the cache.
LEAST_TOKENS, LEAST_CACHE_SHARE = 8192, 0.02
# Those that have been idle for longest are forgotten. About 12 MB.
MOST_KEYS = 20_000
# A session is known by the block this far from its prompt's end. The last is partial, and clients
# move their cache markers in the one before.
_KEY_FROM_END_BLOCKS = 3
# For configs whose prefix index hashes real tokens.
_BLOCK_BYTES = 512
# One miss can be chance, as when a template drops earlier reasoning at a user's new message.
LEAST_MISSES = 2
_RAN_NOTHING = (Outcome.UNSENT, Outcome.REJECTED)

# What a peer needs of a turn: the key by which it was recognised, its own keys, its session's name,
# family and shared tokens, its prompt's tokens, and whether it was admitted.
Shared = tuple[int, tuple[int, ...], str, int, int, int, bool]


@dataclass(slots=True, eq=False)
class Turn:
    session: Session
    # With the history that the server has stored for it, if any.
    prompt_tokens: int
    # The key by which it was recognised; 0 for a session's first turn.
    found_by: int
    keys: tuple[int, ...]
    paused: PausedTurn | None = None


class _Sent(NamedTuple):
    server: ServerLoad
    turn: Turn
    context: Context
    probe: Probe | None
    # The likely cause if it should miss. None unless its server has had room to keep its session.
    suspect: MissCause | None


class Sessions(Producer[Turn | None], type="session-producer"):
    """Know each long prompt's session, and which sessions each server still has cached.

    A turn continues the session whose last prompt it begins with, so clients need send no ids.
    """

    sees_peers = skims_peers = True

    def setup(self, wiring: Wiring) -> None:
        self.tracker = wiring.plugin(Tracker)
        self._by_key = SharedTable[int, Session](MOST_KEYS)
        self._least_tokens = LEAST_TOKENS

    def inherit(self, old: Self) -> None:
        if old.tracker.servers is self.tracker.servers:
            self._by_key = old._by_key

    def produce(self, cycle: Cycle) -> Turn | None:
        return self.of(cycle)

    def of(self, cycle: Cycle) -> Turn | None:
        # Kept on the request, since a paused turn has many cycles.
        turn: Turn | None = cycle.request.derived.get(self)
        return turn

    def on_admit(self, cycle: Cycle) -> None:
        request = cycle.request
        if cycle.blind_ranks and cycle.blind_ranks.issuperset(cycle.candidates):
            return  # No room can be kept for it, so it must not wait for any.
        if request.is_background:
            return  # Its cache gives way to the others' sessions.
        prompt = self.tracker.tokens.tokens(request).total
        is_long = prompt >= self._least_tokens or request.stored_path
        if is_long and request.generates and len(request.prompts) == 1:
            turn = request.derived[self] = self._recognise(cycle, prompt)
            if not request.session or (request.session_is_provisional and turn.found_by):
                request.session = turn.session.name

    def on_send(self, leg: Leg) -> None:
        turn = leg.cycle.request.derived.get(self)
        if turn is None or not (leg.remote or _keeps_session(leg)):
            return
        server, session = self.tracker.server(leg.endpoint), turn.session
        traffic = server.group.sessions
        server.sessions.evict(server.session_capacity)
        probe = Probe.of(server, session, turn.prompt_tokens) if turn.found_by else None
        suspect = None
        if turn.found_by:
            traffic.growth.add(max(turn.prompt_tokens - session.tokens, 1))
            before = min(session.prompt_tokens, turn.prompt_tokens)
            lost = int(max(before - server.sessions.kept(session), 0))
            if not leg.remote:
                changed = self._changed_start(leg, session)
                if not lost and session.server == leg.endpoint.name:
                    suspect = changed or _unseen_cause(leg)
                leg.cycle.request.recomputed_tokens = before if changed else lost
                seconds = (
                    server.group.timing.speeds.prefill_seconds(0, before) * server.pace.prefill
                )
                history = History(session.server, before, session.counted_tokens, seconds)
                leg.cycle.request.history = history
        traffic.prompts.add(turn.prompt_tokens)
        traffic.turns_sent += 1
        session.server, session.counted_tokens = leg.endpoint.name, 0
        session.billing_hash = leg.cycle.request.billing_hash
        session.prompt_tokens = turn.prompt_tokens
        session.tokens = turn.prompt_tokens + int(traffic.answers.mean)
        self._file_under(leg.cycle.request.team, session, turn.keys)
        context = server.sessions.start(session, server.session_capacity)
        leg.cycle.data[self, leg] = _Sent(server, turn, context, probe, suspect)

    def on_first_token(self, leg: Leg) -> None:
        sent: _Sent | None = leg.cycle.data.get((self, leg))
        if sent is None or leg.first_token_at is None or not leg.prefills:
            return
        cache, turn, now = sent.server.sessions, sent.turn, leg.first_token_at
        (sent_at, ended_at), cache.last_prefill = cache.last_prefill, (leg.sent_at, now)
        # An engine prefills in order of arrival. If a later turn has passed, it cannot be timed.
        if sent_at > leg.sent_at or (seconds := now - max(leg.sent_at, ended_at)) <= 0:
            return
        cached = turn.session.inherited_tokens
        if probe := sent.probe:
            since_finish = now - cache.last_finish_at if probe.is_crowded else seconds
            probe.seconds, probe.least_seconds = seconds, min(seconds, since_finish)
        elif not turn.found_by and turn.prompt_tokens > 2 * cached and not leg.remote:
            tiers = sent.server.group.sessions.tiers
            tiers.cold_prefill(cached, turn.prompt_tokens - cached, seconds)

    def on_finish(self, leg: Leg) -> None:
        sent: _Sent | None = leg.cycle.data.pop((self, leg), None)
        if sent is None or leg.finished_at is None:
            return
        server, session, context, now = (
            sent.server,
            sent.turn.session,
            sent.context,
            leg.finished_at,
        )
        traffic, is_latest = server.group.sessions, context is session.context
        if leg.outcome is Outcome.DONE and is_latest:
            session.tokens = session.prompt_tokens + leg.output_tokens
            session.spell = traffic.pauses.began(now)
            traffic.answers.add(max(leg.output_tokens, 1))
            if counted := leg.usage.prompt_tokens:
                session.counted_tokens = counted
                traffic.token_ratios.add(counted / session.prompt_tokens)
            traffic.lacks_ratio = not counted
            if sent.probe and leg.prefills:
                sent.probe.judge(leg)
            _count_misses(leg, session, sent.suspect)
            cache_tokens = int(leg.endpoint.metrics.cache_tokens * server.tier_depth)
            traffic.refresh(server.group.timing.speeds, cache_tokens, self._least_tokens, now)
        left = session.own_tokens if is_latest else context.tokens
        server.sessions.finish(context, 0 if leg.outcome in _RAN_NOTHING else left, now)

    def on_metrics(self, endpoint: Endpoint) -> None:
        if cache_tokens := endpoint.metrics.cache_tokens:
            least = max(int(LEAST_CACHE_SHARE * cache_tokens), 1)
            self._least_tokens = min(self._least_tokens, least)
        server = self.tracker.server(endpoint)
        server.least_session_tokens = self._least_tokens
        depth = server.tier_depth
        endpoint.kv.tiered_tokens = int(cache_tokens * depth) if depth > 1 else 0
        if (tokens := endpoint.metrics.restored_tokens) and endpoint.metrics.restore_seconds:
            server.group.sessions.tiers.listed_restore_seconds = (
                endpoint.metrics.restore_seconds / tokens
            )
        if server.group.sessions.lacks_ratio:
            _learn_token_ratio(server)

    def share(self, leg: Leg) -> Shared | None:
        if (turn := self.of(leg.cycle)) is None or not _keeps_session(leg):
            return None
        session = turn.session
        facts = session.family, session.shared_tokens, turn.prompt_tokens, session.admitted
        return turn.found_by, turn.keys, session.name, *facts

    def adopt(self, leg: Leg, data: Shared | None) -> None:
        if data is None:
            return
        found_by, keys, name, family, shared_tokens, prompt, admitted = data
        if not (0 <= shared_tokens < MOST_TOKENS and 0 < prompt < MOST_TOKENS):
            raise ValueError
        request, session = leg.cycle.request, self._by_key.entries.get(found_by)
        if session is None:
            session, found_by = Session(str(name), int(family), int(shared_tokens)), 0
            if shared_tokens:
                self.tracker.server(leg.endpoint).group.sessions.shared.add(shared_tokens)
        _came_back(session, prompt, request.arrived_at)
        session.admitted = admitted
        request.derived[self] = Turn(session, int(prompt), found_by, tuple(map(int, keys[:2])))

    def follow(self, leg: Leg, data: Shared | None) -> None:
        if data is not None:
            self.adopt(leg, data)
            self.on_send(leg)

    def snapshot(self, endpoint: Endpoint) -> list[handover.IdleSession]:
        # These two hooks are not told the time. The latest scrape's is near enough.
        now = endpoint.scraped_at or endpoint.ready_at
        return handover.tell(self.tracker.server(endpoint).sessions, self._by_key, now)

    def restore(self, endpoint: Endpoint, data: object) -> None:
        cache, now = (
            self.tracker.server(endpoint).sessions,
            endpoint.scraped_at or endpoint.ready_at,
        )
        handover.take_over(data, endpoint.name, cache, self._by_key, now)

    def _recognise(self, cycle: Cycle, prompt: int) -> Turn:
        request, by_key = cycle.request, self._by_key.entries
        # No team can continue another's session, even if they share their cache.
        team = xxh3_64_intdigest(request.team.encode()) if request.team else 0
        name_key = xxh3_64_intdigest(request.session.encode()) if request.session else 0
        if request.stored_path:  # Its prompt has only its preamble and what is new.
            if session := by_key.get(name_key):
                added = max(prompt - request.preamble_tokens, 0)
                _came_back(session, session.tokens + added, request.arrived_at)
                return Turn(session, session.tokens + added, name_key, (name_key,))
            keys = (name_key,) if name_key else ()
            return Turn(Session(request.session or request.id, 0, 0), prompt, 0, keys)
        chain = self._chain(cycle)
        hashes = map(xor, reversed(chain), repeat(team)) if team else reversed(chain)
        found_by = next(filter(by_key.__contains__, hashes), 0)
        session = by_key.get(found_by)
        is_busy = session is not None and (session.running or session.paused)
        if session and prompt > session.prompt_tokens:
            self._traffic(cycle).continued(is_early=is_busy)
        if session is None or is_busy or prompt < session.prompt_tokens:
            session, found_by = self._new_session(cycle, chain[0]), 0
        _came_back(session, prompt, request.arrived_at)
        # A turn that adds little to an inherited prefix is known by its first block beyond that.
        first_own = session.inherited_tokens * len(chain) // prompt
        place = max(len(chain) - _KEY_FROM_END_BLOCKS, first_own)
        keys = (chain[place] ^ team,) if place < len(chain) - 1 else ()
        return Turn(session, prompt, found_by, (*keys, name_key) if name_key else keys)

    def _changed_start(self, leg: Leg, session: Session) -> MissCause | None:
        """A change at the start of its prompt, in a part by which sessions are not recognised."""
        request = leg.cycle.request
        is_rebilled = session.billing_hash not in (0, request.billing_hash)
        if is_rebilled and request.renders_billing(leg.endpoint):
            return MissCause.BILLING_BLOCK
        if request.preamble_tokens and isinstance(index := self.tracker.prefix, ApproxPrefixCache):
            # A server that still has the session has its old preamble too.
            matched = index.of(leg.cycle).blocks.get(leg.endpoint, 0)
            if matched < request.preamble_tokens // index.block_tokens:
                return MissCause.INSTRUCTIONS
        return None

    def _new_session(self, cycle: Cycle, family: int) -> Session:
        request, match = cycle.request, self.tracker.prefix.of(cycle)
        inherited = match.tokens(max(match.blocks.values(), default=0))
        shared = self._traffic(cycle).shared_part(match.deepest, inherited)
        return Session(request.session or request.id, family, shared, inherited_tokens=inherited)

    def _traffic(self, cycle: Cycle) -> SessionTraffic:
        return self.tracker.server(cycle.candidates[0]).group.sessions

    def _chain(self, cycle: Cycle) -> Sequence[int]:
        if isinstance(index := self.tracker.prefix, ApproxPrefixCache):
            return index.chains(cycle)[0]
        request = cycle.request
        root = hashing.root(request.adapter or request.model, request.cache_salt)
        text = self.tracker.tokens.tokens(request).prompts[0]
        return hashing.chain(text, root, _BLOCK_BYTES, len(text))

    def _file_under(self, team: str, session: Session, keys: tuple[int, ...]) -> None:
        by_key = self._by_key
        for key in session.keys:
            if by_key.entries.get(key) is session:
                by_key.pop(key)
        session.keys = keys
        for key in keys:
            by_key.put(team, key, session)


def _keeps_session(leg: Leg) -> bool:
    """Whether the session's next turn will look for its cache on this leg's server."""
    if leg.is_blind:
        return False
    return leg.prefills if leg.cycle.must_split else leg.stage == "decode"


def _unseen_cause(leg: Leg) -> MissCause:
    is_likely = leg.cycle.request.may_move_system(leg.endpoint)
    return MissCause.SYSTEM_MESSAGES if is_likely else MissCause.UNKNOWN


def _count_misses(leg: Leg, session: Session, suspect: MissCause | None) -> None:
    request, usage = leg.cycle.request, leg.usage
    if not (request.history and leg.prefills):
        return
    estimate = request.recomputed_tokens
    lost, _ = request.history.loss(estimate, usage.cached_tokens, usage.prompt_tokens)
    session.misses = session.misses + 1 if lost and suspect else 0
    if session.misses >= LEAST_MISSES:
        request.miss_cause = suspect


def _came_back(session: Session, prompt_tokens: int, at: float) -> None:
    """The same prompt again is no next turn: it did not wait for the answer before it."""
    if (spell := session.spell) and prompt_tokens > session.prompt_tokens:
        spell.ended_at, session.spell = max(at, spell.began_at), None


def _learn_token_ratio(server: ServerLoad) -> None:
    """From the memory in use, while the engine runs just what the router knows of."""
    metrics, traffic, cache = server.endpoint.metrics, server.group.sessions, server.sessions
    is_steady = not (server.pending or metrics.waiting) and metrics.running == len(server.placed)
    estimated = server.context - cache.repeated_tokens
    if is_steady and server.endpoint.kv.used_tokens and 0 < estimated / 2 < cache.running_tokens:
        traffic.token_ratios.add(server.endpoint.kv.used_tokens / estimated)
        traffic.lacks_ratio = False
