"""A node's copies of remote shards. They are patients' images, so they last only as long as the training does."""

import math
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from omtseg import storage
from omtseg.errors import InputError
from omtseg.storage.keys import key_of
from omtseg.training.shards import DamagedShardError, Row, read_shard

CACHE_GB = "OMTSEG_CACHE_GB"  # a pod's limit, which its disk does not show
KEEP_FREE = 0.2  # of a node's disk. Kubernetes evicts pods below 0.15

# Waits in the background for a line. If its pipe closes without one, its owner was killed. It then removes the folder.
_REMOVER = 'exec 3<&0; (read -r line <&3 || rm -rf -- "$1") &'


def cache_folder(key: str) -> str:
    """Where each node keeps the copies for one network."""
    return os.path.join(tempfile.gettempdir(), f"omtseg-shards-{os.getuid()}", key)


@contextmanager
def temporary_cache(folder: str) -> Iterator[None]:
    """Remove `folder` when the block ends, or when this process is killed, as Ray kills its workers on Ctrl-C."""
    quiet = subprocess.DEVNULL
    command = ["sh", "-c", _REMOVER, "sh", folder]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as remover:
        try:
            yield
        finally:
            remove_cache(folder)
            remover.communicate(b"done\n")


def remove_cache(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # this node's other workers remove it at the same time


def read_cached(folder: str, shard: str) -> list[Row]:
    """A shard's rows. A copy that is damaged or gone says nothing about the shard, which is then read directly."""
    if storage.is_remote(shard):
        copy = storage.join(folder, key_of(shard))
        with suppress(FileNotFoundError):
            if not storage.exists(copy) and _has_room(storage.parent(folder)):
                storage.write_bytes(copy, storage.read_bytes(shard))
            try:
                return read_shard(copy)
            except DamagedShardError:
                storage.remove(copy)
    return read_shard(shard)


def _has_room(caches: str) -> bool:
    os.makedirs(caches, mode=0o700, exist_ok=True)
    try:
        limit_gb = float(os.environ.get(CACHE_GB, "inf"))
    except ValueError:
        raise InputError(f"{CACHE_GB} must be a plain number of gigabytes, such as 100.") from None
    disk = shutil.disk_usage(caches)
    if disk.free <= KEEP_FREE * (disk.used + disk.free):
        return False
    return limit_gb == math.inf or sum(storage.list_files(caches).values()) / 1e9 < limit_gb
