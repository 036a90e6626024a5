"""Mooncake's rows with a `session_id`, which mean one thing to aiperf and another to other tools.

In aiperf, a row gives the tokens that its turn adds, and the client sends them after the earlier
turns and their answers. Other tools write each whole prompt.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal

from warmroute.workload import formats
from warmroute.workload.formats import BadRow, Fields, Requests
from warmroute.workload.item import Item, Segment
from warmroute.workload.rows import TraceError

Prompts = Literal["added", "whole"]

NAME = "aiperf"
# The values of aiperf's `context_mode` that rows without text can have.
_MODES: dict[str, Prompts] = {
    "deltas_without_responses": "added",
    "message_array_with_responses": "whole",
}
# Between turns that follow each other at once. It keeps them in order, and gives them a rate.
_LEAST_PAUSE_SECONDS = 0.001
# Between the starts of sessions in a file without timestamps. Any would do, as a rate replaces it.
_UNTIMED_GAP_SECONDS = 1.0
# Up to this share of the turns may go against the others. Whole prompts are sometimes compacted,
# and added tokens sometimes repeat.
_EXCEPTIONS = 0.25
_MEANINGS = {"added": "the tokens that its turn adds, as in aiperf", "whole": "a whole prompt"}


class SessionRequests(Requests):
    """`item` gives each row as it stands. Once all are read, `linked` makes them conversations."""

    def __init__(self, time_unit: str = "", block_tokens: int = 0) -> None:
        super().__init__(formats.MOONCAKE, time_unit, block_tokens)
        # The places of each session's rows among the file's requests, and its last row's time.
        self._places: dict[str, list[int]] = {}
        self._last_at: dict[str, float] = {}
        # So far. A row that is skipped as bad has no place among them.
        self._requests = 0
        self._mode: Prompts | None = None
        self._has_delays = self._is_untimed = False
        self.doubts: list[str] = []

    def item(self, line: int, fields: Fields) -> Item:
        if (session := fields.get("sessionid")) in (None, ""):
            return super().item(line, fields)
        if not isinstance(session, str | int | float):
            raise BadRow("session_id must be text or a number")
        session, mode = str(session), self._stated_mode(fields.get("contextmode"))
        at, pause = self._time(session, fields)
        item = self.item_at(at, line, {**fields, "hashids": fields.get("hashids") or None})
        self._places.setdefault(session, []).append(self._requests - 1)
        self._last_at[session], self._mode = at, mode
        self._has_delays |= pause is not None
        return item._replace(pause=pause)

    def item_at(self, at: float, line: int, fields: Fields) -> Item:
        item = super().item_at(at, line, fields)
        self._requests += 1
        return item

    def doubt_of_time_unit(self) -> tuple[str, bool]:
        # Only aiperf has such rows, and its milliseconds have fractions.
        return ("", False) if self._has_delays else super().doubt_of_time_unit()

    def linked(self, items: Sequence[Item], stated: Prompts | None, most_blocks: int) -> list[Item]:
        """`items` are all that `item` gave. Raises TraceError."""
        sessions = [places for places in self._places.values() if len(places) > 1]
        linked = list(items)
        if self._is_untimed:
            self.doubts.append(
                "has no timestamps, so its sessions start one a second. Set the load with"
                " --rate or --sessions."
            )
        if not sessions:
            return linked
        prompts = stated or self._mode or self._shown(items, sessions)
        linked = [item._replace(conversation=place) for place, item in enumerate(items)]
        blocks = 0
        for places in sessions:
            turns = [items[place]._replace(conversation=places[0]) for place in places]
            if prompts == "added" or self._has_delays:
                turns = list(_one_after_another(turns))
            made = self._with_history(turns) if prompts == "added" else iter(turns)
            for place, turn in zip(places, made, strict=True):
                linked[place] = turn
                if (blocks := blocks + len(turn.segments)) > most_blocks:
                    message = f"passes the limit of {most_blocks:,} blocks in its turns' prompts"
                    raise TraceError(0, f"{message}; give --read-requests")
        return linked

    def _stated_mode(self, given: object) -> Prompts | None:
        if given is None:
            return self._mode
        if not (mode := _MODES.get(str(given).strip().lower())):
            raise BadRow(f"context_mode must be {' or '.join(_MODES)}")
        if self._mode not in (None, mode):
            raise BadRow("context_mode differs from that of the rows before it")
        return mode

    def _time(self, session: str, fields: Fields) -> tuple[float, float | None]:
        """As in aiperf, a timestamp outranks a delay, and a turn with neither leaves at once."""
        stamp, delay = fields.get("timestamp"), fields.get("delay", fields.get("delayms"))
        if stamp is None and session in self._last_at:
            milliseconds = formats.number(0 if delay is None else delay, "delay", 10**12)
            pause = max(milliseconds / 1000, _LEAST_PAUSE_SECONDS)
            return self._last_at[session] + pause, pause
        if stamp is None and self._first_stamp is None:
            self._is_untimed = True
            return len(self._places) * _UNTIMED_GAP_SECONDS, None
        if self._is_untimed:
            raise BadRow("has a timestamp, though the file's first session has none")
        return self.seconds(stamp), None

    def _shown(self, items: Sequence[Item], sessions: Sequence[Sequence[int]]) -> Prompts:
        """What the rows suggest. If they leave it open, a doubt says so."""
        signs = Counter(
            self._sign(items[before], items[after])
            for places in sessions
            for before, after in pairwise(places)
        )
        hashed = signs["repeats"] + signs["differs"]
        if hashed:
            prompts: Prompts = "whole" if signs["repeats"] > signs["differs"] else "added"
            is_clear = min(signs["repeats"], signs["differs"]) <= _EXCEPTIONS * hashed
            # aiperf would add these up, whatever their hashes say.
            is_clear &= not (prompts == "whole" and self._has_delays)
        else:
            shrinks = signs["shrinks"] > _EXCEPTIONS * signs.total()
            prompts = "added" if shrinks or self._has_delays else "whole"
            is_clear = self._has_delays
        if not is_clear:
            other = "whole" if prompts == "added" else "added"
            self.doubts.append(
                f"the rows do not show what input_length means in a session. It was read as"
                f" {_MEANINGS[prompts]}. If it is {_MEANINGS[other]}, give --trace-prompts {other}."
            )
        return prompts

    def _sign(self, before: Item, after: Item) -> str:
        # The hash of a partial block changes when the block fills up.
        if self.has_hashes and before.prompt_tokens >= self.block_tokens:
            return "repeats" if before.segments[0] == after.segments[0] else "differs"
        return "shrinks" if after.prompt_tokens <= before.prompt_tokens else "grows"

    def _with_history(self, turns: Sequence[Item]) -> Iterator[Item]:
        history, tokens = list[Segment](), 0
        for turn in turns:
            if (tokens := tokens + turn.prompt_tokens + turn.output_tokens) >= formats.MAX_TOKENS:
                message = f"has a session that adds up to {formats.MAX_TOKENS:,} tokens or more"
                raise TraceError(0, f"{message}. For whole prompts, give --trace-prompts whole.")
            answer = self._names.setdefault(("answer", len(self._names)), len(self._names))
            history += turn.segments
            yield turn._replace(segments=list(history), answer=answer)
            history.append((answer, turn.output_tokens))


def _one_after_another(turns: Sequence[Item]) -> Iterator[Item]:
    """A turn waits for the one before it, even if its timestamp is the earlier."""
    at = turns[0].at
    for turn in turns:
        at = at + turn.pause if turn.pause else max(at, turn.at)
        yield turn._replace(at=at, pause=turn.pause or 0.0)
