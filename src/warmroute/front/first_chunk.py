"""Keeps the start of a reply from the client for as long as another server could do better."""

from warmroute.core.api.faults import Fault
from warmroute.wire import verdicts
from warmroute.wire.replies import has_text
from warmroute.wire.verdicts import Failed

# Past this, a reply is relayed as it comes, and can no longer be tried again.
MAX_KEPT_BYTES = 1 << 20
# Tokens can come without text, as special tokens and the names of tool calls do. No API has
# more events than this before its first token.
MAX_OPENING_EVENTS = 6


class FirstChunkBuffer:
    """One server's reply, until its first generated text or, if it is not streamed, its end."""

    __slots__ = ("content_type", "data", "min_events", "status", "streamed")

    def __init__(self, status: int, content_type: bytes, min_events: int = 0) -> None:
        self.status, self.content_type, self.min_events = status, content_type, min_events
        self.streamed = content_type.startswith(b"text/event-stream")
        self.data = b""

    @property
    def events(self) -> int:
        return self.data.count(b"data:")

    def is_complete(self, done: bool) -> bool:
        """Whether enough has come to judge it by."""
        if done or len(self.data) > MAX_KEPT_BYTES:
            return True
        if not self.streamed:
            return False
        events = self._whole_events()
        count = events.count(b"data:")
        if count >= self.min_events and (count > MAX_OPENING_EVENTS or has_text(events)):
            return True
        return verdicts.in_events(events) is not None

    def failure(self, done: bool) -> Failed | None:
        """For a complete one with status 200."""
        if not self.streamed:
            return verdicts.in_body(self.data, self.content_type) if done else None
        events = self.data if done else self._whole_events()
        if failed := verdicts.in_events(events):
            return failed
        if done and not (has_text(self._whole_events()) or verdicts.has_finished(events)):
            return Failed(Fault.EMPTY, len(events))
        return None

    def _whole_events(self) -> bytes:
        data = self.data
        return data if data[-2:] == b"\n\n" else data[: verdicts.whole_events_end(data)]
