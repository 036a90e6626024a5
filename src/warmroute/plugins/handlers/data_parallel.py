from pydantic import Field

from warmroute.core import Cycle, Parameters
from warmroute.plugins.handlers.single_profile import SingleProfile


class DataParallel(SingleProfile, type="data-parallel-profile-handler"):
    """Run the only profile over servers that have a port for each data-parallel rank.

    With `--connector sidecar`, the request goes to one port of the pick's host and names the pick
    in x-data-parallel-host-port. Otherwise it goes straight to the pick.
    """

    class Params(Parameters):
        primary_port: int = Field(8000, ge=1, le=65535, description="That port.")

    params: Params

    def primary(self, cycle: Cycle) -> str:
        cycle.primary_port = self.params.primary_port
        return super().primary(cycle)
