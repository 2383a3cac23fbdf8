"""Jobs without Ray, each in a process that a test may kill. They fork from one that has paid for the imports."""

import multiprocessing
import os
import resource
import sys
from contextlib import contextmanager

from omtseg.errors import OmtsegError
from omtseg.storage import outputs
from tests.cluster import traps

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["omtseg.jobs.predict", "omtseg.tune.sweep", "torch._dynamo"])


class Forks:
    def __init__(self, folder):
        self.traps = traps.Traps(folder / "traps")
        self.processes = []

    def start(self, job, *arguments, file_bytes=None, **options):
        """`file_bytes` fills the disk: the system refuses to let any file grow beyond it.

        The option `lock_seconds` is how long the job waits for a lock that a killed one has left.
        """
        errors, sender = _CONTEXT.Pipe(duplex=False)
        process = _CONTEXT.Process(target=_main, args=(self.traps.folder, sender, file_bytes, job, arguments, options))
        process.start()
        process.errors = errors
        self.processes.append(process)
        return process

    def error_of(self, process):
        """Wait for the end, and return the message of a user's error, or None after a success."""
        process.join(traps.PATIENCE_S)
        assert process.exitcode == 0
        return process.errors.recv()

    def run(self, *arguments, **options):
        return self.error_of(self.start(*arguments, **options))

    def kill_at(self, pattern, passing, *arguments, **options):
        """Run a job up to a write, and kill -9 it there."""
        self.traps.set(pattern, passing)
        process = self.start(*arguments, **options)
        assert self.traps.caught(process.is_alive) == process.pid
        process.kill()
        process.join()
        self.traps.clear()


@contextmanager
def forking(folder):
    forks = Forks(folder)
    try:
        yield forks
    finally:
        for process in forks.processes:
            process.kill()
            process.join()


def _main(folder, errors, file_bytes, job, arguments, options):
    import torch

    torch.set_num_threads(1)
    os.environ[traps.FOLDER] = str(folder)
    traps.install()
    outputs.ABANDONED_LOCK_SECONDS = options.pop("lock_seconds", outputs.ABANDONED_LOCK_SECONDS)
    if file_bytes:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115  pytest's capture is a file, and would be full too
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))
    try:
        job(*arguments, **options)
        errors.send(None)
    except OmtsegError as error:
        errors.send(str(error))
