"""The devices that PyTorch can compute on, and how it uses them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from omtseg.errors import InputError

RESIDENT_GB = "OMTSEG_RESIDENT_GB"
_NETWORK_BYTES = 16e9  # of a GPU, that are left for the network. Measure a larger one's need, and set RESIDENT_GB
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_gpus() -> int:
    """NVIDIA cards under a CUDA build, or AMD ones under ROCm. It is 0 if any of them is too old for the build."""
    if not torch.cuda.is_available():
        return 0
    count = torch.cuda.device_count()
    if torch.version.cuda:
        built_for = [int(match[1]) for name in torch.cuda.get_arch_list() if (match := re.search(r"_(\d+)", name))]
        capabilities = [10 * major + minor for major, minor in map(torch.cuda.get_device_capability, range(count))]
        if any(capability < min(built_for, default=0) for capability in capabilities):
            return 0
    return count


def cpu_has_bfloat16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def pick_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", name):
        raise InputError(f"Unknown device {name!r}. Choose auto, cpu, cuda, or one GPU as in cuda:0.")
    if name == "auto":
        return torch.device("cuda" if usable_gpus() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= usable_gpus():
        raise InputError(
            f"{name} was asked for, but this machine has {usable_gpus() or 'no'} GPU(s) that PyTorch can use. "
            "Choose cpu or auto."
        )
    return device


@contextmanager
def one_thread() -> Iterator[None]:
    """Sums depend on how threads split them. Geometry runs on one, so a mask is the same however it is scheduled."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def room_for_cases(device: torch.device, workers_here: int = 1) -> float:
    """How many bytes of the device's memory training may fill with cases. The network needs the rest."""
    try:
        return (
            float(os.environ[RESIDENT_GB]) * 1e9 if RESIDENT_GB in os.environ else _default_room(device, workers_here)
        )
    except ValueError:
        raise InputError(f"{RESIDENT_GB} must be a plain number of gigabytes, such as 20.") from None


def _default_room(device: torch.device, workers_here: int) -> float:
    if device.type == "cuda":
        return max(0.0, 0.8 * torch.cuda.get_device_properties(device).total_memory - _NETWORK_BYTES)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path(path).read_text()))
    return 0.25 * memory / workers_here
