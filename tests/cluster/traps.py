"""Hold a job at a chosen write, so that a test breaks it at a known place however slow the machine is."""

import itertools
import json
import os
import re
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

FOLDER = "OMTSEG_TEST_TRAPS"
PATIENCE_S = 480


def wait_for(condition, what, alive=lambda: True):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert alive() or condition(), f"the job ended before {what}"
        assert time.monotonic() < deadline, f"waited too long for {what}"
        time.sleep(0.05)
    return value


class Traps:
    """The test's side. One trap is set at a time, and setting the next frees whoever the last one holds."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def set(self, pattern, passing=0):
        """Hold the process that is about to finish a write to a matching path, after `passing` such writes."""
        self.name = uuid.uuid4().hex
        (self.folder / "next").write_text(json.dumps({"name": self.name, "pattern": pattern, "passing": passing}))
        (self.folder / "next").rename(self.folder / "trap")

    def caught(self, alive):
        """Wait for that process, and return its id."""
        found = wait_for(lambda: list(self.folder.glob(f"{self.name}-caught-*")), "the trap was sprung", alive)
        return int(found[0].name.rpartition("-")[2])

    def clear(self):
        (self.folder / "trap").unlink(missing_ok=True)


def install():
    """The job's side. A local write is held with its temporary file written, and a remote one before it is sent."""
    from omtseg import storage

    folder = Path(os.environ[FOLDER])
    read_bytes = storage.read_bytes

    def held_locally(put_in_place):
        def held(source, target, **options):
            _hold(folder, str(target))
            return put_in_place(source, target, **options)

        return held

    def held_remotely(write):
        def held(path, data):
            if storage.is_remote(path):
                _hold(folder, path)
            return write(path, data)

        return held

    def scaled_read(path, limit=None):
        # Training looks for its checkpoint first. Tiny runs must checkpoint as long ones do.
        if "checkpoints" in path and "omtseg.training.loop" in sys.modules:
            sys.modules["omtseg.training.loop"].CHECKPOINT_SECONDS = 0
        return read_bytes(path, limit)

    os.replace, os.link = held_locally(os.replace), held_locally(os.link)
    storage.write_bytes, storage.create_bytes = held_remotely(storage.write_bytes), held_remotely(storage.create_bytes)
    storage.read_bytes = scaled_read


def _current(folder):
    with suppress(FileNotFoundError):
        return json.loads((folder / "trap").read_text())
    return None


def _hold(folder, path):
    if not ((trap := _current(folder)) and re.search(trap["pattern"], path)):
        return
    for count in itertools.count():
        with suppress(FileExistsError):
            (folder / f"{trap['name']}-{count}").touch(exist_ok=False)
            break
    if count == trap["passing"]:
        (folder / f"{trap['name']}-caught-{os.getpid()}").touch()
        while _current(folder) == trap:
            time.sleep(0.05)
