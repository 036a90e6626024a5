"""Progress-TTL for servers that are not split, after vllm-router 0.1.17's program_scheduling/.

Parameters have its names and defaults. Of its five ways to choose a new session's server, this
has the two that go by load. Per-request hints are left out, since no client sends them.
"""

import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from benchmarks.agents.rivals.base import MAX_WAIT_SECONDS, PeriodicPicker, Session
from benchmarks.agents.rivals.progress_ttl_estimates import Costs, Turn, Window
from warmroute.core import Endpoint, Outcome, Parameters

# These are all its own numbers.
BUFFER_TOKENS = 100
MAX_ADMITTED = 64
# A turn kept its cache if this share of the last prompt was found.
KEPT_SHARE = 0.9
# A waiter is forced in after this many times its expected wait, but no sooner than the minimum.
FORCE_FACTOR, MIN_FORCE_SECONDS = 3, 30.0
# A session moves only to a server that has this many times its size more room than its own.
MOVE_HEADROOM = 1.2
# A session's shared prefix is measured again after its server has filled its cache this often.
SHARED_TURNOVERS, FIRST_SHARED_SECONDS = 2, 100.0
# A context counts as having shrunk after this many shorter prompts in a row.
SHRINK_TURNS = 2


@dataclass(eq=False)
class Program(Session):
    last_prompt_tokens: int = 0
    shorter_turns: int = 0
    # What was cached when it last started cold, which it takes for a prefix that others share.
    shared_tokens: int = 0
    shared_good_seconds: float = 0.0
    miss_seconds: float = 0.0
    # Turns that kept their cache: since it was admitted, and since its time to live last ran out.
    rounds: int = 0
    rounds_since_expiry: int = 0
    just_admitted: bool = False
    yielded: bool = False
    warm_since: float | None = None
    finished_at: float = -math.inf
    expires_at: float = math.inf
    paused_at: float = 0.0
    queued_at: float = 0.0
    force_at: float = math.inf

    @property
    def private_tokens(self):
        return max(self.tokens - self.shared_tokens, 0) + BUFFER_TOKENS


@dataclass(eq=False)
class Rank:
    server: Endpoint
    window: Window
    admitted: list[Program] = field(default_factory=list)
    queue: list[Program] = field(default_factory=list)
    # From the last scrape, plus what the router has admitted and paused since.
    used_tokens: float = 0.0
    engine_has_queue: bool = False

    @property
    def capacity(self):
        return self.server.metrics.cache_tokens

    @property
    def running(self):
        return [session for session in self.admitted if session.open_turns]

    def observe(self):
        metrics, running = self.server.metrics, self.running
        self.engine_has_queue = metrics.waiting >= 1
        self.used_tokens = metrics.kv_usage * self.capacity
        if metrics.running:
            self.used_tokens *= max(len(running) / metrics.running, 1)
        elif running:
            self.used_tokens = sum(session.private_tokens for session in running)
        self.used_tokens += sum(s.private_tokens for s in self.admitted if not s.open_turns)

    def rounds_left(self, session):
        return max(self.window.target_rounds - session.rounds, 0)


class ProgressTtl(PeriodicPicker, type="progress-ttl"):
    """Protects an idle session for a fitted time, and admits others when they have room to grow."""

    class Params(Parameters):
        costs: Costs
        interval_seconds: float = 1.0
        global_queue: bool = False
        resume_order: Literal["mru", "fcfs"] = "mru"
        binding_strategy: Literal["least_program_count", "reasoning_token_balance"]
        max_acting_ttl_seconds: float = 10.0
        high_watermark_ratio: float = 1.0
        low_watermark_ratio: float = 1.0
        max_segment_rounds: int = 14
        stats_window_size: int = 100
        # Not one of its own: an operator may overstate a miss, since that caps the time to live.
        miss_cost_factor: float = 1.0

    session_class = Program

    def setup(self, wiring):
        super().setup(wiring)
        self._ranks = {}

    def arrived(self, session, tokens, servers, now):
        if not self._ranks:
            size, rounds = self.params.stats_window_size, self.params.max_segment_rounds
            self._ranks = {server: Rank(server, Window(size, rounds)) for server in servers}
        if not session.server:
            session.server, session.paused_at = (
                min(self._ranks.values(), key=self._load).server,
                now,
            )
        rank, before = self._ranks[session.server], session.private_tokens
        if session.open_turns == 1 and session.last_prompt_tokens:
            rank.window.add_pause(now - session.finished_at)
        if tokens >= session.tokens:
            session.tokens, session.shorter_turns = tokens, 0
        if session.admitted:
            rank.used_tokens += session.private_tokens - before
        elif session not in rank.queue:
            rank.queue.append(session)
            session.queued_at, session.force_at = now, math.inf
            session.force_at = now + self._force_seconds(session, rank, now)
        self._decide(now)

    def force(self, session, now):
        self._admit(session, self._ranks[session.server], now)

    def finished(self, session, leg):
        rank, now = self._ranks[session.server], leg.finished_at
        is_idle, answered = not session.open_turns, leg.outcome is Outcome.DONE
        if is_idle and (session.pause_after_turn or not answered):
            self._pause(session, now)
        before = session.private_tokens
        if answered:
            self._learn(session, rank, leg)
        if session.admitted:
            rank.used_tokens += session.private_tokens - before
            if is_idle and self._must_yield(session, rank, now):
                self._pause(session, now)
                session.yielded = True
        self._decide(now)

    def released(self, session, now):
        if session.admitted:
            self._pause(session, now)
            self._decide(now)

    def tick(self, now):
        for rank in self._ranks.values():
            rank.observe()
        self._decide(now)

    def _load(self, rank):
        sessions = rank.admitted + rank.queue
        if self.params.binding_strategy == "least_program_count":
            return len(sessions)
        return sum(session.private_tokens for session in sessions)

    def _miss_seconds(self, tokens):
        return self.params.miss_cost_factor * self.params.costs.miss_seconds(tokens)

    def _learn(self, session, rank, leg):
        (prompt, output, cached), now = leg.usage, leg.finished_at
        previous, window = session.last_prompt_tokens, rank.window
        session.miss_seconds = self._miss_seconds(prompt - session.shared_tokens)
        longest = self.params.max_acting_ttl_seconds
        session.expires_at = now + window.best_ttl_seconds(session.miss_seconds, longest)

        kept_cache = cached >= KEPT_SHARE * previous
        if session.just_admitted and not (previous and kept_cache):
            session.warm_since = leg.sent_at
            if now >= session.paused_at + session.shared_good_seconds:
                session.shared_tokens = cached
                session.shared_good_seconds = _shared_good_seconds(rank)
        session.rounds += kept_cache
        session.rounds_since_expiry += kept_cache

        session.shorter_turns += 1
        if prompt >= session.tokens or session.shorter_turns >= SHRINK_TURNS:
            session.tokens, session.shorter_turns = prompt, 0
        session.last_prompt_tokens, session.finished_at = prompt, now
        session.just_admitted = False

        seconds = now - leg.cycle.request.arrived_at
        turn = Turn(prompt, output, prompt - cached, seconds, session.rounds_since_expiry)
        window.add_turn(turn, prompt - previous if previous < prompt < 2 * previous else 0, now)

    def _decide(self, now):
        for rank in self._ranks.values():
            for session in [s for s in rank.admitted if not s.open_turns and s.expires_at <= now]:
                self._pause(session, now)
                session.rounds_since_expiry = 0
            self._repair(rank, now)
            if rank.queue and not rank.engine_has_queue:
                for session in self._in_order(rank.queue, now):
                    if self._may_admit(session, rank, now):
                        self._admit(session, rank, now)
        if self.params.global_queue:
            self._move_waiters(now)

    def _repair(self, rank, now):
        """Over the high watermark, it pauses those that have been warm longest, down to the low."""
        mean = rank.window.mean

        def relief(session):
            return session.private_tokens + (mean.output_tokens if session.open_turns else 0)

        def rank_as_victim(session):
            size = session.tokens / max(mean.prompt_tokens, 1)
            return (now - session.warm_since) * max(size**-0.5, 0.5), session.private_tokens

        running = rank.running
        expected = rank.used_tokens + mean.output_tokens * len(running)
        expected -= sum(relief(session) for session in running if session.pause_after_turn)
        if expected <= rank.capacity * self.params.high_watermark_ratio:
            return
        victims = [session for session in rank.admitted if not session.pause_after_turn]
        for session in sorted(victims, key=rank_as_victim, reverse=True):
            if expected <= rank.capacity * self.params.low_watermark_ratio:
                return
            expected -= relief(session)
            if session.open_turns:
                session.pause_after_turn = True
            else:
                self._pause(session, now)

    def _in_order(self, sessions, now, order=None):
        recent_first = (order or self.params.resume_order) == "mru"

        def place(session):
            recency = -session.finished_at if recent_first else 0
            return session.force_at > now, session.yielded, recency, session.queued_at

        return sorted(sessions, key=place)

    def _room(self, rank):
        return max(rank.capacity * self.params.low_watermark_ratio - rank.used_tokens, 0)

    def _may_admit(self, session, rank, now):
        if session.force_at <= now:
            return True
        spare, window = self._room(rank) - session.private_tokens, rank.window
        if spare < 0 or len(rank.admitted) >= MAX_ADMITTED:
            return False
        rounds = window.target_rounds + sum(map(rank.rounds_left, rank.admitted))
        return window.growth_tokens * rounds <= spare or self._batch_pays(session, rank)

    def _batch_pays(self, session, rank):
        """Whether a larger batch gains more than the session costs itself and those admitted."""
        costs, window, running = self.params.costs, rank.window, rank.running
        if not running:
            return False
        context = sum(other.tokens for other in running)
        rate = costs.decode_rate(len(running), context)
        faster_by = costs.decode_rate(len(running) + 1, context + session.tokens) / rate - 1
        gain = max(faster_by, 0) * len(running) * window.mean.output_tokens / rate
        cost = self._miss_seconds(session.tokens - session.shared_tokens)

        if protected := [other for other in rank.admitted if rank.rounds_left(other)]:
            rounds, room = sum(map(rank.rounds_left, protected)), self._room(rank)
            room_rounds = (room - session.private_tokens) / window.growth_tokens
            before = min(rounds, room / window.growth_tokens)
            after = min(rounds, room_rounds - window.target_rounds)
            if after <= 0:
                return False
            cost += (before - after) / after * fmean(other.miss_seconds for other in protected)
        return gain >= cost

    def _must_yield(self, session, rank, now):
        if session.rounds < self.params.max_segment_rounds or not rank.queue:
            return False
        leaving = sum(other.private_tokens for other in rank.admitted if other.pause_after_turn)
        return self._in_order(rank.queue, now)[0].private_tokens > leaving

    def _force_seconds(self, session, own_rank, now):
        ranks = list(self._ranks.values()) if self.params.global_queue else [own_rank]
        if not all(rank.window.full and rank.window.turns_per_second for rank in ranks):
            return MAX_WAIT_SECONDS
        queue = self._in_order([waiter for rank in ranks for waiter in rank.queue], now)
        ahead = queue[: queue.index(session)]
        rounds = sum(self._ranks[waiter.server].window.target_rounds for waiter in ahead)
        for rank in ranks:
            rounds += sum(max(rank.rounds_left(s), s.open_turns > 0) for s in rank.admitted)
        seconds = FORCE_FACTOR * rounds / sum(rank.window.turns_per_second for rank in ranks)
        return min(max(seconds, MIN_FORCE_SECONDS), MAX_WAIT_SECONDS)

    def _move_waiters(self, now):
        """To servers with no waiters of their own, for those that are not next at home."""
        ranks = [rank for rank in self._ranks.values() if rank.window.full]
        if not (free := [rank for rank in ranks if not (rank.queue or rank.engine_has_queue)]):
            return
        settled_at = now - self.params.interval_seconds
        waiters = [s for rank in ranks for s in rank.queue if s.queued_at <= settled_at]
        for session in self._in_order(waiters, now, "fcfs"):
            home = self._ranks[session.server]
            is_next = session is self._in_order(home.queue, now)[0] and not home.engine_has_queue
            rank = max(free, key=self._room)
            has_room = self._room(rank) >= self._room(home) + MOVE_HEADROOM * session.tokens
            may_move = session.last_prompt_tokens and has_room and not is_next
            if may_move and self._may_admit(session, rank, now):
                self._admit(session, rank, now)

    def _admit(self, session, rank, now):
        self._ranks[session.server].queue.remove(session)
        rank.admitted.append(session)
        rank.used_tokens += session.private_tokens
        session.server, session.rounds, session.yielded = rank.server, 0, False
        session.admitted = session.just_admitted = True
        if session.warm_since is None:
            session.warm_since = now
        session.wake()

    def _pause(self, session, now):
        rank = self._ranks[session.server]
        rank.admitted.remove(session)
        rank.used_tokens = max(rank.used_tokens - session.private_tokens, 0)
        session.admitted = session.pause_after_turn = False
        session.paused_at = now


def _shared_good_seconds(rank):
    mean, running = rank.window.mean, len(rank.running) + 1
    if not (rank.window.full and mean.uncached_tokens):
        return FIRST_SHARED_SECONDS
    return SHARED_TURNOVERS * rank.capacity * mean.seconds / running / mean.uncached_tokens
