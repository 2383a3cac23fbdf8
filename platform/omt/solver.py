"""The one entry to both solvers."""

import math
from collections.abc import Sequence

import numpy.typing as npt
import torch
from torch import Tensor

from omtseg.config.limits import MAX_CUBE_SIZE, MESH_ONLY
from omtseg.errors import InputError, MapError
from omtseg.metrics.boxes import bounding_box
from omtseg.omt.cube_map import CubeMap, fewer_points
from omtseg.omt.entropic import solve_entropic
from omtseg.omt.grids import as_tensor


def solve(
    density: Tensor | npt.ArrayLike,
    spacing_mm: Sequence[float] = (1.0, 1.0, 1.0),
    size: int = 128,
    *,
    solver: str = "entropic",
    partitions: int | None = None,
    mesh_mm: float | None = None,
    refine: Tensor | npt.ArrayLike | None = None,
    knots: int | None = None,
) -> CubeMap:
    """Map a brain onto a cube, giving each part a share of the cube equal to its share of the mass.

    Among such maps it seeks the one that moves mass least (paper 1, eq. 5), so dense regions are magnified.

    Args:
        density: (I, J, K), finite and non-negative, zero outside the brain. A tensor is solved on its device.
        spacing_mm: the voxel's sides.
        size: points along each side of the cube.
        solver: "entropic" is fast and cannot fold. "homotopy" is the paper's own, on a tetrahedral mesh.
        partitions: the homotopy's number of steps p (11 by default).
        mesh_mm: the side of the homotopy's mesh cells.
        refine: (I, J, K) mask in which the homotopy refines its mesh.
        knots: give only this many points a side, from the cube's first to its last, to interpolate between. The
            entropic solver then also spares its finest level.

    Raises:
        MapError: if no valid map was found. A map that is returned has been checked.

    Example:
        >>> import numpy as np
        >>> solve(np.ones((20, 30, 40)), size=16).cube_to_voxel.shape
        (3, 16, 16, 16)
    """
    values = as_tensor(density).detach()
    if values.ndim != 3 or not values.numel():
        raise InputError(f"The density must be a 3D volume, but its shape is {tuple(values.shape)}.")
    if len(spacing_mm) != 3 or not all(0 < side < math.inf for side in spacing_mm):
        raise InputError(f"spacing_mm must be three positive lengths, but is {spacing_mm}.")
    if not 2 <= size <= MAX_CUBE_SIZE:
        raise InputError(f"size must be from 2 to {MAX_CUBE_SIZE}, but is {size}.")
    spacing = (float(spacing_mm[0]), float(spacing_mm[1]), float(spacing_mm[2]))
    values = _normalised(values)

    if solver == "entropic":
        if not (partitions is None and mesh_mm is None and refine is None):
            raise InputError(f"partitions, mesh_mm and refine {MESH_ONLY}")
        box = bounding_box((values > 0).cpu().numpy())
        assert box is not None
        points, diagnostics = solve_entropic(
            values[box].contiguous(), spacing, size, [side.start for side in box], knots
        )
    elif solver == "homotopy":
        from omtseg.omt.homotopy import solve_homotopy  # imports Numba, which is slow to start

        mesh_points, diagnostics = solve_homotopy(
            values.cpu().numpy(),
            spacing,
            size,
            partitions=11 if partitions is None else partitions,
            mesh_mm=mesh_mm,
            refine=None if refine is None else as_tensor(refine).bool().cpu().numpy(),
        )
        points = torch.from_numpy(mesh_points).to(values.device)
        if knots is not None:
            points = fewer_points(points, knots)
    else:
        raise InputError(f"Unknown solver {solver!r}. Choose 'entropic' or 'homotopy'.")
    return CubeMap(points, values, spacing, diagnostics)


def _normalised(density: Tensor) -> Tensor:
    """A float32 copy whose largest value is one, so that no scale can overflow."""
    if not density.is_floating_point():
        density = density.float()
    # Reducing in memory order is several times faster for the Fortran-ordered arrays that NIfTI gives.
    low, high = map(float, torch.aminmax(density.permute(sorted(range(3), key=density.stride, reverse=True))))
    if not (low >= 0 and high < math.inf):
        raise InputError("The density must be finite and non-negative.")
    if high == 0:
        raise MapError("The density is zero everywhere, so there is no brain to map.")
    return (density / high).float().contiguous()
