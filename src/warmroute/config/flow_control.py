"""The config's flowControl section, with llm-d's injected defaults."""

import math
from typing import TypeVar, cast

from warmroute.config.assembly import Assembly
from warmroute.config.document import Place
from warmroute.config.schema import BandEntry, FlowControl, Reference
from warmroute.core import Plugin
from warmroute.core.admission.queues import BandRules, FlowRules
from warmroute.core.api.flow_plugins import Detector, Fairness, Ordering, UsageLimit

P = TypeVar("P", bound=Plugin)

_PLACE = ("flowControl",)
_DEFAULTS = {
    "detector": "utilization-detector",
    "fairness": "global-strict-fairness-policy",
    "limit": "static-usage-limit-policy",
    "ordering": "fcfs-ordering-policy",
}


def find_detector(section: FlowControl, older: Reference | None, assembly: Assembly) -> Detector:
    place: Place = ("saturationDetector", "pluginRef")
    if section.saturation_detector:
        older, place = section.saturation_detector, (*_PLACE, *place)
    return _policy(Detector, older.plugin_ref if older else "", place, assembly)


def build_rules(section: FlowControl, assembly: Assembly) -> FlowRules:
    bands = {}
    ttl, empty_ttl = section.default_request_ttl, section.no_endpoint_request_ttl
    for index, entry in enumerate(section.priority_bands):
        place: Place = (*_PLACE, "priorityBands", index)
        if entry.priority in bands:
            message = f"another band already has priority {entry.priority}"
            assembly.document.error((*place, "priority"), message)
        bands[entry.priority] = _band(entry, ttl, place, assembly)
    other = negative = _band(
        section.default_priority_band, ttl, (*_PLACE, "defaultPriorityBand"), assembly
    )
    if template := section.default_negative_priority_band:
        negative = _band(template, ttl, (*_PLACE, "defaultNegativePriorityBand"), assembly)
    place = (*_PLACE, "usageLimitPolicyPluginRef")
    return FlowRules(
        _policy(UsageLimit, section.usage_limit_policy_plugin_ref, place, assembly),
        bands,
        other,
        negative,
        section.max_requests or math.inf,
        section.max_bytes or math.inf,
        (ttl if empty_ttl is None else empty_ttl) or math.inf,
    )


def warn_of_unused(section: FlowControl, rules: FlowRules | None, assembly: Assembly) -> None:
    used: set[Plugin] = set()
    if rules:
        bands = (*rules.bands.values(), rules.other_band, rules.other_negative_band)
        used = {rules.limit, *(band.fairness for band in bands), *(band.ordering for band in bands)}
    elif section.model_fields_set - {"saturation_detector"}:
        hint = 'Add "featureGates: [flowControl]".'
        message = "has no effect with its gate off, except for saturationDetector"
        assembly.document.warn(_PLACE, message, hint)
    for plugin in assembly.plugins.values():
        if isinstance(plugin, Fairness | Ordering | UsageLimit) and plugin not in used:
            message = "has no effect unless flow control is on and refers to it"
            assembly.document.warn(assembly.place(plugin), message)


def _band(entry: BandEntry, ttl: float, place: Place, assembly: Assembly) -> BandRules:
    return BandRules(
        _policy(Fairness, entry.fairness_policy_ref, (*place, "fairnessPolicyRef"), assembly),
        _policy(Ordering, entry.ordering_policy_ref, (*place, "orderingPolicyRef"), assembly),
        entry.max_requests or 5000,
        entry.max_bytes or 1_000_000_000,
        (ttl if entry.default_request_ttl is None else entry.default_request_ttl) or math.inf,
    )


def _policy(kind: type[P], name: str, place: Place, assembly: Assembly) -> P:
    """After an error it gives None, but then the config is refused."""
    default = _DEFAULTS[kind.kind]
    if name in ("", default) and default not in assembly.plugins:
        return cast(P, assembly.inject(default))
    return cast(P, assembly.refer(name or default, place, kind.kind))
