from pydantic import Field

from warmroute.core import Cycle, Endpoint, Plugin, Wiring
from warmroute.plugins import load
from warmroute.plugins.prefix.source import ReadsPrefix


class PeerSource(Plugin, type="p2p-source-producer"):
    """Name a server from which the chosen one can pull more of the prompt than it has itself.

    The name goes in `x-kv-cache-source-host-port` to llm-d's sidecar, which starts the transfer.
    With `warmroute serve`, that needs `--connector sidecar`.
    """

    kind = "producer"
    reads_metrics = True

    class Params(ReadsPrefix):
        min_cached_token_delta: int = Field(
            1, ge=1, description="The source must have this many more tokens cached."
        )
        prefill_profile_name: str = Field(
            "prefill", description="Its pick computes the prompt, if this profile has run."
        )

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._prefix = self.params.prefix_source(wiring)

    def on_picked(self, cycle: Cycle) -> None:
        if not cycle.request.runs_model or not (computing := self._computing(cycle)):
            return
        offered = self._prefix.offloaded(cycle)
        peers = [e for e in cycle.candidates if offered.get(e)]
        if not peers:
            return
        # Drawing among near ties keeps every pull of a popular prefix from going to one server.
        enough = max(offered[e] for e in peers) - 1
        queues = dict(zip(cycle.candidates, load.waiting(cycle.candidates), strict=True))
        peers = [e for e in peers if offered[e] >= enough]
        (source,) = cycle.rng.choices(peers, [1 / (1 + max(queues[e], 0)) for e in peers])
        lead = offered[source] - self._prefix.of(cycle).held_blocks.get(computing, 0)
        if lead * self._prefix.of(cycle).block_tokens >= self.params.min_cached_token_delta:
            cycle.kv_source = source

    def _computing(self, cycle: Cycle) -> Endpoint | None:
        prefill = cycle.results.get(self.params.prefill_profile_name)
        if prefill and prefill.picks:
            return prefill.picks[0]
        return cycle.prefill or next(iter(cycle.results[cycle.primary].picks), None)
