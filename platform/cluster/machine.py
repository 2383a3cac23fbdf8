"""What this machine can give a private cluster: CPUs, memory, GPUs and a temporary folder."""

import os
import shutil
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from omtseg.errors import InputError, OmtsegError

MEMORY_BYTES_PER_CPU = 1 << 30
STORE_BYTES_PER_TWO_CPUS = 1 << 30
MIN_STORE_BYTES = 200 << 20
MAX_STORE_BYTES = 8 << 30
MAX_MACOS_STORE_BYTES = 2 << 30  # Ray refuses more
STORE_SHARE_OF_MEMORY = 0.3
LOG_BYTES = 100 << 20
# A Unix socket's path holds 103 bytes on macOS. Ray adds /session_<time>_<process>/sockets/<name> to its folder.
MAX_RAY_FOLDER_BYTES = 103 - 71
SHORT_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
FULL_FOLDER_REMEDY = "Free some space there, or point TMPDIR (and RAY_TMPDIR, if it is set) at a folder with room."


def cpus() -> int:
    """Within a container's limits, which Ray knows, and a scheduler's affinity, which it does not."""
    from ray._common.utils import get_system_memory
    from ray._private.utils import get_num_cpus

    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with_memory = max(2, round(get_system_memory() / MEMORY_BYTES_PER_CPU))  # each CPU gets a worker process
    return max(1, min(allowed, int(get_num_cpus()), with_memory))


def object_store_bytes(cpus: int, folder: str) -> int:
    """Ray keeps the store in /dev/shm if it fits there, and else in `folder`. Outgrowing either kills workers."""
    from ray._common.utils import get_system_memory
    from ray._private.utils import get_shared_memory_bytes

    most = MAX_MACOS_STORE_BYTES if sys.platform == "darwin" else MAX_STORE_BYTES
    wanted = min(STORE_BYTES_PER_TWO_CPUS * max(cpus // 2, 1), most, STORE_SHARE_OF_MEMORY * get_system_memory())
    shared = 0.9 * get_shared_memory_bytes() if sys.platform == "linux" else 0
    free = shutil.disk_usage(folder).free
    in_memory = shared >= min(wanted, STORE_BYTES_PER_TWO_CPUS)
    needed = LOG_BYTES if in_memory else LOG_BYTES + MIN_STORE_BYTES
    if free < needed:
        raise OmtsegError(
            f"The temporary folder {Path(folder).parent} has {free / 1e6:.0f} MB free, and Ray needs "
            f"{needed / 1e6:.0f} MB. {FULL_FOLDER_REMEDY}"
        )
    return int(max(MIN_STORE_BYTES, min(wanted, shared if in_memory else (free - LOG_BYTES) / 2)))


def temporary_folder(cleanup: ExitStack, parent: str | None = None) -> str:
    """A new folder that only this user can read, and that `cleanup` removes."""
    try:
        return _new_folder(parent or tempfile.gettempdir(), cleanup)
    except OSError as error:
        raise OmtsegError(f"Cannot make a temporary folder for Ray ({error}). {FULL_FOLDER_REMEDY}") from None


def short_path(folder: str, cleanup: ExitStack) -> str:
    """A path to `folder` that is short enough for Ray's sockets. The files stay on the disk that the user chose."""
    if len(os.fsencode(folder)) <= MAX_RAY_FOLDER_BYTES:
        return folder
    for parent in SHORT_FOLDERS:
        with suppress(OSError):
            link = os.path.join(_new_folder(parent, cleanup), "ray")
            os.symlink(folder, link)
            return link
    raise OmtsegError(
        f"The path of the temporary folder {folder} is too long for Ray, and none of {', '.join(SHORT_FOLDERS)} "
        "can be written. Set TMPDIR (and RAY_TMPDIR, if it is set) to a folder "
        "with a path of at most 16 characters."
    )


def _new_folder(parent: str, cleanup: ExitStack) -> str:
    os.makedirs(parent, exist_ok=True)
    folder = os.path.abspath(tempfile.mkdtemp(prefix="omtseg-", dir=parent))
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    return folder


def gpus(card: int | None) -> tuple[int, dict[str, str]]:
    """How many GPUs to give Ray, and the variables that hide the others when only `card` is asked for."""
    import torch

    from omtseg.models.devices import usable_gpus

    count = usable_gpus()
    if card is None or not count:
        return count, {}
    if card >= count:
        raise InputError(f"There is no GPU cuda:{card}. This machine has {count}, numbered from cuda:0.")
    variable = "HIP_VISIBLE_DEVICES" if torch.version.hip else "CUDA_VISIBLE_DEVICES"
    visible = os.environ.get(variable)
    return 1, {variable: visible.split(",")[card].strip() if visible else str(card)}
