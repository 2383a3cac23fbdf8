"""A stored case as a poorer study would have shown it: with fewer sequences, part of one, or thick slices."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omtseg.training.stored_case import StoredCase

CUT_SHARE = 0.15  # of the samples with hidden sequences also lose one end of a shown one
THICKNESS_MM = (3.0, 7.0)
_AXIS_SHARES = (0.15, 0.15, 0.7)  # most thick slices are axial
_THICK_SEQUENCE_SHARE = 0.75


def shown_sequences(present: NDArray[np.bool_], missing: float, rng: np.random.Generator) -> NDArray[np.bool_]:
    """(C,): those that are present or, in the share `missing` of draws, any smaller subset of them, each as likely."""
    if present.sum() < 2 or rng.random() >= missing:
        return present
    while True:
        shown = present & (rng.random(len(present)) < 0.5)
        if 0 < shown.sum() < present.sum():
            return shown


def with_only(case: StoredCase, shown: NDArray[np.bool_], rng: np.random.Generator) -> StoredCase:
    """The case with zeros for the other sequences."""
    case = replace(case, steps=case.steps * torch.from_numpy(shown).to(case.steps.device, non_blocking=True))
    if shown.sum() < 2 or rng.random() >= CUT_SHARE:
        return case
    axis, sequence = int(rng.choice(3, p=_AXIS_SHARES)), int(rng.choice(np.flatnonzero(shown)))
    length = case.image.shape[axis]
    lost = int(length * rng.uniform(0.1, 0.55))
    start = int(rng.choice([0, length - lost]))

    def cut(image: Tensor) -> Tensor:
        image = image.clone()
        image[..., sequence].narrow(axis, start, lost).zero_()
        return image

    return case.changed(cut)


def with_thick_slices(case: StoredCase, rng: np.random.Generator) -> StoredCase:
    """Most of its sequences averaged into slices along one axis, and interpolated back. The labels stay."""
    axis = int(rng.choice(3, p=_AXIS_SHARES))
    length, sequences = case.image.shape[axis], case.image.shape[-1]
    thickness = max(rng.uniform(*THICKNESS_MM) / case.spacing_mm[axis], 1.0)
    matrices = [
        slicing(length, thickness, rng.random()) if rng.random() < _THICK_SEQUENCE_SHARE else np.eye(length)
        for _ in range(sequences)
    ]
    weights = torch.from_numpy(np.stack(matrices)).float().to(case.image.device, non_blocking=True)

    def sliced(image: Tensor) -> Tensor:
        rows = image.movedim((3, axis), (0, 1)).to(torch.float32, memory_format=torch.contiguous_format)
        mixed = (weights @ rows.flatten(2)).view_as(rows).round_().movedim((0, 1), (3, axis))
        return torch.empty_like(image).copy_(mixed)

    return case.changed(sliced)


def slicing(length: int, thickness: float, offset: float) -> NDArray[np.float64]:
    """(length, length): average voxels into slices `thickness` voxels thick, then interpolate between their centres."""
    centres = (np.arange(-1, length / thickness + 1) + offset) * thickness
    distances = np.abs(centres[:, None] - np.arange(length))
    within = np.clip((thickness + 1) / 2 - distances, 0, 1)
    matrix = np.clip(1 - distances / thickness, 0, 1).T @ within
    return np.asarray(matrix / matrix.sum(1, keepdims=True))
