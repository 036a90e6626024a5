"""What peers tell each other. Earlier releases skip a field that comes last and has a default."""

from typing import Annotated, Any

import msgspec

from warmroute.core.admission.team_limits import Use
from warmroute.core.api.health_state import Party
from warmroute.core.api.records import Outcome, Usage
from warmroute.core.api.request import MOST_TOKENS
from warmroute.core.autoscaling.demand import Report
from warmroute.core.fleet.drains import Order

VERSION = 1


class _Event(msgspec.Struct, array_like=True, gc=False):
    pass


class Sent(_Event, tag=0):
    number: int
    endpoint: str
    stage: str
    prefill: str
    model: str
    stream: bool
    generates: bool
    ttft_target: float
    tpot_target: float
    waited: float
    # By plugin name, what `Plugin.share` gave.
    data: dict[str, Any]
    # It is told again to a peer that asked, so its times mean nothing.
    late: bool = False
    # It is not split and has no adapter, so `Plugin.follow` will do.
    plain: bool = False
    # It is plain and was answered within this batch, so `Plugin.skim` will do. Its other events
    # follow all the same, for peers that cannot skim.
    brief: bool = False
    team: str = ""
    # Of its body, in bytes. It bounds the time for which its prompt may stall the server.
    size: Annotated[int, msgspec.Meta(ge=0, le=MOST_TOKENS)] = 0
    priority: int = 0
    is_background: bool = False


class FirstToken(_Event, tag=1):
    number: int


class Finished(_Event, tag=2):
    number: int
    outcome: Outcome
    usage: Usage
    events: Annotated[int, msgspec.Meta(ge=0)]


class Ask(_Event, tag=3):
    """For a peer's open legs, and perhaps for what it knows to be warm."""

    peer: str
    warm: bool


class Warm(_Event, tag=4):
    peer: str
    endpoint: str
    data: dict[str, Any]


Event = Sent | FirstToken | Finished | Ask | Warm


class Message(msgspec.Struct, array_like=True):
    version: int
    sender: str
    number: int
    events: list[Event]
    # A server's id, a fault's label, and whether the blame is certain. Older releases skip it.
    blames: list[tuple[str, str, bool]] = []
    # All of the sender's, by server id, when they have changed or a peer has asked.
    drains: dict[str, Order] = {}
    # Release 0.2 sends a list here. The field keeps the later ones in their places.
    unused: list[Any] = []
    # The sender's part of the demand for servers, once after each of its ticks.
    demand: Report | None = None
    # By name, the teams with limits whose use has changed.
    teams: dict[str, Use] = {}
    # For each of `blames`, whose request it was.
    blamed_for: list[Party] = []
