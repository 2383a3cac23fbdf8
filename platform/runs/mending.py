"""Put back a finished network's damaged files from what else the run holds. Failing that, it is trained again."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from omtseg import storage
from omtseg.errors import InputError
from omtseg.models import saved, weights
from omtseg.report.progress import say
from omtseg.runs.folder import Run
from omtseg.runs.network_job import STAGE_FORMAT


def mend_network(run: Run, key: str) -> None:
    """Afterwards the stage's manifest is either absent, or sound and beside whole weights."""
    path = run.network(key, "stage.json")
    if not storage.exists(path):
        return
    manifest = run.read_rebuildable("networks", key, "stage.json")
    if not (manifest and {"weights", "history"} <= manifest.keys()):
        manifest = _manifest_from_progress(run, key)
        if manifest:
            storage.write_json(path, manifest)
    if manifest and (_is_sound(run.network(key, manifest["weights"])) or _restore(run, key, manifest["weights"])):
        return
    say(f"The network in {run.network(key)} is damaged, and no model holds a sound copy, so it is trained again.")
    storage.remove(path)


def _is_sound(path: str) -> bool:
    """Whole, and finite: the first release could finish with weights that are not numbers."""
    try:
        return bool(weights.read(path))
    except storage.StorageError:
        raise
    except InputError:
        return False


def _manifest_from_progress(run: Run, key: str) -> dict[str, Any] | None:
    progress = run.read_rebuildable("networks", key, "progress.json") or {}
    names = [storage.name(path) for path in storage.list_files(run.network(key)) if path.endswith(".safetensors")]
    if not progress.pop("finished", False) or len(names) != 1:
        return None
    return {"format": STAGE_FORMAT, "weights": names[0], **progress}


def _restore(run: Run, key: str, name: str) -> bool:
    for data in _published_networks(run):
        if weights.file_name(data) == name:
            storage.write_bytes(run.network(key, name), data)
            return True
    return False


def _published_networks(run: Run) -> Iterator[bytes]:
    """Each network of each of the run's models, as its own stage stored it."""
    folders = (run.path("model"), run.path("models"), run.path("cache", "models"))
    for path in (path for folder in folders for path in storage.list_files(folder) if path.endswith(".safetensors")):
        with suppress(InputError):
            for member in saved.decode_members(weights.read(path)):
                for checkpoints in member:
                    yield weights.encode({f"best{rank}": state for rank, state in enumerate(checkpoints)})
