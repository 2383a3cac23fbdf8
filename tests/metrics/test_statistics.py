import numpy as np
import pytest
from scipy import stats

from omtseg.metrics.statistics import Summary, paired_difference, summarise

SCORES = np.random.default_rng(1).beta(8, 2, 60)


def test_the_interval_agrees_with_scipys_bootstrap():
    expected = stats.bootstrap((SCORES,), np.mean, method="percentile", random_state=5).confidence_interval
    summary = summarise(SCORES)
    assert (summary.low, summary.high) == pytest.approx(expected, abs=0.002)
    assert (summary.mean, summary.median) == pytest.approx((SCORES.mean(), np.median(SCORES)))


def test_the_order_of_cases_changes_nothing():
    assert summarise(SCORES) == summarise(SCORES[::-1])


def test_one_case_has_no_interval():
    assert summarise([0.5]) == Summary(0.5, 0.5, None, None)


def test_pairing_finds_a_lead_that_separate_intervals_hide():
    better = SCORES + np.random.default_rng(2).normal(0.01, 0.005, SCORES.size)
    assert summarise(better).low < summarise(SCORES).high
    difference = paired_difference(better, SCORES)
    assert 0 < difference.low < difference.mean < difference.high < 0.02


def test_empty_and_unpaired_scores_are_refused():
    with pytest.raises(ValueError, match="no values"):
        summarise([])
    with pytest.raises(ValueError, match="paired"):
        paired_difference([1, 2], [1])
