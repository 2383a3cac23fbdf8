"""Tell the brain from a background that is not one constant: NaN, noise, the ringing of splines, or several levels.

`is_plain` looks along a few hundred lines, so a scan with a constant background pays almost nothing. Thresholds are
shares of the contrast between tissue and background, so the scale of the intensities does not matter.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.metrics.boxes import bounding_box

_LINES_APART_MM = 12.0
_SAMPLES_APART_MM = 2.0
_VANISHING = 0.005
_FAINT = 0.08
_RINGING = 0.08  # above the bright lobes of cubic and quintic splines and of windowed sincs
_SPILL = 0.4  # of the brightest neighbour
_FLAT = 0.002
_FLAT_SAMPLES = 6
_NOISE_SIGMAS = 4.0
_BRAIN_RANGE_MM3 = (3e5, 2.3e6)
_LEAST_PIECE_SHARE = 0.05


def is_plain(boxed: NDArray[Any], corner: Any, spacing_mm: Sequence[float]) -> bool:
    """Whether all that differs from `corner` seems to be tissue. `boxed` is the smallest box around it."""
    # A brain is round, so it leaves the corners of its box empty.
    if (boxed[np.ix_([0, -1], [0, -1], [0, -1])] != corner).any():
        return False
    with np.errstate(all="ignore"):
        lines = _lines(boxed, spacing_mm, _LINES_APART_MM).astype(float) - float(corner)
        if not np.isfinite(lines).all() or _rings(lines, lines != 0):
            return False
    foreground_mm3 = np.count_nonzero(lines) / lines.size * boxed.size * math.prod(spacing_mm)
    return bool(foreground_mm3 < _BRAIN_RANGE_MM3[1])


def find_tissue(
    volume: NDArray[np.float32], spacing_mm: Sequence[float], *, averaged: bool = False
) -> tuple[NDArray[np.bool_], float] | None:
    """Where the tissue is, and the one value to stand for the background. None if no brain stands out from it."""
    finite = np.isfinite(volume)
    samples = _lines(volume, spacing_mm, _LINES_APART_MM / 2, _SAMPLES_APART_MM).astype(float)
    samples[~np.isfinite(samples)] = np.nan
    if np.isnan(samples).all():
        return None
    flat = _FLAT * float(np.ptp(np.nanpercentile(samples, (0.5, 99.5))))
    levels, tolerance = _levels(volume, samples, flat)
    floor, sigma = _noise(samples, levels, tolerance)
    if sigma:
        levels.append(floor)
    else:
        floor = min(levels, default=0.0)
    tissue = finite.copy()
    for level in levels:
        # A step between two levels rings too, if it was resampled.
        margin = max(tolerance, 2 * _RINGING * np.ptp(levels)) if tolerance else 0
        tissue &= np.abs(volume - np.float32(level)) > margin
    heights = volume - np.float32(floor)
    if sigma:
        tissue &= np.abs(heights) > max(_NOISE_SIGMAS * sigma, min(2 * _NOISE_SIGMAS * sigma, flat))
    box = bounding_box(tissue, False)
    if box is None:
        return None
    body = np.zeros_like(tissue)
    body[box] = _body(
        tissue[box], heights[box], spacing_mm, sigma, has_seams=len(levels) > 1 and (averaged or tolerance > 0)
    )
    body &= finite & (heights != 0)
    # A whole head is left as it is, for the checks by anatomy to find its skull.
    is_brain = _BRAIN_RANGE_MM3[0] < np.count_nonzero(body) * math.prod(spacing_mm) < _BRAIN_RANGE_MM3[1]
    is_untidy = len(levels) > 1 or sigma or not finite.all() or _rings(samples - floor, samples != floor)
    return (body, floor) if is_brain and is_untidy else None


def _body(
    tissue: NDArray[np.bool_],
    heights: NDArray[np.float32],
    spacing_mm: Sequence[float],
    sigma: float,
    *,
    has_seams: bool,
) -> NDArray[np.bool_]:
    """`tissue` without its faint rim, stray specks or holes. `heights` are intensities above the background."""
    from scipy import ndimage  # only such scans pay for the import

    if has_seams:
        # Interpolation leaves thin sheets of other values between two levels.
        tissue &= ndimage.maximum_filter(_large_pieces(ndimage.minimum_filter(tissue, 3)), 7)
    tissue = _large_pieces(tissue)
    lines, inside = (_lines(array, spacing_mm, _LINES_APART_MM / 2) for array in (heights, tissue))
    if not inside.any():
        return tissue
    contrast = _contrast(lines[inside])
    strong = lines[inside & (np.abs(lines) > _RINGING * contrast)]
    # After z-scoring within the brain, tissue lies on both sides of the background. Otherwise only ringing is below it.
    two_sided = np.mean(strong < 0) > 0.2
    if _NOISE_SIGMAS * sigma > _FAINT * contrast / 2 and not two_sided:
        # Noise hides dark tissue in single voxels, but not in the mean of 27.
        means = ndimage.uniform_filter(np.nan_to_num(heights, posinf=0, neginf=0), 3)
        tissue |= ndimage.binary_erosion(means > max(2 * sigma, _RINGING * contrast), border_value=1) & (
            heights > sigma
        )
        tissue &= heights > 0
    if _rings(lines, inside) or (np.mean(_outermost(lines, inside) < 0) > 0.2 and not two_sided):
        sizes = np.nan_to_num(np.abs(heights) if two_sided else heights, posinf=0, neginf=0)
        tissue &= sizes > _RINGING * contrast
        if two_sided:
            # Tissue of middling brightness equals the background, and can be told only by what surrounds it.
            tissue |= ndimage.binary_closing(tissue, np.ones((3, 3, 3)))
        tissue = filled(_large_pieces(tissue))
        # Resampling also spills part of each edge voxel outwards, which would darken the scale of intensities.
        is_rim = ~ndimage.minimum_filter(tissue, 3, mode="nearest")
        tissue &= ~(is_rim & (sizes < _SPILL * ndimage.maximum_filter(sizes, 3)))
    return filled(_large_pieces(tissue))


def _levels(volume: NDArray[np.float32], samples: NDArray[np.float64], tolerance: float) -> tuple[list[float], float]:
    """The values of flat areas on the outside, and how far their voxels stray. That is 0 unless they were resampled."""
    levels = []
    for axis, end in itertools.product(range(3), (0, -1)):
        face = np.moveaxis(volume, axis, 0)[end]
        middle = float(np.sort(face, axis=None)[face.size // 2])
        if math.isfinite(middle) and np.mean(face == middle) > 0.5 and middle not in levels:
            levels.append(middle)
    areas = _flat_areas(samples, tolerance)
    rest, exact = ~np.isnan(samples), True
    for level in levels:
        rest &= np.abs(samples - level) > tolerance
    # Peel from the outside in. Flat tissue, such as saturated fluid, lies deep among other values and is not reached.
    for area in areas * len(areas):
        level = float(np.median(area))
        at_level = rest & (np.abs(samples - level) <= tolerance)
        others = samples[rest & ~at_level]
        is_dark = at_level.any() and len(others) and level < np.percentile(others, 90)  # unlike a scalp
        if is_dark and max(_outermost(at_level, rest, depth).mean() for depth in (0, _FLAT_SAMPLES)) > 0.2:
            levels.append(level)
            rest &= ~at_level
    for area in areas:
        if any(abs(np.median(area) - level) <= tolerance for level in levels):
            exact &= bool(np.ptp(area) == 0)
    # A lone level that is not exact is left to `_noise` and to the test for ringing, which keep more dark tissue.
    return levels, 0.0 if exact or np.ptp(levels) <= 2 * tolerance else tolerance


def _flat_areas(samples: NDArray[np.float64], tolerance: float) -> list[NDArray[np.float64]]:
    """The samples amid runs of nearly one value, grouped by that value. Small groups are left out."""
    runs = np.lib.stride_tricks.sliding_window_view(samples, min(_FLAT_SAMPLES, samples.shape[1]), axis=1)
    flat = np.sort(runs[..., runs.shape[2] // 2][np.ptp(runs, axis=2) <= tolerance])
    groups = np.split(flat, np.flatnonzero(np.diff(flat) > tolerance) + 1)
    return [group for group in groups if len(group) > 0.002 * samples.size]


def _noise(samples: NDArray[np.float64], levels: list[float], tolerance: float) -> tuple[float, float]:
    """The centre and the standard deviation of a noisy background. The latter is 0 if there is none."""
    rest = ~np.isnan(samples)
    for level in levels:
        rest &= np.abs(samples - level) > tolerance
    if not rest.any():
        return 0.0, 0.0
    outermost = _outermost(samples, rest)
    centre, upper = np.percentile(outermost, (50, 84))
    sigma = max(upper - centre, float(np.std(np.clip(outermost, *np.percentile(outermost, (5, 95))))))
    values = samples[rest]
    # Noise fills a wide space, and tissue stands far above it. A brain's own surface does neither.
    is_noise = np.abs(values - centre) <= _NOISE_SIGMAS * sigma
    if is_noise.mean() < 0.2 or is_noise.all() or _contrast(values[~is_noise] - centre) < 8 * sigma:
        return 0.0, 0.0
    return float(centre), float(sigma)


def _rings(heights: NDArray[Any], inside: NDArray[np.bool_]) -> bool:
    """Whether the outermost values are ringing or noise: faint, and unlike the dark rim that stripping can leave.

    They are then either vanishingly small, or often below the background, or often apart from what follows them.
    """
    if not inside.any():
        return False
    rim = _outermost(heights, inside)
    share = np.median(np.abs(rim)) / _contrast(heights[inside])
    detached = np.mean(~_outermost(inside, inside, depth=1))
    return bool(share < _VANISHING or (share < _FAINT and max(np.mean(rim < 0), detached) > 0.2))


def _contrast(heights: NDArray[Any]) -> float:
    """The height of bright tissue, however much of `heights` is nearly background."""
    ordered = np.sort(np.abs(heights))
    tissue = ordered[np.searchsorted(ordered, 0.1 * ordered[int(0.98 * len(ordered))]) :]
    return float(tissue[int(0.75 * len(tissue))])


def _outermost(lines: NDArray[Any], inside: NDArray[np.bool_], depth: int = 0) -> NDArray[Any]:
    """Each line's first and last value that is `inside`, or the value `depth` samples further in."""
    (crossing,) = np.nonzero(inside.any(axis=1))
    first, from_end = (
        np.minimum(inside[crossing, ::direction].argmax(axis=1) + depth, lines.shape[1] - 1) for direction in (1, -1)
    )
    return np.concatenate([lines[crossing, first], lines[crossing, -1 - from_end]])


def _lines(volume: NDArray[Any], spacing_mm: Sequence[float], apart_mm: float, along_mm: float = 0.0) -> NDArray[Any]:
    """(lines, samples) along the first axis, which is from left to right, and so within a slice of most scans."""
    along, *apart = (
        max(round(mm / size), 1) for mm, size in zip((along_mm, apart_mm, apart_mm), spacing_mm, strict=True)
    )
    sampled = volume[::along, :: apart[0], :: apart[1]].T
    return sampled.reshape(-1, sampled.shape[2])


def _large_pieces(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    from scipy import ndimage

    pieces, _ = ndimage.label(mask)
    sizes = np.bincount(pieces[mask], minlength=1)
    return (sizes > _LEAST_PIECE_SHARE * sizes.max())[pieces]  # type: ignore[no-any-return]


def filled(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """`mask` with its holes. One labelling is several times quicker than ndimage.binary_fill_holes."""
    from scipy import ndimage

    gaps, _ = ndimage.label(~np.pad(mask, 1))
    return (gaps != gaps[0, 0, 0])[1:-1, 1:-1, 1:-1]  # type: ignore[no-any-return]
