"""Computing every score of one case, region by region."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from omtseg.config.task import Task
from omtseg.metrics.boxes import EMPTY_BOX, bounding_box
from omtseg.metrics.cases import Confusion, MeasuredRegion, RegionScores
from omtseg.metrics.hausdorff import hd95
from omtseg.metrics.lesions import match_lesions
from omtseg.metrics.overlap import Overlap
from omtseg.metrics.rules import RULES, WORST_HD95_MM, Rule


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


def score_labels(
    predicted: NDArray[np.uint8], truth: NDArray[np.uint8], task: Task, *, spacing_mm: Sequence[float], rule: Rule
) -> tuple[dict[str, MeasuredRegion], Confusion]:
    """Score each region of two volumes (I, J, K) of the task's class indices, and count how classes are confused."""
    grid_voxels, voxel_ml = truth.size, math.prod(spacing_mm) / 1000
    box = bounding_box(predicted | truth, margin=rule.dilation) or EMPTY_BOX
    predicted, truth = np.ascontiguousarray(predicted[box]), np.ascontiguousarray(truth[box])
    regions = {}
    for region in task.region_names:
        # For so few values NumPy's "sort" method only compares, which is quicker than its table.
        found, true = (
            np.isin(labels, np.array(task.indices(region), np.uint8), kind="sort") for labels in (predicted, truth)
        )
        regions[region] = MeasuredRegion(
            **vars(score_region(found, true, spacing_mm, rule, grid_voxels=grid_voxels)),
            predicted_ml=int(np.count_nonzero(found)) * voxel_ml,
            true_ml=int(np.count_nonzero(true)) * voxel_ml,
        )
    both, names = np.logical_and(predicted, truth), task.class_names
    counts = np.bincount((truth[both].astype(np.intp) - 1) * len(names) + predicted[both] - 1)
    confusion = Counter(
        {(names[pair // len(names)], names[pair % len(names)]): int(counts[pair]) for pair in np.flatnonzero(counts)}
    )
    return regions, confusion
