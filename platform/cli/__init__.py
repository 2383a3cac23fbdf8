"""The command line. It parses and prints; each command imports its job only when it runs, so that help is quick."""

import os
import sys

from omtseg.cli.commands import app
from omtseg.config.process import INHERITED, PROCESS_SETTINGS
from omtseg.errors import OmtsegError


def main() -> None:
    os.environ.update({name: value for name, value in PROCESS_SETTINGS.items() if name not in INHERITED})
    try:
        app(prog_name="omtseg")
    except OmtsegError as error:
        sys.exit(f"Error: {error}")
