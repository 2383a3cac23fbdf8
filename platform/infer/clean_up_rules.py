"""Choose each region's clean-up rule on validation cases, by plain and lesion-wise Dice together."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.config.settings import PieceRule
from omtseg.infer.cleanup import Pieces
from omtseg.metrics.boxes import bounding_box
from omtseg.metrics.lesions import match_lesions
from omtseg.metrics.overlap import Overlap
from omtseg.metrics.rules import Rule

USUAL_RULE = PieceRule(min_mm3=100, min_confidence=0.75)
# No rule removes a confident piece of over 0.3 mL, which would raise the scores and hide real second lesions.
RULES = [
    PieceRule(min_mm3=mm3, min_confidence=confidence, largest_confidence=largest)
    for mm3, confidence, largest in itertools.product(
        (0, 30, 100, 300), (0, 0.65, 0.75, 0.8, 0.85, 0.9), (0, 0.65, 0.75)
    )
    if largest <= confidence
]


def scores_by_rule(
    predicted: NDArray[np.bool_],
    probability: NDArray[np.float32],
    truth: NDArray[np.bool_],
    voxel_mm3: float,
    rule: Rule,
) -> list[float]:
    """For each of RULES, the mean of the plain and the lesion-wise Dice of one region (I, J, K) after it."""
    if (box := bounding_box(predicted | truth, margin=rule.dilation)) is None:
        return [1.0] * len(RULES)
    predicted, truth = np.ascontiguousarray(predicted[box]), np.ascontiguousarray(truth[box])
    pieces, matching = Pieces.of(predicted, probability[box]), match_lesions(predicted, truth, voxel_mm3, rule)

    def voxels_by_piece(where: NDArray[np.bool_]) -> NDArray[Any]:
        return np.bincount(pieces.numbers[where], minlength=len(pieces.voxels))

    # Entry 0 counts what no piece covers, so each list adds up to its part of the truth.
    in_truth, is_false = voxels_by_piece(truth), voxels_by_piece(matching.blobs > 0) == 0
    lesions = [
        (near, voxels_by_piece(truth & (matching.blobs == number))) for number, near in matching.touching.items()
    ]
    scores = []
    for candidate in RULES:
        kept = pieces.kept(candidate, voxel_mm3)
        voxels: NDArray[Any] = pieces.voxels * kept
        plain = Overlap(voxels.sum(), in_truth.sum(), shared=in_truth[kept].sum()).dice
        dices = [Overlap(voxels[near].sum(), inside.sum(), shared=inside[kept].sum()).dice for near, inside in lesions]
        dices += [0.0] * int(np.count_nonzero(kept & is_false))
        scores.append(float(plain + (np.mean(dices) if dices else 1.0)) / 2)
    return scores


def best_rule(scores_by_case: Sequence[Sequence[float]], *, spares_largest: bool) -> PieceRule:
    """USUAL_RULE, unless another beats it by more than a standard error: a few cases must not decide alone."""
    if len(scores_by_case) < 2:
        return USUAL_RULE
    scores = np.array(scores_by_case)
    gains = scores - scores[:, [RULES.index(USUAL_RULE)]]
    sure = gains.mean(0) - gains.std(0, ddof=1) / np.sqrt(len(gains))
    sure[[spares_largest and rule.largest_confidence > 0 for rule in RULES]] = -np.inf
    return RULES[int(sure.argmax())] if sure.max() > 1e-9 else USUAL_RULE
