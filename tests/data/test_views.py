import numpy as np
import pytest
import scipy.stats
import torch

from omtseg.config import layers
from omtseg.config.schemes import GLIOMA
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.config.settings import Settings
from omtseg.data.case import read_case
from omtseg.data.find.discovery import find_cases
from omtseg.data.scan import Scan
from omtseg.data.views import VIEWS
from omtseg.data.views.affine import rotation_by
from omtseg.metrics import dice
from omtseg.models.phase import phases_of
from omtseg.training.samples import training_rows, varied_tumour
from tests.s3 import s3_bucket, s3_server  # noqa: F401


@pytest.fixture(scope="module")
def case(phantoms):
    return read_case(find_cases(str(phantoms)).cases[0], with_labels=True)


def main_phase(changes=None):
    return phases_of(layers.apply(Settings(), changes or {}), GLIOMA.with_sequences(GLIOMA_SEQUENCES))[-1]


def view_of(name, **more):
    return main_phase({"view.name": name, "omt.size": 48, "view.window": 32, **more}).view


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("rotation", [None, rotation_by([20, -25, 10])])
def test_a_tumour_survives_the_way_there_and_back(case, name, rotation):
    view, scan, tumour = view_of(name), Scan.of(case, "zscore"), torch.from_numpy(case.labels > 0)
    placement = view.place(scan, tumour if view.magnifies else None, 1.75, rotation)
    # With the identity for a network, the view's own windows and slices must rebuild its input.
    cube = view.infer(torch.clone, placement.to_cube(tumour[None]).float(), stride=16)
    assert (
        dice(
            (
                view.restore(
                    {"brain": scan.brain, "spacing_mm": torch.tensor(scan.spacing_mm), **view.stored(placement, scan)}
                ).to_brain(cube)[0]
                >= 0.5
            ).numpy(),
            tumour.numpy(),
        )
        > 0.93
    )


def test_patches_keep_voxels_whole_and_pad_small_volumes(case):
    scan = Scan.of(case, "zscore")
    placement = view_of("patches", **{"view.window": 64}).place(scan, None, 0)
    cube = placement.to_cube(scan.image)
    assert min(cube.shape[1:]) >= 64
    torch.testing.assert_close(placement.to_brain(cube), scan.image, atol=1e-3, rtol=0)


@pytest.mark.parametrize("scaling", ["zscore", "robust", "minmax", "equalise"])
def test_scaling_ignores_the_scanners_gain_and_survives_a_constant_channel(case, scaling):
    from dataclasses import replace

    image = case.image * 8
    image[1] = case.brain
    plain, other = Scan.of(case, scaling).image, Scan.of(replace(case, image=image), scaling).image
    torch.testing.assert_close(other[0], plain[0])
    assert other.isfinite().all()
    inside = plain[0][case.brain]
    low, high = np.percentile(inside, (10, 90))
    normal_spread = (high - low) / (scipy.stats.norm.ppf(0.9) - scipy.stats.norm.ppf(0.1))
    measured = {"zscore": (inside.mean(), inside.std()), "robust": (inside.median(), normal_spread)}
    assert measured.get(scaling, (inside.min(), inside.max())) == pytest.approx((0, 1), abs=0.01)


def test_the_label_never_shapes_a_cube(case):
    from dataclasses import replace

    phase = main_phase({"omt.size": 16, "omt.gammas": [1, 2], "view.rotation_degrees": 30})
    scan = Scan.of(case, "zscore")
    one, other = (
        [row for _, row in training_rows(phase, scan, labelled, scan.equalised**8, seed=1)]
        for labelled in (case, replace(case, labels=case.labels[::-1].copy()))
    )
    assert len(one) > 2 and not torch.equal(one[0].pop("labels"), other[0].pop("labels"))
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def test_a_varied_tumour_never_wraps_round_the_grid():
    probability = torch.zeros(20, 20, 20)
    probability[:4, :4, -4:] = 1
    masks = [varied_tumour(probability, (1, 1, 1), np.random.default_rng(seed)) for seed in range(40)]
    assert not any(mask[15:].any() or mask[:, 15:].any() or mask[..., :5].any() for mask in masks)
    assert len({int(mask.sum()) for mask in masks}) > 5
