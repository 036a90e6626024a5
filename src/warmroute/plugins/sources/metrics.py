from typing import Any

from pydantic import Field

from warmroute.core import Duration, Parameters, Plugin
from warmroute.core.api.parameters import ignored
from warmroute.plugins.sources.page import Page


class MetricsSource(Plugin, type="metrics-data-source"):
    """Where and how often each server's metrics are read."""

    kind = "source"

    class Params(Page):
        path: str = Field("/metrics", pattern=r"^/[!-~]*$", description="The metrics page.")
        interval: Duration | None = Field(
            None, gt=0, description="Between scrapes, unless --refresh-metrics-interval is given."
        )

    params: Params


class MetricsExtractor(Plugin, type="core-metrics-extractor"):
    """Reads load from the metrics page. Always on, and it recognises the engine by itself."""

    kind = "extractor"

    class Params(Parameters):
        engine_label_key: Any = ignored("the engine is recognised from its metrics")
        default_engine: Any = ignored("the engine is recognised from its metrics")
        engine_configs: Any = ignored("only the built-in metric names are read")
