from pathlib import Path

import click

from warmroute.cli.common import config_limit_option, show_warnings
from warmroute.config import load_file
from warmroute.config.describe import pipeline


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@config_limit_option
def command(file: Path, max_config_bytes: int) -> None:
    """Validate a config offline and print its pipeline.

    Exits with 0 if FILE is valid, and with 2 and a list of all its problems if not.
    """
    config = load_file(file, max_config_bytes)
    show_warnings(config.warnings)
    click.echo(pipeline(config))
