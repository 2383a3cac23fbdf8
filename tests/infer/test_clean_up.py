"""The rules for pieces, against masks worked out by hand and against the scores that `evaluate` gives."""

import numpy as np
import pytest
from scipy import ndimage

from omtseg.config.schemes import GLIOMA
from omtseg.config.settings import PieceRule, PredictSettings
from omtseg.infer.clean_up_rules import RULES, USUAL_RULE, best_rule, scores_by_rule
from omtseg.infer.cleanup import Pieces, clean_up
from omtseg.metrics.region import score_region
from omtseg.metrics.rules import RULES as CHALLENGES

ROW = [1, 1, 3, 3, 2, 1, 3, 1, 0, 1, 1, 1, 0, 1, 0, 3, 3]
SURE = [0.6] * 9 + [0.6, 0.6, 0.6, 0, 0.99, 0, 0.99, 0.99]


def cleaned(**rules):
    labels, probabilities = np.array([[ROW]], np.uint8), np.tile(np.float32(SURE), (3, 1, 1, 1))
    removed = clean_up(labels, probabilities, GLIOMA, 60.0, PredictSettings(clean_up=rules))
    return "".join(map(str, labels.ravel())), removed.pieces, removed.voxels, removed.enhancing_voxels


def test_small_and_doubtful_pieces_go_but_the_largest_and_a_confident_small_lesion_stay():
    assert cleaned(WT=USUAL_RULE) == ("11332131000000033", 2, 4, 0)


def test_a_piece_of_an_inner_region_stays_in_the_region_around_it():
    assert cleaned(TC=USUAL_RULE) == ("11332111011101033", 0, 0, 1)
    assert cleaned(ET=PieceRule(min_confidence=0.75, largest_confidence=0.75)) == ("11222121011101033", 0, 0, 3)


@pytest.mark.parametrize("seed", range(4))
def test_each_rules_score_is_that_of_the_mask_that_it_leaves(seed):
    rng = np.random.default_rng(seed)
    one, other = (ndimage.gaussian_filter(rng.normal(size=(30, 30, 20)), 1.5) for _ in range(2))
    truth = one > np.quantile(one, 0.995) if seed else np.zeros(one.shape, bool)
    probability = (1 / (1 + np.exp(-(one + 0.6 * other - 0.23) * 60))).astype(np.float32)
    predicted = probability >= 0.5
    pieces = Pieces.of(predicted, probability)
    scores = scores_by_rule(predicted, probability, truth, 8.0, CHALLENGES["GLI"])
    assert len(set(scores)) > 2 or not seed
    for rule, score in list(zip(RULES, scores, strict=True))[::7]:
        expected = score_region(pieces.kept(rule, 8.0)[pieces.numbers], truth, (2, 2, 2))
        assert score == pytest.approx((expected.dice + expected.lesion_dice) / 2)


def test_one_case_does_not_move_the_rule_and_several_do():
    none, emptying = PieceRule(), RULES[-1]
    scores = np.full((9, len(RULES)), 0.7)
    scores[0, RULES.index(none)] = 1.0
    assert best_rule(scores, spares_largest=True) == USUAL_RULE
    scores[:4, RULES.index(none)] = 0.8
    scores[:, RULES.index(emptying)] = 0.9
    assert best_rule(scores, spares_largest=True) == none
    assert best_rule(scores, spares_largest=False) == emptying
