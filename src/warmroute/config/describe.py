"""A config's resolved pipeline, and the plugin reference, as text."""

import inspect
import json
from collections.abc import Iterable, Iterator

from pydantic import BaseModel

from warmroute.config import catalog, older
from warmroute.config.document import printable
from warmroute.config.loader import Config
from warmroute.config.validate import (
    describe_default,
    describe_type,
    fields,
    is_ignored,
    nested_model,
)
from warmroute.core import Plugin

# What someone who keeps the default policy may want to set, the likeliest first.
_FOR_DEFAULT_POLICY = (
    "risk-picker",
    "approx-prefix-cache-producer",
    "precise-prefix-cache-producer",
    "token-producer",
    "metrics-data-source",
)
_HEADINGS = {
    "scorer": "Scorers",
    "filter": "Filters",
    "picker": "Pickers",
    "handler": "Profile handlers",
    "decider": "Deciders",
    "producer": "Producers",
    **dict.fromkeys(("detector", "fairness", "ordering", "limit", "admitter"), "Flow control"),
}
_OTHERS = "Other types"
_INTRODUCTIONS = {
    "Scorers": "A scorer gives each candidate server a score. A higher score is better.",
    "Filters": "A filter removes candidate servers before they are scored.",
    "Pickers": "A picker chooses among the servers that passed the filters.",
    "Profile handlers": (
        "A profile is a list of filters and scorers with one picker. "
        "A profile handler decides which profiles run for a request."
    ),
    "Deciders": "A decider says whether a request's prefill or encode runs on a separate server.",
    "Producers": "A producer computes data that other plugins read, such as prefix cache matches.",
    "Flow control": (
        "These plugins decide when the servers count as full, which requests are refused, "
        "and which waiting request is sent next."
    ),
    _OTHERS: "Most of these types configure discovery, metrics scraping or request parsing.",
}


def pipeline(config: Config) -> str:
    scheduler = config.scheduler
    shown: list[Plugin] = []

    def line(plugin: Plugin, indent: str = "", note: str = "") -> str:
        shown.append(plugin)
        name = plugin.name if plugin.name == plugin.type else f"{plugin.name} ({plugin.type})"
        given = plugin.params.model_dump(by_alias=True, exclude_unset=True, mode="json")
        added = "[added]" if plugin.name in config.injected else ""
        parts = (name, note, json.dumps(given) if given else "", added)
        return f"{indent}{plugin.kind:<9} {printable('  '.join(filter(None, parts)))}"

    lines = [line(scheduler.handler)]
    for name, profile in scheduler.profiles.items():
        lines.append(f"profile   {printable(name)}")
        lines += [line(plugin, "  ") for plugin in profile.filters]
        lines += [line(plugin, "  ", f"x {weight:g}") for plugin, weight in profile.scorers]
        lines.append(line(profile.picker, "  "))
    lines += [line(plugin) for plugin in scheduler.plugins if plugin not in shown]
    if rules := scheduler.flow_rules:
        others = {"other": rules.other_band, "other negative": rules.other_negative_band}
        for priority, band in (*rules.bands.items(), *others.items()):
            policies = printable(f"{band.fairness.name}, {band.ordering.name}")
            room = f"{band.max_requests:,} requests, {band.max_bytes:,} bytes"
            lines.append(f"band      {priority}: {policies}, {room}")
    return "\n".join(lines)


def reference() -> str:
    types = dict(sorted(catalog.built_in().items()))
    lines = [
        "# Plugin reference",
        "",
        "This page lists every built-in plugin type and its parameters.",
        "The [config reference](config.md) shows how to declare a plugin in a config file.",
        "",
        "`make docs` generates this page from the plugins' source code. Do not edit it by hand.",
        "",
        "## Types for the default policy",
        "",
        "[The default policy](default-policy.md) needs no config.",
        "If you do write one for it, these are the types that you may want to set.",
    ]
    for name in _FOR_DEFAULT_POLICY:
        lines += _section(types.pop(name), "###")
    lines += [
        "",
        "## Appendix: llm-d's types",
        "",
        "You need these only to run an llm-d config, or to build a policy of your own.",
        "They have llm-d's formulas and defaults, apart from [the known differences](llm-d.md).",
        "The few that llm-d lacks are marked.",
    ]
    for heading in (*dict.fromkeys(_HEADINGS.values()), _OTHERS):
        lines += ["", f"### {heading}", "", _INTRODUCTIONS[heading]]
        for cls in types.values():
            if _HEADINGS.get(cls.kind, _OTHERS) == heading:
                lines += _section(cls, "####")
    lines += _listing(
        "Older types",
        "llm-d has replaced these. Each keeps its old meaning, and a warning gives today's form.",
        (*older.RENAMED_TYPES, *older.REPLACED_TYPES),
    )
    lines += _listing(
        "Unsupported types",
        "warmroute lacks these, and refuses a config that has one.",
        catalog.LLM_D_ONLY,
    )
    return "\n".join(lines) + "\n"


def _section(cls: type[Plugin], level: str) -> list[str]:
    lines = ["", f"{level} {cls.type}", "", inspect.cleandoc(cls.__doc__ or "")]
    if cls.type not in catalog.SHARED_WITH_LLM_D:
        lines += ["", "llm-d lacks this type."]
    if rows := list(_rows(cls.Params, "", ())):
        lines += ["", "| Parameter | Type | Default | Meaning |", "|---|---|---|---|", *rows]
    return lines


def _listing(heading: str, introduction: str, names: Iterable[str]) -> list[str]:
    return ["", f"### {heading}", "", introduction, "", *(f"- `{name}`" for name in sorted(names))]


def _rows(model: type[BaseModel], prefix: str, outer: tuple[type, ...]) -> Iterator[str]:
    for name, field in fields(model).items():
        inner, kind = nested_model(field.annotation), describe_type(field)
        if field.description or not inner:
            kind = "" if is_ignored(field) else kind
            cells = (f"`{prefix}{name}`", kind, describe_default(field), field.description or "")
            yield f"| {' | '.join(cells)} |"
        if inner and not any(issubclass(seen, inner) for seen in (*outer, model)):
            dot = "[]." if kind == "list" else "."
            yield from _rows(inner, prefix + name + dot, (*outer, model))


if __name__ == "__main__":
    print(reference(), end="")
