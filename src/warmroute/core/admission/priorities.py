"""What admission asks of a routing policy that knows how much a server can hold.

With such a policy, priorities need no config. A request below the highest priority waits in flow
control's queues while the servers are full, and one below 0 is background work.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from warmroute.core.admission.queues import FlowRules
from warmroute.core.api.records import Endpoint


@runtime_checkable
class PriorityPolicy(Protocol):
    # By pool: the times that background work was stopped.
    gave_way: Counter[str]

    @property
    def rules(self) -> FlowRules:
        """For the queues, unless the config has its own."""

    @property
    def runs_background(self) -> bool:
        """Whether any background request of this process is on a server."""

    def running_by_pool(self) -> Counter[str]:
        """How many are."""

    def has_room(self, priority: int, endpoints: Sequence[Endpoint], now: float) -> bool:
        """Whether they could take another request of this priority, and keep the higher on time."""

    def relieve(self, now: float) -> None:
        """Makes background requests give way on each server where the others need the room."""

    def stop_one(self, endpoints: Sequence[Endpoint], now: float) -> None:
        """Makes one background request on these servers give way, if any can."""
