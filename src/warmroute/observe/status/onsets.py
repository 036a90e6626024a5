"""When each alert began, and the ones that have ended. It reads no clock and does no I/O."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from warmroute.observe.status.alerts import Alert

# These hold for a moment whenever a router or a worker starts, or a fleet is resized.
PATIENCE_SECONDS = {
    "unchecked": 10.0,
    "short": 10.0,
    "sessions": 10.0,
    "empty": 2.0,
    "store": 4.0,
    "workers": 4.0,
}
# An alert that is back within this time never ended. It is longer than the longest ejection.
RETURN_SECONDS = 40.0
ENDED_KEPT, ENDED_SECONDS = 50, 3600.0


class Onsets:
    def __init__(self) -> None:
        # Each as it was at its gravest, and with the time when it was last seen as its `until`.
        self._seen: dict[tuple[str, str, tuple[str, ...]], Alert] = {}
        self._ended: deque[Alert] = deque(maxlen=ENDED_KEPT)
        self._updated_at = 0.0

    def update(self, alerts: Sequence[Alert], now: float) -> list[Alert]:
        """Gives those that have lasted long enough to be told, each with its `since`."""
        for key, old in list(self._seen.items()):
            is_absent = old.until != self._updated_at
            if is_absent and not _has_lasted(old):
                del self._seen[key]
            elif is_absent and now - (old.until or now) > RETURN_SECONDS:
                self._ended.append(self._seen.pop(key))
        current = []
        for alert in alerts:
            key = alert.subject, alert.kind, alert.names
            old = self._seen.get(key, alert)
            since, gravest = old.since or now, min(alert, old, key=lambda each: each.rank)
            self._seen[key] = seen = replace(gravest, since=since, until=now)
            if _has_lasted(seen):
                current.append(replace(alert, since=since))
        self._updated_at = now
        return current

    def ended(self) -> list[Alert]:
        """Those of the last hour that were more than a notice, the latest first."""
        now = self._updated_at
        over = [each for each in self._seen.values() if each.until != now and _has_lasted(each)]
        recent = [
            replace(each, title=each.past_title, detail=each.past_detail)
            for each in (*self._ended, *over)
            if each.severity != "notice" and now - (each.until or now) < ENDED_SECONDS
        ]
        return sorted(recent, key=lambda each: -(each.until or now))[:ENDED_KEPT]


def _has_lasted(alert: Alert) -> bool:
    seconds = (alert.until or 0.0) - (alert.since or 0.0)
    return alert.kind not in PATIENCE_SECONDS or seconds >= PATIENCE_SECONDS[alert.kind]
