"""Under `--relay-interval`, asks an engine to put several tokens into each event of a stream.

That spares the engine's CPU as well as the router's. Older versions ignore the field, so a server
is relied on only once an answer has shown that it obeys. Other streams go to `read_coalescer.py`.
"""

import math
from dataclasses import dataclass

from warmroute.core import Endpoint, Leg, Usage
from warmroute.wire import stream_interval, transcript
from warmroute.wire.apis import CHAT
from warmroute.wire.body import Body, edited, with_more
from warmroute.wire.engines import dialect_at
from warmroute.wire.replies import StreamWatcher

# More would save little, and a server that slows down would leave long gaps in its streams.
MOST_TOKENS = 16
# A batch's size is chosen before its stream's pace is known. If a server's streams differ by more
# than this share of their pace, one size would hold up the slow ones and save little on the fast.
MOST_JITTER_SHARE = 0.25
# A trial is counted as if the server ignored the field, so this is also the most that its count
# can be off by while it runs.
TRIAL_TOKENS = 2
# Until one has given a verdict, and after one that the server ignored.
TRIAL_EVERY_SECONDS, TRIAL_AGAIN_SECONDS = 5.0, 300.0
# At most this many events have no full batch: the role, the first token, the finish reason, the
# usage and [DONE]. An answer must be long enough for those not to matter.
FRAMING_EVENTS, SHORTEST_JUDGED_TOKENS = 5, 16


@dataclass(slots=True)
class _Server:
    obeys: bool = False
    trial_at: float = -math.inf
    # Some of vLLM's reasoning parsers lose tokens at the end of the reasoning, if they share an
    # event with the mark that ends it.
    parses_reasoning: bool = False


def _server(endpoint: Endpoint) -> _Server:
    """It is forgotten when the server restarts, which may be with another version."""
    state = endpoint.first_rank.state
    server: _Server = state.get(_Server) or state.setdefault(_Server, _Server())
    return server


class BatchedEvents:
    """One leg's. It is the leg's `progress` too, so that nobody else need know of the batches."""

    __slots__ = ("_counts_as", "_opening_events", "_server", "_tokens", "_watcher")

    def __init__(self, server: _Server, tokens: int, is_chat: bool) -> None:
        self._server, self._tokens = server, tokens
        self._counts_as = tokens if server.obeys else 1
        # The first token comes alone, and a chat's role comes before it.
        self._opening_events = 1 + is_chat

    @property
    def events(self) -> int:
        """As many as there would have been without batches."""
        events = self._watcher.events
        batches = max(events - self._opening_events, 0)
        return self.usage.output_tokens or events + batches * (self._counts_as - 1)

    @property
    def usage(self) -> Usage:
        return self._watcher.usage

    def asked_for(self, body: Body) -> Body:
        """A copy, since the request's next attempt may go to another engine."""
        if body[:1] != b"{" or body[-1:] != b"}":
            return edited(body, {stream_interval.FIELD: self._tokens})
        member = b'"%b":%d' % (stream_interval.FIELD.encode(), self._tokens)
        return with_more(memoryview(body), member)

    def follow(self, leg: Leg) -> bool:
        """When its reply has begun. False if that is no stream."""
        if not isinstance(leg.progress, StreamWatcher):
            return False
        self._watcher, leg.progress = leg.progress, self
        return True

    def judge(self, now: float) -> None:
        """Once the stream has told its usage, its events show whether the server obeyed."""
        if (tokens := self.usage.output_tokens or 0) < SHORTEST_JUDGED_TOKENS:
            return
        self._server.obeys = self._watcher.events <= tokens / self._tokens + FRAMING_EVENTS
        self._server.trial_at = now + TRIAL_AGAIN_SECONDS


def plan(leg: Leg, interval_seconds: float, now: float) -> BatchedEvents | None:
    """None if the leg's stream is to come as its client asked."""
    request, endpoint = leg.cycle.request, leg.endpoint
    token_seconds, jitter = endpoint.health.token_seconds, endpoint.health.token_jitter_seconds
    # A server on trial has its first events held back, which batches would prolong.
    if not (request.may_batch_events and token_seconds) or leg.on_trial:
        return None
    if jitter > MOST_JITTER_SHARE * token_seconds:
        return None
    if request.route not in dialect_at(endpoint).stream_interval_routes:
        return None
    server, is_chat = _server(endpoint), request.route == CHAT.path
    # A batch's first token waits for the others, and that is to take one interval at most, also in
    # a stream that is slower than the mean.
    tokens = min(1 + int(interval_seconds / (token_seconds + jitter)), MOST_TOKENS)
    if tokens == 1 or (is_chat and server.parses_reasoning):
        return None
    if not server.obeys:
        if now < server.trial_at:
            return None
        server.trial_at, tokens = now + TRIAL_EVERY_SECONDS, TRIAL_TOKENS
    return BatchedEvents(server, tokens, is_chat)


def note_opening(leg: Leg, opening: bytes) -> None:
    """Of any reply, whether or not it comes in batches."""
    if leg.cycle.request.route == CHAT.path and transcript.shows_reasoning(opening):
        _server(leg.endpoint).parses_reasoning = True
