"""Scans that need registering or stripping. The truth is how the phantom was moved, with SciPy's resampling."""

import csv
import gzip
import shutil
from dataclasses import replace

import deepbet
import nibabel
import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional

from omtseg import storage
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data import extra, images
from omtseg.data.case import read_case
from omtseg.data.clinical import cache, preparation
from omtseg.data.clinical.deepbet_network import brain_logits
from omtseg.data.clinical.registration import Registration
from omtseg.data.clinical.review import contact_cm2, review_edge, review_field_of_view
from omtseg.data.clinical.volume import Volume
from omtseg.data.content import content_key
from omtseg.data.find.files import CaseFiles
from omtseg.data.images.frame import Grid, ResampledFrame
from omtseg.data.opening import read_own_brain
from omtseg.errors import InputError
from omtseg.infer import Segmenter
from omtseg.jobs.evaluate import evaluate
from omtseg.jobs.predict import predict
from tests.data.cases import assert_is_phantom, only_files, phantom, read_only, save, write_case
from tests.data.heads import brain_phantom, on_frame, rigid, series, true_brain, write_study
from tests.s3 import s3_bucket, s3_server  # noqa: F401

BRAIN_MM = nibabel.affines.apply_affine(brain_phantom().affine, np.argwhere(true_brain())[::50])


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(cache.CACHE, str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """With the skull on, and a label on the FLAIR's grid."""
    return write_study(tmp_path_factory.mktemp("raw") / "p7", label_on="flair")


@pytest.fixture(scope="module")
def case(study):
    return read_only(study, labels="brats2021")


def dice(one, other):
    return 2 * np.count_nonzero((one > 0) & (other > 0)) / (np.count_nonzero(one) + np.count_nonzero(other))


def error_mm(pose, true_pose):
    moved = nibabel.affines.apply_affine(pose @ np.linalg.inv(true_pose), BRAIN_MM)
    return np.linalg.norm(moved - BRAIN_MM, axis=1).mean()


def test_heads_on_four_grids_are_registered_and_stripped(case):
    assert case.registered_to == "t1ce" and case.frame.grid.shape == series("t1ce").voxels.shape
    for name, pose in case.preparation.poses.items():
        assert error_mm(pose, series(name).pose) < 1
    assert dice(case.brain, on_frame(true_brain(), case.frame)) > 0.85
    assert np.array_equal(case.image != 0, np.broadcast_to(case.brain, case.image.shape))
    assert not any("registration" in reason for reason in case.review_reasons)


def test_a_label_moves_with_its_scan_and_changes_nothing_else(study, case):
    assert dice(case.labels, on_frame(brain_phantom().labels, case.frame)) > 0.9
    drawn = nibabel.load(study / "seg.nii.gz")
    assert sum(case.class_ml) == pytest.approx(np.count_nonzero(drawn.dataobj) * 2.5 * 2.5 * 5 / 1000)
    assert np.array_equal(read_only(study, with_labels=False).image, case.image)


def test_a_label_on_no_scans_grid_is_refused(study, tmp_path):
    files = only_files(study, labels="brats2021")
    label = save(tmp_path / "seg.nii.gz", brain_phantom().labels, rigid((1, 1, 1), (3, 0, 0)) @ brain_phantom().affine)
    with pytest.raises(InputError, match=r"different grids.*any one of the scans"):
        read_case(replace(files, label=label), with_labels=True)


@pytest.mark.parametrize("seed", range(3))
def test_a_head_is_found_wherever_its_header_puts_it(seed):
    rng = np.random.default_rng(seed)
    wrong = rigid(rng.normal(0, 60, 3), rng.normal(0, 8, 3))
    fixed, moving = series("t1ce"), series(("flair", "t1", "t2")[seed])
    brain = Volume(true_brain(), brain_phantom().affine)
    registration = Registration(Volume(fixed.voxels, fixed.affine), None, brain)
    assert error_mm(registration.pose_of(Volume(moving.voxels, wrong @ moving.affine), None) @ wrong, moving.pose) < 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", ["bbox_model", "model"])
def test_the_folded_network_agrees_with_deepbets_own_on_a_cube_twice_the_size(name):
    cube = torch.from_numpy(ndimage.zoom(series("t1").voxels / series("t1").voxels.std() / 4, 0.5))[None, None].float()
    cube = functional.interpolate(cube, (48,) * 3, mode="trilinear")
    with torch.no_grad():
        theirs = deepbet.load_model(f"{deepbet.utils.DATA_PATH}/models/{name}.pt", no_gpu=True)
        doubled = theirs(functional.interpolate(cube, scale_factor=2, mode="trilinear"))
        expected = functional.avg_pool3d(doubled, 2)[0, 1]
        assert expected.max() > 0.9 and (brain_logits(name, cube[0, 0]).sigmoid() - expected).abs().mean() < 0.01


def test_the_cache_spares_the_work_holds_no_image_and_can_be_damaged_or_cleared(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.CACHE, str(tmp_path / "cache"))
    pair = {"modalities": ("flair", "t1ce"), "with_labels": False}
    folder = write_study(tmp_path / "Jane Doe", pair["modalities"], skull=False)
    first = read_only(folder, **pair)
    (entry,) = (tmp_path / "cache").rglob("*.npz")
    with np.load(entry) as arrays:
        assert all(array.dtype == bool or array.size <= 32 for array in arrays.values())
    assert entry.parent.stat().st_mode & 0o077 == 0 and len(list(folder.iterdir())) == 2
    with monkeypatch.context() as patch:
        patch.delattr(preparation, "Registration")
        assert np.array_equal(read_only(shutil.copytree(folder, tmp_path / "p8"), **pair).image, first.image)
    entry.write_bytes(entry.read_bytes()[:-100])
    assert np.array_equal(read_only(folder, **pair).image, first.image)
    (entry.parent / "notes.txt").write_text("mine")
    assert cache.clear() > 0 and [path.name for path in entry.parent.iterdir()] == ["notes.txt"]


def test_scans_and_the_cache_may_lie_on_s3(tmp_path, s3_bucket, monkeypatch):  # noqa: F811
    monkeypatch.setenv(cache.CACHE, f"{s3_bucket}/cache")
    pair = {"modalities": ("flair", "t1ce"), "with_labels": False}
    for path in write_study(tmp_path, pair["modalities"], brain_on="t1ce").iterdir():
        storage.write_bytes(f"{s3_bucket}/p7/{path.name}", path.read_bytes())
    remote = read_only(f"{s3_bucket}/p7", **pair)
    monkeypatch.delattr(preparation, "Registration")
    assert np.array_equal(read_only(tmp_path, **pair).image, remote.image)
    assert cache.clear() > 0 and len(storage.list_files(s3_bucket)) == 3


def test_an_own_brain_mask_needs_no_extra_and_without_one_the_install_command_is_given(tmp_path, monkeypatch):
    monkeypatch.setattr(extra, "find_spec", lambda name: None)
    pair = {"modalities": ("t1ce", "t2"), "with_labels": False}
    bare = write_study(tmp_path / "a", pair["modalities"])
    with pytest.raises(InputError, match=r"t1ce.nii.gz has the skull on.*clinical extra.*pip install"):
        read_only(bare, **pair)
    masked = write_study(tmp_path / "b", pair["modalities"], brain_on="t2")
    case = read_only(masked, **pair)
    assert dice(case.brain, on_frame(true_brain(), case.frame)) > 0.97 and case.preparation.brain_found_in is None
    keys = {
        content_key(only_files(folder, modalities=pair["modalities"]), with_label=True) for folder in (bare, masked)
    }
    assert len(keys) == 2


def test_a_large_own_brain_mask_is_honoured_in_a_tight_field_of_view(tmp_path):
    head, brain, affine = np.zeros((24, 24, 24), np.float32), np.zeros((24, 24, 24), np.uint8), np.diag([8.0, 8, 8, 1])
    head[3:20, 3:20, 3:20], brain[4:19, 4:19, 4:20] = 1, 1  # 2,515 mL and 1,843 mL
    save(tmp_path / "t1.nii.gz", head, affine)
    save(tmp_path / "brainmask.nii.gz", brain, affine)
    assert read_own_brain(only_files(tmp_path, modalities=("t1",))) is not None


def test_prepared_scans_keep_their_voxels_and_their_key_beside_a_brain_mask(tmp_path):
    write_case(tmp_path / "a")
    write_case(tmp_path / "b", brainmask=ndimage.binary_erosion(phantom().image[0]).astype(np.uint8))
    plain, beside = only_files(tmp_path / "a"), only_files(tmp_path / "b")
    assert beside.brain and content_key(plain, with_label=True) == content_key(beside, with_label=True)
    assert_is_phantom(case := read_case(beside, with_labels=True))
    assert case.preparation is None


@pytest.mark.parametrize("surveyed", [False, True])
def test_a_sequence_that_moved_under_one_mask_is_registered_and_takes_its_label_along(tmp_path, surveyed):
    truth = brain_phantom()
    flair, labels = (np.roll(volume, 3, axis=1) for volume in (truth.image[0], truth.labels > 0))
    volumes = {"flair": np.where(flair > 0, flair, 1) * true_brain(), "seg": labels.astype(np.uint8)}
    write_case(tmp_path, affine=truth.affine, **dict(zip(GLIOMA_SEQUENCES, truth.image, strict=True)) | volumes)
    case = read_case(only_files(tmp_path, labels="binary"), with_labels=True, surveyed=surveyed)
    assert case.preparation.moved_mm == pytest.approx({"flair": 7.5, "t1": 0, "t1ce": 0, "t2": 0}, abs=0.5)
    assert dice(case.labels, truth.labels[case.frame.box]) > 0.98
    assert case.image[2] == pytest.approx(truth.image[2][case.frame.box] * case.brain, rel=1e-4)


def test_another_patients_scan_is_flagged_as_a_poor_registration(tmp_path):
    write_study(tmp_path, ("flair", "t1ce"), skull=False)
    noise = ndimage.gaussian_filter(np.random.default_rng(0).random(true_brain().shape), 1.5)
    save(tmp_path / "t2.nii.gz", (noise * true_brain()).astype(np.float32), brain_phantom().affine)
    case = read_only(tmp_path, False, modalities=("flair", "t1ce", "t2"), trust=True)
    assert any(reason.startswith("the registration is poor, as t2") for reason in case.review_reasons)


@pytest.mark.parametrize("padded", [False, True])
def test_zeros_mark_only_where_a_field_of_view_ends(tmp_path, padded):
    write_study(tmp_path, ("t1ce",), brain_on="t1ce")
    flair, slices = series("flair"), 24
    voxels = flair.voxels.copy()
    voxels[38:42, 44:50, 16:20] = 0  # dark fluid
    voxels[..., slices:] = 0
    save(tmp_path / "flair.nii.gz", voxels if padded else voxels[..., :slices], flair.affine)
    case = read_only(tmp_path, False, modalities=("flair", "t1ce"))
    to_flair = np.linalg.solve(flair.pose @ flair.affine, case.frame.affine)
    height = nibabel.affines.apply_affine(to_flair, np.argwhere(case.brain))[:, 2]
    values = case.image[0][case.brain]
    assert values[height < slices - 1.3].all() and not values[height > slices - 0.2].any()
    assert any("flair covers only" in reason for reason in case.review_reasons)


def test_the_brain_comes_from_a_stripped_scan_but_not_from_a_slab_or_a_map(tmp_path, monkeypatch):
    found = Volume(ndimage.binary_erosion(true_brain()), brain_phantom().affine)
    monkeypatch.setattr(preparation, "find_brain", lambda head: found)
    write_study(tmp_path, ("t1ce",))
    stripped = series("t2", skull=False)
    for name, slices, source in (("t2", 99, None), ("t2", 18, "t1ce"), ("adc", 99, "t1ce")):
        other = save(tmp_path / f"{name}.nii.gz", stripped.voxels[..., :slices], stripped.affine)
        case = read_case(CaseFiles("p7", {"t1ce": str(tmp_path / "t1ce.nii.gz"), name: other}), ("t1ce", name))
        assert case.preparation.brain_found_in == source
        assert error_mm(case.preparation.poses[name], stripped.pose) < 2


def test_a_brain_of_the_wrong_size_is_flagged_and_none_at_all_is_refused(tmp_path, monkeypatch):
    write_study(tmp_path, ("t2",))
    monkeypatch.setattr(preparation, "find_brain", lambda head: None)
    with pytest.raises(InputError, match=r"no brain was found in .*t2.nii.gz.*brainmask"):
        read_only(tmp_path, False, modalities=("t2",))
    shrunk = Volume(ndimage.binary_erosion(true_brain(), iterations=6), brain_phantom().affine)
    monkeypatch.setattr(preparation, "find_brain", lambda head: shrunk.moved(np.linalg.inv(series("t2").pose)))
    assert "found in t2 is implausible" in read_only(tmp_path, False, modalities=("t2",)).review_reasons[0]


def test_tumour_at_the_edge_of_the_brain_or_beyond_the_grid_is_flagged(case):
    radius_mm = np.linalg.norm(np.indices((64, 64, 64)) - 31.5, axis=0) * 2
    brain, sides_mm = radius_mm < 60, (2.0, 2.0, 2.0)
    half = (brain & (np.arange(64) > 31)).astype(np.uint8)
    assert contact_cm2(half, brain, sides_mm) == pytest.approx(2 * np.pi * 6**2, rel=0.03)
    assert "edge of the brain mask" in review_edge(half, brain, sides_mm)[0]
    assert not review_edge(half * (radius_mm < 55), brain, sides_mm)
    below = replace(case.frame, box=(slice(0, 4), slice(0, 4), slice(-1, 3)))
    assert review_field_of_view(np.ones(below.shape, np.uint8), below, "t1ce")[0].startswith("25% of the tumour")
    assert not review_field_of_view(case.labels, case.frame, "t1ce")


@pytest.mark.parametrize("seed", range(4))
def test_probabilities_return_to_their_place_in_any_file(tmp_path, seed):
    rng = np.random.default_rng(seed)
    axes = np.eye(4)[:, [*rng.permutation(3), 3]] @ np.diag([*rng.uniform(0.5, 4, 3) * rng.choice([-1, 1], 3), 1])
    affine = rigid(rng.normal(0, 50, 3), rng.normal(0, 8, 3)) @ axes
    grid = Grid.of(images.read(save(tmp_path / "a.nii.gz", np.zeros((12, 14, 10), np.uint8), affine)))
    frame = ResampledFrame(grid, (slice(-2, 6), slice(1, 7), slice(2, 40)), sides_mm=(1.5, 1.0, 2.0))
    values = np.pad(rng.random((2, 6, 4, 36), np.float32), [(0, 0), *[(1, 1)] * 3])
    written = nibabel.Nifti1Image.from_bytes(gzip.decompress(frame.encode(values)))
    to_frame = np.linalg.solve(frame.affine, written.affine)
    expected = ndimage.affine_transform(values[1], to_frame, output_shape=(12, 14, 10), order=1)
    assert expected.any() and written.get_fdata()[..., 1] == pytest.approx(expected, abs=1e-3)
    assert grid.from_ras(frame.carried(values, (slice(None),) * 3)[1]) == pytest.approx(expected, abs=1e-3)


def test_a_raw_study_is_predicted_on_its_t1ce_and_scored_against_a_label_on_its_flair(study, trained_run, tmp_path):
    (row,) = predict(str(trained_run / "model"), str(study), str(tmp_path / "masks"), probabilities=True)
    mask, t1ce = nibabel.load(tmp_path / "masks/p7.nii.gz"), series("t1ce")
    assert mask.shape == t1ce.voxels.shape and np.allclose(mask.affine, t1ce.affine, atol=1e-3)
    voxels = np.asarray(mask.dataobj)
    assert row["wt_ml"] == pytest.approx(np.count_nonzero(voxels) * 2.5 * 2.5 * 4 / 1000, abs=0.001)
    assert row["preparation"].startswith("brain found in t1; flair moved")
    true_dice = dice(voxels, t1ce.seen(brain_phantom().labels))
    assert true_dice > 0.6
    likely = nibabel.load(tmp_path / "masks/probabilities/p7_probabilities.nii.gz").get_fdata()[..., 0] >= 0.5
    assert likely[voxels > 0].all() and dice(likely, voxels) > 0.95
    result = Segmenter.load(trained_run / "model").segment(study)
    assert np.array_equal(result.mask, voxels) and np.array_equal(result.grid_labels > 0, voxels > 0)
    evaluate(str(tmp_path / "masks"), str(study), str(tmp_path / "scores"), labels="brats2021")
    scores = next(csv.DictReader((tmp_path / "scores/scores.csv").read_text().splitlines()))
    assert float(scores["dice"]) == pytest.approx(true_dice, abs=0.05)
