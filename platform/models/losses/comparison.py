"""What loss terms share: one batch's probabilities, targets and sums, each computed at most once."""

from functools import cached_property
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from omtseg.models.distributed import rank_and_world


def _check_channels(logits: Tensor, exclusive: bool) -> None:
    allowed = (2, 4) if exclusive else (1, 3)
    if logits.shape[1] not in allowed:
        kind = "exclusive classes" if exclusive else "overlapping regions"
        raise ValueError(f"{kind} need {allowed[0]} or {allowed[1]} channels of logits, not {logits.shape[1]}")


def region_probabilities(logits: Tensor, exclusive: bool) -> Tensor:
    """Turn logits (B, K, *spatial) into the float32 probabilities (B, 1 or 3, *spatial) of WT, or of WT, TC and ET.

    With exclusive classes, region r is the event depth > r: its probability is the sum over the deeper classes.
    """
    _check_channels(logits, exclusive)
    if not exclusive:
        return logits.float().sigmoid()
    deepest_first = logits.float().softmax(1)[:, 1:].flip(1)
    return deepest_first.cumsum(1).flip(1).clamp(max=1)


def mean_over_ranks(local: Tensor) -> Tensor:
    """The mean of `local` over all training processes. Every process must call this together.

    The gradient passes to `local` unscaled. All ranks compute the same function of the mean, and DDP then divides
    by their number, which is exactly the derivative of the mean: the backward pass needs no communication.
    """
    if rank_and_world()[1] == 1:
        return local
    total = local.detach().clone()
    dist.all_reduce(total)
    return total / rank_and_world()[1] + (local - local.detach())


class Sums(NamedTuple):
    """Soft voxel counts, each (samples, K)."""

    overlap: Tensor  # Σ p·t
    predicted: Tensor  # Σ p
    true: Tensor  # Σ t


class Comparison:
    """Logits (B, K, *spatial) against depth labels (B, *spatial), flattened to V voxels and held in float32."""

    def __init__(self, logits: Tensor, depth: Tensor, exclusive: bool) -> None:
        _check_channels(logits, exclusive)
        if depth.shape != logits.shape[:1] + logits.shape[2:]:
            raise ValueError(f"labels of shape {tuple(depth.shape)} do not fit logits of shape {tuple(logits.shape)}")
        self.exclusive = exclusive
        # Sums over voxels vectorise only when voxels are the innermost axis.
        self.logits_BKV = logits.contiguous().flatten(2).float()
        self.depth_B1V = depth.flatten(1).unsqueeze(1)

    @property
    def tumour_channels(self) -> slice:
        """The channels other than background."""
        return slice(1 if self.exclusive else 0, None)

    @cached_property
    def targets_BKV(self) -> Tensor:
        """1 where the voxel belongs to the channel's class or region, else 0."""
        channels = self.logits_BKV.shape[1]
        index_K1 = torch.arange(channels, dtype=self.depth_B1V.dtype, device=self.depth_B1V.device).unsqueeze(1)
        targets = torch.empty_like(self.logits_BKV)
        if self.exclusive:
            return torch.eq(self.depth_B1V.clamp(max=channels - 1), index_K1, out=targets)
        return torch.gt(self.depth_B1V, index_K1, out=targets)

    @cached_property
    def probabilities_BKV(self) -> Tensor:
        return self.logits_BKV.softmax(1) if self.exclusive else self.logits_BKV.sigmoid()

    @cached_property
    def surprise(self) -> Tensor:
        """−log p of the right answer: (B, 1, V) for exclusive classes, (B, K, V) for regions."""
        if self.exclusive:
            return -(self.logits_BKV.log_softmax(1) * self.targets_BKV).sum(1, keepdim=True)
        return F.binary_cross_entropy_with_logits(self.logits_BKV, self.targets_BKV, reduction="none")

    @cached_property
    def is_tumour(self) -> Tensor:
        """1 where the right answer is not background, in the shape of `surprise`."""
        return 1 - self.targets_BKV[:, :1] if self.exclusive else self.targets_BKV

    @cached_property
    def sample_sums(self) -> Sums:
        """One row for each of this process's samples."""
        probabilities, targets = self.probabilities_BKV, self.targets_BKV
        return Sums((probabilities * targets).sum(2), probabilities.sum(2), targets.sum(2))

    @cached_property
    def pooled_sums(self) -> Sums:
        """One row for the whole batch, across all processes."""
        return Sums(*mean_over_ranks(torch.stack(self.sample_sums).sum(1, keepdim=True) * rank_and_world()[1]))
