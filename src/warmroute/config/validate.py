"""Checks part of a document against a model, and words pydantic's findings for people."""

import json
import re
import types
import typing
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from warmroute.config.document import Document, Place, Problem, nearest

M = TypeVar("M", bound=BaseModel)

_NO_EFFECT = "No effect: "
_NOUNS = {bool: "true or false", int: "whole number", float: "number", str: "text"}
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
# The parts of messages that repeat what the file holds.
_FOUND = re.compile(r"; found .*", re.DOTALL)
_QUOTED = re.compile(r"""(?<!\w)(["']).{2,}\1""", re.DOTALL)


def validate(
    model: type[M], data: object, document: Document, place: Place, owner: str = ""
) -> M | None:
    """The model, or None with the reasons added to the document. `owner` is a plugin's type."""
    data = {} if data is None else data
    try:
        result = model.model_validate(data)
    except ValidationError as failure:
        for error in failure.errors(include_url=False):
            _report(model, dict(error), document, place, owner)
        return None
    for where, why in _without_effect(result, place):
        document.warn(where, f"has no effect: {why}")
    return result


def fields(model: type[BaseModel]) -> dict[str, FieldInfo]:
    """By their names in YAML."""
    # Models are built at first use, and until then a field may lack its type or YAML name.
    model.model_rebuild()
    return {field.alias or name: field for name, field in model.model_fields.items()}


def nested_model(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(nested_model, get_args(annotation))), None)


def names_within(model: type[BaseModel]) -> set[str]:
    """Of its fields, at any depth."""
    names, seen, waiting = set[str](), {model}, [model]
    while waiting:
        names.update(found := fields(waiting.pop()))
        inner = {each for field in found.values() if (each := nested_model(field.annotation))}
        waiting += inner - seen
        seen |= inner
    return names


def without_secrets(problem: Problem, names: Iterable[str]) -> Problem:
    """A misplaced comma or bracket can turn a key into any field's value, or into its name.

    So only `names`, which are those of the file's fields, are quoted.
    """
    known = {name.lower() for name in names}
    place = problem.place
    unknown = [i for i, p in enumerate(place) if isinstance(p, str) and p.lower() not in known]
    message = _FOUND.sub("", problem.message)
    if message.startswith("unknown key"):
        message = "has an unknown field"
    message = _QUOTED.sub(lambda m: m[0] if m[0][1:-1].lower() in known else "(not shown)", message)
    return problem._replace(place=place[: min(unknown, default=len(place))], message=message)


def is_ignored(field: FieldInfo) -> bool:
    return (field.description or "").startswith(_NO_EFFECT)


def describe_type(field: FieldInfo) -> str:
    """Such as "number above 0"."""
    noun = _noun(field.annotation)
    if "unit" in str(field.json_schema_extra):
        noun = "duration"
    bounds = [
        f"{word} {getattr(rule, name):g}"
        for rule in field.metadata
        for name, word in _BOUNDS.items()
        if getattr(rule, name, None) is not None
    ]
    return f"{noun} {' and '.join(bounds)}".strip()


def describe_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default_factory or field.default in (None, ""):
        return ""
    if describe_type(field).startswith("duration"):
        return f"{field.default:g}s"
    value = field.default
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)


def _noun(annotation: Any) -> str:
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return " or ".join(map(str, args))
    if origin is Annotated:
        return "duration" if "'unit'" in repr(args[1:]) else _noun(args[0])
    if origin in (types.UnionType, typing.Union):
        return " or ".join(_noun(arg) for arg in args if arg is not type(None))
    if origin is list:
        return "list"
    if origin is dict or nested_model(annotation):
        return "mapping"
    return _NOUNS.get(annotation, "any")


def _summary(field: FieldInfo) -> str:
    default = describe_default(field)
    parts = (describe_type(field), default if default in ("", "required") else f"default {default}")
    return ", ".join(filter(None, parts))


def _fields_at(model: type[BaseModel], path: Place) -> dict[str, FieldInfo]:
    known = fields(model)
    for key in path:
        if isinstance(key, str) and key in known:
            inner = nested_model(known[key].annotation)
            known = fields(inner) if inner else {}
    return known


def _report(
    model: type[BaseModel], error: dict[str, Any], document: Document, place: Place, owner: str
) -> None:
    path: Place = error["loc"]
    known = _fields_at(model, path[:-1])
    key = str(path[-1]) if path else ""
    where = (*place, *path)
    if error["type"] == "extra_forbidden":
        usable = [name for name, field in known.items() if not is_ignored(field)]
        if close := nearest(key, known):
            hint = f'Did you mean "{close}"? ({_summary(known[close])})'
        else:
            hint = f"Known here: {', '.join(usable)}" if usable else "It takes none."
        message = f'{owner} has no parameter "{key}"' if owner else f'unknown key "{key}"'
        document.error(where, message, hint)
    elif error["type"] == "missing":
        hint = f"Add it ({describe_type(known[key])})." if key in known else ""
        document.error(where[:-1], f'"{key}" is missing', hint)
    elif error["type"] == "value_error":
        document.error(where, str(error["ctx"]["error"]))
    else:
        wanted = error["msg"].replace("Input should", "should").replace("String should", "should")
        if error["type"] in ("model_type", "dict_type"):
            wanted = "should be a mapping of keys to values"
        given = json.dumps(error["input"], default=str, ensure_ascii=False)
        given = given if len(given) <= 60 else given[:60] + "..."
        hint = f"Expected: {_summary(known[key])}." if key in known else ""
        document.error(where, f"{wanted}; found {given}", hint)


def _without_effect(value: object, place: Place) -> Iterator[tuple[Place, str]]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _without_effect(item, (*place, index))
    elif isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            if name not in value.model_fields_set:
                continue
            where = (*place, field.alias or name)
            if is_ignored(field):
                yield where, (field.description or "").removeprefix(_NO_EFFECT).rstrip(".")
            else:
                yield from _without_effect(getattr(value, name), where)
