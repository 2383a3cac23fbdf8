"""A network's input as a few places in a scan, between which all its other points are interpolated.

A map is smooth, so 33³ knots describe a cube of 128³ to a fraction of a millimetre, and 2³ describe a regular grid
exactly. An image and its labels are sampled at the same points, so what error there is never sets them apart.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from omtseg.omt.cube_map import interpolate
from omtseg.omt.grids import apply_axes

MAX_KNOTS = 33
MAX_SHIFT = 2  # cells; moves a sample against the network's strides


@dataclass(frozen=True, eq=False)
class Lattice:
    """A grid of `shape` whose first and last points along each axis are the first and last knots.

    Attributes:
        knots: (3, a, b, c) float32 voxel coordinates. A fourth row, if there is one, is the side in mm of the grid's
            cell there, which says how far the scan should be smoothed.
        shifts: by how many cells the grid is moved along each axis. Its last cells then repeat.
    """

    knots: Tensor
    shape: tuple[int, ...]
    shifts: tuple[int, ...] = (0, 0, 0)

    @classmethod
    def regular(
        cls, matrix: Tensor, start: np.ndarray, shape: tuple[int, ...], cell_mm: float, device: torch.device
    ) -> "Lattice":
        """The part from `start` of the grid whose point p lies at voxel `matrix` · (p, 1)."""
        ends = [(first, first + length - 1) for first, length in zip(start.tolist(), shape, strict=True)]
        corners = torch.tensor([(*corner, 1) for corner in itertools.product(*ends)], dtype=matrix.dtype)
        knots = (matrix @ corners.T).float()
        knots[3] = cell_mm
        return cls(knots.view(4, 2, 2, 2).to(device, non_blocking=True), shape)

    def turned(self, rng: np.random.Generator, axes: int, *, swaps: bool) -> "Lattice":
        """Mirrored, slightly shifted and, with `swaps`, transposed at random along its first `axes` axes."""
        order = [*(rng.permutation(axes).tolist() if swaps else range(axes)), *range(axes, 3)]
        mirrored = [axis + 1 for axis in range(axes) if rng.random() < 0.5]
        shifts = (*rng.integers(-MAX_SHIFT, MAX_SHIFT + 1, axes).tolist(), *[0] * (3 - axes))
        knots = self.knots.permute(0, *(axis + 1 for axis in order)).flip(mirrored)
        return replace(self, knots=knots, shape=tuple(self.shape[axis] for axis in order), shifts=shifts)

    def points(self) -> list[Tensor]:
        """Each row of the knots at every point of the grid."""
        weights = [
            hat_weights(length, knots, self.knots.device, shift)
            for length, knots, shift in zip(self.shape, self.knots.shape[1:], self.shifts, strict=True)
        ]
        return [apply_axes(row, weights) for row in self.knots]


def hat_weights(length: int, knots: int, device: torch.device, shift: int = 0) -> Tensor:
    """(length, knots): linear interpolation from knots that span `length` cells, made without leaving the device."""
    cells = torch.arange(shift, length + shift, device=device).clamp_(0, length - 1)
    places = cells * ((knots - 1) / max(length - 1, 1))
    return (1 - (places[:, None] - torch.arange(knots, device=device)).abs()).clamp_(min=0)


def sample_image(image: Tensor, points: list[Tensor]) -> Tensor:
    """Float32 (*shape, C), trilinearly from (I, J, K, C), and zero outside it."""
    if image.is_cpu:
        from omtseg.data.views.cpu_sampling import trilinear  # imports Numba, which is slow to start

        sampled = trilinear(image.numpy(), *(axis.numpy().ravel() for axis in points[:3]))
        return torch.from_numpy(sampled).view(*points[0].shape, -1)
    return sample_on_device(image, points, "bilinear")


def sample_labels(labels: Tensor, points: list[Tensor]) -> Tensor:
    """Uint8 (*shape), from the nearest voxels of (I, J, K), and zero outside it."""
    if labels.is_cpu:
        from omtseg.data.views.cpu_sampling import nearest

        sampled = nearest(labels.numpy(), *(axis.numpy().ravel() for axis in points[:3]))
        return torch.from_numpy(sampled).view(points[0].shape)
    return sample_on_device(labels[..., None], points, "nearest")[..., 0].byte()


def sample_on_device(volume: Tensor, points: list[Tensor], mode: str) -> Tensor:
    """One `grid_sample` of (I, J, K, C), on any device."""
    return interpolate(volume.movedim(-1, 0).float(), torch.stack(points[:3]), "zeros", mode).movedim(0, -1)
