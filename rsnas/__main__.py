"""Run the command line as `python -m rsnas`."""

from rsnas.cli.main import main

main()
