from pydantic import Field

from warmroute.core import Duration, Plugin
from warmroute.plugins.sources.page import Page


class ModelsSource(Plugin, type="models-data-source"):
    """Where and how often each server's list of models is read. Always on."""

    kind = "source"

    class Params(Page):
        path: str = Field("/v1/models", pattern=r"^/[!-~]*$", description="The list.")
        interval: Duration | None = Field(
            None, gt=0, description="Rounded to a number of health checks; by default two."
        )

    params: Params


class ModelsExtractor(Plugin, type="models-data-extractor"):
    """Reads that list, which decides who may serve a model. Always on."""

    kind = "extractor"
