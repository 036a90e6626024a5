"""What the code declares: Python names, flags and plugins, as one fact on each line.

Adding something only adds lines. Removing or changing something makes a line disappear.
"""

import dataclasses
import enum
import inspect
import typing

import click
from pydantic import BaseModel

import warmroute.config
import warmroute.core
import warmroute.testing
from warmroute.cli import main

PLAIN = (bool, int, float, str, bytes, type(None))
EMPTY_CONFIG = "apiVersion: llm-d.ai/v1alpha1\nkind: EndpointPickerConfig\nplugins: []\n"


def python_names():
    router = warmroute.testing.Router(EMPTY_CONFIG, [warmroute.testing.endpoint("a")])
    # Attributes that `__init__` sets can be seen only on an instance.
    call = router.send("Hi")
    leg = call.legs[0]
    instances = [router, call, leg, leg.cycle, leg.cycle.request, leg.endpoint]
    samples = {type(each): each for each in instances}
    for module in (warmroute.core, warmroute.config, warmroute.testing):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__.split('.')[1]}.{name}"
            yield path
            if inspect.isclass(value):
                yield from _class(path, value, samples.get(value))
            elif inspect.isfunction(value):
                yield from _arguments(path, value)
    # Users are handed these and never build them, so their classes may have any name.
    handed = {
        "core.Cycle.results[]": leg.cycle.results[leg.cycle.primary],
        "core.Endpoint.health": leg.endpoint.health,
    }
    for path, value in handed.items():
        yield from _members(path, type(value), value)


def _class(path, cls, instance):
    for base in (warmroute.core.Plugin, Exception, tuple, BaseModel):
        if cls is not base and base in cls.__mro__:
            yield f"{path} extends {base.__name__}"
    if issubclass(cls, enum.Enum):
        yield from (f"{path}.{member.name} = {member.value!r}" for member in cls)
        return
    if not issubclass(cls, BaseModel) and typing.Protocol not in cls.__bases__:
        yield from _arguments(path, cls)
    yield from _members(path, cls, instance)


def _members(path, cls, instance):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("warmroute.")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    for name in names | set(getattr(instance, "__dict__", ())):
        if name.startswith("_") or (name.startswith("model_") and issubclass(cls, BaseModel)):
            continue
        yield f"{path}.{name}"
        value = inspect.getattr_static(cls, name, None)
        if inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
            yield from _arguments(f"{path}.{name}", getattr(cls, name))
        elif isinstance(value, bool | str) and not dataclasses.is_dataclass(cls):
            yield f"{path}.{name} = {value!r}"


def _arguments(path, function):
    arguments = [a for a in inspect.signature(function).parameters.values() if a.name != "self"]
    required = []
    for position, argument in enumerate(arguments):
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            yield f"{path}() takes any {argument.kind.description} arguments"
            continue
        place = "keyword" if argument.kind is argument.KEYWORD_ONLY else f"argument {position}"
        place += " (positional only)" * (argument.kind is argument.POSITIONAL_ONLY)
        yield f"{path}() {place}: {argument.name}"
        if argument.default is argument.empty:
            required.append(argument.name)
        elif isinstance(argument.default, (*PLAIN, enum.Enum)):
            yield f"{path}() default: {argument.name} = {argument.default!r}"
    yield f"{path}() requires: {', '.join(required) or 'nothing'}"


def flags():
    root = click.Context(main)
    yield from _command("warmroute", main)
    for name in main.list_commands(root):
        yield from _command(name, main.get_command(root, name))


def _command(name, command):
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    required = sum(argument.required for argument in arguments)
    yield f"{name} requires {required} arguments"
    for position, argument in enumerate(arguments):
        yield f"{name} argument {position} takes {'many' if argument.nargs < 0 else 'one'}"
    options = [p for p in command.params if isinstance(p, click.Option)]
    yield f"{name} requires flags: {' '.join(o.opts[0] for o in options if o.required) or 'none'}"
    for option in options:
        many = option.multiple and type(option).__name__ != "OneValueEach"
        takes = "no value" if option.is_flag else "many" if many else option.nargs
        for spelling in (*option.opts, *option.secondary_opts):
            flag = f"{name} {spelling}"
            yield f"{flag} takes {takes}"
            if not option.is_flag and option.to_info_dict()["default"] not in (None, "", ()):
                yield f"{flag} has a default"
            for variable in [option.envvar] if type(option.envvar) is str else option.envvar or ():
                yield f"{flag} reads {variable}"
            for choice in getattr(option.type, "choices", ()):
                yield f"{flag} accepts {choice}"


def plugins():
    warmroute.config.load_text(EMPTY_CONFIG)  # The first load registers the built-in types.
    for name, plugin in inspect.getmodule(warmroute.core.Plugin).TYPES.items():
        if plugin.__module__.startswith("warmroute."):
            yield f"{name} is of kind {plugin.kind}"
            yield from _parameters(f"{name} parameters", plugin.Params)


def _parameters(path, model, parents=()):
    model.model_rebuild()  # Older pydantic gives fields their aliases only now.
    fields = {field.alias or name: field for name, field in model.model_fields.items()}
    required = sorted(key for key, field in fields.items() if field.is_required())
    yield f"{path} requires: {', '.join(required) or 'nothing'}"
    for key, field in fields.items():
        yield f"{path}.{key}"
        # A parameter that is accepted without effect may gain one, and a default with it.
        if not field.is_required() and not field.exclude:
            default = field.get_default(call_default_factory=True, validated_data={})
            if isinstance(default, (*PLAIN, list, tuple, dict)):
                yield f"{path}.{key} = {list(default) if type(default) is tuple else default!r}"
        for part in _parts(field.annotation):
            if inspect.isclass(part) and issubclass(part, BaseModel):
                if part not in (*parents, model):
                    yield from _parameters(f"{path}.{key}", part, (*parents, model))
            elif typing.get_origin(part) is typing.Literal:
                yield from (f"{path}.{key} accepts {value!r}" for value in typing.get_args(part))


def _parts(annotation):
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _parts(argument)
