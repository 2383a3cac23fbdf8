"""Figures that say how good a map is. `points` is always (3, n, n, n), in the density's voxel coordinates."""

import math

import torch
from torch import Tensor

from omtseg.omt.grids import Spacing, apply_axes

BLOCK_MM = 8.0


def count_folds(points: Tensor) -> int:
    """Count the cells between 8 neighbouring points whose Jacobian, by central differences, is not positive."""
    size = points.shape[1]
    slab = max(1, 2**16 // size**2) if points.device.type == "cpu" else size  # to stay in cache
    positive = 0
    for start in range(0, size - 1, slab):
        block = points[:, start : start + slab + 1]
        # With the cell's diagonals p, q, r, s, the three differences are (p+q+r+s, p+q−r−s, p−q+r−s)/4.
        p = block[:, 1:, 1:, 1:] - block[:, :-1, :-1, :-1]
        q = block[:, 1:, 1:, :-1] - block[:, :-1, :-1, 1:]
        r = block[:, 1:, :-1, 1:] - block[:, :-1, 1:, :-1]
        s = block[:, 1:, :-1, :-1] - block[:, :-1, 1:, 1:]
        c = p - q
        p += q
        q = r - s
        r += s
        c += q
        a, b = p + r, p.sub_(r)
        determinant = (b[1] * c[2]).addcmul_(b[2], c[1], value=-1).mul_(a[0])
        determinant.addcmul_((b[2] * c[0]).addcmul_(b[0], c[2], value=-1), a[1])
        determinant.addcmul_((b[0] * c[1]).addcmul_(b[1], c[0], value=-1), a[2])
        positive += determinant.numel() if determinant.min() > 0 else int((determinant > 0).sum())
    return (size - 1) ** 3 - positive


def mass_error(counts: Tensor, density: Tensor, spacing_mm: Spacing) -> float:
    """Σ over 8 mm blocks of |share of the cube's points − share of the mass|, from the points in each voxel."""
    excess = (counts.view_as(density) / counts.sum()).sub_(density, alpha=1 / float(density.sum()))
    blocks = []
    for length, spacing in zip(density.shape, spacing_mm, strict=True):
        block = (torch.arange(length, device=density.device) * spacing / BLOCK_MM + 1e-3).long()
        blocks.append(torch.nn.functional.one_hot(block).T.float())
    return float(apply_axes(excess, blocks).abs().sum())


def transport_cost(points: Tensor, density: Tensor, spacing_mm: Spacing) -> float:
    """Mean squared distance moved (paper 1, eq. 4), with brain and cube centred and each of volume one."""
    side_mm = (int(torch.count_nonzero(density)) * math.prod(spacing_mm)) ** (1 / 3)
    size = points.shape[1]
    y = (torch.arange(size, device=points.device) + 0.5) / size - 0.5
    moves = (points[axis].movedim(axis, -1) * (spacing_mm[axis] / side_mm) - y for axis in range(3))
    return sum(float(move.var(correction=0)) for move in moves)
