"""The folder of a command's results, in which omtseg changes only the files that it wrote.

Before a file is written, an empty receipt is: `.omtseg/written/<hash of its name>/<hash of its content>`. A file is
omtseg's while a receipt matches it. Receipts are only ever added, so a kill at any moment, or two commands that write
at once, can leave a spare receipt but never a file without one.

A file with no matching receipt is a user's, unless it was cut short. Text does not show that by itself, so
`.omtseg/copies` holds what was last written, from which such a file is restored.
"""

import hashlib
import itertools
import json
import logging
import os
import platform
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from omtseg import storage
from omtseg.errors import InputError
from omtseg.storage.damage import TEXT_ENDINGS, is_broken, is_cut_from
from omtseg.storage.earlier_outputs import written_before_receipts
from omtseg.storage.tables import encode_csv

RECORDS = ".omtseg"
# A lock is held for one read and one write, so one that stays this long was left by a killed process.
ABANDONED_LOCK_SECONDS = 20.0
_FILE_ENDINGS = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd", ".csv", ".html", ".png")


@dataclass(frozen=True)
class _Inspected:
    """What has a result's name. The defaults are those of no file."""

    name: str
    users: bool = False
    damaged: bool = False
    content: bytes | None = None  # as omtseg wrote it, unless that is lost


@dataclass(frozen=True)
class OutputFolder:
    """Names are relative to `folder`, with `/` between their parts.

    Where a user's file has a result's name, it stays, and the result goes beside it: `history.omtseg.csv`. A command
    for which that would mislead calls `require` before it starts.
    """

    folder: str

    def path(self, name: str) -> str:
        return storage.join(self.folder, name)

    def require(self, names: Iterable[str]) -> None:
        """Refuse the folder if a user's file has one of these names."""
        if taken := [self.path(name) for name in names if self.is_users(name)]:
            raise InputError(
                f"omtseg would replace {', '.join(taken)}, which it did not write, or which has been edited since. "
                "Nothing was changed. Move or rename what you want to keep, or choose another OUT."
            )

    def is_users(self, name: str) -> bool:
        """Whether something has this name that omtseg did not write, or that has been changed since."""
        return self._inspect(name).users

    def has(self, name: str) -> bool:
        """Whether the result was written and is still there, whole or edited."""
        found = self._place(name)
        if found.content is not None:
            return True
        return found.name != name and not found.damaged and storage.exists(storage.parent(self._receipt(name, b"")))

    def is_damaged(self, name: str) -> bool:
        """Whether the result was cut short, and has to be made again."""
        return self._place(name).damaged

    def read(self, name: str) -> bytes | None:
        """What omtseg wrote as `name`, also if that went beside a user's file. None if there is no such result."""
        return self._place(name).content

    def write(self, name: str, data: bytes) -> str:
        """Write a result and return its path, which differs from `path(name)` if a user's file is there."""
        found = self._place(name)
        place = found.name
        # The earlier file may have no receipt yet, and would pass for an edited one if this write were cut short.
        for content in (found.content, data):
            if content is not None:
                storage.create_bytes(self._receipt(place, content), b"")
        storage.write_bytes(self.path(place), data)
        if place.endswith(TEXT_ENDINGS):
            storage.write_bytes(self._copy(place), data)
        if place != name:
            _tell(f"{self.path(name)} is not as omtseg wrote it, so it was kept. The new one is {self.path(place)}.")
        return self.path(place)

    def write_new(self, name: str, data: bytes) -> str:
        """Like `write`, in fewer requests, for a picture or an image whose name was seen to be free."""
        storage.create_bytes(self._receipt(name, data), b"")
        return self.path(name) if storage.create_bytes(self.path(name), data) else self.write(name, data)

    def write_csv(self, name: str, rows: Sequence[Mapping[str, Any]], columns: Iterable[str] | None = None) -> str:
        return self.write(name, encode_csv(rows, columns))

    def write_json(self, name: str, value: Any) -> str:
        return self.write(name, (json.dumps(value, indent=2) + "\n").encode())

    def remove(self, name: str) -> None:
        """Delete an outdated result, if there is one. A user's file of that name stays."""
        found = self._place(name)
        if found.content is not None or found.damaged:
            storage.remove(self.path(found.name))
            if name.endswith(TEXT_ENDINGS):
                storage.remove(self._copy(found.name))
        if found.name != name:
            _tell(f"{self.path(name)} is not as omtseg wrote it, so it was kept. It is no result of this command.")

    def _place(self, name: str) -> _Inspected:
        """The first of the result's possible names that is not a user's. Text that was cut short is restored."""
        for attempt in itertools.count():
            found = self._inspect(name_beside(name, attempt) if attempt else name)
            if not found.users:
                break
        if found.damaged and found.content is not None:
            storage.write_bytes(self.path(found.name), found.content)
            return _Inspected(found.name, content=found.content)
        return found

    def _inspect(self, name: str) -> _Inspected:
        path = self.path(name)
        if not storage.is_remote(path) and os.path.lexists(path) and not os.path.isfile(path):
            return _Inspected(name, users=True)
        try:
            content = storage.read_bytes(path)
        except FileNotFoundError:
            return _Inspected(name)
        receipt = self._receipt(name, content)
        if storage.exists(receipt):
            return _Inspected(name, content=content)
        receipts = storage.list_files(storage.parent(receipt))
        if receipt in receipts or (not receipts and written_before_receipts(name, content)):
            return _Inspected(name, content=content)
        if receipts and name.endswith(TEXT_ENDINGS):
            with suppress(FileNotFoundError):
                written = storage.read_bytes(self._copy(name))
                if self._receipt(name, written) in receipts and is_cut_from(written, content, name):
                    return _Inspected(name, damaged=True, content=written)
        damaged = bool(receipts) and is_broken(content, name)
        return _Inspected(name, users=not damaged, damaged=damaged)

    def _copy(self, name: str) -> str:
        return storage.join(self.folder, RECORDS, "copies", short_hash(os.fsencode(name)))

    def _receipt(self, name: str, content: bytes) -> str:
        return storage.join(self.folder, RECORDS, "written", short_hash(os.fsencode(name)), short_hash(content))


def require_folder_name(out: str, remedy: str = "Give a folder as OUT.") -> None:
    """Refuse to make a folder under what is plainly meant as a file's name."""
    if out.lower().endswith(_FILE_ENDINGS) and not (os.path.isdir(out) or (storage.is_remote(out) and _is_prefix(out))):
        raise InputError(f"{out} is the name of a file, and the results are a folder. {remedy}")


def _is_prefix(path: str) -> bool:
    return any(storage.exists(storage.join(path, name)) for name in ("status.json", "quality.json"))


def name_beside(name: str, attempt: int = 1) -> str:
    """`a.omtseg.csv` for `a.csv`, and then `a.omtseg-2.csv` and so on."""
    stem, extension = (name.removesuffix(".nii.gz"), ".nii.gz") if name.endswith(".nii.gz") else os.path.splitext(name)
    return f"{stem}.omtseg{f'-{attempt}' if attempt > 1 else ''}{extension}"


def short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Let one process at a time, on any machine, read and then replace the file `path`. Hold it only briefly."""
    lock = storage.join(storage.parent(path), f".{short_hash(os.fsencode(storage.name(path)))}.omtseg-lock")
    token = uuid.uuid4().hex.encode()
    holder, held_since = b"", time.monotonic()
    while not storage.create_bytes(lock, token):
        try:
            now_held_by = storage.read_bytes(lock)
        except FileNotFoundError:
            continue
        if now_held_by != holder:
            holder, held_since = now_held_by, time.monotonic()
        elif time.monotonic() - held_since > ABANDONED_LOCK_SECONDS:
            storage.remove(lock)
            continue
        time.sleep(0.05)
    try:
        yield
    finally:
        storage.remove(lock)


_told: set[str] = set()


def _tell(message: str) -> None:
    """Once a process, since a sweep writes its tables after every trial."""
    if message not in _told:
        _told.add(message)
        logging.getLogger(__name__).warning(message)


def require_shared(folder: str) -> None:
    """For a worker: refuse a local folder that is not the one in which its command is recording."""
    if not (storage.is_remote(folder) or storage.exists(storage.join(folder, "status.json"))):
        raise storage.StorageError(
            f"A worker on {platform.node()} cannot see {folder}, so its results would be lost. "
            "Write to s3://, or to a disk that every node shares."
        )
