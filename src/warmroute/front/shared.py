from typing import NamedTuple

from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.net.loop_batch import LoopBatch
from warmroute.observe.metrics.telemetry import Telemetry
from warmroute.observe.requests.request_log import RequestLog


class Shared(NamedTuple):
    """What all relays of a router have in common."""

    dispatcher: Dispatcher
    request_log: RequestLog
    telemetry: Telemetry
    turn: LoopBatch
    # Whether replies say which server answered.
    name_endpoint: bool
    # Whether anything needs each request's tokens, so that streams are asked for them.
    counts_tokens: bool = False
