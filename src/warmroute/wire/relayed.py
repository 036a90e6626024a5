"""Judges replies that are no event streams and are not kept until their end, as they go by."""

from warmroute.core.api.faults import Fault
from warmroute.wire import envelope, verdicts
from warmroute.wire.json_members import Outline
from warmroute.wire.replies import TEXT
from warmroute.wire.verdicts import Failed

OLLAMA_STREAM = b"application/x-ndjson"
# Ollama's last line can have the ids of the whole context. This is room for half a million.
MAX_LINE_BYTES = 4 << 20
# The objects and lists that lead to a finish reason.
_ENDINGS = frozenset({b"choices", b"predictions", b"meta_info", b"finish_reason"})


class LongBody:
    """One JSON value of any size."""

    __slots__ = ("_outline",)

    def __init__(self) -> None:
        self._outline = Outline(_ENDINGS)

    def feed(self, data: bytes, done: bool) -> Failed | None:
        self._outline.feed(data)
        text = bytes(self._outline.text) if done else b""
        return verdicts.in_body(text, b"") if text.startswith((b"{", b"[")) else None


class OllamaLines:
    """Only the first line and the last can tell of a failure, so only those are parsed."""

    __slots__ = ("_has_begun", "_last", "_rest")

    def __init__(self) -> None:
        self._has_begun = False
        self._last = self._rest = b""

    def feed(self, data: bytes, done: bool) -> Failed | None:
        lines, _, rest = (self._rest + data + b"\n" * done).rpartition(b"\n")
        self._rest = rest[:MAX_LINE_BYTES]
        if lines := lines.strip():
            self._last = lines.rpartition(b"\n")[2].strip()
            if not self._has_begun:
                self._has_begun = True
                if failed := _in_first(lines.partition(b"\n")[0].strip()):
                    return failed
        return self._in_last() if done else None

    def _in_last(self) -> Failed | None:
        if not self._has_begun:
            return Failed(Fault.EMPTY)
        line = next(iter(envelope.read_all(self._last)), None)
        if line and line.error:
            return Failed(Fault.ERROR_EVENT)
        is_whole = line.done is True if line else len(self._last) >= MAX_LINE_BYTES
        return None if is_whole else Failed(Fault.BROKEN)


def _in_first(data: bytes) -> Failed | None:
    """SGLang's last line has no text and no count, so alone it is no answer.

    Its reply to an empty prompt, by which clients load a model, has a count of null.
    """
    for line in envelope.read_all(data):
        if line.error:
            return Failed(Fault.ERROR_EVENT)
        has_text = line.response or TEXT.search(data)
        is_uncounted = line.eval_count == 0 or b'"eval_count"' not in data
        if line.done_reason == "stop" and is_uncounted and not has_text:
            return Failed(Fault.ABORTED)
    return None
