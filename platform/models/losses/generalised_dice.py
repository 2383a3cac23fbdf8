"""Generalised Dice loss."""

import torch
from torch import Tensor

from omtseg.models.losses.comparison import Sums
from omtseg.models.losses.term import OverlapTerm


class GeneralisedDice(OverlapTerm):
    """1 − (2 Σ_k w_k Σpt + smooth) / (Σ_k w_k (Σp + Σt) + smooth), with w_k ∝ 1 / (Σt)².

    Every channel takes part, background too. The weights are scaled so that the smallest class present has 1, which
    keeps `smooth` in voxels. An absent class, whose weight would be infinite, also has 1.
    """

    def score(self, sums: Sums, tumour_channels: slice) -> Tensor:
        present = sums.true.detach() > 0
        volumes = torch.where(present, sums.true.detach(), torch.inf)
        weights = torch.where(present, volumes.amin(1, keepdim=True) / volumes, 1.0).square()
        overlap = (weights * sums.overlap).sum(1)
        total = (weights * (sums.predicted + sums.true)).sum(1)
        return (2 * overlap + self.smooth) / (total + self.smooth)
