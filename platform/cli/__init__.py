"""The command line. It parses and prints; each command imports its job only when it runs, so that help is quick."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from omtseg.cli.commands import app
from omtseg.cli.start_up import spare_garbage_collection
from omtseg.config.process import INHERITED, PROCESS_SETTINGS
from omtseg.errors import OmtsegError

TERMINATED_STATUS = 128 + signal.SIGTERM


def main() -> None:
    os.environ.update({name: value for name, value in PROCESS_SETTINGS.items() if name not in INHERITED})
    spare_garbage_collection()
    try:
        with _sigterm_as_ctrl_c():
            app(prog_name="omtseg")
    except OmtsegError as error:
        sys.exit(f"Error: {error}")


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """Kubernetes and Slurm stop a job with SIGTERM. It unwinds as Ctrl-C does, and only the exit status differs."""
    terminated = False

    def interrupt(*_: object) -> None:
        nonlocal terminated
        if not terminated:  # a second one must not cut the clean-up short
            terminated = True
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        if terminated:
            sys.exit(TERMINATED_STATUS)
        signal.signal(signal.SIGTERM, before)
