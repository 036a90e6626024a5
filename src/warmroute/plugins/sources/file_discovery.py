from pydantic import Field

from warmroute.core import Parameters, Plugin


class FileDiscovery(Plugin, type="file-discovery"):
    """Read endpoints from a file, as --endpoints-file does. Name it in dataLayer.discovery."""

    kind = "discovery"

    class Params(Parameters):
        path: str = Field(min_length=1, description="The endpoints file.")
        watch_file: bool = Field(False, description="Read it again when it changes.")

    params: Params
