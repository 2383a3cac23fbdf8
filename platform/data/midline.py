"""The plane between the hemispheres, and a scan mirrored across it.

A tumour is rarely symmetric, so a network that is shown both sides of each place can tell it from anatomy. The plane
comes from the brain's outline alone, which neither a tumour nor a missing sequence moves.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from omtseg.omt.cube_map import interpolate
from omtseg.omt.grids import Spacing, affine_points

_CELL_MM = 4.0
_MOST_POINTS = 1500
_SEARCHES = ((5, 0.1), (2, 0.04), (2, 0.015), (1, 0.007))  # steps to each side, and their length, as tangents
_TILT_COST = 0.002  # so that a round outline, which has no plane of its own, gets the upright one


def reflection_of(brain: Tensor, spacing_mm: Spacing) -> Tensor:
    """The (4, 4) matrix that takes each voxel of a RAS `brain` (I, J, K) to its mirror image.

    The plane passes through the centroid, with the normal (1, a, b) under which the smoothed outline differs least
    from its reflection. The head may be turned by up to about 30° about each axis.
    """
    spacing = np.array(spacing_mm)
    steps = np.maximum((_CELL_MM / spacing).round().astype(int), 1)
    cell_mm = spacing * steps
    cells = brain[:: steps[0], :: steps[1], :: steps[2]].cpu().numpy()
    smooth = ndimage.gaussian_filter(np.pad(cells.astype(np.float32), 2), _CELL_MM / cell_mm)
    centre = np.array(ndimage.center_of_mass(smooth)) if cells.any() else np.full(3, 2.0)
    outline = np.argwhere((smooth > 0.25) & (smooth < 0.75))
    outline = outline[:: len(outline) // _MOST_POINTS + 1]
    offsets_mm, values = (outline - centre) * cell_mm, smooth[*outline.T]

    tilt = np.zeros(2)
    for reach, step in _SEARCHES if len(outline) else ():
        tilts = tilt + step * np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1).T
        normals = _normals(tilts)
        mirrored_mm = offsets_mm - 2 * (normals @ offsets_mm.T)[..., None] * normals[:, None]
        opposite = ndimage.map_coordinates(smooth, np.moveaxis(mirrored_mm / cell_mm + centre, -1, 0), order=1)
        tilt = tilts[(np.square(opposite - values).mean(1) + _TILT_COST * np.square(tilts).sum(1)).argmin()]

    normal, centre_voxel = _normals(tilt[None])[0], (centre - 2) * steps
    matrix = np.eye(4)
    matrix[:3, :3] -= 2 * np.outer(normal / spacing, normal * spacing)
    matrix[:3, 3] = centre_voxel - matrix[:3, :3] @ centre_voxel
    return torch.from_numpy(matrix)


def _normals(tilts: NDArray[np.float64]) -> NDArray[np.float64]:
    normals = np.insert(tilts, 0, 1, axis=1)
    return np.asarray(normals / np.linalg.norm(normals, axis=1, keepdims=True))


def with_mirror(image: Tensor, reflection: Tensor | None) -> Tensor:
    """(2C, I, J, K): the image (C, I, J, K) and then its mirror image. Without a reflection it is the image alone."""
    if reflection is None:
        return image
    return torch.cat([image, interpolate(image, affine_points(reflection, image.shape[1:], image.device), "zeros")])
