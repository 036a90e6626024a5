"""The command line. Each command lives in the module of its name, as `command`."""

from importlib import import_module

import click

COMMANDS = ("serve", "check", "fleet", "demo")


class _Commands(click.Group):
    """Imports a command only when it is asked for, which keeps start-up quick."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"warmroute.cli.{cmd_name}").command
        return command


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(package_name="warmroute", prog_name="warmroute")
def main() -> None:
    """Send each LLM request where its prefix and LoRA adapter are warm."""
