"""Every score of one region of one case."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from omtseg.metrics.boxes import EMPTY_BOX, bounding_box
from omtseg.metrics.hausdorff import WORST_HD95_MM, hd95
from omtseg.metrics.lesions import match_lesions
from omtseg.metrics.overlap import Overlap
from omtseg.metrics.rules import RULES, Rule


@dataclass(frozen=True)
class RegionScores:
    """Whole-region and lesion-wise scores. Distances are in mm."""

    dice: float
    hd95: float
    sensitivity: float
    specificity: float
    lesion_dice: float
    lesion_hd95: float
    lesions_found: int
    lesions_missed: int
    lesions_false: int
    precision: float


def score_region(
    predicted: NDArray[np.bool_],
    truth: NDArray[np.bool_],
    spacing_mm: Sequence[float],
    rule: Rule = RULES["GLI"],
    *,
    grid_voxels: int | None = None,
) -> RegionScores:
    """Score two boolean masks (I, J, K) on their whole grid, or on a part of one of `grid_voxels` voxels.

    Only specificity depends on the grid's size.

    A lesion-wise score is (Σ over scored lesions + worst value × false components) / (lesions + false components).
    """
    if predicted.shape != truth.shape:
        raise ValueError(f"Masks of shapes {predicted.shape} and {truth.shape} cannot be compared.")
    grid_voxels = grid_voxels or truth.size
    box = bounding_box(predicted | truth, margin=rule.dilation) or EMPTY_BOX
    predicted, truth = np.ascontiguousarray(predicted[box], bool), np.ascontiguousarray(truth[box], bool)
    whole = Overlap.of(predicted, truth)
    whole_hd95 = hd95(predicted, truth, spacing_mm)

    dices, distances = [], []
    found = missed = false = 0
    if truth.size:
        matching = match_lesions(predicted, truth, math.prod(spacing_mm), rule)
        false = matching.false_count
        for components, lesion in matching.pairs():
            overlap = Overlap.of(components, lesion)
            dices.append(overlap.dice)
            # Equal counts mean that this lesion and its components are the whole of both masks.
            distances.append(whole_hd95 if overlap == whole else hd95(components, lesion, spacing_mm))
            found += overlap.predicted > 0
        missed = len(dices) - found
    scored = len(dices) + false
    return RegionScores(
        dice=whole.dice,
        hd95=whole_hd95,
        sensitivity=whole.sensitivity,
        specificity=whole.specificity(grid_voxels),
        lesion_dice=sum(dices) / scored if scored else 1.0,
        lesion_hd95=(sum(distances) + false * WORST_HD95_MM) / scored if scored else 0.0,
        lesions_found=found,
        lesions_missed=missed,
        lesions_false=false,
        precision=whole.precision,
    )
