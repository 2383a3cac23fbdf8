"""From the probabilities of regions to labels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omtseg.config.task import Task

THRESHOLD = 0.5


def labels_from_regions(probabilities: Tensor, brain: Tensor, task: Task) -> Tensor:
    """Class indices (I, J, K) from the probabilities (R, I, J, K) of the task's regions.

    Regions decide from the outside in. A voxel goes to the likeliest of the outermost regions, if that reaches ½ or
    no other class is left, and then among the regions within that one. For BraTS, outside WT is background, else
    outside TC is oedema, else outside ET is necrosis.
    """
    regions = [frozenset(task.indices(name)) for name in task.region_names]
    labels = torch.zeros_like(brain, dtype=torch.uint8)

    def decide(voxels: Tensor, candidates: frozenset[int]) -> None:
        outermost = _outermost(regions, candidates)
        if not outermost:
            labels.masked_fill_(voxels, min(candidates))
            return
        best = probabilities[next(iter(outermost))]
        for number in list(outermost)[1:]:
            best = torch.maximum(best, probabilities[number])
        rest = candidates.difference(*outermost.values())
        inside = voxels & (best >= THRESHOLD) if rest else voxels.clone()
        if rest - {0}:
            labels.masked_fill_(voxels & ~inside, min(rest))
        for number, held in outermost.items():
            chosen = inside
            if len(outermost) > 1:
                chosen = inside & (probabilities[number] == best)
                inside &= ~chosen
            if chosen.any():
                decide(chosen, held)

    present = (index for index, name in enumerate(task.class_names, 1) if name not in task.absent)
    decide(brain, frozenset((0, *present)))
    return labels


def _outermost(regions: Sequence[frozenset[int]], candidates: frozenset[int]) -> dict[int, frozenset[int]]:
    """By their number, the regions that divide the candidates and lie within no other that does."""
    dividing: dict[int, frozenset[int]] = {}
    for number, region in enumerate(regions):
        held = region & candidates
        if held and held != candidates and held not in dividing.values():
            dividing[number] = held
    return {number: held for number, held in dividing.items() if not any(held < other for other in dividing.values())}
