"""From a sequence's raw values to those that a network sees. Volumes are (I, J, K), and zero outside the brain."""

import torch
from torch import Tensor

from omtseg.omt.density import equalise, grow
from omtseg.omt.grids import Spacing

SAMPLE = 200_000  # voxels of the box that estimate a sequence's centre and spread
LIMIT = 30.0  # of a scaled intensity, so that half precision never overflows
_TREND_CELL_MM = 4.0
_TREND_LAG_CELLS = 3
_LEAST_GAP_SHARE = 0.01  # of the brain
_GAP_DEPTH_VOXELS = 2


def scaled(channel: Tensor, brain: Tensor, scaling: str, spacing_mm: Spacing) -> Tensor:
    if scaling == "equalise":
        return equalise(channel, brain)
    if scaling == "minmax":
        centre, high = torch.aminmax(channel[brain])
        spread = high - centre
    else:
        if scaling == "levelled":
            channel = levelled(channel, spacing_mm)
        step = max(1, channel.numel() // SAMPLE) | 1
        values = channel.flatten()[::step]
        # Zeros are parts of the brain that this sequence does not cover.
        values = values[values != 0].double()
        if len(values) < 2:
            return torch.zeros_like(channel)
        spread, centre = torch.std_mean(values)
        if scaling != "zscore":
            # The middle 80% ignores most tumours, whose size would otherwise shift healthy tissue's values.
            low, centre, high = _quantiles(values, (0.1, 0.5, 0.9))
            spread = (high - low) / 2.563 if high > low else spread
    return (channel - float(centre)).div_(float(spread) or 1.0).clamp_(-LIMIT, LIMIT)


def _quantiles(values: Tensor, shares: tuple[float, ...]) -> list[Tensor]:
    ranks = [int(share * (len(values) - 1)) for share in shares]
    if values.is_cpu:
        return [values.kthvalue(1 + rank).values for rank in ranks]
    ordered = values.sort().values  # a GPU selects with one block of threads, and sorts with all
    return [ordered[rank] for rank in ranks]


def levelled(channel: Tensor, spacing_mm: Spacing) -> Tensor:
    """The sequence divided by exp(g · x), the steady rise from one side of the head to the other that a coil leaves.

    Each component of g is the mean of the middle half of the differences in log intensity over 12 mm. Most of those
    lie within one tissue, and a tumour adds as many rises as falls. Any field of that form is removed exactly.
    """
    steps = [max(1, round(_TREND_CELL_MM / side)) for side in spacing_mm]
    cells = channel[:: steps[0], :: steps[1], :: steps[2]].contiguous()
    covered, darkest = cells != 0, float(cells.min())
    # Normalised scans have lost their zero. It lies a little below the darkest tissue.
    zero = darkest - 0.1 * (float(cells[covered].median()) - darkest) if darkest < 0 else 0.0
    logs = (cells - zero).log_().masked_fill_(~covered, torch.nan)
    gains = []
    for axis, (length, step) in enumerate(zip(channel.shape, steps, strict=True)):
        along = logs.movedim(axis, 0)
        rises = along[_TREND_LAG_CELLS:] - along[:-_TREND_LAG_CELLS]
        rises = rises[rises.isfinite()].sort().values
        middle = rises[len(rises) // 4 : len(rises) - len(rises) // 4]
        slope = middle.mean().nan_to_num_() / (_TREND_LAG_CELLS * step)
        gains.append(torch.arange(length, device=channel.device).sub(length / 2).mul_(-slope).exp_())
    result = (channel - zero).mul_(gains[0][:, None, None]).mul_(gains[1][:, None] * gains[2])
    return result.mul_(channel != 0) if zero else result


def uncovered(channel: Tensor, brain: Tensor) -> Tensor | None:
    """Where the brain lies outside this sequence's field of view, if it does. Thin patches of zeros are tissue."""
    zeros = channel == 0
    if (zeros & brain).count_nonzero() < _LEAST_GAP_SHARE * brain.count_nonzero():
        return None
    near_signal = ~zeros
    for _ in range(_GAP_DEPTH_VOXELS):
        near_signal = grow(near_signal)
    gap = brain & ~near_signal
    for _ in range(_GAP_DEPTH_VOXELS):
        gap = grow(gap)
    return gap & zeros
