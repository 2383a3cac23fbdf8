"""Separable operations on regular 3D grids. They run on any device."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Spacing = tuple[float, float, float]
Box = tuple[slice, slice, slice]


def as_tensor(array: Tensor | npt.ArrayLike) -> Tensor:
    """View an array as a tensor, copying only a layout or a type that torch cannot work on."""
    if isinstance(array, Tensor):
        return array
    values = np.asarray(array)
    dtype = values.dtype.newbyteorder("=")
    if dtype.kind == "u" and dtype.itemsize > 1:
        dtype = np.dtype(np.int64)
    if dtype != values.dtype or not values.flags.writeable or any(step < 0 for step in values.strides):
        values = np.array(values, dtype=dtype, order="C")
    return torch.from_numpy(values)


def apply_axes(volume: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Apply one matrix (new length, old length) along each axis of a 3D volume."""
    # Each product consumes the last axis and puts its result first. Nothing is copied, and BLAS likes this order.
    for matrix in reversed(matrices):
        volume = (matrix @ volume.flatten(0, 1).T).view(-1, *volume.shape[:2])
    return volume


def affine_points(matrix: Tensor, shape: Sequence[int], device: torch.device) -> Tensor:
    """`matrix` applied to every index of `shape`: (3, *shape)."""
    matrix = matrix.to(device, torch.float32)
    a, b, c = (matrix[:3, axis, None] * torch.arange(length, device=device) for axis, length in enumerate(shape))
    return ((a + matrix[:3, 3:])[:, :, None] + b[:, None, :])[..., None] + c[:, None, None, :]


def overlaps(new_edges: Tensor, old_edges: Tensor) -> Tensor:
    """The length that each new interval shares with each old one: (new, old)."""
    upper = torch.minimum(new_edges[1:, None], old_edges[None, 1:])
    return (upper - torch.maximum(new_edges[:-1, None], old_edges[None, :-1])).clamp_(min=0)


def box_filter(volume: Tensor, widths_voxels: Sequence[float]) -> Tensor:
    """Average (I, J, K) over a box about each voxel. Widths need not be whole; the grid's edge cuts the box."""
    for axis, (length, width) in enumerate(zip(volume.shape, widths_voxels, strict=True)):
        # Boxes are a few voxels wide, so shifted sums beat a matrix product several times over.
        total, weights = volume.clone(), volume.new_ones(length)
        for shift in range(1, min(math.ceil((width + 1) / 2), length)):
            share = min((width + 1) / 2 - shift, 1.0)
            for target, source in ((shift, 0), (0, shift)):
                total.narrow(axis, target, length - shift).add_(
                    volume.narrow(axis, source, length - shift), alpha=share
                )
                weights[target : target + length - shift] += share
        volume = total.mul_(weights.reciprocal_().view(-1, *[1] * (2 - axis)))
    return volume
