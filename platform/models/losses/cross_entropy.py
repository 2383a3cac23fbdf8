"""Cross-entropy loss."""

from torch import Tensor

from omtseg.models.losses.comparison import Comparison
from omtseg.models.losses.term import Term


class CrossEntropy(Term):
    """The mean of −log p of the right answer: categorical for exclusive classes, binary for each region."""

    def __call__(self, comparison: Comparison) -> Tensor:
        return comparison.surprise.mean()
