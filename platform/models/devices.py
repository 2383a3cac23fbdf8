"""The GPUs that this build of PyTorch can compute on. Ray and the system may count others."""

import re

import torch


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
