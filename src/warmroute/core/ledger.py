"""The router's own account of the work that it has placed. It is never stale, unlike a scrape."""

import logging
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple, Protocol

from warmroute.core.cycle import Cycle
from warmroute.core.endpoint import Endpoint
from warmroute.core.plugin import Plugin

log = logging.getLogger(__name__)


class Outcome(Enum):
    DONE = "done"
    # The server answered with an error status, so it ran nothing.
    REJECTED = "rejected"
    # The request never reached the server.
    UNSENT = "unsent"
    # The connection broke or timed out after sending.
    BROKEN = "broken"
    CANCELLED = "cancelled"


class Usage(NamedTuple):
    """Token counts as the server reported them."""

    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None


NO_USAGE = Usage()


class Progress(Protocol):
    @property
    def events(self) -> int:
        """Stream events so far. Often one token each, but not always."""


class _NoProgress:
    events = 0


class Leg:
    """One request's stay on one server."""

    __slots__ = (
        "_hooks",
        "cycle",
        "endpoint",
        "finished_at",
        "first_token_at",
        "outcome",
        "profile",
        "progress",
        "remote",
        "sent_at",
        "stage",
        "usage",
    )

    _hooks: "_Hooks"

    def __init__(
        self, cycle: Cycle, profile: str, endpoint: Endpoint, stage: str = "decode"
    ) -> None:
        self.cycle = cycle
        # "encode", "prefill" or "decode". A decode leg prefills too, unless `cycle.prefill` is set.
        self.stage = stage
        self.profile = profile
        self.endpoint = endpoint
        # When it was reserved. A later stage leaves only after the ones before.
        self.sent_at = cycle.now
        self.first_token_at: float | None = None
        self.finished_at: float | None = None
        self.outcome: Outcome | None = None
        self.usage = NO_USAGE
        # Another worker or replica placed it. Its request has no prompt and no headers.
        self.remote = False
        # Read when needed rather than reported, so that a token costs the ledger nothing.
        self.progress: Progress = _NO_PROGRESS

    @property
    def prefills(self) -> bool:
        """Whether this is the leg that computes the prompt."""
        return self.stage == ("prefill" if self.cycle.prefill else "decode")


_NO_PROGRESS = _NoProgress()


class _Hooks:
    def __init__(self, plugins: Sequence[Plugin]) -> None:
        self.on_send = _hooks(plugins, "on_send")
        self.on_response = _hooks(plugins, "on_response")
        self.on_first_token = _hooks(plugins, "on_first_token")
        self.on_finish = _hooks(plugins, "on_finish")
        self.on_metrics = _hooks(plugins, "on_metrics")
        self.on_endpoint_reset = _hooks(plugins, "on_endpoint_reset")


class Ledger:
    """Changes only through these events, and passes each on to the plugins that listen."""

    def __init__(self) -> None:
        self._listeners: list[Plugin] = []
        self.use(())

    def use(self, plugins: Sequence[Plugin]) -> None:
        """For new legs. An open one stays with the plugins that saw it sent."""
        self._plugins, self._hooks = plugins, _Hooks([*plugins, *self._listeners])

    def listen(self, plugin: Plugin) -> None:
        """Tell it too, after the config's plugins, whichever those are."""
        self._listeners.append(plugin)
        self.use(self._plugins)

    def sent(self, leg: Leg) -> None:
        leg._hooks = self._hooks
        leg.endpoint.legs[leg] = None
        leg.endpoint.in_flight += 1
        _call(leg._hooks.on_send, leg)

    def responded(self, leg: Leg) -> dict[str, str]:
        headers: dict[str, str] = {}
        if leg._hooks.on_response:
            _call(leg._hooks.on_response, leg, headers)
        return headers

    def first_token(self, leg: Leg, now: float) -> None:
        if leg.first_token_at is None and leg.outcome is None:
            leg.first_token_at = now
            _call(leg._hooks.on_first_token, leg)

    def finished(self, leg: Leg, now: float, outcome: Outcome, usage: Usage = NO_USAGE) -> None:
        """Safe to call twice: only the first call counts."""
        if leg.outcome is not None:
            return
        leg.outcome, leg.finished_at, leg.usage = outcome, now, usage
        del leg.endpoint.legs[leg]
        leg.endpoint.in_flight -= 1
        _call(leg._hooks.on_finish, leg)

    def scraped(self, endpoint: Endpoint) -> None:
        _call(self._hooks.on_metrics, endpoint)

    def endpoint_reset(self, endpoint: Endpoint) -> None:
        _call(self._hooks.on_endpoint_reset, endpoint)
        endpoint.state.clear()
        endpoint.resets += 1


def _hooks(plugins: Sequence[Plugin], name: str) -> list[Callable[..., None]]:
    inherited = getattr(Plugin, name)
    return [getattr(p, name) for p in plugins if getattr(type(p), name) is not inherited]


def _call(hooks: list[Callable[..., None]], *args: Any) -> None:
    for hook in hooks:
        try:
            hook(*args)
        except Exception:
            # One faulty hook must not keep the others from releasing what they hold.
            log.exception("hook %s failed", hook.__qualname__)
