import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import cdist

from omtseg.errors import InputError
from omtseg.metrics import dice
from omtseg.metrics.hausdorff import hd95
from omtseg.metrics.lesions import dilate
from omtseg.metrics.region import score_region
from omtseg.metrics.rules import RULES, rule_for_case, rule_named
from omtseg.metrics.surfels import areas_mm2, block_codes

MM = (1.0, 1.0, 1.0)
quick = settings(max_examples=40, derandomize=True, deadline=None)
seeds = st.integers(0, 2**32 - 1)
spacings = st.tuples(*[st.floats(0.5, 4)] * 3)


def boxes(*parts, shape=(64, 64, 64)):
    mask = np.zeros(shape, bool)
    for part in parts:
        mask[part] = True
    return mask


def blobs(seed, shape, share=0.1):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1)
    return field > np.quantile(field, 1 - share)


def test_counts_of_two_overlapping_boxes():
    predicted, truth = boxes(np.s_[15:35, 10:20, 10:20]), boxes(np.s_[10:20, 10:20, 10:20])
    scores = score_region(predicted, truth, MM)
    assert scores.dice == dice(predicted, truth) == pytest.approx(1 / 3)
    assert (scores.sensitivity, scores.precision) == (0.5, 0.25)
    assert scores.specificity == pytest.approx(1 - 1500 / (64**3 - 1000))


def test_dice_takes_any_non_zero_value_as_inside():
    assert dice(np.array([1, 2, 0]), np.array([2, 1, 0])) == 1


def test_shapes_never_broadcast():
    with pytest.raises(ValueError, match="shapes"):
        dice(np.ones((4, 4, 1)), np.ones((4, 4, 4)))
    with pytest.raises(ValueError, match="shapes"):
        score_region(np.ones((4, 4, 1), bool), np.ones((4, 4, 4), bool), MM)


def test_empty_masks():
    empty, full = boxes(), boxes(np.s_[10:20, 10:20, 10:20])
    both, missed, false = (score_region(a, b, MM) for a, b in ((empty, empty), (empty, full), (full, empty)))
    assert (both.dice, both.hd95, both.lesion_dice, both.lesion_hd95, both.sensitivity) == (1, 0, 1, 0, 1)
    for scores in (missed, false):
        assert (scores.dice, scores.hd95, scores.lesion_dice, scores.lesion_hd95, scores.precision) == (
            0,
            374,
            0,
            374,
            0,
        )
    assert (missed.lesions_missed, missed.lesions_false, false.lesions_missed, false.lesions_false) == (1, 0, 0, 1)


def test_hd95_follows_the_organisers_where_libraries_disagree():
    truth = boxes(np.s_[10:30, 10:30, 10:30])
    assert hd95(truth | boxes(np.s_[50:56, 50:56, 50:56]), truth, MM) == pytest.approx(38.8458, abs=1e-4)


def test_one_voxel_is_an_octahedron():
    assert areas_mm2(MM)[block_codes(np.ones((1, 1, 1), bool))].sum() == pytest.approx(3**0.5)


@pytest.mark.parametrize("spacing", [MM, (0.7, 1.3, 3.0)])
def test_derived_areas_equal_monais_table(spacing):
    from monai.metrics.utils import get_code_to_measure_table

    their_codes = [int(f"{code:08b}"[::-1], 2) for code in range(256)]
    np.testing.assert_allclose(areas_mm2(spacing), get_code_to_measure_table(spacing)[0][their_codes], atol=1e-5)


@quick
@given(seeds, spacings, st.tuples(*[st.integers(1, 11)] * 3), st.sampled_from([0.02, 0.2, 0.9]))
def test_hd95_equals_a_search_over_all_pairs(seed, spacing, shape, share):
    shape = (*shape[:2], shape[2] + 3)
    a, b = blobs(seed, shape, share), blobs(seed + 1, shape)
    codes = [block_codes(mask) for mask in (a, b)]
    distances = cdist(*(np.argwhere(code) * spacing for code in codes))
    expected = max(
        np.percentile(distances.min(axis), 95, weights=areas_mm2(spacing)[code[code > 0]], method="inverted_cdf")
        for axis, code in zip((1, 0), codes, strict=True)
    )
    assert hd95(a, b, spacing) == pytest.approx(expected, abs=1e-4)


@quick
@given(seeds, st.integers(1, 3))
def test_dilation_equals_scipys(seed, steps):
    mask = np.random.default_rng(seed).random((9, 12, 15)) < 0.004
    expected = ndimage.binary_dilation(mask, ndimage.generate_binary_structure(3, 2), steps)
    np.testing.assert_array_equal(dilate(mask, steps), expected)


@quick
@given(seeds, spacings, st.sampled_from(list(RULES.values())))
def test_lesion_scores_equal_the_rule_followed_literally(seed, spacing, rule):
    truth, predicted = blobs(seed, (18, 22, 26), 0.01), blobs(seed + 1, (18, 22, 26), 0.03)
    element, touching = ndimage.generate_binary_structure(3, 2), np.ones((3, 3, 3))
    lesions, lesion_count = ndimage.label(ndimage.binary_dilation(truth, element, rule.dilation), touching)
    components, component_count = ndimage.label(predicted, touching)
    false, pairs = set(range(1, component_count + 1)), []
    for label in range(1, lesion_count + 1):
        lesion = truth & (lesions == label)
        matched = set(components[ndimage.binary_dilation(lesion, element, rule.dilation)]) - {0}
        false -= matched
        if lesion.sum() * np.prod(spacing) > rule.ignored_mm3:
            pairs.append((np.isin(components, list(matched)), lesion))

    scores = score_region(predicted, truth, spacing, rule)
    count = len(pairs) + len(false)
    assert scores.lesion_dice == pytest.approx(sum(dice(*pair) for pair in pairs) / count)
    assert scores.lesion_hd95 == pytest.approx((sum(hd95(*pair, spacing) for pair in pairs) + 374 * len(false)) / count)
    found = sum(union.any() for union, _ in pairs)
    assert (scores.lesions_found, scores.lesions_missed, scores.lesions_false) == (
        found,
        len(pairs) - found,
        len(false),
    )


def test_a_lesion_of_exactly_the_limit_is_ignored_with_what_touches_it():
    large, small = np.s_[5:15, 5:15, 5:15], np.s_[40:45, 40:45, 40:42]
    truth, predicted = boxes(large, small), boxes(large, np.s_[46, 42, 41])
    scores = score_region(predicted, truth, (1.0000001, 1.0, 1.0))
    assert (scores.lesion_dice, scores.lesions_found, scores.lesions_missed, scores.lesions_false) == (1, 1, 0, 0)
    by_met = score_region(predicted, truth, MM, RULES["MET"])
    assert (by_met.lesion_dice, by_met.lesions_missed, by_met.lesions_false) == (pytest.approx(1 / 3), 1, 1)


def test_thousands_of_specks_each_count():
    truth = boxes(np.s_[:10, :10, :10])
    scores = score_region(truth | boxes(np.s_[20::2, ::2, ::2]), truth, MM)
    assert scores.lesions_false == 22 * 32 * 32
    assert scores.lesion_dice == pytest.approx(1 / (1 + 22 * 32 * 32))


def test_rules_come_from_the_id_or_the_name():
    names = ["BraTS-MET-00630-001", "brats-men-00001-000", "BraTS2021_00002", "helmet-met-1"]
    assert [rule_for_case(name).name for name in names] == ["BraTS-MET", "BraTS-MEN", "BraTS-GLI", "BraTS-GLI"]
    assert rule_named("met") == rule_named("BraTS-MET") == RULES["MET"]
    with pytest.raises(InputError, match="GLI, SSA"):
        rule_named("2024")
