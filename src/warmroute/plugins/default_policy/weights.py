"""What each term of the default policy weighs. Costs are in missed targets, called misses."""

from pydantic import Field

from warmroute.core import Parameters
from warmroute.core.api.parameters import search


def _weight(default: float, meaning: str) -> float:
    return Field(
        default, ge=0, json_schema_extra=search(default / 4, default * 4), description=meaning
    )


class Weights(Parameters):
    # 1 by definition: a neighbour's miss is a miss.
    harm: float = _weight(1.0, "For each stream that this prefill would push past its TPOT target.")
    # Searched. Below 1, since a request sent to be on time can still miss its TPOT target.
    late: float = _weight(0.6, "For missing its own TTFT target.")
    # The rest are searched.
    tail: float = _weight(5.0, "For each TTFT target of delay beyond what is allowed.")
    miss: float = _weight(4.0, "For avoidable prefill as long as an average request's work.")
    step: float = _weight(5.0, "For a decode step as long as the TPOT target.")
    delay: float = _weight(0.1, "For a TTFT as long as its target, or as ten TPOT targets.")
    slot: float = _weight(4.0, "For taking a server's last adapter slot; less for earlier ones.")
    blocked: float = _weight(6.0, "For having to wait for an adapter slot.")
    transfer: float = _weight(0.06, "For a KV transfer as long as an average request's work.")
    stall: float = _weight(0.3, "Stands in for harm without a TPOT target.")
    # A prefix with a twelfth of one server's share of traffic is copied at half price. Five times
    # this overfills the caches.
    spread: float = _weight(12.0, "How readily a popular prefix is copied to more servers.")
    # Within the limit that P99 TTFT stays within three targets.
    longest_hold: float = Field(2.4, ge=0, description="In TTFT targets; 0 never holds.")
