"""Lesions' volumes, diameters and places, against shapes whose sizes are known."""

import itertools

import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from omtseg.config.schemes import GLIOMA, SCHEMES
from omtseg.infer import lesions
from omtseg.infer.lesions import Probability, centre_of_brain_mm, measure_lesions, review_lesions
from omtseg.metrics.diameters import largest_cross, longest_diameter_mm

OEDEMA, NECROSIS, ENHANCING, CAVITY = 1, 2, 3, 4
TILT = Rotation.from_euler("xyz", (20, -12, 25), degrees=True).as_matrix()
GRIDS = {
    "1 mm": np.eye(3),
    "thick slices": np.diag([0.6, 0.9, 3.0]),
    "oblique": TILT @ np.diag([0.8, 1.1, 2.0]),
    "sheared": np.array([[1, 0, 0], [0, 1, 0.8], [0, 0, 2.0]]),
}


def grid(axes_mm, side_mm=76):
    """The affine of a grid around the origin, and each voxel's place (I, J, K, 3)."""
    shape = np.ceil(side_mm / np.linalg.norm(axes_mm, axis=0)).astype(int)
    affine = from_matvec(axes_mm, -axes_mm @ (shape / 2 - 0.3))
    return affine, apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))


def ellipsoid(places_mm, radii_mm, centre_mm=(0, 0, 0), turn=None):
    return np.square((places_mm - centre_mm) @ (np.eye(3) if turn is None else turn) / radii_mm).sum(axis=-1) <= 1


@pytest.mark.parametrize("name", GRIDS)
def test_an_ellipsoid_with_an_enhancing_rim_on_any_grid(name):
    affine, places_mm = grid(GRIDS[name])
    # The rim's longest two axes lie in the slices, askew to their rows.
    turn = (TILT if name == "oblique" else np.eye(3)) @ Rotation.from_euler("z", 35, degrees=True).as_matrix()
    labels = np.zeros(places_mm.shape[:3], np.uint8)
    radii_mm = {OEDEMA: (24, 20, 30), ENHANCING: (20, 12, 10), NECROSIS: (16, 8, 6)}
    for index, radii in radii_mm.items():
        labels[ellipsoid(places_mm, radii, (2, -3, 1), turn)] = index
    (row,) = measure_lesions(labels, affine, GLIOMA).rows
    whole, core, necrosis = (4 / 3 * np.pi * np.prod(radii) / 1000 for radii in radii_mm.values())
    assert [row["wt_ml"], row["tc_ml"], row["et_ml"]] == pytest.approx([whole, core, core - necrosis], rel=0.04)
    assert 60 - 2 <= row["longest_mm"] <= 60
    assert 40 - 1.2 <= row["rano_long_mm"] <= 40 and 24 - 1.2 <= row["rano_short_mm"] <= 24.5
    assert row["rano_measurable"] and "side" not in row
    assert [row["x_mm"], row["y_mm"], row["z_mm"]] == pytest.approx([2, -3, 1], abs=0.2)


@pytest.mark.parametrize("seed", range(8))
def test_the_longest_diameter_is_the_greatest_of_all_distances(seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr("omtseg.metrics.diameters._MOST_POINTS_WITHOUT_HULL", 5 if seed % 2 else 1000)
    inside = random.random((9, 7, 1 if seed < 2 else 8)) < 0.3
    axes_mm = TILT @ np.diag(random.uniform(0.4, 5, 3))
    assert longest_diameter_mm(inside, axes_mm) == pytest.approx(pdist(np.argwhere(inside) @ axes_mm.T).max())


def test_the_largest_cross_of_a_stack_is_that_of_its_best_slice():
    _, places_mm = grid(np.eye(3), 40)
    shape = ellipsoid(places_mm, (18, 3, 2), (0, 0, 4)) | ellipsoid(places_mm, (9, 8, 7), (0, 0, -4), TILT)
    slices = [shape[:, :, [k]] for k in range(shape.shape[2]) if shape[:, :, k].any()]
    crosses = [largest_cross(plane, plane, np.eye(3)) for plane in slices]
    best = largest_cross(shape, shape, np.eye(3))
    assert best == max(crosses, key=lambda cross: cross.product_mm2)
    assert best.long_mm < 18 < max(cross.long_mm for cross in crosses)


def test_a_diameter_does_not_cross_a_cavity_or_join_two_nodules():
    affine, places_mm = grid(np.eye(3), 50)
    rim = ENHANCING * ellipsoid(places_mm, (20, 20, 20)).astype(np.uint8)
    rim[ellipsoid(places_mm, (18, 18, 18))] = CAVITY
    rim[np.abs(places_mm[..., 2]) > 8] = 0
    (row,) = measure_lesions(rim, affine, SCHEMES["brats2024"]).rows
    assert row["rano_long_mm"] < 22 and not row["rano_measurable"]  # the longest chord in a 2 mm wall is 17.4 mm

    pair = OEDEMA * ellipsoid(places_mm, (24, 12, 12)).astype(np.uint8)
    pair[ellipsoid(places_mm, (7, 7, 7), (12, 0, 0)) | ellipsoid(places_mm, (4, 4, 4), (-12, 0, 0))] = ENHANCING
    (row,) = measure_lesions(pair, affine, GLIOMA).rows
    assert (row["rano_long_mm"], row["rano_short_mm"]) == pytest.approx((13.5, 13.5), abs=0.6)


@pytest.mark.parametrize("axes_mm", [2 * np.eye(3), TILT @ np.diag([2, 2, 3])])
def test_lesions_come_largest_first_with_their_side_and_confidence(axes_mm):
    affine, places_mm = grid(axes_mm, 130)
    in_head_mm = places_mm @ (axes_mm / np.linalg.norm(axes_mm, axis=0)) - (5, 0, 0)
    labels, values = np.zeros(places_mm.shape[:3], np.uint8), np.zeros(places_mm.shape[:3], np.float32)
    for radius, centre, value in ((8, (-12, -45, -30), 0.6), (12, (30, 25, 0), 0.7), (6, (0, 0, 0), 0.95)):
        inside = ellipsoid(in_head_mm, (radius,) * 3, centre)
        labels[inside], values[inside] = OEDEMA, value
    centre_mm = centre_of_brain_mm(ellipsoid(in_head_mm, (55, 60, 50)), affine)
    probability = Probability(values[::-1], affine @ from_matvec(np.diag([-1, 1, 1]), (len(values) - 1, 0, 0)))
    found = measure_lesions(labels, affine, GLIOMA, brain_centre_mm=centre_mm, probability=probability)
    assert [(row["lesion"], row["side"], row["position"], row["confidence"]) for row in found.rows] == [
        (1, "right", "anterior", 0.7),
        (2, "left", "posterior inferior", 0.6),
        (3, "both", "central", 0.95),
    ]
    (reason,) = review_lesions(found)
    assert reason.startswith("lesion 2 (2.") and "left posterior inferior" in reason


def test_single_voxels_and_regions_that_were_not_assessed(monkeypatch):
    labels = np.zeros((8, 8, 8), np.uint8)
    assert measure_lesions(labels, np.eye(4), GLIOMA).count == 0
    for voxel in ((1, 1, 1), *itertools.product((0, 7), repeat=3)):
        labels[voxel] = ENHANCING
    monkeypatch.setattr(lesions, "MAX_LESIONS", 3)
    found = measure_lesions(labels, np.diag([2.0, 2, 5, 1]), GLIOMA)
    assert (found.count, [row["wt_ml"] for row in found.rows]) == (8, [0.04, 0.02, 0.02])
    assert (found.rows[1]["longest_mm"], found.rows[1]["rano_product_mm2"]) == (2, 4)
    row = measure_lesions(labels, np.eye(4), GLIOMA, not_assessed=["ET"]).rows[0]
    assert row["et_ml"] is None and "rano_long_mm" not in row
    row = measure_lesions(labels, np.eye(4), GLIOMA, not_assessed=["WT"]).rows[0]
    assert row["wt_ml"] is None and row["rano_long_mm"] == 1
