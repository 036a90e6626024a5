"""What a plugin is written against. The names here are public; the modules are not."""

from warmroute.core.api.hold import Hold
from warmroute.core.api.parameters import Duration, Parameters
from warmroute.core.api.plugin import (
    Filter,
    Picker,
    Plugin,
    PluginMetric,
    Producer,
    ProfileHandler,
    Scorer,
    Wiring,
)
from warmroute.core.api.records import Cycle, Endpoint, Leg, Metrics, Outcome, Usage
from warmroute.core.api.request import Media, Refusal, Request

__all__ = [
    "Cycle",
    "Duration",
    "Endpoint",
    "Filter",
    "Hold",
    "Leg",
    "Media",
    "Metrics",
    "Outcome",
    "Parameters",
    "Picker",
    "Plugin",
    "PluginMetric",
    "Producer",
    "ProfileHandler",
    "Refusal",
    "Request",
    "Scorer",
    "Usage",
    "Wiring",
]
