"""The shape of an EndpointPickerConfig.

Lists are typed loosely and their entries checked one by one, so that one bad entry does not
hide the problems of the others.
"""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from warmroute.core import Duration, Parameters
from warmroute.core.api.parameters import Quantity, ignored


class Reference(Parameters):
    plugin_ref: str = Field(min_length=1)


class PluginEntry(Parameters):
    type: str = Field(min_length=1)
    name: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)


class ProfileStep(Reference):
    weight: float = Field(1.0, ge=-1e12, le=1e12)


class ProfileEntry(Parameters):
    name: str = Field(min_length=1)
    plugins: list[Any] = Field(default_factory=list)


class Source(Reference):
    extractors: list[Reference] = Field(default_factory=list)


class Discovery(Parameters):
    endpoints: Reference | None = None
    peers: Any = ignored("replicas share through --store")
    # In place of `endpoints`, before llm-d.ai/v1.
    plugin_ref: str = ""

    @model_validator(mode="after")
    def _names_one_plugin(self) -> Self:
        if self.endpoints and self.plugin_ref:
            raise ValueError('give "endpoints" or "pluginRef", not both')
        return self


class DataLayer(Parameters):
    sources: list[Source] = Field(default_factory=list)
    inject_defaults: bool = True
    discovery: Discovery = Field(default_factory=Discovery)
    cross_replica: Any = ignored("replicas share through --store")
    peer_discovery: Any = ignored("replicas share through --store")
    cross_replica_syncer_plugin_ref: Any = ignored("replicas share through --store")
    cross_replica_sync_interval: Any = ignored("replicas share through --store")


class RequestHandler(Parameters):
    parsers: list[Reference] = Field(default_factory=list)
    propagate_priority: Any = ignored("the priority is not written into the request's body")


class BandEntry(Parameters):
    priority: int = 0
    max_requests: Quantity = 0
    max_bytes: Quantity = 0
    default_request_ttl: Duration | None = Field(None, alias="defaultRequestTTL")
    fairness_policy_ref: str = ""
    ordering_policy_ref: str = ""


class FlowControl(Parameters):
    max_requests: Quantity = 0
    max_bytes: Quantity = 0
    default_request_ttl: Duration = Field(60.0, alias="defaultRequestTTL")
    no_endpoint_request_ttl: Duration | None = Field(None, alias="noEndpointRequestTTL")
    priority_bands: list[BandEntry] = Field(default_factory=list)
    default_priority_band: BandEntry = Field(default_factory=BandEntry)
    default_negative_priority_band: BandEntry | None = None
    usage_limit_policy_plugin_ref: str = ""
    saturation_detector: Reference | None = None
    enable_eviction: Any = ignored("a request that has been sent is never taken back")


class Root(Parameters):
    api_version: Literal[
        "llm-d.ai/v1", "llm-d.ai/v1alpha1", "inference.networking.x-k8s.io/v1alpha1"
    ]
    kind: Literal["EndpointPickerConfig"]
    metadata: Any = None
    feature_gates: list[str] = Field(default_factory=list)
    plugins: list[Any] = Field(default_factory=list)
    scheduling_profiles: list[Any] = Field(default_factory=list)
    data_layer: DataLayer = Field(default_factory=DataLayer)
    request_handler: RequestHandler = Field(default_factory=RequestHandler)
    parser: Reference | None = None
    flow_control: FlowControl = Field(default_factory=FlowControl)
    saturation_detector: Reference | None = None
