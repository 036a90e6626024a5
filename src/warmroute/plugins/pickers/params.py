from pydantic import Field

from warmroute.core import Parameters


class PickerParams(Parameters):
    max_num_of_endpoints: int = Field(
        1, description="Picks after the first are tried if it fails; 0 means 1."
    )
