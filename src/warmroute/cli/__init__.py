"""The command line. Each command lives in `commands/`, in the module of its name, as `command`."""

from importlib import import_module
from typing import Any

import click

COMMANDS = (
    "serve",
    "epp",
    "sidecar",
    "check",
    "explain",
    "drain",
    "adapters",
    "fleet",
    "demo",
    "bench",
    "compare",
    "plan",
    "tune",
    "calibrate",
)


class _Commands(click.Group):
    """Imports a command only when it is asked for, which keeps start-up quick."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"warmroute.cli.commands.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        from warmroute.app.errors import StartError
        from warmroute.config import ConfigError

        try:
            return super().invoke(ctx)
        except ConfigError as error:
            click.echo(error, err=True)
            ctx.exit(2)
        except StartError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(package_name="warmroute", prog_name="warmroute")
def main() -> None:
    """Send each LLM request where its prefix and LoRA adapter are warm."""
