"""Means with bootstrap intervals, for one set of scores or the difference between two."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 10_000
# Resamples are drawn this many at a time, which bounds the memory for large studies.
_BATCH = 500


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
        random = np.random.default_rng(0)
        means = [
            sample[random.integers(sample.size, size=(_BATCH, sample.size))].mean(axis=1)
            for _ in range(RESAMPLES // _BATCH)
        ]
        low, high = (float(bound) for bound in np.percentile(means, (2.5, 97.5)))
    return Summary(float(sample.mean()), float(np.median(sample)), low, high)


def paired_difference(first: ArrayLike, second: ArrayLike) -> Summary:
    """The summary of first − second, where both list the same cases in one order. Cases are resampled as pairs."""
    if np.shape(first) != np.shape(second):
        raise ValueError(f"{np.size(first)} scores cannot be paired with {np.size(second)}.")
    return summarise(np.subtract(first, second))
