"""`clean`: remove what a run can rebuild."""

import re

from omtseg import storage
from omtseg.data.clinical import cache
from omtseg.errors import InputError
from omtseg.runs.folder import Run

_REBUILDABLE = re.compile(r"shards/[0-9a-f]{20}/[0-9a-f]{20}\.parquet|models/weights-[0-9a-f]{20}\.safetensors")


def clean(folder: str | None = None) -> int:
    """Remove a run's shards and other rebuildable files, and return the bytes freed.

    The checkpoint of an unfinished network stays, because only training could make it again. Without a folder,
    this empties the cache of raw scans' registrations and brain masks.

    Example:
        clean("runs/first") / 1e9  # GB
    """
    if folder is None:
        return cache.clear()
    run = Run(folder)
    if not run.record():
        raise InputError(f"{run.folder} is not an omtseg run: it has no run.json. Nothing was removed.")
    freed = 0
    for path, size in storage.list_files(run.path("cache")).items():
        parts = path.removeprefix(run.path("cache")).strip("/").split("/")
        if parts[0] == "checkpoints":
            ours = storage.exists(run.network(parts[-1].partition(".")[0], "stage.json"))
        else:
            ours = bool(_REBUILDABLE.fullmatch("/".join(parts)))
        if ours:
            storage.remove(path)
            freed += size
    return freed
