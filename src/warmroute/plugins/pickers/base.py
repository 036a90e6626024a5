from pydantic import Field

from warmroute.core import Parameters, Picker


class PicksSeveral(Picker):
    """A picker that can name further servers to fall back on."""

    class Params(Parameters):
        max_num_of_endpoints: int = Field(
            1, description="Picks after the first are tried if it fails; 0 means 1."
        )

    params: Params
