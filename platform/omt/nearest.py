"""The second half of eq. 14: the nearest cube point for each voxel in which none lands."""

import torch
from torch import Tensor

from omtseg.omt.grids import Spacing


def nearest_points(
    points: Tensor, voxel_of_point: Tensor, support: Tensor, spacing_mm: Spacing
) -> tuple[Tensor, Tensor]:
    """Return the flat indices of the empty voxels of `support`, and of a nearest point to each.

    `points` is (3, N) and `voxel_of_point` (N,). Each occupied voxel puts up one of its points, and empty voxels
    take the nearest that their neighbours hold, one axis after another. That visits the empty voxels alone, and
    costs a fraction of a distance transform. The point found is within a voxel's diagonal of the very nearest.
    """
    device, count = points.device, points.shape[1]
    owner = torch.full((support.numel(),), -1, dtype=torch.int32, device=device)
    owner.scatter_reduce_(0, voxel_of_point, torch.arange(count, dtype=torch.int32, device=device), "amax")
    empty = (owner < 0).logical_and_(support.flatten()).nonzero()[:, 0]
    # Owner 0 stands for "none": a point infinitely far away.
    owner += 1
    places_mm = torch.empty((3, count + 1), device=device)
    places_mm[:, 0] = 1e9
    spacing = torch.tensor(spacing_mm, device=device)[:, None]
    torch.mul(points, spacing, out=places_mm[:, 1:])
    strides = (support.shape[1] * support.shape[2], support.shape[2], 1)

    waiting = empty
    while len(waiting):
        voxels = waiting.int()
        centres_mm = _coordinates(voxels, strides) * spacing
        best = torch.zeros_like(voxels)
        best_distance = torch.full((len(voxels),), 1e17, device=device)
        for stride in strides:
            for step in (-stride, stride):
                # A neighbour that wraps round the grid's edge only offers a far point, which loses.
                offered = owner.index_select(0, (voxels + step).clamp_(0, len(owner) - 1))
                distance = torch.zeros_like(best_distance)
                for place, centre in zip(places_mm, centres_mm, strict=True):
                    offset = place.index_select(0, offered).sub_(centre)
                    distance.addcmul_(offset, offset)
                best.addcmul_(distance < best_distance, offered.sub_(best))
                torch.minimum(best_distance, distance, out=best_distance)
            owner.index_copy_(0, waiting, best)
        unreached = waiting[best == 0]
        if len(unreached) == len(waiting):
            owner[waiting] = _search(places_mm[:, 1:], centres_mm) + 1
            break
        waiting = unreached
    return empty, owner.index_select(0, empty) - 1


def _coordinates(voxels: Tensor, strides: tuple[int, int, int]) -> Tensor:
    i = (voxels.double() / strides[0]).int()
    rest = voxels - i * strides[0]
    j = (rest.double() / strides[1]).int()
    return torch.stack([i, j, rest - j * strides[1]])


def _search(places_mm: Tensor, centres_mm: Tensor) -> Tensor:
    """For islands that no point reaches: the nearest of an even sample of the points."""
    step = max(1, places_mm.shape[1] // 20_000) | 1
    sample = places_mm[:, ::step].T
    return torch.cat([torch.cdist(chunk, sample).argmin(1) for chunk in centres_mm.T.split(256)]).int() * step
