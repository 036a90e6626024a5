"""The router's own account of the work that it has placed. It is never stale, unlike a scrape."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from warmroute.core.api.kv_state import KvState
from warmroute.core.api.plugin import Plugin
from warmroute.core.api.records import NO_USAGE, Endpoint, Hooks, Leg, Outcome, Usage

log = logging.getLogger(__name__)


class Ledger:
    """Changes only through these events, and passes each on to the plugins that listen."""

    def __init__(self) -> None:
        self._listeners: list[Plugin] = []
        self.use(())

    def use(self, plugins: Sequence[Plugin]) -> None:
        """For new legs. An open one stays with the plugins that saw it sent."""
        self._plugins, everyone = plugins, [*plugins, *self._listeners]
        self._hooks = Hooks(*(_hooks(everyone, event) for event in Hooks._fields))

    def listen(self, plugin: Plugin) -> None:
        """Tell it too, after the config's plugins, whichever those are."""
        self._listeners.append(plugin)
        self.use(self._plugins)

    def sent(self, leg: Leg) -> None:
        leg._hooks = self._hooks
        leg.endpoint.legs[leg] = None
        leg.endpoint.in_flight += 1
        _call(leg._hooks.on_send, leg)

    def followed(self, leg: Leg) -> None:
        """Like `sent`, for a peer's leg that the plugins are told of by `Plugin.follow`."""
        leg._hooks = self._hooks
        leg.endpoint.legs[leg] = None
        leg.endpoint.in_flight += 1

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
        leg.flight = None
        del leg.endpoint.legs[leg]
        leg.endpoint.in_flight -= 1
        _call(leg._hooks.on_finish, leg)

    def scraped(self, endpoint: Endpoint) -> None:
        endpoint.kv.scraped(endpoint.metrics.cache_tokens, endpoint.metrics.kv_usage)
        _call(self._hooks.on_metrics, endpoint)

    def endpoint_reset(self, endpoint: Endpoint) -> None:
        _call(self._hooks.on_endpoint_reset, endpoint)
        endpoint.state.clear()
        # A new one, so that requests from before release nothing in it.
        endpoint.kv = KvState()
        endpoint.resets += 1


def _hooks(plugins: Sequence[Plugin], name: str) -> list[Callable[..., None]]:
    inherited = getattr(Plugin, name)
    return [getattr(p, name) for p in plugins if getattr(type(p), name) is not inherited]


def _call(hooks: Sequence[Callable[..., None]], *args: Any) -> None:
    for hook in hooks:
        try:
            hook(*args)
        except Exception:
            # One faulty hook must not keep the others from releasing what they hold.
            log.exception("hook %s failed", hook.__qualname__)
