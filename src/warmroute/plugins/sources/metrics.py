from typing import Any, Literal

from pydantic import Field

from warmroute.core import Duration, Parameters, Plugin
from warmroute.core.parameters import ignored


class MetricsSource(Plugin, type="metrics-data-source"):
    """Where and how often each server's metrics are read."""

    kind = "source"

    class Params(Parameters):
        scheme: Literal["http", "https"] | None = Field(
            None, description="By default, that of the endpoint."
        )
        port: int | None = Field(None, ge=1, le=65535, description="By default, the endpoint's.")
        path: str = Field("/metrics", pattern=r"^/[!-~]*$", description="The metrics page.")
        interval: Duration | None = Field(
            None, gt=0, description="Between scrapes, unless --refresh-metrics-interval is given."
        )
        insecure_skip_verify: bool = Field(False, description="Accept any certificate.")
        ca_cert_path: str = Field("", description="Certificates to trust.")
        client_cert_path: str = Field("", description="A certificate to present.")
        client_key_path: str = Field("", description="Its key.")

    params: Params


class MetricsExtractor(Plugin, type="core-metrics-extractor"):
    """Reads load from the metrics page. Always on, and it recognises the engine by itself."""

    kind = "extractor"

    class Params(Parameters):
        engine_label_key: Any = ignored("the engine is recognised from its metrics")
        default_engine: Any = ignored("the engine is recognised from its metrics")
        engine_configs: Any = ignored("only the built-in metric names are read")
