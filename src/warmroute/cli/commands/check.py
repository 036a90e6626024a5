from pathlib import Path

import click

from warmroute.cli.common import config_limit_option, show_warnings
from warmroute.config import key_edits, load_text, teams
from warmroute.config.describe import pipeline
from warmroute.config.document import read_text


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@config_limit_option
def command(file: Path, max_config_bytes: int) -> None:
    """Validate a config or a teams file offline, and print what it sets up.

    Exits with 0 if FILE is valid, and with 2 and a list of all its problems if not.
    """
    if teams.is_teams_file(text := read_text(file, max_config_bytes)):
        click.echo(teams.describe(key_edits.read_teams(text, str(file))))
        return
    config = load_text(text, str(file))
    show_warnings(config.warnings)
    click.echo(pipeline(config))
