import json
import shutil
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import torch

from omtseg.config.schemes import GLIOMA
from omtseg.config.settings import PredictSettings
from omtseg.data.phantoms import make_phantom, write_phantom
from omtseg.errors import InputError
from omtseg.infer import Segmenter
from omtseg.infer.cleanup import clean_up
from omtseg.infer.voting import vote
from omtseg.metrics import dice


@pytest.fixture(scope="module")
def segmenter(trained_run):
    return Segmenter.load(trained_run / "model")


@pytest.fixture
def case(tmp_path):
    write_phantom(str(tmp_path / "new"), make_phantom(77))
    return tmp_path / "new"


def test_voting_drops_the_voters_that_disagree_region_by_region():
    first = torch.tensor([[0.9, 0.9, 0.1, 0.1], [0.1, 0.1, 0.1, 0.1]])
    close = torch.tensor([[0.7, 0.7, 0.3, 0.3], [0.9, 0.1, 0.1, 0.1]])
    far = torch.tensor([[0.1, 0.1, 0.9, 0.9], [0.3, 0.3, 0.3, 0.3]])
    mean, agreements = vote([first, close, far], 0.8)
    torch.testing.assert_close(mean, torch.tensor([[0.8, 0.8, 0.2, 0.2], [0.2] * 4]))
    assert agreements == [0.5, 0.5]


def test_clean_up_drops_specks_and_little_et_but_never_the_whole_tumour():
    labels = np.array([[[1, 3, 3, 2, 0, 0, 3]]], np.uint8)
    settings = PredictSettings(min_et_mm3=17, min_component_mm3=1000)
    removed = clean_up(labels, np.ones((3, *labels.shape), np.float32), GLIOMA, 8.0, settings)
    assert (removed.pieces, removed.voxels, removed.enhancing_voxels) == (1, 1, 3)
    assert labels.ravel().tolist() == [1, 2, 2, 2, 0, 0, 0]


def test_a_prediction_is_the_same_with_a_label_a_broken_one_and_none(segmenter, case):
    (label,) = case.glob("*seg*")
    with_label = segmenter.segment(case).mask
    assert dice(with_label > 0, np.asarray(nibabel.load(label).dataobj) > 0) > 0.6
    label.write_bytes(b"not a label")
    np.testing.assert_array_equal(segmenter.segment(case).mask, with_label)
    label.unlink()
    np.testing.assert_array_equal(segmenter.segment(case).mask, with_label)


@pytest.mark.parametrize("order", [[[2, -1], [0, 1], [1, -1]], [[0, -1], [2, 1], [1, 1]]])
def test_any_stored_orientation_gives_the_same_mask_on_its_own_grid(segmenter, case, tmp_path, order):
    turned = tmp_path / "turned"
    turned.mkdir()
    for path in case.glob("*.nii.gz"):
        scan = nibabel.load(path).as_reoriented(np.array(order))
        nibabel.save(scan, turned / path.name)
    mask = segmenter.segment(turned).image
    np.testing.assert_array_equal(mask.affine, scan.affine)
    np.testing.assert_array_equal(mask.dataobj, segmenter.segment(case).image.as_reoriented(np.array(order)).dataobj)


def test_a_4d_file_in_another_channel_order_gives_the_same_mask(segmenter, case, tmp_path):
    scans = [nibabel.load(next(case.glob(f"*{name}.nii.gz"))) for name in ("t2", "t1ce", "flair", "t1")]
    voxels = np.stack([scan.dataobj for scan in scans], -1)
    nibabel.save(nibabel.Nifti1Image(voxels, scans[0].affine), tmp_path / "all.nii.gz")
    stacked = segmenter.segment(tmp_path / "all.nii.gz", channels=["t2", "t1ce", "flair", "t1"])
    np.testing.assert_array_equal(stacked.mask, segmenter.segment(case).mask)


def test_the_mask_does_not_depend_on_the_threads(segmenter, case):
    before, masks = torch.get_num_threads(), []
    for threads in (1, 2, before):
        torch.set_num_threads(threads)
        masks.append(segmenter.segment(case).mask)
    np.testing.assert_array_equal(masks[0], masks[1])


def test_a_finer_scan_gives_the_same_volume(segmenter, case, tmp_path):
    write_phantom(str(tmp_path / "fine"), make_phantom(77, shape=(96, 112, 96), spacing_mm=(1.5, 1.5, 1.5)))
    assert segmenter.segment(tmp_path / "fine").row["wt_ml"] == pytest.approx(
        segmenter.segment(case).row["wt_ml"], rel=0.25
    )


def test_a_tumour_free_brain_is_flagged(segmenter, tmp_path):
    write_phantom(str(tmp_path / "healthy"), make_phantom(5, tumour=False))
    row = segmenter.segment(tmp_path / "healthy").row
    assert row["review"]
    assert row["wt_ml"] < 5


@pytest.mark.parametrize("blinded", ["net0", "main"])
def test_finding_nothing_is_said(trained_run, case, blinded):
    segmenter = Segmenter.load(trained_run / "model")
    (checkpoints,) = segmenter.networks[[phase.name for phase in segmenter.phases].index(blinded)]
    for network in checkpoints:
        network.parts[0].head.bias.data.fill_(-1e4)
    row = segmenter.segment(case).row
    assert row["review"]
    if blinded == "net0":
        assert "Net0 found nothing" in row["review_reason"]
        assert row["wt_ml"] > 0  # phase II still saw the whole brain
    else:
        assert (row["status"], row["wt_ml"]) == ("nothing detected", 0)


def test_a_model_that_is_damaged_or_newer_is_refused(trained_run, tmp_path):
    model = shutil.copytree(trained_run / "model", tmp_path / "model")
    with pytest.raises(InputError, match="Did you mean"):
        Segmenter.load(tmp_path)
    with pytest.raises(InputError, match="fixed by training"):
        Segmenter.load(model, overrides={"omt.size": 32})
    (weights,) = model.glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(InputError, match="cut short"):
        Segmenter.load(model)
    (model / "model.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="format 99"):
        Segmenter.load(model)


def test_one_case_needs_no_ray(trained_run, case):
    code = "import sys; sys.modules['ray'] = None; from omtseg.infer import Segmenter as S\n"
    code += "print(S.load(sys.argv[1]).segment(sys.argv[2]).row['status'])"
    assert subprocess.check_output([sys.executable, "-c", code, trained_run / "model", case], text=True) == "ok\n"
