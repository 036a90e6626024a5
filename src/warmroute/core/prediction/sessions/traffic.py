"""What one model's sessions are like, and whether keeping them warm is worth any waiting."""

from collections import deque
from math import inf, sqrt

from warmroute.core.prediction.sessions.pauses import Pauses
from warmroute.core.prediction.sessions.tiers import Tiers
from warmroute.core.prediction.timing import Speeds
from warmroute.core.prediction.traffic import TRAFFIC_MEMORY_REQUESTS, Recent

# Sessions are looked after if that is predicted to raise a full fleet's turns a second by the first
# factor, and until it falls below the second. Agents come to 1.3 and more, and chats to about 1.
GAIN_TO_BEGIN, GAIN_TO_END = 1.12, 1.05
# If more than this share of the latest turns came before the answer to the one before, the clients
# keep to a timetable, and pausing a turn would only let the next ones pile up. Forks are far rarer.
MOST_EARLY_SHARE, _EARLY_MEMORY_TURNS = 0.1, 100
# The shares of returning sessions for which the gain of keeping them is worked out.
_KEPT_SHARES = (0.5, 0.75, 0.95)
# Enough for the system prompts of all the kinds of agent that use one model.
_REMEMBERED_PREFIXES = 256


class OtherRequests:
    """Means of recent ones, in tokens."""

    def __init__(self) -> None:
        self.prompt = self.new = self.answer = 1.0
        self.count = 0

    def add(self, prompt: int, new: int, answer: float) -> None:
        self.count = count = min(self.count + 1, TRAFFIC_MEMORY_REQUESTS)
        self.prompt += (prompt - self.prompt) / count
        self.new += (new - self.new) / count
        self.answer += (answer - self.answer) / count


class SessionTraffic:
    def __init__(self) -> None:
        self.pauses, self.tiers = Pauses(), Tiers()
        # Of recent turns: the prompt, the part of it that is new, and the answer.
        self.prompts, self.growth, self.answers = Recent(), Recent(), Recent()
        # The lengths of the prefixes that several sessions began with, such as system prompts.
        self.shared = Recent()
        self._first_prefixes: deque[int] = deque(maxlen=_REMEMBERED_PREFIXES)
        # The engine's tokens for each that the router estimates from a prompt's size.
        self.token_ratios = Recent()
        # Set by a reply that had no count of tokens, so that a scrape is to give that ratio.
        self.lacks_ratio = False
        self._early_share, self._cache_tokens = 0.0, inf
        self.worth_keeping = False
        self.turns_sent = 0
        # Of the requests that are too short to be sessions, while sessions come back.
        self.others = OtherRequests()
        # From one turn of a busy session to its next.
        self.cycle_seconds = 0.0

    @property
    def shared_tokens(self) -> int:
        return int(self.shared.quantile(0.5))

    @property
    def keeps_timetable(self) -> bool:
        return self._early_share > MOST_EARLY_SHARE

    def continued(self, is_early: bool) -> None:
        self._early_share += (is_early - self._early_share) / _EARLY_MEMORY_TURNS

    def shared_part(self, prefix: int, tokens: int) -> int:
        """Of the prefix that a new session found cached. It may be a fork's copy of its parent."""
        if tokens and prefix in self._first_prefixes:
            self.shared.add(tokens)
        else:
            self._first_prefixes.append(prefix)
        return min(tokens, self.shared_tokens)

    def capacity(self, cache_tokens: int) -> float:
        """A cache's size in the router's estimated tokens."""
        return cache_tokens / (self.token_ratios.quantile(0.5) or 1.0)

    def work_seconds(self, speeds: Speeds, prompt: float) -> float:
        """What a turn that finds its cache takes from its server, beyond the steps' fixed part."""
        prefill = speeds.prefill_seconds(prompt, self.growth.mean)
        # On servers that are always full, the fit cannot tell context from the fixed part. A full
        # cache takes at least as long to read as the weights do.
        context_token = max(speeds.context_token, speeds.step / self._cache_tokens)
        return prefill + self.answers.mean * prompt * context_token

    def cold_seconds(self, speeds: Speeds) -> float:
        """What it takes more, if the usual turn has lost its cache."""
        shared = self.shared_tokens
        new = max(self.prompts.mean - shared, 0.0)
        # Misses that the router took for hits make prefill look fast. First prompts are no such.
        return max(
            speeds.prefill_seconds(shared, new), self.tiers.compute_time(speeds, shared, new)
        )

    def refresh(self, speeds: Speeds, cache_tokens: int, least_tokens: int, now: float) -> None:
        """Computing fewer than `least_tokens` again takes less than a wait would."""
        pauses = self.pauses
        if not pauses.refresh(now):
            return
        self._cache_tokens = cache_tokens or inf
        work = self.work_seconds(speeds, self.prompts.mean)
        self.cycle_seconds = pauses.usual_seconds + self.answers.mean * speeds.step + work
        # Chats behind long system prompts, which placing by room would copy to every server.
        are_short = self.prompts.mean - self.shared_tokens < least_tokens
        if not (pauses.lengths and cache_tokens) or self.keeps_timetable or are_short:
            self.worth_keeping = False
            return
        times = (pauses.lengths[int(share * len(pauses.lengths))] for share in _KEPT_SHARES)
        best = max(self.turns_per_second(speeds, cache_tokens, each) for each in times)
        gain = best / self.turns_per_second(speeds, cache_tokens, 0.0)
        self.worth_keeping = gain > (GAIN_TO_END if self.worth_keeping else GAIN_TO_BEGIN)

    def turns_per_second(self, speeds: Speeds, cache_tokens: int, kept_seconds: float) -> float:
        """Of one full server, if idle sessions keep their cache for this long.

        By Little's law, the sessions that fit are the rate times the time for which a turn holds
        its memory. That is its pause and its stay, and the stay grows as the server fills:
        fit = rate * (pause + alone / (1 - rate * work)).
        """
        prompt, shared = self.prompts.mean, self.shared_tokens
        fit = max((self.capacity(cache_tokens) - shared) / max(prompt - shared, 1.0), 1.0)
        work = self.work_seconds(speeds, prompt)
        work += self.pauses.still_idle(kept_seconds) * self.cold_seconds(speeds)
        pause = self.pauses.mean_seconds(kept_seconds)
        linear = pause + self.answers.mean * speeds.step + work + fit * work
        return 2 * fit / (linear + sqrt(linear * linear - 4 * pause * work * fit))
