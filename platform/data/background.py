"""Tell the brain from a background that is not one constant: NaN, noise, the ringing of splines, or several levels.

`is_plain` looks along a few hundred lines, so a scan with a constant background pays almost nothing. Thresholds are
shares of the contrast between tissue and background, so the scale of the intensities does not matter.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.data.frame import occupied_box

_LINES_APART_MM = 12.0
_SAMPLES_APART_MM = 2.0
_FAINT = 0.04  # a median outermost voxel below this share of the contrast is no tissue
_RINGING = 0.08  # above the bright lobes of cubic and quintic splines and of windowed sincs
_FLAT = 0.002
_FLAT_SAMPLES = 6
_NOISE_SIGMAS = 4.0
_LEAST_BRAIN_MM3 = 3e5
_LEAST_PIECE_SHARE = 0.01


def is_plain(boxed: NDArray[Any], corner: Any, spacing_mm: Sequence[float]) -> bool:
    """Whether all that differs from `corner` seems to be tissue. `boxed` is the smallest box around it."""
    # A brain is round, so it leaves the corners of its box empty.
    if (boxed[np.ix_([0, -1], [0, -1], [0, -1])] != corner).any():
        return False
    with np.errstate(all="ignore"):
        lines = _lines(boxed, spacing_mm, _LINES_APART_MM).astype(float) - float(corner)
        return bool(np.isfinite(lines).all()) and not _has_faint_rim(lines, lines != 0) and not _has_level_rim(lines)


def find_tissue(volume: NDArray[np.float32], spacing_mm: Sequence[float]) -> tuple[NDArray[np.bool_], float] | None:
    """Where the tissue is, and the one value to stand for the background. None if no brain stands out from it."""
    finite = np.isfinite(volume)
    samples = _lines(volume, spacing_mm, _LINES_APART_MM / 2, _SAMPLES_APART_MM).astype(float)
    samples[~np.isfinite(samples)] = np.nan
    if np.isnan(samples).all():
        return None
    levels, tolerance = _levels(samples)
    floor, sigma = _noise(samples, levels, tolerance)
    if sigma:
        levels.append(floor)
    tissue = finite.copy()
    for level in levels:
        tissue &= np.abs(volume - np.float32(level)) > tolerance
    floor = floor if sigma else min(levels, default=0.0)
    heights = volume - np.float32(floor)
    if sigma:
        tissue &= np.abs(heights) > _NOISE_SIGMAS * sigma
    box = occupied_box(tissue, False)
    if box is None:
        return None
    body = np.zeros_like(tissue)
    body[box] = _body(tissue[box], heights[box], spacing_mm, sigma, has_seams=len(levels) > 1 and tolerance > 0)
    body &= finite & (heights != 0)
    if np.count_nonzero(body) * math.prod(spacing_mm) < _LEAST_BRAIN_MM3:
        return None
    return body, floor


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

    tissue = _large_pieces(tissue)
    lines, inside = (_lines(array, spacing_mm, _LINES_APART_MM / 2) for array in (heights, tissue))
    if not inside.any():
        return tissue
    contrast = _contrast(lines[inside])
    strong = lines[inside & (np.abs(lines) > _RINGING * contrast)]
    # After z-scoring within the brain, tissue lies on both sides of the background. Otherwise only ringing is below it.
    two_sided = np.mean(strong < 0) > 0.2
    if _NOISE_SIGMAS * sigma > _FAINT * contrast and not two_sided:
        # Noise hides dark tissue in single voxels, but not in the mean of 27.
        means = ndimage.uniform_filter(np.nan_to_num(heights, posinf=0, neginf=0), 3)
        tissue |= ndimage.binary_erosion(means > max(2 * sigma, _RINGING * contrast), border_value=1) & (
            heights > sigma
        )
        tissue &= heights > 0
    if _has_faint_rim(lines, inside) or (np.mean(_outermost(lines, inside) < 0) > 0.2 and not two_sided):
        tissue &= (np.abs(heights) if two_sided else heights) > _RINGING * contrast
    if has_seams:
        # Interpolation leaves thin sheets of other values between two levels.
        solid = _large_pieces(ndimage.minimum_filter(_filled(tissue), 3))
        tissue &= ndimage.maximum_filter(solid, 5)
    return _filled(_large_pieces(tissue))


def _levels(samples: NDArray[np.float64]) -> tuple[list[float], float]:
    """The values of wide flat areas that reach the ends of the lines, and how far voxels stray from them."""
    low, high = np.nanpercentile(samples, (0.5, 99.5))
    tolerance = _FLAT * (high - low)
    runs = np.lib.stride_tricks.sliding_window_view(samples, min(_FLAT_SAMPLES, samples.shape[1]), axis=1)
    flat = runs[..., runs.shape[2] // 2][np.ptp(runs, axis=2) <= tolerance]
    levels: list[float] = []
    rest, exact = ~np.isnan(samples), True
    while len(flat) > 0.001 * samples.size:
        values, counts = np.unique(flat, return_counts=True)
        starts, stops = (np.searchsorted(values, values + sign * tolerance, "left") for sign in (-1, 1))
        totals = np.cumsum([0, *counts])
        centre = values[np.argmax(totals[np.maximum(stops, starts + 1)] - totals[starts])]
        near = np.abs(flat - centre) <= 2 * tolerance
        level, members, flat = float(np.median(flat[near])), flat[near], flat[~near]
        at_level = np.abs(samples - level) <= tolerance
        # Flat tissue, such as saturated fluid, lies deep among other values.
        if len(members) > 0.001 * samples.size and _outermost(at_level, rest).mean() > 0.05:
            levels.append(level)
            exact &= bool(np.mean(members == level) > 0.99)
            rest &= ~at_level
            if not rest.any():
                break
    # A lone level that is not exact is left to `_noise` and to the test of the rim, which keep more dark tissue.
    if not exact and len(levels) == 1:
        exact = True
    return levels, 0.0 if exact else tolerance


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


def _has_faint_rim(heights: NDArray[Any], inside: NDArray[np.bool_]) -> bool:
    if not inside.any():
        return False
    return bool(np.median(np.abs(_outermost(heights, inside))) < _FAINT * _contrast(heights[inside]))


def _has_level_rim(heights: NDArray[Any]) -> bool:
    """Whether many lines begin or end in one value, as they do in a second level of background."""
    _, counts = np.unique(_outermost(heights, heights != 0), return_counts=True)
    return bool(counts.max(initial=0) > max(0.2 * counts.sum(), 20))


def _contrast(heights: NDArray[Any]) -> float:
    """The height of bright tissue, however much of `heights` is nearly background."""
    ordered = np.sort(np.abs(heights))
    tissue = ordered[np.searchsorted(ordered, 0.1 * ordered[int(0.98 * len(ordered))]) :]
    return float(tissue[int(0.75 * len(tissue))])


def _outermost(lines: NDArray[Any], inside: NDArray[np.bool_]) -> NDArray[Any]:
    """Each line's first and last value that is `inside`."""
    (crossing,) = np.nonzero(inside.any(axis=1))
    first, from_end = inside[crossing].argmax(axis=1), inside[crossing, ::-1].argmax(axis=1)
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


def _filled(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """`mask` with its holes. One labelling is several times quicker than ndimage.binary_fill_holes."""
    from scipy import ndimage

    gaps, _ = ndimage.label(~np.pad(mask, 1))
    return (gaps != gaps[0, 0, 0])[1:-1, 1:-1, 1:-1]  # type: ignore[no-any-return]
