"""Soft Dice loss."""

from torch import Tensor

from omtseg.models.losses.comparison import Sums
from omtseg.models.losses.term import OverlapTerm


class Dice(OverlapTerm):
    """1 − (2 Σpt + smooth) / (Σp + Σt + smooth), averaged over the channels other than background."""

    def score(self, sums: Sums, tumour_channels: slice) -> Tensor:
        dice = (2 * sums.overlap + self.smooth) / (sums.predicted + sums.true + self.smooth)
        return dice[:, tumour_channels]
