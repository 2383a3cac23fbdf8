import itertools

import numpy as np
import pytest
from scipy import stats

from omtseg.metrics import statistics
from omtseg.metrics.statistics import MIN_PATIENTS, holm, paired_difference, signed_rank_p, summarise

SCORES = np.random.default_rng(1).beta(8, 2, 60)
# Twenty patients with one to five scans, which are much alike.
VISITS = np.random.default_rng(3).integers(1, 6, 20)
PATIENTS = np.repeat([f"p{at}" for at in range(20)], VISITS).tolist()
REPEATED = np.repeat(SCORES[:20], VISITS) + np.random.default_rng(4).normal(0, 0.01, len(PATIENTS))


def test_the_summary_agrees_with_scipy():
    expected = stats.bootstrap((SCORES,), np.mean, method="percentile", rng=5).confidence_interval
    summary = summarise(SCORES)
    assert (summary.low, summary.high) == pytest.approx(expected, abs=0.002)
    assert (summary.mean, summary.sd) == pytest.approx((stats.tmean(SCORES), stats.tstd(SCORES)))
    assert (summary.q1, summary.median, summary.q3) == pytest.approx(stats.scoreatpercentile(SCORES, (25, 50, 75)))


@pytest.mark.parametrize("most_drawn, tolerance", [(5000, 0.003), (10, 0.01)])
def test_a_patients_scans_are_resampled_together(most_drawn, tolerance, monkeypatch):
    monkeypatch.setattr(statistics, "MAX_DRAWN_SINGLY", most_drawn)
    sums = np.add.reduceat(REPEATED, np.cumsum(VISITS) - VISITS)
    expected = stats.bootstrap(
        (sums, VISITS), lambda s, n, axis: s.sum(axis) / n.sum(axis), paired=True, method="percentile", rng=5
    ).confidence_interval
    together, apart = summarise(REPEATED, PATIENTS), summarise(REPEATED)
    assert (together.low, together.high) == pytest.approx(tuple(expected), abs=tolerance)
    assert together.high - together.low > 1.5 * (apart.high - apart.low)


def test_the_order_of_cases_changes_nothing():
    assert summarise(SCORES) == summarise(SCORES[::-1])
    assert vars(summarise(REPEATED, PATIENTS)) == pytest.approx(vars(summarise(REPEATED[::-1], PATIENTS[::-1])))


def test_a_handful_of_patients_has_no_interval_and_no_test_however_many_scans():
    few = [f"p{at % (MIN_PATIENTS - 1)}" for at in range(SCORES.size)]
    assert (
        summarise(SCORES, few).low is summarise(SCORES[: MIN_PATIENTS - 1]).high is signed_rank_p(SCORES, few) is None
    )
    assert summarise(SCORES[:MIN_PATIENTS]).low and signed_rank_p(SCORES[:MIN_PATIENTS])
    assert summarise([0.5]).sd is None


def test_pairing_finds_a_lead_that_separate_intervals_hide():
    better = SCORES + np.random.default_rng(2).normal(0.01, 0.005, SCORES.size)
    assert summarise(better).low < summarise(SCORES).high
    expected = stats.bootstrap(
        (better, SCORES), lambda a, b, axis: (a - b).mean(axis), paired=True, method="percentile", rng=5
    ).confidence_interval
    difference = paired_difference(better, SCORES)
    assert (difference.low, difference.high) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_the_p_value_is_the_share_of_sign_patterns_that_are_as_extreme(seed):
    differences = np.random.default_rng(seed).normal(0.5, 1, 11)
    ranks = stats.rankdata(abs(differences))
    sums = np.array(list(itertools.product((-1, 1), repeat=11))) @ ranks
    exact = np.mean(abs(sums) >= abs(np.sign(differences) @ ranks))
    assert signed_rank_p(differences) == pytest.approx(exact)
    assert signed_rank_p([*differences, 0, 0]) == pytest.approx(exact)
    assert signed_rank_p(np.tile(differences, 3), [f"p{at}" for at in range(11)] * 3) == pytest.approx(exact)


def test_the_p_value_with_ties_agrees_with_scipy_and_equal_models_do_not_differ():
    first, second = np.random.default_rng(0).integers(0, 10, (2, 70))
    assert signed_rank_p(first / 10 - second / 10) == pytest.approx(stats.wilcoxon(first, second).pvalue)
    assert signed_rank_p(np.zeros(12)) == 1


@pytest.mark.parametrize("seed", range(5))
def test_holms_correction_is_the_closed_bonferroni_test(seed):
    p = (np.random.default_rng(seed).random(6) ** 3).round(2).tolist()
    families = [family for size in range(1, 7) for family in itertools.combinations(range(6), size)]
    closed = [min(1, max(len(f) * min(p[i] for i in f) for f in families if at in f)) for at in range(6)]
    assert holm(p) == pytest.approx(closed)


def test_empty_and_unpaired_scores_are_refused():
    with pytest.raises(ValueError, match="no values"):
        summarise([])
    with pytest.raises(ValueError, match="paired"):
        paired_difference([1, 2], [1])
