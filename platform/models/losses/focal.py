"""Focal loss: cross-entropy that discounts the voxels which are already right."""

from pydantic import Field
from torch import Tensor

from omtseg.models.losses.comparison import Comparison
from omtseg.models.losses.term import Term


class Focal(Term):
    """The mean of −α_t (1 − p_t)^γ log p_t, where p_t is the probability of the right answer.

    α_t is `alpha` on tumour and 1 − `alpha` on background. Without `alpha` it is 1, and γ = 0 is cross-entropy.
    """

    gamma: float = Field(default=2.0, ge=0)
    alpha: float | None = Field(default=None, ge=0, le=1)

    def __call__(self, comparison: Comparison) -> Tensor:
        surprise = comparison.surprise
        doubt = 1 - (-surprise).exp()
        if self.gamma < 1:  # the power's slope is infinite at 0
            doubt = doubt.clamp(min=1e-12)
        focal = doubt.pow(self.gamma) * surprise
        if self.alpha is not None:
            focal = focal * (1 - self.alpha + (2 * self.alpha - 1) * comparison.is_tumour)
        return focal.mean()
