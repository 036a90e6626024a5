"""What one model's recent requests and answers were like."""

from bisect import bisect_left, insort
from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import fmean

from warmroute.core.prediction.timing import Speeds

# Requests that the running means and the lists of answer lengths cover.
TRAFFIC_MEMORY_REQUESTS = 200
# One answer's length or TPOT counts as at most this many times the largest of the others.
RUNAWAY_FACTOR = 2
# Requests in each of the two windows that a prefix's popularity covers.
POPULARITY_WINDOW_REQUESTS = 500
# A guess that spans chat's usual range. Real answers push it out.
FIRST_ANSWER_TOKENS = (16, 32, 64, 96, 128, 192, 256, 512)
# Answers that the tokens an event covers, and the factor by which one may differ from the rest.
EVENT_MEMORY_ANSWERS, EVENT_RATIO_FACTOR = 30, 4.0
# Below the first number of tokens an event, events are tokens: the rest is noise. Above the
# second, they are too coarse to count tokens by.
SINGLE_EVENT_TOKENS, COARSE_EVENT_TOKENS = 1.25, 6.0


class Recent:
    """The latest values of something, in order of size."""

    def __init__(self, first_guesses: Sequence[float] = ()) -> None:
        self.ordered = sorted(first_guesses)
        self._recent = deque(first_guesses)
        self.mean = fmean(first_guesses) if first_guesses else 0.0

    def quantile(self, share: float) -> float:
        return self.ordered[int(share * (len(self.ordered) - 1))] if self.ordered else 0.0

    def add(self, value: float) -> None:
        if self.ordered:
            value = min(value, RUNAWAY_FACTOR * self.ordered[-1])
        self._recent.append(value)
        insort(self.ordered, value)
        if len(self._recent) > TRAFFIC_MEMORY_REQUESTS:
            del self.ordered[bisect_left(self.ordered, self._recent.popleft())]
        self.mean += (value - self.mean) / len(self.ordered)


class Popularity:
    """Each prefix's share of recent requests, in bounded memory."""

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}
        self._older: dict[int, int] = {}
        self._seen = 0

    def count(self, key: int) -> None:
        self._counts[key] = self._counts.get(key, 0) + 1
        self._seen += 1
        if self._seen == POPULARITY_WINDOW_REQUESTS:
            self._older, self._counts, self._seen = self._counts, {}, 0

    def share(self, key: int) -> float:
        """Low until a window has passed, so that the first few requests are no craze.

        The request that asks is left out. In a large fleet, it alone would look like a crowd.
        """
        count = max(self._counts.get(key, 0) + self._older.get(key, 0) - 1, 0)
        return count / (POPULARITY_WINDOW_REQUESTS + self._seen)


class EventSize:
    """Tokens in a stream event. Speculative decoding and stream intervals make it several."""

    def __init__(self) -> None:
        self.tokens = 1.0
        self._answers: deque[tuple[float, int]] = deque(maxlen=EVENT_MEMORY_ANSWERS)

    def add(self, tokens: float, events: int) -> None:
        self._answers.append((tokens / events, events))
        ordered = sorted(self._answers)
        middle = ordered[(len(ordered) - 1) // 2][0]
        usual = [each for each in ordered if each[0] <= middle * EVENT_RATIO_FACTOR]
        mean = sum(size * count for size, count in usual) / sum(count for _, count in usual)
        self.tokens = mean if min(mean, middle) > SINGLE_EVENT_TOKENS else 1.0


class Traffic:
    def __init__(self) -> None:
        self.popularity = Popularity()
        self.event_size = EventSize()
        # By the bit length of the prompt's size: long prompts often get short answers.
        self._lengths: defaultdict[int, Recent] = defaultdict(lambda: Recent(FIRST_ANSWER_TOKENS))
        # Means of recent requests, given the best cache hit on offer. They are amounts and not
        # seconds, which would be stale whenever the learned speeds move.
        self.prompt_tokens = self.prefill_tokens = self._positions = self._context_tokens = 1.0
        self.answer_tokens = fmean(FIRST_ANSWER_TOKENS)
        # The lengths of background work's answers, which count in none of the means above.
        self.background_answers = Recent(FIRST_ANSWER_TOKENS)
        # Seconds between a stream's tokens, pauses included.
        self.tpots = Recent()
        # Of the answers with a `max_tokens`, the share that ran up to it.
        self.share_at_limit = 0.0
        self._arrivals = self._answers = self._limited_answers = 0

    def lengths(self, prompt: int) -> Recent:
        return self._lengths[prompt.bit_length()]

    def mean_work_seconds(self, speeds: Speeds) -> float:
        """What an average request takes from its server. Never zero."""
        return 1e-9 + (
            self.prefill_tokens * speeds.prefill_token
            + self._positions * speeds.prefill_position
            + self._context_tokens * speeds.context_token
        )

    def arrived(self, prompt: int, new: int, prefix: int) -> None:
        if (count := self._arrivals) < TRAFFIC_MEMORY_REQUESTS:
            self._arrivals = count = count + 1
        answer = self._lengths[prompt.bit_length()].mean
        self.prompt_tokens += (prompt - self.prompt_tokens) / count
        self.prefill_tokens += (new - self.prefill_tokens) / count
        self._positions += (new * (prompt - new / 2) - self._positions) / count
        self._context_tokens += ((prompt + answer / 2) * answer - self._context_tokens) / count
        self.popularity.count(prefix)

    def answered(self, lengths: Recent, tokens: int, limit: int | None) -> None:
        self._answers = min(self._answers + 1, TRAFFIC_MEMORY_REQUESTS)
        lengths.add(tokens)
        self.answer_tokens += (
            min(tokens, lengths.ordered[-1]) - self.answer_tokens
        ) / self._answers
        if limit:
            self._limited_answers = min(self._limited_answers + 1, TRAFFIC_MEMORY_REQUESTS)
            reached = tokens + self.event_size.tokens > limit
            self.share_at_limit += (reached - self.share_at_limit) / (self._limited_answers + 1)
