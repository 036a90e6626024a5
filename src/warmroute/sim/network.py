"""Where simulated servers sit, what they do, and how long KV takes to travel between them."""

from dataclasses import dataclass

from warmroute.core.fleet.pools import ROLE_LABEL

RACK_LABEL = "topology.kubernetes.io/rack"


@dataclass(frozen=True)
class Network:
    """What one transfer gets. All assumed; transfers do not slow each other."""

    rack_gbps: float = 400.0
    cross_rack_gbps: float = 50.0
    latency_seconds: float = 0.002
    # For the same 8B model as EngineSpec.
    bytes_per_token: int = 128 << 10

    def transfer_seconds(self, tokens: int, same_rack: bool) -> float:
        gbps = self.rack_gbps if same_rack else self.cross_rack_gbps
        return self.latency_seconds + tokens * self.bytes_per_token * 8 / (gbps * 1e9)


def labels(index: int, prefill: int, encode: int, racks: int) -> dict[str, str]:
    """The first servers prefill and the next ones encode. All are dealt to the racks in turn."""
    found = {RACK_LABEL: f"rack-{index % racks}"} if racks > 1 else {}
    if index < prefill + encode:
        found[ROLE_LABEL] = "prefill" if index < prefill else "encode"
    elif prefill or encode:
        found[ROLE_LABEL] = "decode"
    return found
