"""The user of one session of a trace, whose turns wait for the answers before them."""

from collections.abc import Sequence

from warmroute.loadgen.conversations import User
from warmroute.loadgen.request_spec import Message, RequestSpec
from warmroute.workload.item import Item
from warmroute.workload.words import Writer


class TraceUser(User):
    """An answer that it did not get, as that turn failed or came before the stage, is made up."""

    def __init__(
        self, items: Sequence[Item], times: Sequence[float] | None, writer: Writer
    ) -> None:
        """`times` are the planned ones in an open loop, which stretch the pauses with the rest."""
        super().__init__(items[0].adapter, iter(()), None)
        self._items, self._times, self._writer = items, times, writer
        self._answers: dict[int | None, str] = {}

    def ask(self) -> RequestSpec:
        item = self._items[self._asked]
        self._asked += 1
        messages: list[Message] = []
        question: list[str] = []
        for run, tokens in item.segments:
            if run in self._answers:
                messages += [("user", "".join(question)), ("assistant", self._answers[run])]
                question = []
            else:
                question.append(self._writer.text(run, tokens))
        messages.append(("user", "".join(question)))
        return RequestSpec(messages, item.output_tokens, item.prompt_tokens, str(item.conversation))

    def hear(self, answer: str, tokens: int) -> None:
        self._answers[self._items[self._asked - 1].answer] = answer

    def think_seconds(self) -> float:
        if not (pause := self._next_pause()) or self._times is None:
            return pause
        return self._times[self._asked] - self._times[self._asked - 1]

    @property
    def has_set_time(self) -> bool:
        return not self._next_pause()

    def _next_pause(self) -> float:
        return (self._asked < len(self._items) and self._items[self._asked].pause) or 0.0
