"""Helpers for testing plugins. They build everything as a config file would. All public."""

import json
from collections.abc import Iterable, Mapping, Sequence
from random import Random
from typing import Any

from warmroute.config import load_text
from warmroute.core import Endpoint, Leg, Metrics, Outcome, Refusal, Request, Usage
from warmroute.core.api.records import NO_USAGE
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.core.lifecycle.lifecycle import RequestLifecycle

__all__ = ["Call", "Router", "endpoint", "kept", "request", "scores"]
from warmroute.wire import sessions


def endpoint(
    name: str,
    *,
    labels: Mapping[str, str] | None = None,
    ready_at: float = 0.0,
    in_flight: int = 0,
    models: Iterable[str] | None = None,
    adapters: Iterable[str] = (),
    **metrics: Any,
) -> Endpoint:
    """A healthy endpoint. Other keywords set fields of its `Metrics`, such as waiting=3."""
    for key in metrics.keys() & {"running_adapters", "waiting_adapters"}:
        metrics[key] = frozenset(metrics[key])
    listed: dict[str, dict[str, Any]] = {model: {"id": model} for model in models or ()}
    listed |= {adapter: {"id": adapter, "parent": "base"} for adapter in adapters}
    return Endpoint(
        name,
        f"http://{name}:8000",
        labels or {},
        healthy=True,
        trouble="",
        ready_at=ready_at,
        in_flight=in_flight,
        metrics=Metrics(**metrics),
        models=listed if listed or models is not None else None,
    )


def request(
    prompt: str = "", model: str = "base", headers: Mapping[str, str] | None = None, **fields: Any
) -> Request:
    encoded = {k.lower().encode(): v.encode() for k, v in (headers or {}).items()}
    made = Request(model=model, prompts=[[prompt.encode()]], headers=encoded, **fields)
    made.session = made.session or sessions.named(made, {})
    return made


class Call:
    """One request's way through a `Router`. The test plays the model server."""

    def __init__(self, router: "Router", request: Request) -> None:
        self.legs: list[Leg] = []
        self.dropped: list[Leg] = []
        self.refusal: Refusal | None = None
        self.headers: dict[str, str] = {}
        self._router = router
        self._responded = False
        self.flight = RequestLifecycle(router.dispatcher, request, self)
        self.flight.can_give_way = lambda: True
        self.flight.start(router.now)

    @property
    def endpoint(self) -> str:
        """The server that is to answer it. Raises its refusal, if it met one."""
        if self.refusal:
            raise self.refusal
        assert self.flight.leg is not None, "the request is held"
        return self.flight.leg.endpoint.name

    @property
    def held(self) -> bool:
        return not self.legs and not self.refusal

    @property
    def record(self) -> dict[str, Any]:
        return self.legs[-1].cycle.record()

    def first_token(self) -> "Call":
        self._respond()
        self.flight.first_token(self._router.now)
        return self

    def finish(self, usage: Usage = NO_USAGE) -> "Call":
        self._respond()
        self.flight.finish(200, self._router.now, usage)
        return self

    def send(self, leg: Leg) -> None:
        self.legs.append(leg)

    def drop(self, leg: Leg) -> bool:
        self.dropped.append(leg)
        return True

    def refuse(self, refusal: Refusal) -> None:
        self.refusal = refusal

    def _respond(self) -> None:
        if not self._responded:
            self._responded = True
            for leg in self.legs:  # Grows as each stage ends.
                if leg.stage != "decode":
                    self.flight.helped(leg, Outcome.DONE, self._router.now)
            self.headers = self.flight.respond(200, self._router.now) or {}


class Router:
    """The real scheduler and ledger with no network. Time moves only by `advance`."""

    def __init__(
        self,
        config: str | Sequence[Mapping[str, Any]],
        endpoints: Iterable[Endpoint],
        *,
        now: float = 0.0,
        seed: int = 0,
    ) -> None:
        """`config` is a config file's text, or only its list of plugins."""
        if not isinstance(config, str):
            head = {"apiVersion": "llm-d.ai/v1alpha1", "kind": "EndpointPickerConfig"}
            config = json.dumps({**head, "plugins": config})
        self.now = now
        self.dispatcher = Dispatcher(load_text(config).scheduler, Random(seed))
        self.fleet = self.dispatcher.fleet
        for each in endpoints:
            self.fleet.add(each)

    def advance(self, seconds: float) -> None:
        """Move time on, placing held requests as they fall due."""
        end, timers = self.now + seconds, self.dispatcher.admission.timers
        while timers.next_at <= end:
            self.now = max(self.now, timers.next_at)
            timers.release(self.now)
        self.now = end

    def send(self, what: Request | str = "") -> Call:
        return Call(self, request(what) if isinstance(what, str) else what)


def scores(
    type: str,
    parameters: Mapping[str, Any],
    endpoints: Iterable[Endpoint],
    request: Request | str = "",
    *,
    now: float = 0.0,
) -> dict[str, float]:
    """What one scorer gives each endpoint, by name."""
    call = Router([{"type": type, "parameters": parameters}], endpoints, now=now).send(request)
    if call.refusal:
        raise call.refusal
    given: dict[str, float] = call.record["profiles"]["default"]["scorers"][0]["scores"]
    call.flight.cancel(now)
    return given


def kept(
    type: str,
    parameters: Mapping[str, Any],
    endpoints: Iterable[Endpoint],
    request: Request | str = "",
    *,
    now: float = 0.0,
    seed: int = 0,
) -> list[str]:
    """The names that one filter lets through."""
    plugins = [{"type": type, "parameters": parameters}]
    call = Router(plugins, endpoints, now=now, seed=seed).send(request)
    if call.refusal and call.refusal.code == "no_eligible_endpoint":
        return []
    if call.refusal:
        raise call.refusal
    call.flight.cancel(now)
    return list(call.record["profiles"]["default"]["totals"])
