"""One attempt to place one request, and the record that it leaves."""

from collections.abc import Sequence
from random import Random
from typing import Any

from warmroute.core.endpoint import Endpoint
from warmroute.core.plugin import Picker
from warmroute.core.queue import Hold
from warmroute.core.request import Request


class ProfileResult:
    """Keeps the lists that plugins returned anyway, so an unread record costs next to nothing."""

    __slots__ = ("filtered", "picker", "picks", "scored", "survivors", "totals")

    def __init__(self, picker: Picker) -> None:
        self.picker = picker
        self.filtered: list[tuple[str, Sequence[Endpoint], Sequence[Endpoint]]] = []
        self.survivors: Sequence[Endpoint] = ()
        self.scored: list[tuple[str, float, Sequence[float]]] = []
        self.totals: Sequence[float] = ()
        self.picks: Sequence[Endpoint] = ()

    def record(self, cycle: "Cycle") -> dict[str, Any]:
        names = [e.name for e in self.survivors]
        return {
            "filters": [
                {"name": name, "dropped": [e.name for e in before if e not in after]}
                for name, before, after in self.filtered
            ],
            "scorers": [
                {"name": name, "weight": weight, "scores": dict(zip(names, scores, strict=True))}
                for name, weight, scores in self.scored
            ],
            "totals": dict(zip(names, self.totals, strict=False)),
            "picks": [e.name for e in self.picks],
            "reasons": self.picker.explain(cycle) if self.picks else {},
        }


class Cycle:
    __slots__ = (
        "candidates",
        "data",
        "encoders",
        "first",
        "hold",
        "may_split",
        "must_split",
        "now",
        "peer",
        "prefill",
        "primary",
        "primary_port",
        "request",
        "results",
        "rng",
    )

    def __init__(
        self, request: Request, candidates: Sequence[Endpoint], now: float, rng: Random
    ) -> None:
        self.request = request
        # Every healthy endpoint that serves the model, before any filter.
        self.candidates = candidates
        self.now = now
        self.rng = rng
        # Scratch space, keyed by plugin.
        self.data: dict[object, Any] = {}
        self.results: dict[str, ProfileResult] = {}
        self.primary = ""
        # False after a hold or a failure.
        self.first = True
        self.hold: Hold | None = None
        # Servers that work on the prompt before the primary pick answers.
        self.prefill: Endpoint | None = None
        self.encoders: Sequence[Endpoint] = ()
        # False if those would be ignored: the request generates nothing, or helpers have failed.
        self.may_split = True
        # True if a decode server cannot compute a prompt by itself.
        self.must_split = False
        # The pick of the stage chosen before this one, for plugins that go by distance.
        self.peer: Endpoint | None = None
        # With sidecars: the port on the pick's host that takes requests for all its ranks.
        self.primary_port = 0

    def record(self) -> dict[str, Any]:
        """What every filter dropped and every scorer gave, fit for JSON. It has no prompt text."""
        return {
            "request": self.request.id,
            "model": self.request.model,
            "waited_ms": (self.now - self.request.arrived_at) * 1000,
            "candidates": [e.name for e in self.candidates],
            "profiles": {name: result.record(self) for name, result in self.results.items()},
            "primary": self.primary,
            "prefill": self.prefill.name if self.prefill else None,
            "encoders": [e.name for e in self.encoders],
        }
