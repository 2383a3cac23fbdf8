"""Registrations and brain masks that have been found before, by the content of the scans.

An entry holds matrices and the brain's outline: no intensity, face, name or path. Each can be found again, so a cache
that is damaged, lost or unwritable costs only time.
"""

import io
import os
import re
import zipfile
import zlib
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg import storage

CACHE = "OMTSEG_CACHE"
_ENTRY = re.compile(r"[0-9a-f]{20}\.npz")

Arrays = dict[str, NDArray[Any]]


def folder() -> str:
    users = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "omtseg")
    return storage.join(storage.absolute(os.environ.get(CACHE) or users), "registrations")


def read(key: str) -> Arrays | None:
    faults = (OSError, ValueError, EOFError, NotImplementedError, RuntimeError, zipfile.BadZipFile, zlib.error)
    with suppress(*faults, storage.OutageError), np.load(io.BytesIO(storage.read_bytes(_path(key)))) as entry:
        return dict(entry)
    return None


def write(key: str, arrays: Arrays) -> None:
    content = io.BytesIO()
    np.savez_compressed(content, allow_pickle=False, **arrays)
    with suppress(OSError, storage.StorageError, storage.OutageError):
        if not storage.is_remote(folder()):
            os.makedirs(folder(), mode=0o700, exist_ok=True)
        storage.write_bytes(_path(key), content.getvalue())


def clear() -> int:
    """Remove every entry, and return the bytes freed."""
    ours = {path: size for path, size in storage.list_files(folder()).items() if _ENTRY.fullmatch(storage.name(path))}
    for path in ours:
        storage.remove(path)
    return sum(ours.values())


def _path(key: str) -> str:
    return storage.join(folder(), f"{key}.npz")
