"""Whether one sequence is a copy of another, even after it was moved, blurred or given noise."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from omtseg.data.anatomy.findings import Finding
from omtseg.data.anatomy.lattice import LEAST_SAMPLES, Lattice, correlation

_LEAST_CORRELATION = 0.5  # an inverted contrast has the same structure, but is no copy
_CLEAR_CORRELATION = 0.99
_CLEAR_DETAIL_CORRELATION = 0.86
_COPY_OWN_SHARE = 0.06
_CLEAR_OWN_SHARE = 0.01
_LINES = 6000
_AXES = np.eye(3, dtype=int)
_FILTER_CELLS = np.array(
    [(0, 0, 0), *_AXES, *-_AXES, *(2 * _AXES), *(-2 * _AXES)]
    + [cell for cell in itertools.product((-1, 0, 1), repeat=3) if np.count_nonzero(cell) > 1]
)


def check_copies(lattice: Lattice) -> Iterator[Finding]:
    if len(lattice.samples) < LEAST_SAMPLES:
        return
    for one, other in itertools.combinations(range(len(lattice.names)), 2):
        overall, detail = (correlation(samples[one], samples[other]) for samples in (lattice.values, lattice.detail))
        if overall < _LEAST_CORRELATION:
            continue
        share = own_share(lattice, one, other)
        clear = share < _CLEAR_OWN_SHARE or (overall > _CLEAR_CORRELATION and detail > _CLEAR_DETAIL_CORRELATION)
        if clear or share < _COPY_OWN_SHARE:
            pair = lattice.names[one], lattice.names[other]
            reason = f"{' and '.join(pair)} are nearly the same scan"
            yield Finding(reason, "Replace the copy with the missing sequence.", pair, clear)


def own_share(lattice: Lattice, one: int, other: int) -> float:
    """The share of one sequence's structure that no linear filter of the other gives, whichever way round is less.

    The filter is fitted by least squares. It can blur, and shift by a few millimetres. Its shift and its gain vary
    linearly with position, for a slight turn and a bias field. Structure is the mean of (x₂ − x₀)(x₃ − x₁) over lines
    of four cells, to which white noise adds nothing.
    """
    every = max(len(lattice.samples) // _LINES, 1)
    samples, positions_mm = lattice.samples[::every], lattice.positions_mm[:, ::every]
    lines = samples + np.outer((-1, 0, 1, 2), np.resize(lattice.strides, len(samples)))
    cells = (_FILTER_CELLS @ lattice.strides)[:, None, None] + lines
    around = lattice.scaled(cells.ravel(), [one, other]).reshape(2, *cells.shape)
    differences = around[:, :, 2:] - around[:, :, :2]  # (sequence, filter cell, 2, line)
    covered = ~np.isnan(differences).any(axis=(0, 1, 2))
    if np.count_nonzero(covered) < LEAST_SAMPLES / 2:
        return 1.0
    differences, positions_mm = differences[..., covered].astype(float), positions_mm[:, covered]
    positions = (positions_mm - positions_mm.mean(axis=1, keepdims=True)) / positions_mm.std(axis=1).mean()
    shares = [1.0]
    for source, target in (differences, differences[::-1]):
        varying = np.concatenate([source[:1], source[1:4] - source[4:7]])[:, None] * positions[:, None]
        terms = np.concatenate([source, *varying]).reshape(-1, target[0].size)
        fitted = np.linalg.lstsq(terms @ terms.T, terms @ target[0].ravel())[0] @ terms
        if (structure := _structure(target[0])) > 0:
            shares.append(_structure(target[0] - fitted.reshape(2, -1)) / structure)
    return min(shares)


def _structure(differences: NDArray[np.float64]) -> float:
    return float(differences[0] @ differences[1])
