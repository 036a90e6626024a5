"""Sends a split request's legs stage by stage: every encode leg, then prefill, then decode."""

from collections.abc import Callable, Sequence

from warmroute.core.api.records import Leg, Rescuer
from warmroute.core.api.request import Refusal


class SplitLegs:
    __slots__ = ("_concurrent", "_helpers", "_owner", "_send", "unsent")

    def __init__(
        self, legs: Sequence[Leg], concurrent: bool, owner: Rescuer, send: Callable[[Leg], None]
    ) -> None:
        """`legs` has decode first. If `concurrent`, it leaves together with prefill."""
        self._helpers = legs[1:]
        self.unsent = [*self._helpers, legs[0]]
        self._concurrent, self._owner, self._send = concurrent, owner, send

    def send_next(self, now: float) -> None:
        """The next stage, once the one before has ended."""
        unsent = self.unsent
        if not unsent or any(leg.outcome is None and leg not in unsent for leg in self._helpers):
            return
        stage = unsent[0].stage
        together = stage == "prefill" and self._concurrent
        due = [leg for leg in unsent if together or leg.stage == stage]
        self.unsent = unsent[len(due) :]
        for leg in due:
            leg.flight, leg.heard_at = self._owner, now
            self._send(leg)


def helper_failure(stage: str) -> Refusal:
    return Refusal(502, "backend_failed", f"The {stage} server failed, and nothing can stand in.")
