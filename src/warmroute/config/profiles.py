"""Builds scheduling profiles and finds their handler, with llm-d's injected defaults."""

from collections.abc import Sequence
from typing import Any, cast

from warmroute.config.assembly import Assembly
from warmroute.config.document import Place
from warmroute.config.older import INLINE_DETECTOR
from warmroute.config.schema import ProfileEntry, ProfileStep
from warmroute.config.validate import validate
from warmroute.core import Filter, Picker, Plugin, ProfileHandler, Scorer
from warmroute.core.scheduling.scheduler import Profile

Step = tuple[Plugin, float, Place]


def build_profiles(entries: Sequence[Any], assembly: Assembly) -> dict[str, Profile]:
    document = assembly.document
    if not entries:
        # Thresholds that an old file gave inline never filtered.
        plugins = (p for p in assembly.plugins.values() if p.name != INLINE_DETECTOR)
        declared = [(p, 1.0, assembly.place(p)) for p in plugins]
        return {"default": _profile(declared, assembly)}
    profiles = {}
    for index, raw in enumerate(entries):
        place = ("schedulingProfiles", index)
        entry = validate(ProfileEntry, raw, document, place)
        if entry is None:
            continue
        if entry.name in profiles:
            document.error((*place, "name"), f'another profile is already named "{entry.name}"')
        profiles[entry.name] = _profile(_steps(entry, place, assembly), assembly)
    return profiles


def find_handler(assembly: Assembly) -> ProfileHandler | None:
    handlers = assembly.of_kind(ProfileHandler)
    for extra in handlers[1:]:
        message = f'a second profile handler, after "{handlers[0].name}"'
        assembly.document.error(assembly.place(extra), message, "Keep one.")
    if handlers:
        return handlers[0]
    if len(assembly.profiles) == 1:
        return cast(ProfileHandler, assembly.inject("single-profile-handler"))
    if assembly.profiles and not assembly.has_unknown_plugins:
        message = "several profiles need a profile handler to choose among them"
        assembly.document.error(("schedulingProfiles",), message)
    return None


def _steps(entry: ProfileEntry, place: Place, assembly: Assembly) -> list[Step]:
    steps = []
    for index, raw in enumerate(entry.plugins):
        where = (*place, "plugins", index)
        step = validate(ProfileStep, raw, assembly.document, where)
        if not step or not (plugin := assembly.refer(step.plugin_ref, (*where, "pluginRef"))):
            continue
        if "weight" in step.model_fields_set and not isinstance(plugin, Scorer):
            message = f'has no effect: "{plugin.name}" is a {plugin.kind}, not a scorer'
            assembly.document.warn((*where, "weight"), message)
        steps.append((plugin, step.weight, where))
    return steps


def _profile(steps: Sequence[Step], assembly: Assembly) -> Profile:
    pickers = [(plugin, place) for plugin, _, place in steps if isinstance(plugin, Picker)]
    for _, place in pickers[1:]:
        message = f'a second picker in one profile, after "{pickers[0][0].name}"'
        assembly.document.error(place, message, "Keep one.")
    picker = pickers[0][0] if pickers else next(iter(assembly.of_kind(Picker)), None)
    return Profile(
        [plugin for plugin, _, _ in steps if isinstance(plugin, Filter)],
        [(plugin, weight) for plugin, weight, _ in steps if isinstance(plugin, Scorer)],
        picker or cast(Picker, assembly.inject("max-score-picker")),
    )
