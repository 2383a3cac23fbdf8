"""Summaries with bootstrap intervals, and paired tests. The scans of one patient count as one observation."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

RESAMPLES = 10_000
# A few values show too little of their distribution, above all its rare failures, for a bootstrap to mean much.
MIN_PATIENTS = 10
# Resamples are drawn this many at a time, which bounds the memory for large studies.
_BATCH = 100
MAX_DRAWN_SINGLY = 5000
_BINS = 128


@dataclass(frozen=True, kw_only=True)
class Summary:
    """`low` and `high` bound the 95% interval of the mean, which takes MIN_PATIENTS. `sd` takes two values."""

    mean: float
    median: float
    low: float | None
    high: float | None
    sd: float | None
    q1: float
    q3: float


def summarise(values: ArrayLike, patients: Sequence[str] | None = None) -> Summary:
    """The mean with its percentile bootstrap interval, the sample SD, and the linearly interpolated quartiles.

    A resample draws whole patients, each with all of their values. The order of the values does not matter.
    """
    sample = np.sort(np.asarray(values, float))
    if not sample.size:
        raise ValueError("There are no values to summarise.")
    sums, counts = _by_patient(values, patients)
    low = high = None
    if sums.size >= MIN_PATIENTS:
        means = np.clip(_resampled_means(sums, counts), sample[0], sample[-1])
        low, high = np.percentile(means, (2.5, 97.5)).tolist()
    q1, median, q3 = np.percentile(sample, (25, 50, 75)).tolist()
    sd = float(sample.std(ddof=1)) if sample.size > 1 else None
    return Summary(mean=float(sample.mean()), median=median, low=low, high=high, sd=sd, q1=q1, q3=q3)


def paired_difference(first: ArrayLike, second: ArrayLike, patients: Sequence[str] | None = None) -> Summary:
    """The summary of first − second, where both list the same cases in one order. Cases are resampled as pairs."""
    if np.shape(first) != np.shape(second):
        raise ValueError(f"{np.size(first)} scores cannot be paired with {np.size(second)}.")
    return summarise(np.subtract(first, second), patients)


def signed_rank_p(differences: ArrayLike, patients: Sequence[str] | None = None) -> float | None:
    """The two-sided p of Wilcoxon's signed-rank test on each patient's mean difference. None below MIN_PATIENTS."""
    from scipy import stats  # slow to import

    sums, counts = _by_patient(differences, patients)
    if sums.size < MIN_PATIENTS:
        return None
    means = (sums / counts).round(12)  # subtraction leaves noise that would break ties
    return float(stats.wilcoxon(means[means != 0]).pvalue) if means.any() else 1.0


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjusted p-values: of m in rising order, the i-th becomes max over j ≤ i of min(1, (m − j + 1) p_j).

    Example:
        >>> holm([0.25, 0.0625, 0.125])
        [0.25, 0.1875, 0.25]
    """
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(p_values), 0, -1))
    return [min(float(p), 1.0) for p in adjusted]


def _by_patient(values: ArrayLike, patients: Sequence[str] | None) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The sum and the number of each patient's values, in rising order."""
    sample = np.asarray(values, float)
    owners = np.arange(sample.size) if patients is None else np.unique(patients, return_inverse=True)[1]
    sums, counts = np.bincount(owners, sample).astype(float), np.bincount(owners).astype(float)
    order = np.lexsort((counts, sums))
    return sums[order], counts[order]


def _resampled_means(sums: NDArray[np.float64], counts: NDArray[np.float64]) -> NDArray[np.float64]:
    """Σ sums / Σ counts over each resample of the patients."""
    if sums.size > MAX_DRAWN_SINGLY:
        # For so many patients the ratio is as good as linear, which makes it a plain mean of these values.
        mean = sums.sum() / counts.sum()
        return _binned_means(np.sort(mean + (sums - mean * counts) / counts.mean()), np.random.default_rng(0))
    columns = np.stack([sums, counts], axis=1)
    totals = np.concatenate([batch.astype(float) @ columns for batch in _times_drawn(sums.size)])
    return np.asarray(totals[:, 0] / totals[:, 1])


@functools.lru_cache(maxsize=1)
def _times_drawn(patients: int) -> list[NDArray[np.uint8]]:
    """How often each resample draws each patient, in batches (_BATCH, patients). A table's rows share these draws."""
    random, starts = np.random.default_rng(0), np.arange(_BATCH)[:, None] * patients
    batches = (starts + random.integers(patients, size=(_BATCH, patients)) for _ in range(RESAMPLES // _BATCH))
    return [np.bincount(drawn.ravel(), minlength=drawn.size).astype(np.uint8).reshape(drawn.shape) for drawn in batches]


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
    return np.asarray(sums / sample.size)
