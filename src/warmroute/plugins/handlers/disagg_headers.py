from pydantic import Field

from warmroute.core import Cycle, Parameters, Plugin


class DisaggHeaders(Plugin, type="disagg-headers-handler"):
    """Use two profiles' picks for prefill and encode, with a handler that does not do so itself."""

    class Params(Parameters):
        prefill_profile: str = Field("prefill", description="Its first pick prefills.")
        encode_profile: str = Field("encode", description="Its picks encode.")

    params: Params

    def on_picked(self, cycle: Cycle) -> None:
        helpers = {name: r.picks for name, r in cycle.results.items() if name != cycle.primary}
        if picks := helpers.get(self.params.prefill_profile):
            cycle.prefill = picks[0]
        cycle.encoders = helpers.get(self.params.encode_profile) or cycle.encoders
