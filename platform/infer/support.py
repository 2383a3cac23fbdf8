"""Which regions a subset of a model's sequences cannot show."""

from collections.abc import Sequence

from omtseg.config.task import ENHANCING
from omtseg.models.saved import ModelDescription

LEAST_SHARE_OF_DICE = 2 / 3  # of that with all the sequences
LEAST_CASES = 10


def unsupported_regions(model: ModelDescription, sequences: Sequence[str]) -> list[str]:
    """Enhancing tumour without T1CE, which defines it, and any region on which this subset scored far worse."""
    task = model.task
    unsupported = set()
    if "t1ce" in task.sequences and "t1ce" not in sequences:
        unsupported |= {region for region, tissues in task.tissues_of_region.items() if tissues == {ENHANCING}}
    for scores in model.subsets[1:]:
        if set(scores.sequences) == set(sequences) and scores.cases >= LEAST_CASES:
            full = model.subsets[0].dice
            unsupported |= {
                name for name, dice in scores.dice.items() if dice < LEAST_SHARE_OF_DICE * full.get(name, 0)
            }
    return [region for region in task.region_names if region in unsupported]
