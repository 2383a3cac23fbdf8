"""Whether a bias field makes parts of the brain far brighter than others."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from omtseg.data.anatomy.findings import Finding
from omtseg.data.anatomy.lattice import LEAST_SAMPLES, Lattice, percentiles

_STRONG_BIAS = 0.66
_STRONG_SHARED_BIAS = 0.6
_BIAS_SAMPLES = 3000


def check_bias(lattice: Lattice) -> Iterator[Finding]:
    if len(lattice.samples) < LEAST_SAMPLES:
        return
    strengths = dict(zip(lattice.names, bias_strengths(lattice), strict=True))
    # Anatomy can pass for a trend in one sequence, but hardly in several at once.
    shared = len(strengths) > 2 and np.mean(list(strengths.values())) > _STRONG_SHARED_BIAS
    least = _STRONG_SHARED_BIAS if shared else _STRONG_BIAS
    if biased := tuple(name for name, strength in strengths.items() if strength > least):
        ratio = np.exp(max(strengths.values()))
        reason = (
            f"a strong bias field makes parts of the brain {ratio:.1f} times as bright as others in {', '.join(biased)}"
        )
        yield Finding(reason, "Correct it with N4.", biased)


def bias_strengths(lattice: Lattice) -> list[float]:
    """For each sequence, how much a quadratic trend in log intensity rises from its 5th percentile to its 95th.

    The trend is fitted twice: to the intensities, which a large tumour misleads, and to their local differences,
    which the border of white matter misleads. The lesser rise counts.
    """
    every = max(len(lattice.samples) // _BIAS_SAMPLES, 1)
    samples, positions_mm = lattice.samples[::every], lattice.positions_mm[:, ::every].astype(float)
    centre_mm, radius_mm = positions_mm.mean(axis=1, keepdims=True), positions_mm.std(axis=1).mean()

    def quadratic(offset_mm: NDArray[np.float64]) -> NDArray[np.float64]:
        linear = [np.ones(len(samples)), *((positions_mm + offset_mm[:, None] - centre_mm) / radius_mm)]
        return np.array([a * b for a, b in itertools.combinations_with_replacement(linear, 2)])

    terms = quadratic(np.zeros(3))
    differences = np.hstack([quadratic(step) - quadratic(-step) for step in 2 * np.diag(lattice.cell_mm)])
    reach = 2 * lattice.strides[:, None]
    strengths = []
    for channel in lattice.image:
        values = channel.take([samples, *(samples + reach), *(samples - reach)]).astype(float)
        # Normalised scans have lost their zero. It lies somewhat below the darkest tissue.
        darkest, median = values.min(), percentiles(values[0], 50)[0]
        zero = darkest - 0.6 * (median - darkest) if darkest <= 0 else 0
        logs = np.log(np.maximum(values - zero, np.finfo(float).tiny))
        fits = _robust_fit(terms, logs[0]), _robust_fit(differences, (logs[1:4] - logs[4:]).ravel())
        strengths.append(min(float(np.ptp(percentiles(fit @ terms, 5, 95))) for fit in fits))
    return strengths


def _robust_fit(terms: NDArray[np.float64], values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The coefficients of (T, N) `terms`, by least squares reweighted as for Cauchy's distribution."""
    residuals = values - percentiles(values, 50)[0]
    for _ in range(6):
        weighted = terms / (1 + np.square(residuals / (percentiles(np.abs(residuals), 50)[0] + 1e-3)))
        coefficients = np.linalg.lstsq(weighted @ terms.T, weighted @ values)[0]
        residuals = values - coefficients @ terms
    return np.asarray(coefficients, np.float64)
