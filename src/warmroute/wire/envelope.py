"""The protocol's own fields of a reply or an event, in every API that the engines speak.

A model's output and a client's tools can hold the same names at any depth, so a search of the
bytes can only tell that parsing is needless. What is not named here is skipped unread.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw

_DATA_LINE = re.compile(rb"^(?:data: ?)?(\{.*)", re.MULTILINE)


class Ending(msgspec.Struct):
    """One of the `choices`, or SGLang's `meta_info`. In the latter a reason is an object."""

    finish_reason: Any = None


class Envelope(msgspec.Struct):
    type: Any = None
    object: Any = None
    status: Any = None
    code: Any = None
    error: Any = None
    finish_reason: Any = None
    stop_reason: Any = None
    choices: list[Ending] | None = None
    usage: Raw = Raw()
    # Ollama's count of output tokens, and its marks on a stream's last line.
    eval_count: Any = None
    done: Any = None
    done_reason: Any = None
    # SGLang's own API, and its wrapper for Vertex.
    meta_info: Raw = Raw()
    predictions: Raw = Raw()
    # The answer, in Messages and in Responses.
    content: Raw = Raw()
    output: Raw = Raw()
    # Events of Responses, Messages and Cohere's chat have the fields of a whole reply in these.
    response: "Envelope | str | None" = None
    message: "Envelope | str | None" = None
    delta: "Envelope | str | None" = None

    @property
    def reply(self) -> "Envelope":
        """What an event says about the whole reply. A whole reply is its own."""
        if self.type:
            for inner in (self.response, self.message, self.delta):
                if isinstance(inner, Envelope):
                    return inner
        return self

    @property
    def counts(self) -> bytes:
        """The object that has the token counts."""
        return bytes(self.usage or self.reply.usage or self.meta_info)

    @property
    def finish_reasons(self) -> list[Any]:
        """Of the choices, or of SGLang's one output."""
        outputs = self.choices or read_all(self.meta_info)
        reasons = (each.finish_reason for each in outputs if each.finish_reason)
        return [each.get("type") if isinstance(each, dict) else each for each in reasons]


_decode = msgspec.json.Decoder(Envelope | list[Envelope]).decode


def read_all(data: bytes | Raw) -> list[Envelope]:
    """One for an object, several for SGLang's reply to a batch, and none for anything else."""
    if not data:
        return []
    try:
        try:
            found = _decode(data)
        except msgspec.ValidationError:
            return []
        except ValueError:  # Python's encoder writes -Infinity for a logprob.
            found = _decode(json.dumps(json.loads(bytes(data), parse_constant=str)))
    except (ValueError, RecursionError):
        return []
    return found if isinstance(found, list) else [found]


Line = tuple[int, int, Envelope]
_latest: tuple[bytes, Sequence[Line]] = b"", ()


def in_events(data: bytes) -> Sequence[Line]:
    """Each with the places where its line begins and ends.

    A stream's first and last events are asked several questions in a row: about failures, text,
    usage and the finish. So the latest answer is kept, and callers must not change it.
    """
    global _latest
    latest = _latest
    if latest[0] is not data:
        lines = _DATA_LINE.finditer(data)
        found = [(*line.span(), event) for line in lines for event in read_all(line[1])]
        _latest = latest = data, found
    return latest[1]
