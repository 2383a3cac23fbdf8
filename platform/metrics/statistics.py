"""Means with bootstrap intervals, for one set of scores or the difference between two."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

RESAMPLES = 10_000
# Resamples are drawn this many at a time, which bounds the memory for large studies.
_BATCH = 500
MAX_DRAWN_SINGLY = 5000
_BINS = 128


@dataclass(frozen=True)
class Summary:
    """`low` and `high` bound the 95% interval of the mean. One value has no interval."""

    mean: float
    median: float
    low: float | None
    high: float | None


def summarise(values: ArrayLike) -> Summary:
    """The mean, the median and the percentile bootstrap interval of the mean. The order of values does not matter."""
    sample = np.sort(np.asarray(values, float))
    if not sample.size:
        raise ValueError("There are no values to summarise.")
    low = high = None
    if sample.size > 1:
        resample = _resampled_means if sample.size <= MAX_DRAWN_SINGLY else _binned_means
        means = resample(sample, np.random.default_rng(0))
        low, high = (float(bound) for bound in np.percentile(means, (2.5, 97.5)))
    return Summary(float(sample.mean()), float(np.median(sample)), low, high)


def _resampled_means(sample: NDArray[np.float64], random: np.random.Generator) -> NDArray[np.float64]:
    batches = (random.integers(sample.size, size=(_BATCH, sample.size)) for _ in range(RESAMPLES // _BATCH))
    return np.concatenate([sample[drawn].mean(axis=1) for drawn in batches])


def _binned_means(sample: NDArray[np.float64], random: np.random.Generator) -> NDArray[np.float64]:
    """The resampled means of a sorted sample, in a time that does not grow with its size.

    The values fall into bins of equal width. A resample's counts c of the bins are multinomial, and only its sum within
    each bin is approximated, as normal with c times the bin's mean and variance. The means so have the bootstrap's own
    mean and variance, and keep the skew that a few outliers give them.
    """
    edges = np.linspace(sample[0], sample[-1], _BINS + 1)[1:-1]
    bins = [values for values in np.split(sample, np.searchsorted(sample, edges)) if values.size]
    sizes, means, variances = np.array([(values.size, values.mean(), values.var()) for values in bins]).T
    counts = random.multinomial(sample.size, sizes / sample.size, size=RESAMPLES)
    sums = random.normal(counts @ means, np.sqrt(counts @ variances))
    return np.asarray(np.clip(sums / sample.size, sample[0], sample[-1]))


def paired_difference(first: ArrayLike, second: ArrayLike) -> Summary:
    """The summary of first − second, where both list the same cases in one order. Cases are resampled as pairs."""
    if np.shape(first) != np.shape(second):
        raise ValueError(f"{np.size(first)} scores cannot be paired with {np.size(second)}.")
    return summarise(np.subtract(first, second))
