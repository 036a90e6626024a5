"""What a plugin is written against. The names here are public; the modules are not."""

from warmroute.core.parameters import Duration, Parameters
from warmroute.core.plugin import (
    Filter,
    Picker,
    Plugin,
    PluginMetric,
    Producer,
    ProfileHandler,
    Scorer,
    Wiring,
)
from warmroute.core.queue import Hold
from warmroute.core.records import Cycle, Endpoint, Leg, Metrics, Outcome, Usage
from warmroute.core.request import Media, Refusal, Request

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
