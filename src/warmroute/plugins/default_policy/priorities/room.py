"""Whether one server can take more of a lower priority, and keep the higher ones on time.

A server has five things to run out of: time between tokens, time to a first token, KV memory,
seats in its batch, and the cache that its idle sessions will come back for.
"""

from math import exp, inf

from warmroute.core import Leg
from warmroute.core.prediction.load import IMPLIED_TPOT_STEPS, ServerLoad
from warmroute.core.prediction.sessions.pauses import Pauses
from warmroute.core.prediction.timing import SCALE_SAMPLES
from warmroute.plugins.default_policy.priorities.targets import Aim

# With nobody to protect and no target, a token may take this many empty steps, which gives nine
# tenths of the most that a server can make. With a target, it may take at least the second number.
UNCONTESTED_STEPS, LEAST_UNCONTESTED_STEPS = 10, 2
# The bounds on a server's slack, in tokens' times. More credit would let prefills come in bursts.
MOST_CREDIT_TOKENS, MOST_DEBT_TOKENS = 1, 20
# A priority that is lower but not below 0 has targets of its own, so it is kept out only by a
# debt of this many tokens' times, or by prefills that take this share of the TTFT target. Without
# such a target, that is this many tokens' times. Searched.
LOWER_DEBT_TOKENS, LOWER_BACKLOG_SHARE, TTFT_TOKENS = 2, 0.1, 40
# Of the KV memory and of the seats, background work leaves this share free for bursts. Searched.
HEADROOM_SHARE = 0.15
# Of their mean answer, what running background requests are taken to have yet to grow by, all at
# once. Mostly, some end while others grow.
GROWTH_SHARE = 0.25
# Until the hardware's speed is known, a server takes this many more every so many seconds. Long
# answers give their first timings late, and scrapes show meanwhile whether the engine copes.
UNTIMED_REQUESTS, UNTIMED_SECONDS = 16, 2.0
# A limit on an engine's batch is found again after this long, in case it was a coincidence.
SEATS_MEMORY_SECONDS = 300.0
# An engine evicts by age, so what background work leaves behind goes only after older sessions.
# Hence the whole headroom must be of no use and next to go, and not only what it needs itself.
# A session is of use if it has this chance of coming back within so many seconds. A guess.
RETURN_CHANCE, RETURN_SECONDS = 0.3, 60.0
# Until so many turns have been seen, sessions that come back at all count as worth keeping.
TURNS_TO_TELL = 50
# A large session is as long as this share of them.
LARGE_SESSION_SHARE = 0.9
# The others' share of prefill is a mean over this many tokens' times.
PREFILL_MEMORY_TOKENS = 40


class Slack:
    """How far ahead of a budget for each token a server's streams have lately run, in seconds.

    Steps that are shorter than the budget add to it, and every prefill takes from it. If work is
    let in only while there is some, the mean time per token is the budget.
    """

    __slots__ = ("_at", "_prefill_seconds", "_seconds")

    def __init__(self) -> None:
        self._at = self._prefill_seconds = self._seconds = 0.0

    def of(self, server: ServerLoad, budget: float, now: float) -> float:
        gained = (now - self._at) * (1 - server.step_seconds() / budget)
        seconds = self._seconds + gained - (server.prefill_seconds - self._prefill_seconds)
        self._at, self._prefill_seconds = now, server.prefill_seconds
        self._seconds = min(max(seconds, -MOST_DEBT_TOKENS * budget), MOST_CREDIT_TOKENS * budget)
        return self._seconds


class ServerRoom:
    def __init__(self, server: ServerLoad) -> None:
        self.server = server
        # This process's own, which it could stop.
        self.background: dict[Leg, None] = {}
        # No background work starts here until then, or only that for which the room is kept.
        self.closed_until = self.kept_until = 0.0
        self.kept_for: object = None
        # The most requests that its engine runs at once, if it has been seen at that limit.
        self.seats = inf
        self._seats_until = 0.0
        # What the latest scrape showed as running, if others waited for no reason that we know.
        self._stuck_at: float | None = None
        self._background_slack, self._lower_slack = Slack(), Slack()
        self._prefill_seconds = self._prefilled_at = 0.0

    def scraped(self, waits_for_slots: bool, now: float) -> None:
        """No engine lists the limit on its batch. It shows as a queue behind a steady batch."""
        server, metrics = self.server, self.server.endpoint.metrics
        running, before = metrics.running or 0, self._stuck_at
        server.wait(now, now)
        is_overdue = server.queued_seconds(now) > 2 * (server.pending_prefill + self._first_token())
        is_stuck = (metrics.waiting or 0) > (0 if is_overdue else len(server.pending))
        self._stuck_at = running if is_stuck and not waits_for_slots else None
        if running > self.seats or now > self._seats_until:
            self.seats = inf
        if running and self._stuck_at == before == running and self._free_tokens() > 0:
            self.seats, self._seats_until = running, now + SEATS_MEMORY_SECONDS

    def tpot_target(self, aim: Aim) -> float:
        return aim.tpot or IMPLIED_TPOT_STEPS * self.server.step_seconds(0)

    def prefilled_for_others(self, seconds: float, aim: Aim, now: float) -> None:
        self._prefill_seconds, self._prefilled_at = self._recent_prefill(aim, now) + seconds, now

    def others_prefill_share(self, aim: Aim, now: float) -> float:
        """Of the server's recent time, without the prompts of background work."""
        return self._recent_prefill(aim, now) / (PREFILL_MEMORY_TOKENS * self.tpot_target(aim))

    def takes_lower(self, aim: Aim, now: float) -> bool:
        server, budget = self.server, self._budget(aim)
        slack = self._lower_slack.of(server, budget, now)
        if not server.placed:
            return True
        return (
            server.wait(now, now) <= LOWER_BACKLOG_SHARE * (aim.ttft or TTFT_TOKENS * budget)
            and server.kv.free_tokens > 0
            and server.endpoint.in_flight < self.seats
            and (
                slack >= -LOWER_DEBT_TOKENS * budget or server.group.timing.samples < SCALE_SAMPLES
            )
        )

    def takes_background(self, aim: Aim, now: float, prompt: int = 0) -> bool:
        server = self.server
        if not (aim.is_contested or server.has_only_filler):  # A long answer is still running.
            aim = aim._replace(is_contested=True)
        budget = self._budget(aim)
        slack = self._background_slack.of(server, budget, now)
        if server.placed:
            if now < self.closed_until or self._stuck_at is not None:
                return False
            if server.group.timing.samples < SCALE_SAMPLES:
                began_at = next((leg.sent_at for leg in self.background), now)
                rounds = 1 + (now - began_at) // UNTIMED_SECONDS
                has_time = len(self.background) < UNTIMED_REQUESTS * rounds
            else:
                step = server.step_seconds(server.context + prompt)
                has_time = slack >= 0 and step <= budget
            # One prefill at a time, or several short ones, so that nobody waits long behind them.
            if not has_time or server.wait(now, now) > budget / 2:
                return False
            if server.endpoint.in_flight + 1 > (1 - HEADROOM_SHARE) * self.seats:
                return False
        return self.has_memory(prompt) and not self._evicts_sessions(prompt, now)

    def has_memory(self, prompt: int) -> bool:
        """A prompt that could never leave the headroom free may still run, one at a time."""
        server = self.server
        answers = (len(self.background) + 1) * server.group.traffic.background_answers.mean
        if prompt + GROWTH_SHARE * answers <= self._free_tokens():
            return True
        is_large = prompt > HEADROOM_SHARE * server.kv.capacity_tokens
        is_alone = is_large and not self.background and prompt <= server.kv.free_tokens
        return is_alone or not server.placed

    def _free_tokens(self) -> float:
        return self.server.kv.free_tokens - self._headroom_tokens()

    def _headroom_tokens(self) -> float:
        """Beside agents, it is enough for a large session to arrive."""
        capacity, sessions = self.server.kv.capacity_tokens, self.server.group.sessions
        session = sessions.prompts.quantile(LARGE_SESSION_SHARE) if self._keeps_sessions() else 0.0
        return max(HEADROOM_SHARE * capacity, min(session, capacity / 2))

    def _first_token(self) -> float:
        return self.server.group.timing.speeds.latency + 2 * self.server.step_seconds()

    def _budget(self, aim: Aim) -> float:
        """The mean time per token up to which it is filled, even before the others come."""
        if aim.is_contested:
            return aim.fill * self.tpot_target(aim)
        steps = LEAST_UNCONTESTED_STEPS if aim.tpot else UNCONTESTED_STEPS
        return max(steps * self.server.step_seconds(0), aim.fill * aim.tpot)

    def _recent_prefill(self, aim: Aim, now: float) -> float:
        memory = PREFILL_MEMORY_TOKENS * self.tpot_target(aim)
        return self._prefill_seconds * exp(min(self._prefilled_at - now, 0.0) / memory)

    def _keeps_sessions(self) -> bool:
        sessions = self.server.group.sessions
        has_seen_one_return = bool(sessions.growth.ordered)
        return sessions.worth_keeping or (
            has_seen_one_return and sessions.turns_sent < TURNS_TO_TELL
        )

    def _evicts_sessions(self, prompt: int, now: float) -> bool:
        server = self.server
        cache, traffic = server.sessions, server.group.sessions
        if not (cache.idle and self._keeps_sessions()):
            return False
        cache.evict(capacity := server.session_capacity)
        # What is running cannot be evicted, however old it is.
        excess = cache.tokens + server.filler_context + prompt - capacity + self._headroom_tokens()
        return any(
            _may_return(traffic.pauses, now - context.idle_since)
            for context, _ in cache.victims(excess)
            if context.session and context.idle_since is not None
        )


def _may_return(pauses: Pauses, idle_seconds: float) -> bool:
    if not pauses.lengths:
        return idle_seconds < RETURN_SECONDS
    return pauses.return_chance(idle_seconds, RETURN_SECONDS) > RETURN_CHANCE
