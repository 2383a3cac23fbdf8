"""Ensemble voting (paper 1, eq. 17–18)."""

from collections.abc import Iterable

import torch
from torch import Tensor

from omtseg.metrics.overlap import dice


def vote(voters: Iterable[Tensor], least_dice: float) -> tuple[Tensor, list[float]]:
    """Average, region by region, the voters whose mask has Dice ≥ `least_dice` with the first's.

    Each voter is (R, ...) probabilities. Also returns each later voter's Dice with the first, averaged over regions.
    """
    others = iter(voters)
    total = next(others).clone(memory_format=torch.contiguous_format)
    first = total >= 0.5
    counts = [1] * len(total)
    agreements = []
    for probabilities in others:
        probabilities = probabilities.contiguous()
        scores = [dice(one, other >= 0.5) for one, other in zip(first, probabilities, strict=True)]
        agreements.append(sum(scores) / len(scores))
        for region, score in enumerate(scores):
            if score >= least_dice:
                total[region] += probabilities[region]
                counts[region] += 1
    for region, count in enumerate(counts):
        total[region] /= count
    return total, agreements
