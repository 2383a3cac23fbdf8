"""A model with all that the presets have: any subset of the sequences, a fitted clean-up and the mirror."""

import shutil

import nibabel
import numpy as np
import pytest

from omtseg.errors import InputError
from omtseg.infer import Segmenter
from omtseg.infer.support import unsupported_regions
from omtseg.jobs.check import check
from omtseg.jobs.predict import predict
from omtseg.jobs.train import Configuration, train
from omtseg.metrics import dice
from omtseg.models.saved import SubsetScores
from tests.tiny import SMALL


@pytest.fixture(scope="module")
def data(phantoms, tmp_path_factory):
    """No case has T1, and the first has no T2 either."""
    folder = shutil.copytree(phantoms, tmp_path_factory.mktemp("subsets") / "data")
    for path in [*folder.glob("*/*t1.nii.gz"), min(folder.glob("*/*t2.nii.gz"))]:
        path.unlink()
    return folder


@pytest.fixture(scope="module")
def model(data):
    longer = {"net0.epochs": 20, "train.epochs": 20, "train.validations": 1, "predict.subset_cases": 1}
    longer["predict.clean_up.TC.min_mm3"] = 7
    return train(str(data), str(data.parent / "run"), Configuration("cpu", overrides=SMALL | longer)).model


@pytest.fixture(scope="module")
def segmenter(model):
    return Segmenter.load(model)


def scans(data, *names):
    return {name: max(data.glob(f"*/*{name}.nii.gz")) for name in names}


def test_the_model_takes_the_sequences_that_it_saw_and_its_card_scores_each_subset(data, model, segmenter):
    assert segmenter.task.sequences == ("flair", "t1ce", "t2")
    assert segmenter.settings.predict.clean_up.keys() == {"WT", "TC", "ET"}
    assert segmenter.settings.predict.clean_up["TC"].min_mm3 == 7
    assert segmenter.settings.predict.spacing_mm == 3
    card, subsets = (data.parent / "run/model/README.md").read_text(), segmenter.description.subsets
    assert len(subsets) == 7
    assert all(f"| {', '.join(scores.sequences)} | {scores.dice['WT']:.3f} |" in card for scores in subsets)
    assert train(str(data), str(data.parent / "run")).model == model
    assert Segmenter.load(model).description == segmenter.description


def test_rows_say_what_was_used_and_give_no_volume_for_what_it_cannot_show(data, model, segmenter, tmp_path):
    rows = predict(model, str(data), str(tmp_path))
    assert [row["sequences"] for row in rows] == ["flair t1ce"] + ["flair t1ce t2"] * 5
    assert all(row["et_ml"] is not None and not row["not_assessed"] for row in rows)
    row = segmenter.segment(scans(data, "flair", "t2")).row
    assert (row["sequences"], row["not_assessed"], row["et_ml"]) == ("flair t2", "ET", None)
    assert row["wt_ml"] > 0


def test_t1ce_that_misses_the_tumour_cannot_show_its_enhancement(data, segmenter):
    images = {name: nibabel.load(path) for name, path in scans(data, "flair", "t1ce", "t2", "seg").items()}
    middle = int(np.median(images["seg"].get_fdata().nonzero()[2]))
    cut = images["t1ce"].get_fdata() * (np.arange(images["t1ce"].shape[2]) < middle)
    del images["seg"]
    row = segmenter.segment(images | {"t1ce": nibabel.Nifti1Image(cut, images["t1ce"].affine)}, trust_names=True).row
    assert (row["sequences"], row["not_assessed"], row["et_ml"]) == ("flair t1ce t2", "ET", None)


def test_a_copy_without_flair_is_known_as_the_same_scan(data, segmenter, tmp_path):
    row = segmenter.segment(scans(data, "t1ce")).row
    assert row["trained_on"] or row["validated_on"]
    for name, sequences in (("a", ("flair", "t1ce")), ("b", ("t1ce",))):
        (tmp_path / name).mkdir()
        for sequence, path in scans(data, *sequences).items():
            shutil.copy(path, tmp_path / name / f"{sequence}.nii.gz")
    assert check(str(tmp_path), partial=True).duplicates == [["a", "b"]]


def test_a_rule_for_an_unknown_region_is_refused(model):
    with pytest.raises(InputError, match="names wt, and the regions are WT, TC, ET"):
        Segmenter.load(model, overrides={"predict.clean_up.wt.min_mm3": 5000})


@pytest.mark.parametrize(("cases", "expected"), [(9, ["ET"]), (10, ["TC", "ET"])])
def test_a_region_that_scored_far_worse_on_enough_cases_is_unsupported(segmenter, cases, expected):
    full = SubsetScores(sequences=("flair", "t1ce", "t2"), cases=cases, dice={"WT": 0.9, "TC": 0.9, "ET": 0.8})
    flair = SubsetScores(sequences=("flair",), cases=cases, dice={"WT": 0.61, "TC": 0.59, "ET": 0.8})
    assert (
        unsupported_regions(segmenter.description.model_copy(update={"subsets": [full, flair]}), ["flair"]) == expected
    )


def test_a_finer_scan_gives_the_same_tumour_on_its_own_grid(data, segmenter):
    images = {name: nibabel.load(path) for name, path in scans(data, "flair", "t1ce", "t2").items()}

    def finer(voxels):
        return np.kron(voxels, np.ones((2, 2, 2), np.float32))

    affine = images["flair"].affine @ nibabel.affines.from_matvec(np.eye(3) / 2, [-0.25] * 3)
    fine = {name: nibabel.Nifti1Image(finer(image.get_fdata()), affine) for name, image in images.items()}
    assert dice(segmenter.segment(fine).mask > 0, finer(segmenter.segment(images).mask) > 0) > 0.93
