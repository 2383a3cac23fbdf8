import base64
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.affines import from_matvec
from PIL import Image
from scipy import ndimage

from omtseg.config.schemes import GLIOMA, SCHEMES, build_task
from omtseg.infer.lesions import measure_lesions
from omtseg.report.colours import class_colours, error_colours
from omtseg.report.cube import cube_picture
from omtseg.report.figures import CUBE_LEGEND, case_figure, lesion_centres
from omtseg.report.picture_file import decode
from omtseg.report.planes import MAX_NUMBERED, Pieces, Tour
from omtseg.report.registration import Registration
from omtseg.storage.damage import is_broken

SHAPE, SPACING = (100, 50, 25), (1.0, 2.0, 4.0)
OWN = build_task("own", {"lesion": 1, "rim": 7})
FLAT = {"flair": np.ones(SHAPE)}


def pixels(data, mode="RGB"):
    return np.asarray(
        Image.open(io.BytesIO(base64.b64decode(data) if isinstance(data, str) else data)).convert(mode), int
    )


def painted(image, colour):
    return np.abs(image[..., :3] - colour).max(axis=2) < 25


def box(part, labels=1):
    mask = np.zeros(SHAPE, np.uint8)
    mask[part] = labels
    return mask


def test_a_right_front_upper_tumour_is_drawn_there_and_to_scale():
    # A 20 mm cube whose centre is 70, 80 and 86 mm into a 100 mm volume.
    labels = box(np.s_[60:80, 35:45, 19:24], 3)
    picture = decode(case_figure({"flair": 1.0 + labels}, SPACING, GLIOMA, labels))
    expected = {"axial": ("RL", (30, 20)), "coronal": ("RL", (30, 14)), "sagittal": ("AP", (20, 14))}
    assert [view.caption for view in picture.views] == list(expected)
    for view, (sides, centre_mm) in zip(picture.views, expected.values(), strict=True):
        assert view.sides == sides
        for shown in (pixels(view.overlay, "RGBA")[..., 3] > 0, pixels(view.scans, "L") > 127):
            points_mm = (np.argwhere(shown)[:, ::-1] + 0.5) * 100 / len(shown)
            assert points_mm.mean(axis=0) == pytest.approx(centre_mm, abs=0.6)
            assert np.ptp(points_mm, axis=0) == pytest.approx((20, 20), abs=1.5)


@pytest.mark.parametrize(
    ("given_scans", "names"),
    [("t2 t1ce t1 flair", ["FLAIR", "T1CE"]), ("t1 t2", ["T2", "T1"]), ("adc", ["ADC"]), ("", [""])],
)
def test_a_view_has_a_panel_for_the_best_sequences_that_there_are(given_scans, names):
    # Each scan is bright in rows of its own.
    bands = {name: np.s_[:, 10 * index : 10 * index + 10] for index, name in enumerate(given_scans.split())}
    picture = decode(case_figure({name: 1.0 + box(band) for name, band in bands.items()}, SPACING, GLIOMA, box(0)))
    assert [view.names for view in picture.views] == [names] * 3
    for name, panel in zip(
        names * bool(bands), np.hsplit(pixels(picture.views[0].scans, "L"), len(names)), strict=False
    ):
        from_the_back_mm = 100 - 100 * (np.nonzero(panel > 127)[0].mean() + 0.5) / len(panel)
        assert from_the_back_mm == pytest.approx(2 * bands[name.lower()][1].start + 10, abs=1)


@pytest.mark.parametrize("specks", [0, 1, 16, 200])
def test_every_piece_is_in_a_plane_or_in_the_projection(specks):
    labels = box(np.s_[30:50, 20:30, 10:15])
    random = np.random.default_rng(specks)
    for corner in random.integers(0, SHAPE, (specks, 3)):
        labels[*(slice(start, start + random.integers(1, 4)) for start in corner)] = 2
    numbered, count = ndimage.label(labels, np.ones((3, 3, 3)))
    pieces = Pieces.of(labels)
    tour = Tour.of(pieces)
    in_planes = {number for plane in tour.planes for number in np.unique(numbered[plane.index])}
    assert in_planes | set(numbered[*pieces.voxels[:, tour.unseen]]) | {0} == set(range(count + 1))
    assert tour.unseen.any() == (specks == 200)
    assert np.count_nonzero(np.unique(numbered[:, :, tour.slices])) >= min(count, MAX_NUMBERED)
    assert len(tour.planes) <= 9


def test_a_piece_off_the_three_planes_gets_its_own_under_its_number_in_the_table():
    labels = box(np.s_[30:50, 20:30, 10:15]) + box(np.s_[5:8, 5:7, 20], 3) + box(np.s_[80:90, 40:45, 1:4], 2)
    picture = decode(case_figure(FLAT, SPACING, GLIOMA, labels))
    rows = measure_lesions(labels, np.diag([*SPACING, 1.0]), GLIOMA).rows
    for view, row, colour in zip(picture.views[3:], rows[1:], list(class_colours(GLIOMA).values())[1:], strict=True):
        assert view.caption == f"axial: lesion {row['lesion']}"
        layer = pixels(view.overlay, "RGBA")
        centre_mm = 100 - (np.argwhere(painted(layer, colour)).mean(axis=0)[::-1] + 0.5) * 100 / len(layer)
        assert centre_mm == pytest.approx((row["x_mm"] + 0.5, row["y_mm"] + 1), abs=0.6)
        assert painted(layer, (255, 255, 255)).any()
    assert picture.slices[picture.start].overlay == picture.views[0].overlay
    assert [index for index, view in enumerate(picture.slices) if view.overlay] == [1, 2, 3, 10, 11, 12, 13, 14, 20]


def test_pieces_take_their_numbers_from_a_table_that_was_measured_on_a_finer_grid():
    fine = np.zeros((100, 100, 100), np.uint8)
    # At 4 mm along the last axis, the second piece shrinks below the third, and the fourth is lost.
    fine[30:50, 40:60, 40:60] = fine[80:90, 80:90, 7:14] = fine[4:12, 10:20, 78:83] = fine[70:76, 10:16, 91:93] = 1
    rows = measure_lesions(fine, np.eye(4), GLIOMA).rows
    affine = from_matvec(np.diag(SPACING), (0, 0, 2))
    coarse = fine[:, ::2, 2::4] + box(np.s_[2:4, 45, 6])
    picture = decode(case_figure(FLAT, SPACING, GLIOMA, coarse, centres=lesion_centres(rows, affine)))
    assert [view.caption for view in picture.views[3:]] == ["axial: lesion 3", "axial: lesion 2", "axial"]
    empty = case_figure(FLAT, SPACING, GLIOMA, box(0, 0), centres=lesion_centres([], affine))
    assert len(decode(empty).views) == 3


def test_a_small_enhancing_focus_in_a_large_tumour_is_shown():
    labels = box(np.s_[20:70, 10:35, 5:18]) + box(np.s_[50:52, 30, 15], 2)
    view = decode(case_figure(FLAT, SPACING, GLIOMA, labels)).views[3]
    assert view.caption == "axial, with the most enhancing tumour"
    assert painted(pixels(view.overlay, "RGBA"), class_colours(GLIOMA)["enhancing tumour"]).any()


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
    figure = case_figure({}, SPACING, task, box(part, predicted), truth=box(part, true))
    legend = error_colours(task).legend
    assert [other for other, colour in legend.items() if painted(pixels(figure), colour).mean() > 0.05] == [name]
    assert decode(figure).legends == {"": {name: legend[name]}}


def test_beside_a_reference_the_cube_has_a_legend_of_its_own():
    labels, cube = box(np.s_[20:70, 10:35, 5:18]), np.ones((8, 8, 8), np.uint8)
    picture = decode(case_figure(FLAT, SPACING, GLIOMA, labels, truth=labels, cube=cube, cube_labels=3 * cube))
    ((name, colour),) = picture.legends[CUBE_LEGEND].items()
    assert name == "enhancing tumour"
    assert painted(pixels(picture.views[-1].overlay, "RGBA"), colour).mean() > 0.5


def test_the_registration_shows_every_sequence_under_the_references_edges_and_nothing_outside_the_brain():
    brain, ventricle = box(np.s_[10:90, 5:45, 2:23]) > 0, box(np.s_[35:65, 15:35, 8:18])
    scans = {"flair": 1.0 + np.roll(ventricle, 10, axis=0), "t1": 1.0 + ventricle, "t1ce": 2.0 - ventricle}
    registration = Registration(brain, "t1ce")
    axial = decode(case_figure(scans, SPACING, GLIOMA, box(0, 0), registration=registration)).views[3]
    assert axial.names == ["T1CE", "FLAIR", "T1"]
    layer = pixels(axial.overlay, "RGBA")
    for colour, corners_mm in zip(registration.legend.values(), ([10, 10, 90, 90], [30, 35, 70, 65]), strict=True):
        points_mm = (np.argwhere(painted(layer, colour)) + 0.5) * 100 / len(layer)
        assert [*points_mm.min(axis=0), *points_mm.max(axis=0)] == pytest.approx(corners_mm, abs=1.5)
    assert pixels(axial.scans, "L")[:5].max() < 10


def test_a_picture_that_is_cut_short_anywhere_is_known_as_damaged():
    noise = {"flair": np.random.default_rng(0).random(SHAPE)}
    figure = case_figure(noise, SPACING, GLIOMA, box(np.s_[20:70, 10:35, 5:18]))
    assert len(decode(figure).model_dump_json()) > 2**16, "it needs several comments"
    assert not is_broken(figure, "a.jpg")
    assert is_broken(figure[:-1], "a.jpg")


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.tuples(*[st.integers(1, 9)] * 3), st.sampled_from([0, -1, np.nan]), st.integers(0, 3), st.booleans())
def test_tiny_blank_and_broken_volumes_are_still_drawn(shape, value, labels, with_more):
    scans = dict.fromkeys(("t1", "t2"), np.full(shape, value))
    more = {"cube": np.full((4, 4, 4), value), "registration": Registration(np.ones(shape, bool), "t1")}
    figure = case_figure(scans, SPACING, GLIOMA, np.full(shape, labels, np.uint8), **(more if with_more else {}))
    assert len(decode(figure).views) == 3 + 3 * with_more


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
