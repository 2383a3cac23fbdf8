"""Voxels with their place in a scanner, and their values at other places."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.data.images.frame import voxel_ml
from omtseg.data.images.resolution import block_means, labels_from_shares
from omtseg.metrics.boxes import bounding_box

Affine = NDArray[np.float64]  # (4, 4)
Points = NDArray[np.float64]  # (3, N)


def mapped(affine: Affine, points: NDArray[Any]) -> Points:
    return np.asarray(affine[:3, :3] @ points + affine[:3, 3:])


def shift(offset: Any) -> Affine:
    affine = np.eye(4)
    affine[:3, 3] = offset
    return affine


def scaling(sides: Any) -> Affine:
    """From the indices of voxels with these sides to those of unit voxels that start at the same corner."""
    return np.asarray(shift((np.asarray(sides) - 1) / 2) @ np.diag([*sides, 1.0]))


@dataclass(frozen=True, eq=False)
class Volume:
    voxels: NDArray[Any]  # (I, J, K)
    affine: Affine  # from indices to mm

    @property
    def spacing_mm(self) -> NDArray[np.float64]:
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    @property
    def voxel_ml(self) -> float:
        return voxel_ml(self.affine)

    def moved(self, pose: Affine) -> "Volume":
        return Volume(self.voxels, pose @ self.affine)

    def cropped(self, wanted: NDArray[Any]) -> "Volume":
        """The smallest box around the voxels that are `wanted`, or else one voxel."""
        box = bounding_box(wanted) or (slice(0, 1),) * 3
        return Volume(self.voxels[box], self.affine @ shift([span.start for span in box]))

    def digest(self) -> str:
        hasher = hashlib.sha256(np.ascontiguousarray(self.voxels).data)
        hasher.update(repr((self.voxels.shape, self.affine.round(4).tolist())).encode())
        return hasher.hexdigest()

    def coarser(self, side_mm: float) -> "Volume":
        """The means of blocks of whole voxels, with sides of up to about `side_mm`."""
        steps = tuple(max(int(side_mm / size + 0.25), 1) for size in self.spacing_mm)
        if max(steps) == 1:
            return Volume(np.ascontiguousarray(self.voxels, np.float32), self.affine)
        return Volume(block_means(self.voxels, steps), self.affine @ scaling(steps))

    def indices(self, points_mm: Points) -> Points:
        return mapped(np.linalg.inv(self.affine), points_mm)

    def resampled(self, affine: Affine, shape: tuple[int, ...], outside: float = 0.0) -> NDArray[np.float32]:
        """The values on another grid, interpolated linearly. Each voxel reaches half its side beyond its centre."""
        import SimpleITK  # four times as quick as SciPy at this

        # In units of indices on both sides, and with ITK's axes, which are NumPy's in reverse.
        to_own = np.linalg.solve(self.affine, affine)
        transform = SimpleITK.AffineTransform(to_own[2::-1, 2::-1].ravel().tolist(), to_own[2::-1, 3].tolist())
        resampler = SimpleITK.ResampleImageFilter()
        resampler.SetSize([int(size) for size in reversed(shape)])
        resampler.SetTransform(transform)
        resampler.SetDefaultPixelValue(outside)
        resampler.SetNumberOfThreads(1)  # cases run side by side, with a core each
        image = SimpleITK.GetImageFromArray(np.ascontiguousarray(self.voxels, np.float32))
        return np.asarray(SimpleITK.GetArrayFromImage(resampler.Execute(image)))

    def labels_on(self, affine: Affine) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        """A label map on the lattice of `affine`: the index at which its box starts, and the labels in that box.

        Each label's share is interpolated, which keeps outlines smooth between thick slices.
        """
        labelled = self.cropped(self.voxels)
        labelled = Volume(np.pad(labelled.voxels, 1), labelled.affine @ shift(-1))
        start, shape = labelled.extent_in(affine)
        values = np.unique(labelled.voxels)[1:]
        shares = np.zeros((len(values), *shape), np.float32)
        for share, value in zip(shares, values, strict=True):
            share[...] = Volume(labelled.voxels == value, labelled.affine).resampled(affine @ shift(start), share.shape)
        return start, labels_from_shares(shares, values)

    def extent_in(self, affine: Affine) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The first index and the shape of the box, on the lattice of `affine`, that this volume reaches into."""
        corners = np.indices((2, 2, 2)).reshape(3, -1) * np.reshape(self.voxels.shape, (3, 1)) - 0.5
        corners = mapped(np.linalg.solve(affine, self.affine), corners)
        first, last = np.floor(corners.min(axis=1)), np.ceil(corners.max(axis=1))
        return first.astype(np.int64), (last - first + 1).astype(np.int64)
