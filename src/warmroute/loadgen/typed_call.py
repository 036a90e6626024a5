"""Reads the replies of Messages and Responses, whose events each have a type.

They repeat the request's tools and the whole answer, so a search of their bytes would miscount.
"""

from contextlib import suppress
from typing import Any

import msgspec

from warmroute.core import Usage
from warmroute.loadgen.call import MAX_ERROR_BYTES, MAX_KEPT_BYTES, SAMPLED_EVENTS, Call, Ending
from warmroute.wire.replies import read_usage


class _Piece(msgspec.Struct):
    """A block, an output item, a part of one, or a delta of Messages."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    arguments: Any = None
    content: "list[_Piece] | str | None" = None
    stop_reason: str | None = None


class _Event(msgspec.Struct):
    """Or a whole reply."""

    type: str = ""
    delta: _Piece | str | None = None
    message: "_Event | str | None" = None
    response: "_Event | None" = None
    content: list[_Piece] | None = None
    output: list[_Piece] | None = None
    status: str | None = None
    stop_reason: str | None = None
    usage: dict[str, Any] | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class TypedCall(Call):
    # The last event of Responses holds the instructions, the tools and the answer.
    max_line_bytes = MAX_KEPT_BYTES

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._counts: dict[str, Any] = {}
        self._how_it_ended: Ending | None = None
        # Generated text, and whether each piece is of the answer rather than reasoning or a call.
        self._pieces: list[tuple[str, bool]] = []
        self._lengths: list[int] = []

    def answer(self) -> str:
        return "".join(text for text, is_answer in self._pieces if is_answer)

    def _generated(self, whole: bytes) -> str:
        return "".join(text for text, _ in self._pieces)

    def _sampled_lengths(self) -> list[int]:
        return self._lengths

    def _usage(self, whole: bytes) -> Usage:
        return read_usage(msgspec.json.encode(self._counts))

    def _ending(self, whole: bytes) -> Ending:
        return self._how_it_ended or Ending.CUT

    def _read_body(self, whole: bytes) -> bool:
        reply = _parse(whole)
        if (
            not reply
            or (pieces := reply.output if reply.content is None else reply.content) is None
        ):
            return False
        self._note(reply)
        for piece in pieces:
            for part in piece.content if isinstance(piece.content, list) else [piece]:
                self._keep(part)
        return True

    def _read_events(self, lines: bytes, now: float) -> None:
        for line in lines.split(b"\n"):
            if not (line.startswith(b"data:") and (event := _parse(line[5:]))):
                continue
            delta = event.delta
            if isinstance(delta, str):
                delta = _Piece(event.type.split(".")[-2:][0], delta)
            if delta and self._keep(delta):
                self.times.append(now)
            elif event.error or event.type in ("error", "response.failed"):
                error = event.error or (event.response and event.response.error)
                self._error = (msgspec.json.encode(error) if error else line)[:MAX_ERROR_BYTES]
            else:
                event.stop_reason = delta.stop_reason if delta else None
                inner = event.response or event.message
                self._note(inner if isinstance(inner, _Event) else event)

    def _note(self, reply: _Event) -> None:
        self._counts |= {name: n for name, n in (reply.usage or {}).items() if n is not None}
        if reply.stop_reason or reply.status in ("completed", "incomplete"):
            self._how_it_ended = Ending.STOPPED if reply.status == "completed" else Ending.WHOLE

    def _keep(self, piece: _Piece) -> bool:
        """Whether it holds any token."""
        text = piece.text or piece.thinking or piece.partial_json or piece.arguments
        if not (text and isinstance(text, str)):
            return False
        if len(self._lengths) < SAMPLED_EVENTS:
            self._lengths.append(len(text))
        if (self._keeps or not self._streamed) and self._room > 0:
            self._pieces.append((text, piece.type in ("text", "text_delta", "output_text")))
        return True


def _parse(data: bytes) -> _Event | None:
    with suppress(ValueError, RecursionError):
        return _decode(data)
    return None
