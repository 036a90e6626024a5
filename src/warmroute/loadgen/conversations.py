"""Real conversations: each turn waits for the answer before it, and carries that answer.

A user holds one conversation after another. A script gives the user's side, and `User` adds the
server's.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from random import Random
from typing import Any, NamedTuple

from warmroute.core.api.request import BYTES_PER_TOKEN
from warmroute.loadgen.draws import draw, draw_amount
from warmroute.loadgen.request_spec import Message, RequestSpec
from warmroute.loadgen.schema import ConversationReplay, SharedPrefix
from warmroute.loadgen.schema_base import Amount
from warmroute.workload.item import Item
from warmroute.workload.words import Writer

# Left free in a context for the chat template: once, as in inference-perf, and for each turn.
SPARE_TOKENS, TEMPLATE_TOKENS_PER_TURN = 200, 10


class Turn(NamedTuple):
    question: Message
    question_tokens: int
    output_tokens: int
    # What comes before the first question, if this turn starts a conversation.
    opening: Sequence[Message] | None = None
    opening_tokens: int = 0
    verbatim: Mapping[str, Any] | None = None


class Seat(NamedTuple):
    """Names one user of one stage."""

    # The number of the stage's first request.
    first: int
    adapter: str
    # Among that adapter's users.
    number: int
    of: int = 1


class Script(NamedTuple):
    # They never end.
    turns: Callable[[Seat], Iterator[Turn]]
    # None leaves the number to the load.
    users: int | None = None
    think_time: Amount | None = None
    # Old turns are forgotten to fit this context. 0 is the one that the server lists.
    fits_tokens: int | None = None


class _Exchange(NamedTuple):
    question: Message
    answer: Message
    tokens: int


class User:
    """A failed turn is left out of the history, and the next question follows the last answer."""

    def __init__(
        self,
        adapter: str,
        turns: Iterator[Turn],
        name: object,
        think_time: Amount | None = None,
        fits_tokens: int = 0,
    ) -> None:
        self.adapter = adapter
        # From the server, for `api.session_token_header_key`.
        self.token = ""
        # Whether the last request lost some of its history to fit the context.
        self.was_trimmed = False
        self._turns, self._name, self._think_time = turns, name, think_time
        self._fits_tokens = fits_tokens
        self._history: deque[_Exchange] = deque()
        self._asked = 0

    def ask(self) -> RequestSpec:
        self._turn = turn = next(self._turns)
        self._asked += 1
        if turn.opening is not None:
            self._opening, self._tokens = turn.opening, turn.opening_tokens
            self._session = f"{Random(repr((self._name, self._asked))).getrandbits(64):x}"
            self._history.clear()
            self.token = ""
        self.was_trimmed = False
        if self._fits_tokens:
            self._fit(self._fits_tokens - turn.question_tokens - turn.output_tokens - SPARE_TOKENS)
        earlier = [message for each in self._history for message in (each.question, each.answer)]
        messages = [*self._opening, *earlier, turn.question]
        tokens = self._tokens + turn.question_tokens
        return RequestSpec(messages, turn.output_tokens, tokens, self._session, turn.verbatim)

    def hear(self, answer: str, tokens: int) -> None:
        tokens += self._turn.question_tokens
        self._history.append(_Exchange(self._turn.question, ("assistant", answer), tokens))
        self._tokens += tokens

    def think_seconds(self) -> float:
        return draw_amount(self._think_time, self._name, self._asked) if self._think_time else 0.0

    @property
    def has_set_time(self) -> bool:
        """Whether its next turn is meant to leave at its planned time, and not after a pause."""
        return True

    def _fit(self, room: int) -> None:
        history = self._history
        while history and self._tokens + len(history) * TEMPLATE_TOKENS_PER_TURN > room:
            self._tokens -= history.popleft().tokens
            self.was_trimmed = True
        if self._tokens > room >= 0:
            # Only `replay` asks for a fit. Its opening is a system prompt, at four bytes a token.
            self._opening = [(role, text[: 4 * room]) for role, text in self._opening]
            self._tokens, self.was_trimmed = room, True


def replay(spec: ConversationReplay, seed: int, writer: Writer) -> Script:
    """As in inference-perf, a user keeps one system prompt, and stages share no text."""

    def turns(seat: Seat) -> Iterator[Turn]:
        own = draw(spec.dynamic_system_prompt_len, seed, seat)
        length = max(1, draw(spec.turns_per_conversation, seed, seat, "turns"))
        for number in count():
            size = max(1, draw(spec.input_tokens_per_turn, seed, seat, number))
            output = max(1, draw(spec.output_tokens_per_turn, seed, seat, number, "out"))
            turn = Turn(("user", writer.text((seat, number), size)), size, output)
            if number % length == 0:
                shared = writer.text(("shared", seat.first), spec.shared_system_prompt_len)
                turn = _opened(turn, shared + writer.text(seat, own))
            yield turn

    fits_tokens = spec.max_model_len or 0
    return Script(turns, spec.num_conversations, spec.tool_call_latency_sec, fits_tokens)


def shared_prefix(spec: SharedPrefix, seed: int, writer: Writer) -> Script:
    def turns(seat: Seat) -> Iterator[Turn]:
        system = ("system", seat.number % spec.groups)
        for number in count():
            size = max(1, draw(spec.questions, seed, seat, number))
            output = max(1, draw(spec.outputs, seed, seat, number, "out"))
            turn = Turn(("user", writer.text((seat, number), size)), size, output)
            if number % spec.max_turns == 0:
                turn = _opened(
                    turn, writer.text(system, draw(spec.system_prompt_len, seed, system))
                )
            yield turn

    return Script(turns, spec.users if spec.names_its_users else None)


def from_items(items: Sequence[Item], writer: Writer) -> Iterator[Turn]:
    """One conversation of the `chat` workload. What it said before this stage stays made up."""
    for number, item in enumerate(items):
        *earlier, (name, size) = item.segments
        turn = Turn(("user", writer.text(name, size)), size, item.output_tokens)
        yield turn if number else _opened(turn, "".join([writer.text(*each) for each in earlier]))


def single(ask: RequestSpec) -> Iterator[Turn]:
    """For an adapter whose prompts are no conversations, beside those whose are."""
    yield Turn(
        ask.messages[-1], ask.prompt_tokens, ask.output_tokens, ask.messages[:-1], 0, ask.verbatim
    )


def _opened(turn: Turn, system_prompt: str) -> Turn:
    opening = [("system", system_prompt)]
    return turn._replace(opening=opening, opening_tokens=len(system_prompt) // BYTES_PER_TOKEN)
