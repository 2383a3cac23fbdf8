"""Tversky loss: Dice with separate prices for the two kinds of error."""

from pydantic import Field
from torch import Tensor

from omtseg.models.losses.comparison import Sums
from omtseg.models.losses.term import OverlapTerm


class Tversky(OverlapTerm):
    """1 − (TP + smooth/2) / (TP + α FP + β FN + smooth/2), averaged over the channels other than background.

    α = β = 0.5 is Dice. The defaults are those of the DenseUNet paper (Wu et al. 2024), and favour sensitivity.
    """

    alpha: float = Field(default=0.3, ge=0, description="the price of a false positive")
    beta: float = Field(default=0.7, ge=0, description="the price of a false negative")

    def score(self, sums: Sums, tumour_channels: slice) -> Tensor:
        found = sums.overlap + self.smooth / 2
        errors = self.alpha * (sums.predicted - sums.overlap) + self.beta * (sums.true - sums.overlap)
        return (found / (found + errors))[:, tumour_channels]
