"""The densities of both phases (paper 1, eq. 11–13). Volumes are (I, J, K) tensors."""

import math

import torch
from torch import Tensor

from omtseg.metrics.boxes import bounding_box
from omtseg.omt.grids import Spacing, box_filter

EQUALISE_BINS = 4096
EQUALISE_SAMPLE = 200_000


def equalise(image: Tensor, brain: Tensor) -> Tensor:
    """Ī: each voxel's rank, from 0 to 1, among the brain's intensities. Zero outside the brain."""
    step = max(1, image.numel() // EQUALISE_SAMPLE) | 1
    sample = image.flatten()[::step][brain.flatten()[::step]]
    if not len(sample):
        sample = image[brain]
    # A few extreme voxels must not squeeze all the others into one bin.
    low, high = (float(sample.kthvalue(1 + int(q * (len(sample) - 1))).values) for q in (0.0005, 0.9995))
    scale = (EQUALISE_BINS - 1) / (high - low) if high > low else 0.0

    def bins(values: Tensor) -> Tensor:
        return (values - low).mul_(scale).clamp_(0, EQUALISE_BINS - 1).int()

    counts = torch.bincount(bins(sample), minlength=EQUALISE_BINS).float()
    rank = (counts.cumsum(0) - counts / 2) / len(sample)
    return rank.index_select(0, bins(image).flatten()).view_as(image).mul_(brain)


def grow(mask: Tensor) -> Tensor:
    """Add the face neighbours. The solver's blur leaves the outermost voxels unsampled, so they must be spare."""
    grown = mask.clone()
    for axis, length in enumerate(mask.shape):
        grown.narrow(axis, 1, length - 1).logical_or_(mask.narrow(axis, 0, length - 1))
        grown.narrow(axis, 0, length - 1).logical_or_(mask.narrow(axis, 1, length - 1))
    return grown


def dilate(mask: Tensor, radius_mm: float, spacing_mm: Spacing) -> Tensor:
    """Every voxel within `radius_mm` of the mask, by a squared distance transform cut off at that radius."""
    reach = [int(radius_mm / spacing + 1e-3) for spacing in spacing_mm]
    dilated = torch.zeros_like(mask)
    box = bounding_box(mask.cpu().numpy(), margin=reach)
    if box is None:
        return dilated
    squared_mm2 = (~mask[box]).float().mul_(1e9)
    for axis, length in enumerate(squared_mm2.shape):
        source = squared_mm2.clone()
        for shift in range(1, min(reach[axis], length - 1) + 1):
            moved = source + (shift * spacing_mm[axis]) ** 2
            for start, moved_start in ((shift, 0), (0, shift)):
                squared_mm2.narrow(axis, start, length - shift).clamp_(
                    max=moved.narrow(axis, moved_start, length - shift)
                )
    dilated[box] = squared_mm2 <= radius_mm**2 * 1.002
    return dilated


def whole_brain_density(equalised: Tensor, support: Tensor, gamma: float) -> Tensor:
    """Phase I, eq. 11: exp(γĪ) on `support`, which is the grown brain."""
    return (equalised * gamma).exp_().mul_(support)


def tumour_density(
    equalised: Tensor, support: Tensor, region: Tensor, gamma: float, blur_mm: float, spacing_mm: Spacing
) -> Tensor:
    """Phase II, eq. 12–13: exp(γĪ) in `region` and 1 elsewhere, blurred by a box of side `blur_mm`, on `support`.

    An empty region gives a uniform density, so the whole brain is still seen.
    """
    density = support.float()
    widths = [blur_mm / spacing for spacing in spacing_mm]
    box = bounding_box(region.cpu().numpy(), margin=[math.ceil(width) for width in widths])
    if box is not None:
        excess = (equalised[box] * gamma).exp_().sub_(1).mul_(region[box])
        density[box] *= box_filter(excess, widths).add_(1)
    return density
