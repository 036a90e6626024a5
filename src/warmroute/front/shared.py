from typing import NamedTuple

from warmroute.core.dispatch import Dispatcher
from warmroute.net.turn import Turn
from warmroute.observe.journal import Journal
from warmroute.observe.metrics import Telemetry


class Shared(NamedTuple):
    """What all relays of a router have in common."""

    dispatcher: Dispatcher
    journal: Journal
    telemetry: Telemetry
    turn: Turn
    # Whether replies say which server answered.
    name_endpoint: bool
    # Whether anything needs each request's tokens, so that streams are asked for them.
    counts_tokens: bool = False
