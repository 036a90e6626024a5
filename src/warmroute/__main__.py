"""`python -m warmroute`."""

from warmroute.cli import main

main()
