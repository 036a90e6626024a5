"""How a request went: its times, its tokens, and whether it was on target.

Logs, metrics, spans, recordings, teams' limits and the dashboard read these figures, and work out
none of their own. A request counts once, however many servers it met.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from warmroute.core.admission.admission import Wait
from warmroute.core.api.hold import ADAPTER_LOAD, BACKGROUND, PAUSED
from warmroute.core.api.long_prompt import LongPrompt
from warmroute.core.api.records import NO_USAGE, Cycle, Leg, Outcome, Usage
from warmroute.core.api.request import BYTES_PER_TOKEN, Media, Request

Verdict = Literal["met", "missed"]
# "stuck" is still open and already late. "abandoned" was late when its client left, and
# "cancelled" was not. "rejected" is the client's mistake, or its team's limit.
Grade = Literal["open", "stuck", "done", "slow", "failed", "abandoned", "cancelled", "rejected"]

# Without a target, a stream is late once it has gone this long with no first token. A guess at
# what a person in a chat puts up with.
LATE_WITHOUT_TARGET_SECONDS = 5.0
# A guess: an image of 640 by 360 pixels, at Qwen2-VL's 1,024 pixels a token.
MEDIA_TOKENS = 225
# A guess, for a whole answer of which the router could read nothing.
UNSEEN_OUTPUT_TOKENS = 256
# The waits that are stages of their own.
_WAIT_STAGES = {PAUSED: "paused", ADAPTER_LOAD: "adapter", BACKGROUND: "background"}
_MAY_HAVE_RUN = (Outcome.DONE, Outcome.BROKEN, Outcome.CANCELLED)
# Statuses below 500 with which a server admits that it could not cope.
_OVERLOADED = ("408", "429")


class Tokens(NamedTuple):
    prompt: int = 0
    output: int = 0
    # The part of `prompt` that the server had cached. It is never estimated: 0 if not reported.
    cached: int = 0
    # Whether `prompt` or `output` is the router's estimate.
    estimated: bool = False


NO_TOKENS = Tokens()


class Recomputed(NamedTuple):
    """What a turn's server computed again, although its session had once had it cached."""

    tokens: int
    # Always an estimate.
    seconds: float
    # Whether `tokens` is one too.
    estimated: bool


class RequestResult:
    """Of a request that has ended, or of an open one as it stands at `until`."""

    __slots__ = (
        "_refused_for_client",
        "_tokens",
        "answered",
        "attempts",
        "continuations",
        "duration_seconds",
        "error",
        "first_token_at",
        "grade",
        "is_open",
        "leg",
        "output_tokens",
        "refused_cycle",
        "request",
        "tpot_seconds",
        "ttft_seconds",
        "until",
        "usage",
        "verdict",
        "waits",
    )

    def __init__(
        self,
        request: Request,
        until: float,
        is_open: bool = False,
        error: str = "",
        refused_for_client: bool = False,
        attempts: Sequence[Sequence[Leg]] = (),
        refused_cycle: Cycle | None = None,
        waits: Sequence[Wait] = (),
        continuations: tuple[str, ...] = (),
        whole_usage: Usage | None = None,
    ) -> None:
        """`error` is a refusal's code, a server's status or "client_closed".

        `whole_usage` covers a continued stream, of which each leg has counted only its own part.
        """
        self.request, self.until, self.is_open = request, until, is_open
        self.error, self._refused_for_client = error, refused_for_client
        self.attempts, self.refused_cycle = attempts, refused_cycle
        self.waits, self.continuations = waits, continuations
        # The last that was sent to answer it.
        self.leg = attempts[-1][0] if attempts else None
        # Whether its client got a whole answer.
        self.answered = False
        # As the servers reported it, and the best count of the output that there is.
        self.usage, self.output_tokens = NO_USAGE, 0
        self.first_token_at: float | None = None
        self.ttft_seconds: float | None = None
        self.tpot_seconds: float | None = None
        self.duration_seconds: float | None = None
        self._tokens: Tokens | None = None
        if self.leg:
            self._measure(self.leg, whole_usage)
        has_targets = (request.ttft_target or request.tpot_target) and request.runs_model
        self.verdict = self._verdict() if has_targets and not request.is_background else None
        self.grade = self._grade()

    def tokens(self) -> Tokens:
        """What it used: its server's count, or a marked estimate. Nothing while it is open."""
        self._tokens = self._tokens or self._count_tokens()
        return self._tokens

    def _count_tokens(self) -> Tokens:
        request, leg, usage = self.request, self.leg, self.usage
        if leg is None or not request.runs_model or self.is_open:
            return NO_TOKENS
        # A stream that ended early may have told some counts, which its watcher still has.
        prompt, output, cached = (
            getattr(leg.progress, "usage", usage) if usage is NO_USAGE else usage
        )
        if not self.error and prompt is not None and (output is not None or not request.generates):
            return Tokens(prompt, output or 0, cached or 0)
        if self.first_token_at is None and leg.outcome not in _MAY_HAVE_RUN:
            return NO_TOKENS
        if prompt is None:
            prompt = request.prompt_estimate or _prompt_by_size(request)
        # Anthropic's streams open with a count of 0 or 1, and give no other until their end.
        if output is None or output <= 1:
            output = self._guess_output(leg)
        return Tokens(prompt, output, cached or 0, estimated=True)

    def recomputed(self) -> Recomputed | None:
        """None unless it continues a session, and a server took it."""
        history, leg = self.request.history, self.leg
        if not (history and leg and (self.is_open or leg.outcome in _MAY_HAVE_RUN)):
            return None
        # A decode server counts what it was handed as cached.
        cached = next((e.usage.cached_tokens for e in self.attempts[-1] if e.prefills), None)
        lost, had = history.loss(self.request.recomputed_tokens, cached, self.usage.prompt_tokens)
        estimated = cached is None or not history.counted_tokens
        return Recomputed(lost, history.prefill_seconds * lost / max(had, 1), estimated)

    def spent_ms(self) -> dict[str, float]:
        """Where its time went, by stage, in order. The stages add up to its whole time.

        "prefill" includes the server's queue. A reply that is not streamed has "server" in place
        of "prefill" and "decode".
        """
        start, end = self.request.arrived_at, self.until
        first_token_at = self.first_token_at if self.request.stream else None
        sent = [legs[0].sent_at for legs in self.attempts] or [end]
        # An attempt that continues a stream is part of its decode.
        last_sent_at = max(at for at in sent if at <= (first_token_at or end) or at == sent[0])
        stages = {"router": (start, sent[0]), "retries": (sent[0], last_sent_at)}
        if self.request.stream:
            stages["prefill"] = last_sent_at, first_token_at or end
            stages["decode"] = first_token_at or end, end
        else:
            stages["server"] = last_sent_at, end
        waits = [(w, w.ended_at or end) for w in self.waits if w.reason in _WAIT_STAGES]
        seconds = dict.fromkeys(("router", *_WAIT_STAGES.values()), 0.0)
        for wait, to in waits:
            seconds[_WAIT_STAGES[wait.reason]] += to - wait.began_at
        for name, (began, ended) in stages.items():
            apart = sum(max(min(ended, to) - max(began, w.began_at), 0.0) for w, to in waits)
            seconds[name] = ended - began - apart
        return {name: ms for name, each in seconds.items() if (ms := round(each * 1000, 1)) > 0}

    @property
    def held_seconds(self) -> float | None:
        """Its wait in the router, if it was ever sent."""
        return self.attempts[0][0].sent_at - self.request.arrived_at if self.attempts else None

    @property
    def retries(self) -> int:
        """Giving way is none."""
        return max(len(self.attempts) - 1 - self.request.gave_way, 0)

    @property
    def paused_seconds(self) -> float:
        """Its wait for room in a cache, which is a part of its wait in the router."""
        pauses = (wait for wait in self.waits if wait.reason == PAUSED)
        return sum((wait.ended_at or self.until) - wait.began_at for wait in pauses)

    @property
    def is_late_on_server(self) -> bool:
        """Whether it is stuck, and not only by having been paused before it was sent."""
        if self.grade != "stuck" or self.leg is None:
            return False
        if not self.paused_seconds:
            return True
        patience = self.request.ttft_target or LATE_WITHOUT_TARGET_SECONDS
        is_silent = self.request.stream and self.first_token_at is None
        return is_silent and self.until - self.leg.sent_at > patience

    def _measure(self, leg: Leg, whole_usage: Usage | None) -> None:
        self.usage = usage = whole_usage or leg.usage
        self.answered = leg.outcome is Outcome.DONE or "completed" in self.continuations
        seen = (self._seen_legs() or [leg]) if len(self.attempts) > 1 else [leg]
        self.output_tokens = usage.output_tokens or sum([each.output_tokens for each in seen])
        self.first_token_at = first_at = seen[0].first_token_at
        arrived_at, last_at = self.request.arrived_at, leg.finished_at
        if last_at is not None:
            self.duration_seconds = last_at - arrived_at
        if first_at is not None:
            self.ttft_seconds = first_at - arrived_at
            if last_at is not None and self.output_tokens > 1:
                self.tpot_seconds = (last_at - first_at) / (self.output_tokens - 1)

    def _seen_legs(self) -> list[Leg]:
        """Those whose text the client saw: more than one if the stream was continued."""
        return [legs[0] for legs in self.attempts if legs[0].first_token_at is not None]

    def _guess_output(self, leg: Leg) -> int:
        """`max_tokens` is no bound on what was seen, since a request may ask for many answers."""
        request, seen = self.request, self._seen_legs()
        if request.outlives_reply and request.generates and not (request.stream or self.error):
            return request.max_output_tokens or UNSEEN_OUTPUT_TOKENS  # It may use them all, unseen.
        if request.generates and not (seen or self.error or leg.progress.events):
            return min(request.max_output_tokens or UNSEEN_OUTPUT_TOKENS, UNSEEN_OUTPUT_TOKENS)
        return sum(max(each.estimated_tokens, each.progress.events) for each in seen)

    def _verdict(self) -> Verdict | None:
        """It missed its targets if it was late, failed, or was refused for overload.

        One that is still open has missed once it can no longer be on time. None means that it
        does not count: the mistake was the client's, the client left in time, or it is too early.
        """
        if self.is_open:
            return "missed" if self._is_late(self.request.max_output_tokens or math.inf) else None
        if self.error == "client_closed":
            return "missed" if self._was_left_late() else None
        if self.error:
            return None if self._is_clients_mistake() else "missed"
        if not self.answered:
            return None  # Nobody saw the reply.
        return "missed" if self._is_late(self.output_tokens or math.inf) else "met"

    def _grade(self) -> Grade:
        if self.error and self.error != "client_closed":
            return "rejected" if self._is_clients_mistake() else "failed"
        is_late = self.verdict == "missed" if self.verdict else self._is_late_without_target()
        if self.is_open:
            return "stuck" if is_late else "open"
        if self.error:
            return "abandoned" if is_late else "cancelled"
        return "slow" if is_late else "done"

    def _is_late(self, tokens: float) -> bool:
        """Whether a reply of so many tokens that ends at `until` is certain to have missed."""
        request, first_at = self.request, self.first_token_at
        ttft_target, elapsed = request.ttft_target or math.inf, self.until - request.arrived_at
        decoding = request.tpot_target * (tokens - 1) if request.tpot_target else math.inf
        if first_at is not None:
            was_slow_to_begin = first_at - request.arrived_at > ttft_target
            return was_slow_to_begin or 0 < decoding < self.until - first_at
        if request.stream or not request.generates or (held := self.held_seconds) is None:
            return elapsed > ttft_target
        # A reply that comes whole shows only how long the router kept it, and its whole time.
        return held > ttft_target or elapsed > ttft_target + decoding

    def _was_left_late(self) -> bool:
        """The client had nothing when its first token was due, or its stream had fallen behind."""
        if self.first_token_at is None:
            return 0 < self.request.ttft_target < self.until - self.request.arrived_at
        return self._is_late(max(self.output_tokens, 1) + 1)

    def _is_late_without_target(self) -> bool:
        """A whole reply may rightly take minutes, so only its wait in the router counts."""
        request = self.request
        if request.is_background:
            return False
        if request.ttft_target or self.until - request.arrived_at <= LATE_WITHOUT_TARGET_SECONDS:
            return False
        waited = self.ttft_seconds if request.stream else self.held_seconds
        return waited is None or waited > LATE_WITHOUT_TARGET_SECONDS

    def _is_clients_mistake(self) -> bool:
        error, leg = self.error, self.leg
        if not error.isdigit():
            return self._refused_for_client
        lost_its_model = error == "404" and leg is not None and leg.fault is not None
        return error.startswith("4") and error not in _OVERLOADED and not lost_its_model


def estimate_prompt(request: Request) -> int:
    """From the size of its prompts, so it must be called before the request forgets them."""
    size = 0
    for prompt in [request.token_ids] if request.token_ids else request.prompts:
        if type(prompt) is LongPrompt:
            size += prompt.size
            continue
        for part in prompt:
            size += MEDIA_TOKENS * BYTES_PER_TOKEN if isinstance(part, Media) else len(part)
    return -(-size // BYTES_PER_TOKEN)


def _prompt_by_size(request: Request) -> int:
    """For a body whose prompts were not read. One that generates no text may be a sound."""
    tokens = request.size // BYTES_PER_TOKEN
    return tokens if request.generates else min(tokens, MEDIA_TOKENS)
