"""A regular grid, shifted, scaled and turned, laid in a scan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from omtseg.metrics.boxes import bounding_box
from omtseg.omt.cube_map import SMOOTH_FROM_VOXELS, interpolate
from omtseg.omt.grids import Spacing, affine_points, box_filter


@dataclass(frozen=True, eq=False)
class AffineMap:
    """Point p of a grid of `shape` lies at voxel `matrix` · (p, 1) of a scan of `brain_shape`."""

    matrix: Tensor  # (4, 4) float64
    shape: tuple[int, ...]
    brain_shape: tuple[int, ...]

    @classmethod
    def around(
        cls,
        mask: Tensor,
        spacing_mm: Spacing,
        rotation: Tensor | None,
        *,
        size: int | None = None,
        step_mm: float = 1.0,
        least: Sequence[int] = (1, 1, 1),
        margin_mm: float = 0.0,
    ) -> "AffineMap":
        """The grid over the turned bounding box of `mask`: `size` points a side, or else one every `step_mm`."""
        spacing = torch.tensor(spacing_mm, dtype=torch.float64)
        turn = torch.eye(3, dtype=torch.float64) if rotation is None else rotation.double().cpu()
        if rotation is None:
            box = bounding_box(mask.cpu().numpy())
            assert box is not None
            voxels = torch.tensor([[side.start for side in box], [side.stop - 1 for side in box]])
        else:
            voxels = mask.nonzero().cpu()
        low_mm, high_mm = torch.aminmax((voxels * spacing) @ turn, dim=0)
        extent_mm = high_mm - low_mm + spacing + 2 * margin_mm
        if size is None:
            counts = (extent_mm / step_mm - 1e-3).ceil()
            # Padding by whole pairs keeps the points on voxel centres when the spacings agree.
            counts += 2 * ((torch.tensor(least) - counts).clamp(min=0) / 2).ceil()
            steps_mm = torch.full_like(counts, step_mm)
        else:
            counts = torch.full_like(extent_mm, size)
            steps_mm = extent_mm / size
        matrix = torch.eye(4, dtype=torch.float64)
        matrix[:3, :3] = turn * steps_mm / spacing[:, None]
        matrix[:3, 3] = turn @ ((low_mm + high_mm - (counts - 1) * steps_mm) / 2) / spacing
        return cls(matrix, tuple(int(count) for count in counts), tuple(mask.shape))

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> "AffineMap":
        return cls(state["matrix"].cpu(), tuple(state["shape"].tolist()), tuple(state["brain_shape"].tolist()))

    def state(self) -> dict[str, Tensor]:
        return {"matrix": self.matrix, "shape": torch.tensor(self.shape), "brain_shape": torch.tensor(self.brain_shape)}

    def to_cube(self, volume: Tensor) -> Tensor:
        """Sample (..., I, J, K) on the grid: floats smoothly, others by nearest voxel. Zero outside the scan."""
        channels = volume.reshape(-1, *self.brain_shape).float()
        cell_voxels = self.matrix[:3, :3].norm(dim=1).tolist()
        if volume.is_floating_point() and max(cell_voxels) >= SMOOTH_FROM_VOXELS:
            channels = torch.stack([box_filter(channel, cell_voxels) for channel in channels])
        mode = "bilinear" if volume.is_floating_point() else "nearest"
        cube = interpolate(channels, affine_points(self.matrix, self.shape, volume.device), "zeros", mode)
        return cube.view(*volume.shape[:-3], *self.shape).to(volume.dtype)

    def to_brain(self, cube: Tensor) -> Tensor:
        """Interpolate (..., A, B, D) back to the scan's grid. Zero outside the cells of the grid."""
        points = affine_points(torch.linalg.inv(self.matrix), self.brain_shape, cube.device)
        brain = interpolate(cube.reshape(-1, *self.shape).float(), points)
        for coordinate, length in zip(points, self.shape, strict=True):
            brain *= coordinate.sub_((length - 1) / 2).abs_() <= length / 2
        return brain.view(*cube.shape[:-3], *self.brain_shape)

    def to_voxels(self, points: Tensor) -> Tensor:
        """Carry (3, ...) coordinates in the grid to coordinates in the scan."""
        matrix = self.matrix.to(points)
        return torch.addmm(matrix[:3, 3:], matrix[:3, :3], points.flatten(1)).view_as(points)


def rotation_by(vector_degrees: Sequence[float]) -> Tensor:
    """The (3, 3) rotation about a vector, by its length."""
    x, y, z = np.radians(vector_degrees)
    return torch.linalg.matrix_exp(torch.tensor([[0, -z, y], [z, 0, -x], [-y, x, 0]]))  # type: ignore[no-any-return]
