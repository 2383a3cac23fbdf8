"""What makes several workers compute what one would."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.nn.functional import all_reduce
from torch.nn.modules.batchnorm import _BatchNorm


def rank_and_world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def gathered[T](value: T) -> list[T]:
    """Every worker's `value`, in rank order."""
    _, world = rank_and_world()
    values = [value] * world
    if world > 1:
        dist.all_gather_object(values, value)
    return values


class _CpuSyncBatchNorm(_BatchNorm):
    """Batch norm over all workers' samples. PyTorch's own runs only on GPUs."""

    def _check_input_dim(self, x: Tensor) -> None:
        """Any number of spatial axes will do."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        axes, shape = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
        values, world = x.float(), dist.get_world_size()
        mean = all_reduce(values.mean(axes)) / world
        centred = values - mean.view(shape)
        variance = all_reduce(centred.square().mean(axes)) / world
        if self.running_mean is not None and self.running_var is not None:
            count = x.numel() // x.shape[1] * world
            self.running_mean.lerp_(mean.detach(), self.momentum or 0.1)
            self.running_var.lerp_(variance.detach() * count / (count - 1), self.momentum or 0.1)
        y: Tensor = centred * (variance + self.eps).rsqrt().view(shape)
        return (y * self.weight.view(shape) + self.bias.view(shape) if self.affine else y).to(x.dtype)


def replicated(network: nn.Module, device: torch.device) -> nn.Module:
    """`network` under DDP with shared batch statistics, if there are other workers. Its weights stay its own."""
    if rank_and_world()[1] == 1:
        return network
    options: dict[str, Any] = {}
    if device.type == "cuda":
        network = nn.SyncBatchNorm.convert_sync_batchnorm(network)
        options["device_ids"] = [device]
    else:
        for module in network.modules():
            if isinstance(module, _BatchNorm):
                module.__class__ = _CpuSyncBatchNorm
    return nn.parallel.DistributedDataParallel(network, broadcast_buffers=False, **options)
