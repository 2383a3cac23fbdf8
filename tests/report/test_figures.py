import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from omtseg.config.schemes import GLIOMA, SCHEMES, build_task
from omtseg.report.colours import class_colours, error_colours
from omtseg.report.cube import cube_picture
from omtseg.report.figures import PANEL_PX, case_figure

SHAPE, SPACING = (100, 50, 25), (1.0, 2.0, 4.0)
OWN = build_task("own", {"lesion": 1, "rim": 7})


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"), int)


def panels(data):
    image = pixels(data)
    return np.split(image, image.shape[1] // PANEL_PX, axis=1)


def painted(image, colour):
    return np.abs(image - colour).max(axis=2) < 25


def box(part, labels=1):
    mask = np.zeros(SHAPE, np.uint8)
    mask[part] = labels
    return mask


def test_a_right_front_upper_tumour_is_drawn_there_and_to_scale():
    # A 20 mm cube whose centre is 70, 80 and 86 mm into a 100 mm volume.
    labels = box(np.s_[60:80, 35:45, 19:24], 3)
    expected_mm = [(20, 14), (30, 14), (30, 20)]
    for panel, centre_mm in zip(panels(case_figure(np.ones(SHAPE), SPACING, GLIOMA, labels)), expected_mm, strict=True):
        rows, columns = np.nonzero(panel[..., 0] - panel[..., 2] > 110)
        assert np.array([columns.mean(), rows.mean()]) * 100 / PANEL_PX == pytest.approx(centre_mm, abs=1)
        assert np.array([np.ptp(columns), np.ptp(rows)]) * 100 / PANEL_PX == pytest.approx((20, 20), abs=1.5)


@pytest.mark.parametrize(
    ("task", "predicted", "true", "name"),
    [
        (GLIOMA, 1, 0, "false tumour"),
        (GLIOMA, 0, 3, "missed tumour"),
        (GLIOMA, 3, 1, "false core or enhancement"),
        (GLIOMA, 2, 3, "missed core or enhancement"),
        (GLIOMA, 2, 2, "correct core"),
        (SCHEMES["brats2024"], 4, 4, "correct cavity"),
        (SCHEMES["brats2024"], 4, 3, "wrong class"),
        (OWN, 1, 2, "wrong class"),
        (OWN, 2, 2, "correct lesion or rim"),
        (SCHEMES["binary"], 0, 1, "missed tumour"),
    ],
)
def test_each_kind_of_error_has_its_own_colour(task, predicted, true, name):
    part = np.s_[20:70, 10:35, 5:18]
    image = pixels(case_figure(None, SPACING, task, box(part, predicted), truth=box(part, true)))
    assert [other for other, colour in error_colours(task).legend.items() if painted(image, colour).mean() > 0.05] == [
        name
    ]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.tuples(*[st.integers(1, 9)] * 3), st.sampled_from([0, -1, np.nan]), st.integers(0, 3), st.booleans())
def test_tiny_blank_and_broken_volumes_are_still_drawn(shape, value, labels, with_cube):
    cube = np.full((4, 4, 4), value) if with_cube else None
    figure = case_figure(np.full(shape, value), SPACING, GLIOMA, np.full(shape, labels, np.uint8), cube=cube)
    assert len(panels(figure)) == 3 + with_cube


def test_the_cube_picture_shows_the_magnification_of_its_map():
    axis = np.linspace(-1, 1, 32)
    # Slope 1/2 at the centre, so that a small central tumour has four times the area in the cube.
    cube_to_voxel = np.stack(np.meshgrid(*[31.5 + 31.5 * (axis + axis**3) / 2] * 3, indexing="ij"))
    labels = (np.linalg.norm(np.indices((64, 64, 64)) - 31.5, axis=0) < 5).view(np.uint8)
    cube_labels = labels[tuple(np.rint(cube_to_voxel).astype(int))]
    brain, cube = np.ones((64, 64, 64)), np.ones((32, 32, 32))

    image = pixels(
        cube_picture(brain, (1, 1, 1), cube, cube_to_voxel, task=GLIOMA, labels=labels, cube_labels=cube_labels)
    )[90:650]
    left, right = np.split((image[..., 1] - image[..., 0] > 45) & (image[..., 1] > image[..., 2]), 2, axis=1)
    assert 3 < right.sum() / left.sum() < 5
    bare = pixels(cube_picture(brain, (1, 1, 1), cube, cube_to_voxel))
    assert not painted(bare, class_colours(GLIOMA)["oedema"]).any()
