"""One sequence as it came: on its own grid, with or without the skull."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from omtseg.data import anatomy
from omtseg.data.clinical.volume import Affine, Volume, scaling
from omtseg.data.images import fingerprints, nifti
from omtseg.data.images.frame import Grid
from omtseg.data.images.sequence import commonest_corner, cut, in_range
from omtseg.errors import InputError

_WHOLE_BRAIN_MM = 110
_BLANK_MM = 8.0  # the least width of an area of padding
_ROUNDED_SHARE = 0.05  # of a voxel's weight: less is no evidence of its value


@dataclass(frozen=True, eq=False)
class RawScan:
    grid: Grid
    volume: Volume  # in RAS order, and zero where it is not `covered`
    covered: Volume | None  # the brain of a scan that came stripped
    fingerprint: str

    @classmethod
    def of(cls, file: nifti.Nifti, index: int, working_mm: float, *, has_skull: bool = False) -> "RawScan":
        """The file's volume `index`. Whether it `has_skull` is judged here, unless that is known."""
        grid = Grid.of(file)
        stored = grid.to_ras(file.stored[..., index])
        fingerprint = fingerprints.of_scan(stored, commonest_corner(stored))
        with in_range(file.path):
            if not (has_skull or anatomy.is_head(stored, grid.spacing_mm)):
                part, values = cut(file, index, working_mm)
                covered = Volume((values != part.background).astype(np.float32), part.frame.affine)
                if np.count_nonzero(covered.voxels) * covered.voxel_ml < anatomy.LARGEST_BRAIN_ML:
                    voxels = file.scaled(values.astype(np.float32)) * covered.voxels
                    volume = Volume(voxels, covered.affine).coarser(working_mm)
                    return cls(grid, volume, covered.coarser(working_mm), fingerprint)
            head = Volume(stored, grid.affine).coarser(working_mm)
            voxels = file.scaled(head.voxels)
        if not (finite := np.isfinite(voxels)).all():
            voxels = np.where(finite, voxels, voxels.min(where=finite, initial=0))
        return cls(grid, Volume(voxels, head.affine), None, fingerprint)

    @property
    def is_slab(self) -> bool:
        """Whether its field of view is too thin for a whole brain."""
        return bool(min(np.multiply(self.grid.shape, self.grid.spacing_mm)) < _WHOLE_BRAIN_MM)

    def field_of_view(self, pose: Affine, affine: Affine, shape: tuple[int, ...]) -> NDArray[np.bool_]:
        whole = Volume(np.ones((1, 1, 1)), pose @ self.grid.affine @ scaling(self.grid.shape))
        return whole.resampled(affine, shape) > 0

    def within(self, brain: Volume, pose: Affine) -> NDArray[np.float32]:
        """The scan, moved by `pose`, on the grid of `brain`. Within the brain, zero means not covered."""
        shape = brain.voxels.shape
        values = self.volume.moved(pose).resampled(brain.affine, shape, outside=np.nan)
        known = brain.voxels & ~np.isnan(values)
        covered = self.covered or self._unpadded(values, known)
        if covered is not None:
            shares = covered.moved(pose).resampled(brain.affine, shape)
            known &= shares > (_ROUNDED_SHARE if self.covered else 1 - _ROUNDED_SHARE)
            if self.covered:  # so that the background does not darken the surface
                np.divide(values, shares, out=values, where=known)
        if not known.any():
            raise InputError(f"{self.grid.path} shows none of the brain. Supply a scan of the whole brain.")
        values[~known] = 0
        values[known & (values == 0)] = 1e-6 * (max(values.max(), -values.min()) or 1.0)
        return values

    def _unpadded(self, values: NDArray[np.float32], brain: NDArray[np.bool_]) -> Volume | None:
        """Where a head has values, if an earlier resampling has padded it within the brain."""
        padding = commonest_corner(self.volume.voxels)
        if np.count_nonzero(brain & (values == padding)) < 0.01 * np.count_nonzero(brain):
            return None
        sides = [2 * math.ceil(_BLANK_MM / 2 / mm) + 1 for mm in self.volume.spacing_mm]
        blank = np.pad(self.volume.voxels == padding, 1, constant_values=True)
        # Fluid may be as dark, but it is not both wide and open to the outside.
        wide = np.pad(ndimage.minimum_filter(blank, sides, mode="nearest")[1:-1, 1:-1, 1:-1], 1, constant_values=True)
        areas, _ = ndimage.label(wide)
        outside = (areas == areas[0, 0, 0])[1:-1, 1:-1, 1:-1]
        return Volume(~ndimage.maximum_filter(outside, sides), self.volume.affine)
