"""Whether the skull is still on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.data.anatomy.extent import LARGEST_BRAIN_ML
from omtseg.data.anatomy.lattice import LEAST_SAMPLES, Mask, dark_cells, enclosed, eroded, pick_cells
from omtseg.data.images.sequence import commonest_corner

SKULL_REMEDY = "Give a brain mask of your own, named like p7_brainmask.nii.gz, or strip the scans yourself."
_CELL_MM = 4.0
_LEAST_AIR_SHARE = 0.2
_FAINT_SHARE = 0.25  # of bright tissue
_HEAD_ML = (2000, 7000)  # more than nearly any brain, and less than a head with a wrong voxel size


def is_head(stored: NDArray[Any], spacing_mm: Sequence[float]) -> bool:
    """Whether one sequence, as it is stored, shows a whole head. A stripped brain is told from 20,000 voxels."""
    if foreground_ml(stored, spacing_mm) < _HEAD_ML[0]:
        return False
    steps = _steps(_CELL_MM, spacing_mm, stored.shape)
    picked = pick_cells(stored, steps)
    cell_mm, corner = np.multiply(spacing_mm, steps), commonest_corner(stored)
    foreground = np.isfinite(picked) & (picked != corner)
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.where(foreground, picked, 0).astype(np.float32)
        # Ringing or noise around a stripped brain can fill as much room as a head, but only faintly.
        heights = np.abs(values - np.nan_to_num(np.float32(corner), posinf=0, neginf=0)) * foreground
        solid = enclosed(heights > _FAINT_SHARE * np.percentile(heights[foreground], 95))
        is_large = np.count_nonzero(solid) * cell_mm.prod() / 1000 > _HEAD_ML[0]
        return bool(is_large) and has_skull([values], foreground, cell_mm.tolist())


def foreground_ml(stored: NDArray[Any], spacing_mm: Sequence[float]) -> float:
    """About how much of a scan differs from its background."""
    steps = _steps(2 * _CELL_MM, spacing_mm, stored.shape)
    picked = pick_cells(stored, steps)
    cells = np.count_nonzero(np.isfinite(picked) & (picked != commonest_corner(stored)))
    return float(cells * np.prod(steps) * np.prod(spacing_mm) / 1000)


def _steps(cell_mm: float, spacing_mm: Sequence[float], shape: Sequence[int]) -> list[int]:
    return [min(max(round(cell_mm / mm), 1), size) for mm, size in zip(spacing_mm, shape, strict=True)]


def has_skull(image: Sequence[NDArray[Any]] | NDArray[Any], foreground: Mask, spacing_mm: Sequence[float]) -> bool:
    """Whether bone, which is dark in all of the (C, I, J, K) sequences, forms a layer under a bright scalp.

    Darkness with nothing bright outside it, such as a halo around a stripped brain, is no evidence.
    A fainter layer is enough in something too large to be a brain.
    """
    steps = _steps(_CELL_MM, spacing_mm, foreground.shape)
    picked = np.array([pick_cells(channel, steps) for channel in image])
    inside = pick_cells(foreground, steps) & (picked != 0).any(axis=0)  # after z-scoring, zero would pass for tissue
    dark = dark_cells(picked, inside)
    # Where sequences are misaligned, each is empty at some places that the others cover.
    all_dark = np.logical_and.reduce(dark)
    judged = all_dark | (picked != 0).all(axis=0)
    head = enclosed(~all_dark)
    cells = np.count_nonzero(head)
    if cells < LEAST_SAMPLES:
        return False
    head_ml = cells * np.prod(steps) * np.prod(spacing_mm) / 1000
    oversized = _HEAD_ML[0] < head_ml < _HEAD_ML[1]
    if oversized and head_ml > LARGEST_BRAIN_ML:
        dark = dark_cells(picked, inside, has_air=True)
        judged |= np.logical_and.reduce(dark)
        # Thick slices blur the bone away. But a brain, whatever its voxel size, is not stored with the air around it.
        if np.count_nonzero(inside & ~head & dark.all(axis=0)) > _LEAST_AIR_SHARE * cells:
            return True
    head = eroded(head)  # the surface itself is dark in any scan, from partial volume
    for _ in range(3):
        outer, head = head, eroded(head)
        layer = outer & ~head
        if np.count_nonzero(layer) < 0.05 * cells:
            break
        shares = (dark[:, layer] & judged[layer]).mean(axis=1)
        if (oversized and np.median(shares) > 0.06) or (len(dark) > 1 and shares.min() > 0.09):
            return True
    return False
