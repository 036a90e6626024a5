"""How much of the fleet's limits a replica may use while it cannot hear the others."""

import math

from warmroute.core.sync.state_sync import MAX_PEERS, SILENCE_SECONDS


class Replicas:
    """A silent replica has stopped if the store works. If not, it is taken to be still serving."""

    def __init__(self) -> None:
        self._heard_at: dict[bytes, float] = {}
        self._connected_at = math.inf

    def heard(self, replica: bytes, now: float) -> None:
        if replica in self._heard_at or len(self._heard_at) < MAX_PEERS:
            self._heard_at[replica] = now

    def share(self, connected: bool, now: float) -> float:
        """For this replica and those that it hears, together. Call it at every heartbeat."""
        self._connected_at = min(self._connected_at, now) if connected else math.inf
        heard = {name: at for name, at in self._heard_at.items() if now - at <= SILENCE_SECONDS}
        # After an outage, the others need time to connect again.
        if now - self._connected_at > SILENCE_SECONDS:
            self._heard_at = heard
        return (len(heard) + 1) / (len(self._heard_at) + 1)
