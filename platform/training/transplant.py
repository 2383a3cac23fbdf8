"""A second, small lesion for a training case. Most have one large tumour, and a network learns to expect that."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from omtseg.data.views.lattice import Lattice, sample_image, sample_labels
from omtseg.omt.grids import box_filter
from omtseg.training.stored_case import StoredCase

SCALES = (0.2, 0.55)
OPPOSITE_SHARE = 0.3  # lie across the midline from the tumour, where the mirror would otherwise explain them away
_REACH = 0.6  # of the way from the middle of the brain's box to its sides


def with_second_lesion(case: StoredCase, rng: np.random.Generator) -> StoredCase:
    """The case with a shrunken, flipped copy of its own tumour in healthy brain, so that the intensities match."""
    if not len(case.tumour_voxels):
        return case
    shape, scale = np.array(case.labels.shape), rng.uniform(*SCALES)
    low, high = case.tumour_voxels.min(0), case.tumour_voxels.max(0)
    direction = rng.normal(size=3)
    target = (shape - 1) / 2 * (1 + _REACH * rng.random() ** (1 / 3) * direction / np.linalg.norm(direction))
    if rng.random() < OPPOSITE_SHARE:
        target = rng.choice(case.tumour_voxels) * [-1, 1, 1] + [shape[0] - 1, 0, 0]
    reach = scale * (high - low) / 2 + 2
    start, stop = np.maximum(target - reach, 0).astype(int), np.minimum(target + reach + 1, shape).astype(int)
    box = tuple(map(slice, start, stop))
    to_source = np.diag([*(rng.choice([-1, 1], 3) / scale), 1])
    to_source[:3, 3] = (low + high) / 2 - to_source[:3, :3] @ target
    sides = tuple((stop - start).tolist())
    points = Lattice.regular(torch.from_numpy(to_source), start, sides, 0, case.image.device).points()

    free = (case.image[box] != 0).any(-1) & (case.labels[box] == 0)
    copied = sample_labels(case.labels, points) * free
    share = box_filter((copied != 0).float(), (1.6,) * 3).mul_(1.5).clamp_(max=1).mul_(free)[..., None]

    def pasted(image: Tensor) -> Tensor:
        changed = image.clone()
        changed[box] = image[box].float().lerp_(sample_image(image, points), share).round_()
        return changed

    labels = case.labels.clone()
    labels[box] += copied
    return replace(case.changed(pasted), labels=labels)
