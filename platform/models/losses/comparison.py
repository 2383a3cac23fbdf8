"""What loss terms share: one batch's probabilities, targets and sums, each computed at most once."""

from functools import cached_property
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from omtseg.models.channels import Channels
from omtseg.models.distributed import rank_and_world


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
    """Logits (B, K, *spatial) against class indices (B, *spatial), flattened to V voxels and held in float32."""

    def __init__(self, logits: Tensor, labels: Tensor, channels: Channels) -> None:
        if logits.shape[1] != len(channels):
            raise ValueError(f"the task needs {len(channels)} channels of logits, not {logits.shape[1]}")
        if labels.shape != logits.shape[:1] + logits.shape[2:]:
            raise ValueError(f"labels of shape {tuple(labels.shape)} do not fit logits of shape {tuple(logits.shape)}")
        self.exclusive = channels.exclusive
        # Sums over voxels vectorise only when voxels are the innermost axis.
        self.logits_BKV = logits.contiguous().flatten(2).float()
        self.targets_BKV = channels.targets(labels.flatten(1))

    @property
    def tumour_channels(self) -> slice:
        """The channels other than background."""
        return slice(1 if self.exclusive else 0, None)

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
