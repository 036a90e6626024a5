"""Writes the manual's flag reference from the commands themselves. `make docs` runs it."""

import inspect
import re
from collections.abc import Iterator

import click

from warmroute.cli import COMMANDS, main

_INTRODUCTION = """\
# Commands and flags

`make docs` generates this page from the commands. `warmroute COMMAND --help` prints the same flags.

| Notation | Meaning |
|---|---|
| `DURATION` | A time with a unit, such as `200ms` or `30s`. A bare number is seconds. |
| `SIZE` | Bytes. `K`, `M` and `G` are powers of 1,000; `Ki`, `Mi` and `Gi` are powers of 1,024. |
| `BOOLEAN` | `--flag` turns it on, and `--flag=false` turns it off. |
| `...` | The flag takes several values, as in `--endpoints A B`. It may also be repeated. |
"""
# A default that has no single value is described at the end of the flag's help.
_DESCRIBED_DEFAULT = re.compile(r"\s*\[default: (.*)\]$")


def reference() -> str:
    root = click.Context(main, info_name="warmroute", **main.context_settings)
    contexts = [
        click.Context(command, parent=root, info_name=name)
        for name in COMMANDS
        if (command := main.get_command(root, name))
    ]
    lines = [_INTRODUCTION, "| Command | What it does |", "|---|---|"]
    for context in contexts:
        name, summary = context.info_name, _paragraphs(context.command.help)[0]
        lines.append(_row(f"[`{name}`](#{name})", summary))
    for context in contexts:
        lines += _section(context)
    return "\n".join(lines) + "\n"


def _section(context: click.Context) -> Iterator[str]:
    command = context.command
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    yield f"\n## {context.info_name}\n\n```text\n{usage}\n```"
    for paragraph in _paragraphs(command.help) + _paragraphs(command.epilog):
        yield f"\n{paragraph}"
    options = [param for param in command.params if isinstance(param, click.Option)]
    yield "\n| Flag | Value | Default | Meaning |\n|---|---|---|---|"
    yield from (_flag(option, context) for option in options if not option.hidden)
    if ignored := [option.opts[0] for option in options if not option.expose_value]:
        yield "\nThese flags of llm-d are accepted, have no effect, and print a warning:"
        yield ", ".join(f"`{flag}`" for flag in ignored) + "."


def _flag(option: click.Option, context: click.Context) -> str:
    extra, meaning = option.get_help_extra(context), option.help or ""
    default = f"`{extra['default']}`" if "default" in extra else ""
    if described := _DESCRIBED_DEFAULT.search(meaning):
        meaning, default = meaning[: described.start()], described[1]
    for variable in extra.get("envvars", ()):
        meaning += f" Or set {variable}."
    names = ", ".join(f"`{name}`" for name in (*option.opts, *option.secondary_opts))
    return _row(names, _value(option, context), default, meaning.strip())


def _value(option: click.Option, context: click.Context) -> str:
    if option.is_flag:
        return ""
    kind = option.type
    if isinstance(kind, click.Choice):
        return ", ".join(f"`{choice}`" for choice in kind.choices)
    value = f"`{option.make_metavar(context).replace(' RANGE', '')}`"
    if not isinstance(kind, click.IntRange | click.FloatRange):
        return value
    if kind.min is not None and kind.max is not None and not (kind.min_open or kind.max_open):
        return f"{value}, {kind.min:,} to {kind.max:,}"
    limits = []
    if kind.min is not None:
        limits.append(f"{'above' if kind.min_open else 'at least'} {kind.min}")
    if kind.max is not None:
        limits.append(f"{'below' if kind.max_open else 'at most'} {kind.max}")
    return ", ".join([value, *limits])


def _paragraphs(text: str | None) -> list[str]:
    return [" ".join(part.split()) for part in inspect.cleandoc(text or "").split("\n\n") if part]


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


if __name__ == "__main__":
    print(reference(), end="")
