"""The command line. It parses and prints; each command imports its job only when it runs, so that help is quick."""

import sys

from omtseg.cli.commands import app
from omtseg.errors import OmtsegError


def main() -> None:
    try:
        app(prog_name="omtseg")
    except OmtsegError as error:
        sys.exit(f"Error: {error}")
