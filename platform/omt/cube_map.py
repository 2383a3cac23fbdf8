"""`CubeMap`: a solved map, and everything that is done with one, whichever solver made it."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from omtseg.errors import InputError
from omtseg.metrics.overlap import dice
from omtseg.omt import quality
from omtseg.omt.grids import Spacing, as_tensor, box_filter
from omtseg.omt.nearest import nearest_points

SMOOTH_FROM_VOXELS = 1.25  # a cube cell's side; below this, interpolation alone smooths enough


class CubeMap:
    """Where each point of a cube lies in a brain.

    Methods take NumPy arrays or tensors, with any leading axes, and return the same kind.

    Attributes:
        points: (3, n, n, n) float32 tensor of coordinates in the density's index space.
        density: (I, J, K) float32 tensor that was transported.
        diagnostics: the solver's own evidence, such as its residual.
    """

    def __init__(
        self, points: Tensor, density: Tensor, spacing_mm: Spacing, diagnostics: dict[str, float] | None = None
    ) -> None:
        self.points = points
        self.density = density
        self.spacing_mm = spacing_mm
        self.diagnostics = diagnostics or {}

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> "CubeMap":
        i, j, k = state["spacing_mm"].tolist()
        return cls(state["points"], state["density"], (i, j, k))

    def state(self) -> dict[str, Tensor]:
        """The tensors from which `from_state` rebuilds this map."""
        return {"points": self.points, "density": self.density, "spacing_mm": torch.tensor(self.spacing_mm)}

    @property
    def size(self) -> int:
        return self.points.shape[1]

    @property
    def cube_to_voxel(self) -> np.ndarray[Any, np.dtype[np.float32]]:
        """`points` as a NumPy array."""
        return self.points.cpu().numpy()

    def to_cube[Array: (Tensor, npt.NDArray[Any])](self, volume: Array) -> Array:
        """Sample (..., I, J, K) at the cube's points: (..., n, n, n).

        Integers and booleans take the nearest voxel. Floats are interpolated, after smoothing wherever a cube
        cell spans more than a voxel, so that fine detail does not alias.
        """
        values = self._accept(volume, self.density.shape)
        if values.is_floating_point():
            channels = self._smoothed(values.reshape(-1, *self.density.shape).float())
            cube = interpolate(channels, self.points).to(values.dtype)
        else:
            cube = torch.stack(
                [flat.index_select(0, self._voxel_of_point) for flat in values.reshape(-1, self.density.numel())]
            )
        cube = cube.view(*values.shape[:-3], *self.points.shape[1:])
        return cube if isinstance(volume, Tensor) else cube.cpu().numpy().astype(volume.dtype, copy=False)

    def to_brain[Array: (Tensor, npt.NDArray[Any])](self, cube: Array) -> Array:
        """Carry (..., n, n, n) back to (..., I, J, K) float32 by eq. 14 of paper 1.

        A voxel takes the mean of the points that land in it, or else the nearest point. It is zero where the
        density is zero.
        """
        values = self._accept(cube, self.points.shape[1:])
        channels = values.reshape(-1, self.size**3).float()
        empty, nearest = self._fill
        brain = channels.new_zeros((len(channels), self.density.numel()))
        for source, target in zip(channels, brain, strict=True):
            target.scatter_add_(0, self._voxel_of_point, source).mul_(self._mean_weights)
            target.index_copy_(0, empty, source.index_select(0, nearest))
        brain = brain.view(*values.shape[:-3], *self.density.shape)
        return brain if isinstance(cube, Tensor) else brain.cpu().numpy()

    def folds(self) -> int:
        """Cells whose Jacobian determinant is not positive."""
        known = self.diagnostics.get("folds")
        return quality.count_folds(self.points) if known is None else int(known)

    def mass_error(self) -> float:
        """Σ over 8 mm blocks of |share of the cube's points − share of the mass|."""
        return quality.mass_error(self._counts, self.density, self.spacing_mm)

    def enlarged_ratio[Array: (Tensor, npt.NDArray[Any])](self, region: Array) -> float:
        """A region's share of the cube over its share of the brain; NaN if it is empty."""
        inside = self._accept(region, self.density.shape).bool() & self._support
        voxels = int(inside.count_nonzero())
        in_cube = float(torch.dot(self._counts, inside.flatten().float())) / self.size**3
        return in_cube * int(self._support.count_nonzero()) / voxels if voxels else math.nan

    def round_trip_dice[Array: (Tensor, npt.NDArray[Any])](self, region: Array) -> float:
        """Dice of a region with itself after going to the cube and back."""
        before = self._accept(region, self.density.shape).bool()
        return dice(before, self.to_brain(self.to_cube(before)) >= 0.5)

    def quality(self) -> dict[str, float]:
        """The solver's diagnostics, with `folds`, `mass_error` and `transport_cost`."""
        cost = quality.transport_cost(self.points, self.density, self.spacing_mm)
        return {**self.diagnostics, "folds": self.folds(), "mass_error": self.mass_error(), "transport_cost": cost}

    def _accept[Array: (Tensor, npt.NDArray[Any])](self, array: Array, shape: torch.Size) -> Tensor:
        values = as_tensor(array)
        if values.shape[-3:] != shape:
            raise InputError(f"Expected an array whose last axes are {tuple(shape)}, but got {tuple(values.shape)}.")
        return values.to(self.points.device)

    def _smoothed(self, channels: Tensor) -> Tensor:
        """Blend each voxel towards a box average, as far as the local cube cell's variance asks."""
        cell_volume_mm3 = float(self.density.sum()) * math.prod(self.spacing_mm) / self.size**3  # at density one
        faint = float(self.density.flatten()[self._voxel_sample].quantile(0.1))
        voxel_mm = min(self.spacing_mm)
        widest_mm = (cell_volume_mm3 / faint) ** (1 / 3) if faint else 0.0
        if widest_mm < SMOOTH_FROM_VOXELS * voxel_mm:
            return channels
        side_squared_mm2 = self.density.clamp(min=faint).div_(cell_volume_mm3).log_().mul_(-2 / 3).exp_()
        share = side_squared_mm2.sub_(voxel_mm**2).div_(widest_mm**2 - voxel_mm**2).clamp_(0, 1)
        widths = [widest_mm / spacing for spacing in self.spacing_mm]
        smoothed = torch.empty_like(channels)
        for channel, out in zip(channels, smoothed, strict=True):
            torch.lerp(channel, box_filter(channel, widths), share, out=out)
        return smoothed

    @cached_property
    def _voxel_sample(self) -> Tensor:
        """Some thousands of the support's voxels, evenly spread."""
        step = max(1, self.density.numel() // 20_000) | 1
        return torch.cat(
            [self._support.flatten()[::step].nonzero()[:, 0] * step, self._voxel_of(self.points[:, :1, 0, 0])]
        )

    @cached_property
    def _support(self) -> Tensor:
        return self.density > 0

    @cached_property
    def _voxel_of_point(self) -> Tensor:
        return self._voxel_of(self.points.flatten(1))

    def _voxel_of(self, points: Tensor) -> Tensor:
        """The flat index of the voxel nearest to each of (3, N) points."""
        flat = torch.zeros(points.shape[1], dtype=torch.int32, device=points.device)
        for coordinate, length in zip(points, self.density.shape, strict=True):
            flat.mul_(length).add_(coordinate.round().clamp_(0, length - 1).int())
        return flat.long()

    @cached_property
    def _counts(self) -> Tensor:
        ones = self.points.new_ones(1).expand(self.size**3)
        return self.points.new_zeros(self.density.numel()).scatter_add_(0, self._voxel_of_point, ones)

    @cached_property
    def _mean_weights(self) -> Tensor:
        return self._counts.clamp(min=1).reciprocal_().mul_(self._support.flatten())

    @cached_property
    def _fill(self) -> tuple[Tensor, Tensor]:
        return nearest_points(self.points.flatten(1), self._voxel_of_point, self._support, self.spacing_mm)


def interpolate(channels: Tensor, points: Tensor, padding: str = "border", mode: str = "bilinear") -> Tensor:
    """Sample (C, I, J, K) trilinearly at (3, A, B, D) voxel coordinates: (C, A, B, D)."""
    grid = points.new_empty((1, *points.shape[1:], 3))
    for axis, length in enumerate(channels.shape[1:]):
        grid[0, ..., 2 - axis] = points[axis].mul(2 / length).add_(1 / length - 1)
    return grid_sample(channels[None], grid, mode, padding_mode=padding, align_corners=False)[0]


def fewer_points(points: Tensor, knots: int) -> Tensor:
    """(3, knots, knots, knots) from a map's points, with the same first and last along each axis."""
    return torch.nn.functional.interpolate(points[None], (knots,) * 3, mode="trilinear", align_corners=True)[0]
