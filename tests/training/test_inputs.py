"""The midline, levelled intensities and degraded samples, against known shapes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from omtseg.data.case import read_case
from omtseg.data.find.discovery import find_cases
from omtseg.data.intensities import scaled, uncovered
from omtseg.data.midline import reflection_of
from omtseg.data.views.affine import rotation_by
from omtseg.infer.inference import Inference
from omtseg.training.augment import augment
from omtseg.training.degrading import slicing
from omtseg.training.samples import draw_sample, training_case, training_rows
from omtseg.training.transplant import with_second_lesion
from tests.training.test_feed import phase_of, stored


@pytest.fixture(scope="module")
def case(phantoms):
    return read_case(find_cases(str(phantoms)).cases[0], with_labels=True)


@pytest.mark.parametrize("degrees", [(0, 0, 0), (10, 12, -20), (-20, -18, 7)])
def test_the_midline_of_a_turned_head_is_found_on_any_voxels(degrees):
    spacing_mm, centre_mm, turn = np.array([2.0, 2.5, 3.0]), np.array([97, 104, 95]), rotation_by(degrees).numpy()
    x, y, z = np.moveaxis((np.moveaxis(np.indices((100, 84, 66)), 0, -1) * spacing_mm - centre_mm) @ turn, -1, 0)
    cerebrum = ((x / 65) ** 2 + (y / 85) ** 2 + (z / 50) ** 2 < 1) & (z > -25)
    brain = cerebrum | ((x / 45) ** 2 + ((y + 40) / 30) ** 2 + ((z + 40) / 30) ** 2 < 1)
    reflection = reflection_of(torch.from_numpy(brain), tuple(spacing_mm)).numpy()
    for right_mm in np.array([[40, 50, 10], [30, -50, -40]]):
        right, left = ((turn @ (right_mm * [side, 1, 1]) + centre_mm) / spacing_mm for side in (1, -1))
        assert np.linalg.norm(((reflection @ [*right, 1])[:3] - left) * spacing_mm) < 4


def test_levelling_removes_a_ramp_whatever_its_direction(case):
    brain, clean = torch.from_numpy(case.brain), torch.from_numpy(case.image[0])
    ramp = torch.from_numpy(np.tensordot([0.02, -0.015, 0.01], np.indices(clean.shape), 1)).exp().float()
    plain, biased = (scaled(image, brain, "levelled", case.spacing_mm)[brain] for image in (clean, clean * ramp))
    torch.testing.assert_close(biased, plain, atol=1e-3, rtol=0)
    assert (scaled(clean * ramp, brain, "robust", case.spacing_mm)[brain] - plain).abs().max() > 1


def test_a_cut_field_of_view_is_a_gap_and_scattered_zeros_are_not(case):
    brain, image = torch.from_numpy(case.brain), torch.from_numpy(case.image[0]).clone()
    image[::4, ::4, ::2] = 0
    assert not uncovered(image, brain)[brain].any()
    image[..., 25:] = 0
    gap = uncovered(image, brain)
    assert gap[..., 25:][brain[..., 25:]].float().mean() > 0.97
    assert not gap[..., :24].any()


@pytest.mark.parametrize("thickness", [1.0, 2.5, 7.0])
def test_thick_slices_keep_a_ramp_and_blur_a_spike(thickness):
    matrix, ramp = slicing(60, thickness, 0.3), np.arange(60.0)
    np.testing.assert_allclose(matrix.sum(1), 1)
    np.testing.assert_allclose((matrix @ ramp)[15:45], ramp[15:45], atol=0.1)
    assert matrix[:, 30].max() <= 1 / thickness + 1e-9


@pytest.mark.parametrize("seed", range(3))
def test_a_second_lesion_looks_like_its_classes_and_leaves_the_first_alone(case, tmp_path, seed):
    before = stored(phase_of(omt__size=16), case, tmp_path)
    after = with_second_lesion(before, np.random.default_rng(seed))
    first, second = before.labels > 0, after.labels != before.labels
    assert torch.equal(after.image[first], before.image[first])
    assert 0 < second.sum() < first.sum() / 4 and not (first & second).any()
    flair = [image[..., 0][where].float().median() for image, where in ((before.image, first), (after.image, second))]
    assert flair[1] > 0.6 * flair[0] > before.image[..., 0][second].float().median()


def test_a_mirrored_sample_shows_what_prediction_does(case):
    phase = phase_of(omt__size=48, network__mirrored=True, augment__orientations="none")
    inference = Inference.start(case, [phase], 1)
    inference.project()
    held = training_case(phase, [row for _, row in training_rows(phase, inference.scan, case, None, 0)])
    sample = draw_sample(phase, held.to(torch.device("cpu")), 0, np.random.default_rng(0))[0].flatten(0, 2).T
    correlations = np.corrcoef(sample, inference.cubes[0].values.flatten(1).float())[:8, 8:]
    assert (correlations.argmax(1) == np.arange(8)).all()


@pytest.mark.parametrize("fresh", [False, True])
def test_a_hidden_sequence_reaches_neither_a_sample_nor_its_map(case, fresh):
    """FLAIR is made another image, and so is all that Net0 found with its help. Samples without it must not change."""
    varied = {f"augment__{name}": 0.6 for name in ("missing", "thick_slices", "contrast", "noise")}
    phase = phase_of(omt__size=16, view__phases=2, network__mirrored=True, train__fresh_views=fresh, **varied)
    tumour = torch.from_numpy(case.labels > 0).float()
    other = replace(case, image=np.concatenate([case.image[:1] ** 2, case.image[1:]]))

    def samples(case, with_flair):
        alone = {0: with_flair, 1: tumour, 2: tumour.roll(3, 0), 3: tumour.roll(3, 1)}
        rows = training_rows(phase, Inference.start(case, [phase], 1).scan, case, with_flair, 0, alone)
        held = replace(training_case(phase, [row for _, row in rows]), widest_mm=0).to(torch.device("cpu"))
        drawn = (draw_sample(phase, held, seed, np.random.default_rng(seed))[0] for seed in range(14))
        return [augment(image, seed, phase.augment, mirrored=True) for seed, image in enumerate(drawn)]

    pairs = list(zip(samples(case, tumour), samples(other, tumour.flip(0)), strict=True))
    lacks_flair = [not one[..., ::4].any() for one, _ in pairs]
    assert 2 <= sum(lacks_flair) <= 10
    assert [torch.equal(*pair) for pair in pairs] == lacks_flair
