"""Option types and output that several commands share."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec
from typing import Any

import click

from warmroute.core.api.parameters import parse_duration

_SIZE = re.compile(r"(\d{1,15})\s*(?:([kmg])(i?))?b?", re.IGNORECASE)


class Failed(click.ClickException):
    """Bad input: a message and status 2, with no usage text."""

    exit_code = 2


class Seconds(click.ParamType[float]):
    name = "duration"

    def __init__(self, allow_zero: bool = False) -> None:
        self._allow_zero = allow_zero

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            seconds = float(value)
        except ValueError:
            try:
                seconds = parse_duration(value)
            except ValueError as error:
                self.fail(f'"{value}" {error}.', param, ctx)
        if not (0 <= seconds < math.inf and (seconds or self._allow_zero)):
            self.fail(f'"{value}" must be {"0 or more" if self._allow_zero else "above 0"}.')
        return seconds


class Size(click.ParamType[int]):
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = _SIZE.fullmatch(str(value).strip())
        if not match or not int(match[1]):
            self.fail(
                f'"{value}" should be a size above 0, such as 65536, 64Ki or 32M.', param, ctx
            )
        power = " kmg".index((match[2] or " ").lower())
        return int(int(match[1]) * (1024 if match[3] else 1000) ** power)


class Between(click.FloatRange):
    """click's own range lets "nan" through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f'"{value}" is not a finite number.', param, ctx)
        return number


class Positive(Between):
    def __init__(self) -> None:
        super().__init__(0, min_open=True)


class OneValueEach(click.Option):
    """May be repeated, but takes one value each time, so that an argument can follow it."""


class ListCommand(click.Command):
    """Lets a repeatable option take several values at once: --endpoints A B C."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        repeatable = {
            name
            for param in self.params
            if param.multiple and not isinstance(param, OneValueEach)
            for name in param.opts
        }
        spread: list[str] = []
        option = None
        for arg in args:
            if arg.startswith("-"):
                name = arg.partition("=")[0]
                option = name if name in repeatable else None
            elif option and spread[-1] != option:
                spread.append(option)
            spread.append(arg)
        return super().parse_args(ctx, spread)


PORT = click.IntRange(0, 65535)

config_limit_option = click.option(
    "--max-config-bytes", type=Size(), default="1Mi", help="Largest config or endpoints file."
)


def together(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def switch(flag: str, meaning: str, default: bool = False, **more: Any) -> Callable[[Any], Any]:
    """As Go reads them: --flag, or --flag=false."""
    return click.option(
        flag, type=bool, is_flag=False, flag_value=True, default=default, help=meaning, **more
    )


def ignored_options(reasons: Mapping[str, str]) -> Callable[[Any], Any]:
    """llm-d's flags that mean nothing here. Each is accepted, with a warning."""

    def option(name: str) -> Callable[[Any], Any]:
        def warn(_: click.Context, __: click.Parameter, value: str | None) -> None:
            if value is not None:
                show_warnings([f"--{name} has no effect: {reasons[name]}"])

        flags = [f"--{name}", f"-{name}"] if len(name) == 1 else [f"--{name}"]
        return click.option(
            *flags, is_flag=False, flag_value="", hidden=True, expose_value=False, callback=warn
        )

    return together(*map(option, reasons))


def show_warnings(warnings: Iterable[object]) -> None:
    for warning in warnings:
        click.echo(f"warning: {warning}", err=True)


def require(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise Failed(f"this needs {module}. Install it with: pip install 'warmroute[{extra}]'")
