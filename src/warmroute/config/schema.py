"""The shape of an EndpointPickerConfig.

Lists are typed loosely and their entries checked one by one, so that one bad entry does not
hide the problems of the others.
"""

from typing import Any, Literal

from pydantic import Field

from warmroute.core import Parameters
from warmroute.core.parameters import ignored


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


class DataLayer(Parameters):
    sources: list[Source] = Field(default_factory=list)
    inject_defaults: bool = True
    discovery: Reference | None = None
    peer_discovery: Any = ignored("replicas do not share state")
    cross_replica_syncer_plugin_ref: Any = ignored("replicas do not share state")
    cross_replica_sync_interval: Any = ignored("replicas do not share state")


class RequestHandler(Parameters):
    parsers: list[Reference] = Field(default_factory=list)


class Root(Parameters):
    api_version: Literal["llm-d.ai/v1alpha1", "inference.networking.x-k8s.io/v1alpha1"]
    kind: Literal["EndpointPickerConfig"]
    metadata: Any = None
    feature_gates: list[str] = Field(default_factory=list)
    plugins: list[Any] = Field(default_factory=list)
    scheduling_profiles: list[Any] = Field(default_factory=list)
    data_layer: DataLayer = Field(default_factory=DataLayer)
    request_handler: RequestHandler = Field(default_factory=RequestHandler)
    parser: Reference | None = None
    flow_control: Any = ignored("flow control is not supported")
    saturation_detector: Any = ignored("no request is shed")
