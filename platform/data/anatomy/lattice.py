"""The small copy of a case that the checks work on, so that they cost the same at any resolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.config.sequences import GLIOMA_SEQUENCES

Mask = NDArray[np.bool_]
Values = NDArray[np.float32]

LEAST_SAMPLES = 1000
_BRAIN_CELLS = 180_000  # an adult brain at 2 mm
_SAMPLES = 16_000
_BORDER_CELLS = 3
# How near to the background a blank cell is, as a share of bright tissue's height above it.
_BLANK = 0.1
_BLANK_IF_NORMALISED = 0.02  # tissue may lie at the same level, and only its texture differs


@dataclass(frozen=True, eq=False)
class Lattice:
    """Cells of about 2 mm in an adult. They scale with the brain, so a wrong voxel size misleads no other check."""

    names: tuple[str, ...]
    image: Values  # (C, I, J, K), NaN where a sequence does not cover the brain, with a border of NaN
    brain: Mask  # (I, J, K), without any faint halo
    cell_mm: NDArray[np.float64]

    @classmethod
    def of(
        cls, names: Sequence[str], image: Sequence[Values] | Values, brain: Mask, spacing_mm: Sequence[float]
    ) -> "Lattice":
        steps = cell_steps(brain, spacing_mm)
        inside = pick_cells(brain, steps)
        picked = [pick_cells(channel, steps) for channel in image]
        tissue = ~np.logical_and.reduce(dark_cells(picked, inside))
        if tissue.any():
            inside &= enclosed(tissue)
        cells = np.full((len(names), *np.add(inside.shape, 2 * _BORDER_CELLS)), np.nan, np.float32)
        within = (slice(_BORDER_CELLS, -_BORDER_CELLS),) * 3
        for channel, values, out in zip(image, picked, cells, strict=True):
            # What a sequence does not cover holds its background: zero, or the lowest value after normalisation.
            covered = inside & (values != 0) & (values != values.min(where=inside, initial=np.inf))
            means = _average_cells(channel, steps)
            np.copyto(out[within], means, where=covered & ~_blank_cells(means, inside))
        return cls(tuple(names), cells, np.pad(inside, _BORDER_CELLS), np.multiply(spacing_mm, steps, dtype=float))

    @cached_property
    def structural(self) -> "Lattice":
        """With only the `structural_channels`, and so without the holes of any other."""
        channels = structural_channels(self.names)
        if len(channels) == len(self.names):
            return self
        return replace(self, names=tuple(self.names[channel] for channel in channels), image=self.image[channels])

    @cached_property
    def covered(self) -> Mask:
        """(C, I, J, K)"""
        return ~np.isnan(self.image)

    @cached_property
    def centroids_mm(self) -> NDArray[np.float64]:
        """(C, 3): the middle of what each sequence covers."""
        centroids = [np.argwhere(covered[::2, ::2, ::2]).mean(axis=0) for covered in self.covered]
        return np.asarray(2 * self.cell_mm * centroids)

    @cached_property
    def strides(self) -> NDArray[np.intp]:
        """What a step along each axis adds to a flat index."""
        return np.array([math.prod(self.brain.shape[axis + 1 :]) for axis in range(3)])

    @cached_property
    def samples(self) -> NDArray[np.intp]:
        """Flat indices, spread evenly over what every sequence covers. The surface, which keeps fat, is left out."""
        inside = np.flatnonzero(eroded(eroded(np.logical_and.reduce(self.covered))))
        return inside[np.linspace(0, len(inside) - 1, min(len(inside), _SAMPLES)).astype(np.intp)]

    @cached_property
    def positions_mm(self) -> Values:
        """(3, N): where the samples are."""
        cells = np.array(np.unravel_index(self.samples, self.brain.shape))
        return np.asarray(cells * self.cell_mm[:, None], np.float32)

    @cached_property
    def values(self) -> Values:
        """(C, N): the samples, with a median of 0 and a distance of 1 from the 10th percentile to the 90th."""
        return self.scaled(self.samples)

    @cached_property
    def detail(self) -> Values:
        """(C, N): `values` less the mean of the six cells two steps away, which no bias field changes much."""
        around = [self.scaled(self.samples + step) for step in (*(2 * self.strides), *(-2 * self.strides))]
        return np.asarray(self.values - np.mean(around, axis=0))

    @cached_property
    def _centres_and_spreads(self) -> tuple[Values, Values]:
        sampled = self.image.reshape(len(self.names), -1).take(self.samples, axis=1)
        low, centre, high = np.array([percentiles(values, 10, 50, 90) for values in sampled], np.float32).T[..., None]
        return centre, np.where(high > low, high - low, np.float32(np.inf))

    def scaled(self, indices: NDArray[np.intp], channels: list[int] | slice = slice(None)) -> Values:
        """(C, N): the cells at flat `indices`, on the scale of `values`."""
        centre, spread = self._centres_and_spreads
        cells = self.image.reshape(len(self.names), -1)[channels].take(indices, axis=1, mode="clip")
        scaled = (cells - centre[channels]) / spread[channels]
        return np.asarray(scaled.clip(-10, 10))


def structural_channels(names: Sequence[str]) -> list[int]:
    """Those of FLAIR, T1, T1CE and T2, since a map such as ADC need show no anatomy. Without any of them, all."""
    return [channel for channel, name in enumerate(names) if name in GLIOMA_SEQUENCES] or list(range(len(names)))


def cell_steps(brain: Mask, spacing_mm: Sequence[float]) -> tuple[int, ...]:
    """The voxels to a cell, along each axis."""
    cell_mm = (np.count_nonzero(brain) * math.prod(spacing_mm) / _BRAIN_CELLS) ** (1 / 3)
    return tuple(min(max(round(cell_mm / mm), 1), size) for mm, size in zip(spacing_mm, brain.shape, strict=True))


def pick_cells(volume: NDArray[Any], steps: Sequence[int]) -> NDArray[Any]:
    """A copy of the first voxel of each whole cell."""
    spans = (slice(0, size - size % step, step) for size, step in zip(volume.shape, steps, strict=True))
    return volume[*spans].copy()


def _average_cells(volume: Values, steps: Sequence[int]) -> Values:
    """The mean of up to two voxels a cell along each axis."""
    for axis, step in enumerate(steps):
        if step > 1:
            along = volume.swapaxes(0, axis)
            end = len(along) - len(along) % step
            volume = along[:end:step] + along[step // 2 : end : step]
            volume *= 0.5
            volume = volume.swapaxes(0, axis)
    return volume


def _blank_cells(values: Values, inside: Mask) -> Mask:
    """Where a sequence holds only noise or ringing, in thick regions that open to the brain's surface.

    Ventricles can be as dark, but tissue encloses them. Sulci are open, but thin.
    """
    samples = _sampled(values, inside)
    if len(samples) < LEAST_SAMPLES:
        return np.zeros_like(inside)
    low, bright = percentiles(samples, 3)[0], _bright(samples)
    if low > -_BLANK * bright:
        faint = np.abs(values) < _BLANK * bright
    else:
        faint = np.minimum(np.abs(values), np.abs(values - low)) < _BLANK_IF_NORMALISED * (bright - low)
    faint &= inside
    thick = eroded(faint)
    if np.count_nonzero(thick) < 0.005 * np.count_nonzero(inside):
        return np.zeros_like(inside)
    return faint & dilated(dilated(thick & ~enclosed(eroded(inside & ~faint))))


def _sampled(values: NDArray[Any], inside: Mask) -> NDArray[Any]:
    samples: NDArray[Any] = values[inside]
    return samples[:: len(samples) // _SAMPLES + 1]


def _bright(samples: NDArray[Any]) -> float:
    """The level of bright tissue. It is sought above the mean, as a halo can outnumber it."""
    return percentiles(samples[samples >= min(samples.mean(dtype=float), samples.max())], 75)[0]


def dark_cells(image: Sequence[NDArray[Any]] | NDArray[Any], inside: Mask, *, has_air: bool = False) -> Mask:
    """(C, I, J, K): where each sequence is as dark as air, bone or the background.

    Normalised scans have lost their zero. What is darkest in them stands for it if `has_air`, and may else be tissue.
    """
    dark = np.ones((len(image), *inside.shape), bool)
    if inside.any():
        for channel, out in zip(image, dark, strict=True):
            samples = _sampled(channel, inside)
            darkest, bright = percentiles(samples, 0.5)[0], _bright(samples)
            zero, share = min(darkest, 0), 0.25 if has_air or darkest >= 0 else 0.12
            out[...] = (channel < zero + share * (bright - zero)) | ~inside
    return dark


def percentiles(values: NDArray[Any], *percents: float) -> list[float]:
    """By nearest rank. On samples this small, a vectorised sort is several times quicker than np.percentile."""
    ordered = np.sort(values)
    return [float(ordered[round(percent / 100 * (len(ordered) - 1))]) for percent in percents]


def correlation(one: NDArray[Any], other: NDArray[Any]) -> float:
    one, other = one - one.mean(), other - other.mean()
    scale = math.sqrt(float(one @ one) * float(other @ other))
    return float(one @ other) / scale if scale else 0.0


def eroded(mask: Mask) -> Mask:
    inner = mask.copy()
    for axis in range(3):
        source, target = mask.swapaxes(0, axis), inner.swapaxes(0, axis)
        target[1:-1] &= source[:-2] & source[2:]
        target[0] = target[-1] = False
    return inner


def dilated(mask: Mask) -> Mask:
    return ~eroded(~np.pad(mask, 1))[1:-1, 1:-1, 1:-1]


def enclosed(mask: Mask) -> Mask:
    """The voxels that have some of `mask` on both sides, along every axis."""
    between = np.ones_like(mask)
    for axis, size in enumerate(mask.shape):
        index = np.arange(size, dtype=np.int16).reshape([-1 if other == axis else 1 for other in range(3)])
        between &= index < (mask * (index + 1)).max(axis, keepdims=True)
        between &= size - index <= (mask * (size - index)).max(axis, keepdims=True)
    return between
