"""Base classes of loss terms. A term's fields are its options, with their defaults and ranges."""

from abc import abstractmethod

from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from omtseg.models.losses.comparison import Comparison, Sums


class Term(BaseModel):
    """One summand of a loss."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @abstractmethod
    def __call__(self, comparison: Comparison) -> Tensor:
        """A scalar: a mean over this process's samples, a function of the pooled sums, or a blend of both."""


class OverlapTerm(Term):
    """1 − a score made of soft voxel counts.

    The counts are pooled over the batch, so a region that one sample lacks still has a useful gradient. `per_case`
    blends in the mean of the samples' own scores, which gives a small tumour the same say as a large one.
    `smooth`, in voxels, is added above and below the fraction: nothing predicted for an empty target scores 1.
    """

    per_case: float = Field(default=0.0, ge=0, le=1)
    smooth: float = Field(default=1.0, gt=0)

    @abstractmethod
    def score(self, sums: Sums, tumour_channels: slice) -> Tensor:
        """Scores in [0, 1] from sums of shape (samples, K). They are averaged over every axis."""

    def __call__(self, comparison: Comparison) -> Tensor:
        score = (1 - self.per_case) * self.score(comparison.pooled_sums, comparison.tumour_channels).mean()
        if self.per_case:
            score = score + self.per_case * self.score(comparison.sample_sums, comparison.tumour_channels).mean()
        return 1 - score
