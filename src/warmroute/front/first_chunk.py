"""Holds the start of a server's reply, for as long as another server could still be tried."""

from warmroute.core.api.faults import Fault
from warmroute.core.lifecycle.hold_back import may_show
from warmroute.wire import sse, verdicts
from warmroute.wire.relayed import OLLAMA_STREAM, OllamaLines
from warmroute.wire.replies import has_text
from warmroute.wire.verdicts import Failed

# Past this, a reply is relayed as it comes, and can no longer be tried again.
MAX_KEPT_BYTES = 1 << 20


class FirstChunkBuffer:
    """One server's reply, until its first generated text or, if it is not streamed, its end."""

    __slots__ = ("content_type", "data", "on_trial", "status", "streamed")

    def __init__(self, status: int, content_type: bytes, on_trial: bool = False) -> None:
        self.status, self.content_type, self.on_trial = status, content_type, on_trial
        self.streamed = content_type.startswith(sse.CONTENT_TYPE)
        self.data = b""

    @property
    def events(self) -> int:
        return self.data.count(b"data:")

    @property
    def has_lines(self) -> bool:
        return self.content_type.startswith(OLLAMA_STREAM)

    def is_complete(self, done: bool) -> bool:
        """Whether enough has come to judge it by."""
        if done or len(self.data) > MAX_KEPT_BYTES:
            return True
        if not self.streamed:
            return self.status < 300 and self.has_lines and b"\n" in self.data
        events = self._whole_events()
        if may_show(events.count(b"data:"), has_text(events), self.on_trial):
            return True
        return verdicts.in_events(events) is not None

    def failure(self, done: bool) -> Failed | None:
        """For a complete one with status 200."""
        if not self.streamed:
            if self.has_lines:
                return OllamaLines().feed(self.data, done)
            return verdicts.in_body(self.data, self.content_type) if done else None
        events = self.data if done else self._whole_events()
        if failed := verdicts.in_events(events):
            return failed
        if done and not (has_text(self._whole_events()) or verdicts.has_finished(events)):
            return Failed(Fault.EMPTY, len(events))
        return None

    def _whole_events(self) -> bytes:
        return self.data[: sse.whole_events_end(self.data)]
