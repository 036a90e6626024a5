"""A peer's messages with odd values in them, and a check that a router outlives them."""

import logging
import math
from contextlib import suppress
from copy import deepcopy
from functools import reduce
from operator import getitem

import msgspec

from warmroute.config.loader import preset_text
from warmroute.core import Refusal, Usage
from warmroute.core.api.faults import Fault
from warmroute.core.api.team import Team
from warmroute.core.fleet.drains import Drains
from warmroute.core.sync.messages import Ask, Message
from warmroute.core.sync.state_sync import BUSY_EVENTS, SILENCE_SECONDS, StateSync
from warmroute.testing import Router, endpoint, request

ODD_VALUES = [
    *(0, 1, -1, 2**63, -(2**63), 0.0, -1.0, 5e-324, 1e308, -1e308, math.inf, -math.inf, math.nan),
    *(None, True, False, "", "x", "prefill", "default/b", b"", b"odd", b"8 bytes!", [], [[]], {}),
]
CONFIG = preset_text("default")
TARGETS = {"stream": True, "ttft_target": 2.0, "tpot_target": 0.05}


def replica(name):
    idle = {"models": ["base"], "adapters": ["x"], "max_adapters": 2, "cache_tokens": 4096}
    router = Router(CONFIG, [endpoint(n, **idle) for n in "abc"])
    router.sharing = StateSync(name, router.dispatcher, lambda: None)
    router.drains = Drains(router.fleet)
    router.sharing.share_drains(router.drains)
    router.dispatcher.team_limits.use([Team("search", tokens_per_minute=60_000)], 0.0)
    router.dispatcher.demand.tick(0.0, 0, {})
    return router


def conversation():
    """What "peer" tells "us" in three messages, with every kind of event and of news."""
    peer = replica("peer")
    peer.send("Once " * 300).finish(Usage(375, 1, 0))
    calls = [peer.send(request("Once " * 400, model, **TARGETS)) for model in ("base", "x")]
    # So many that the first message is a busy peer's.
    calls += [peer.send(request(f"{n} Once", **TARGETS)) for n in range(BUSY_EVENTS)]
    peer.dispatcher.team_limits.admit("search", 500, 100, 0.0)
    peer.drains.order("default/c", False, 1.0)
    peer.dispatcher.demand.tick(1.0, 1, {}, {"base": 1})
    peer.fleet.health.on_blame(peer.fleet.endpoints["default/c"], Fault.BROKEN, False, ("team", ""))
    yield peer.sharing.take()
    for call in calls:
        call.first_token()
    peer.sharing.receive(msgspec.msgpack.encode(Message(1, "us", 0, [Ask("peer", True)])), 0.0)
    yield peer.sharing.take()
    for call in calls:
        call.finish(Usage(500, 20, 256))
    yield peer.sharing.take()


def survives(messages):
    """Raises if they make a hook fail, or leave the router unable to work once they have ended."""
    router, failures = replica("us"), []
    ledger_log = logging.getLogger("warmroute.core.fleet.ledger")
    ledger_log.addFilter(note := lambda record: failures.append(record.exc_info[1]))
    try:
        for message in messages:
            router.advance(0.5)
            router.sharing.receive(message, router.now)
            _work(router)
        router.advance(SILENCE_SECONDS + 1)
        router.sharing.expire(router.now)
        _work(router)
    finally:
        ledger_log.removeFilter(note)
    if failures:
        raise failures[0]
    assert not any(each.in_flight for each in router.fleet.endpoints.values())
    return router


def _work(router):
    call = router.send(request("Once " * 500, arrived_at=router.now, **TARGETS))
    if call.refusal:
        assert call.refusal.status == 503, call.refusal  # A peer may drain or blame every server.
    elif call.held:
        call.flight.cancel(router.now)
    else:
        (reasons,) = (each["reasons"] for each in call.record["profiles"].values())
        assert math.isfinite(reasons[call.endpoint]["cost_misses"])
        call.first_token().finish(Usage(625, 20, 0))
    with suppress(Refusal):
        router.dispatcher.team_limits.admit("search", 1, 1, router.now)
    router.dispatcher.demand.tick(router.now, 0, {})
    router.sharing.take()


def places(value, path=()):
    """The path to every value in it."""
    if isinstance(value, list | dict):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def edited(edits):
    """The conversation, with a value put at each path that still exists."""
    messages = deepcopy(CONVERSATION)
    for (*parents, last), value in edits:
        with suppress(LookupError, TypeError):
            reduce(getitem, parents, messages)[last] = deepcopy(value)
    return [msgspec.msgpack.encode(message) for message in messages]


CONVERSATION = [msgspec.msgpack.decode(message) for message in conversation()]
PLACES = list(places(CONVERSATION))
