"""Parameters that this release does not know. llm-d adds some in each of its own.

They are dropped with a warning. One that looks like a mistake is left for validation to refuse.
"""

from collections.abc import Collection, Iterator
from difflib import SequenceMatcher

from pydantic import BaseModel

from warmroute.config import catalog
from warmroute.config.document import Document, Place, suggest
from warmroute.config.schema import PluginEntry, ProfileStep, Root
from warmroute.config.validate import fields, names_within, nested_model

# Two names are alike from this ratio on. queueThreshold and queueDepthThreshold have 0.85, while
# llm-d's stalenessPolicy and metricsStalenessThreshold have 0.55.
_ALIKE = 0.75
# Or if they differ by one wrong, missing or swapped letter, which counts once in each name.
_SLIP_LETTERS = 2
# Shorter words turn up inside other names by chance.
_LEAST_SHORTENED_LETTERS = 4
_WHY = "It may come from a newer llm-d."


def drop_from_plugin(entry: PluginEntry, document: Document, place: Place) -> None:
    """llm-d can add nothing to a type that is ours or another package's."""
    if entry.type in catalog.SHARED_WITH_LLM_D:
        plugin = catalog.find(entry.type)
        around = {*fields(PluginEntry), *fields(ProfileStep)}
        elsewhere = around | names_within(plugin.Params)
        where = (*place, "parameters")
        _drop(entry.parameters, plugin.Params, elsewhere, document, where, entry.type)


def drop_from_sections(document: Document) -> None:
    """A config's own top level is left alone, as most keys there are indented wrongly."""
    elsewhere = names_within(Root) | set(fields(PluginEntry))
    for key, model in _sections(document.data, Root):
        _drop(document.data[key], model, elsewhere, document, (key,), key)


def drop_from(given: object, model: type[BaseModel], document: Document, place: Place) -> None:
    _drop(given, model, names_within(model), document, place, "this kind of object")


def _drop(
    given: object,
    model: type[BaseModel],
    elsewhere: Collection[str],
    document: Document,
    place: Place,
    owner: str,
) -> None:
    """`elsewhere` are the names that belong at another depth."""
    if isinstance(given, list):
        for index, item in enumerate(given):
            _drop(item, model, elsewhere, document, (*place, index), owner)
    elif isinstance(given, dict):
        written = {key.lower() for key in given}
        # Nobody writes a name twice, once rightly.
        missing = [name for name in fields(model) if name.lower() not in written]
        placed = {name.lower() for name in (*fields(model), *elsewhere)}
        for key in list(given):
            is_name = key.replace("-", "_").isidentifier()  # "threshold:5" lacks a space.
            if is_name and key.lower() not in placed and not any(_is_slip(key, n) for n in missing):
                del given[key]
                message = f"has no effect: {owner} has no such parameter here"
                document.warn((*place, key), message, f"{_WHY} {suggest(key, missing)}".strip())
        for key, inner in _sections(given, model):
            _drop(given[key], inner, elsewhere, document, (*place, key), owner)


def _sections(
    given: Collection[str], model: type[BaseModel]
) -> Iterator[tuple[str, type[BaseModel]]]:
    nested = {name.lower(): nested_model(each.annotation) for name, each in fields(model).items()}
    return ((key, inner) for key in given if (inner := nested.get(key.lower())))


def _is_slip(written: str, name: str) -> bool:
    written, name = written[:100].lower().replace("_", "").replace("-", ""), name.lower()
    ratio = SequenceMatcher(None, written, name).ratio()
    unmatched = round((1 - ratio) * (len(written) + len(name)))
    is_shortened = len(written) >= _LEAST_SHORTENED_LETTERS and written in name
    return ratio >= _ALIKE or unmatched <= _SLIP_LETTERS or is_shortened
