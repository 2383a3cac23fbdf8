"""What omtseg wrote is never taken for data, and is read back under its exact names."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omtseg.data.find import names
from omtseg.data.find.discovery import find_cases
from omtseg.data.find.masks import MaskFile, find_masks, find_predictions
from omtseg.data.images import nifti
from omtseg.storage.tables import write_csv
from tests.data.test_discovery import touch

NOTE = {"input": "0", "labels": "brats2023", "model": "0123abcd", "row": {}}
PREDICTED = nifti.encode(np.ones((2, 2, 2), np.uint8), nibabel.Nifti1Image(np.ones((2, 2, 2)), np.eye(4)).header, NOTE)


def predict(out, cases, *, table=True, notes=True):
    """Write what `predict` leaves. Without a table it was killed; without notes an editor saved the masks again."""
    (out / "probabilities").mkdir(parents=True, exist_ok=True)
    for case in cases:
        (out / f"{case}.nii.gz").write_bytes(PREDICTED if notes else b"")
        (out / "probabilities" / f"{case}_probabilities.nii.gz").touch()
    (out / "status.json").touch()
    if table:
        write_csv(str(out / "cases.csv"), [{"case": case, "status": "ok", "review": 0, "model": "m"} for case in cases])
    return {case: str(out / f"{case}.nii.gz") for case in cases}


def paths(masks):
    return {case: mask.path for case, mask in masks.items()}


@pytest.mark.parametrize("evidence", [{}, {"table": False}, {"notes": False}])
@pytest.mark.parametrize("out", ["", "masks", "labels", "seg", "images", "t1", "run/out", "p2"])
@pytest.mark.parametrize("layout", ["{0}_{1}.nii", "{0}/{1}.nii", "{1}/{0}.nii"])
def test_predictions_inside_a_data_set_change_nothing(tmp_path, layout, out, evidence):
    for case in ("p1", "p2", "p3"):
        touch(tmp_path, layout.format(case, "{flair,t1,t1ce,t2}"))
    touch(tmp_path, layout.format("p1", "seg"), layout.format("p3", "seg") + ".gz")
    before, references = find_cases(str(tmp_path)), find_masks(str(tmp_path))
    written = predict(tmp_path / out, ["p1", "p2"], **evidence)
    touch(tmp_path / out, "{cube,cube_labels}.nii.gz")
    after = find_cases(str(tmp_path))
    assert (after.cases, after.problems, find_masks(str(tmp_path))) == (before.cases, [], references)
    assert len(after.notes) == 1 and "omtseg predicted" in after.notes[0]
    assert paths(find_predictions(str(tmp_path / out), references)) == written


def test_an_unlabelled_data_set_gains_no_references(tmp_path):
    touch(tmp_path, "p1/{flair,t1,t1ce,t2}.nii")
    written = predict(tmp_path / "masks", ["p1"])
    predict(tmp_path, ["p1"])
    assert find_masks(str(tmp_path)) == {}
    assert paths(find_masks(str(tmp_path / "masks"))) == written


def test_labels_stay_labels_where_predict_refused_to_replace_them(tmp_path):
    *_, label = touch(tmp_path, "{flair,t1,t1ce,t2,seg}/p1.nii.gz")
    predict(tmp_path / "seg", [], table=False)
    write_csv(str(tmp_path / "seg/cases.csv"), [{"case": "p1", "status": "failed", "review": "", "model": ""}])
    assert find_cases(str(tmp_path)).cases[0].label == label


WORDS = ["p1", "PROB", "002", "T1", "T2", "flair", "gt", "seg", "mask", "0000", "0001", "brain", "sub-1", "é", "x.nii"]
NAMES = st.builds(str.join, st.sampled_from("_-. "), st.lists(st.sampled_from(WORDS), min_size=1, max_size=3))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(NAMES, min_size=1, max_size=6, unique_by=names.folded), st.booleans())
def test_predicted_masks_keep_their_names(tmp_path_factory, cases, notes):
    cases = list(dict.fromkeys([*cases, "p1"]))
    out = tmp_path_factory.mktemp("out")
    written = predict(out, cases, notes=notes)
    references = dict.fromkeys(cases, MaskFile("/truth.nii", None))
    assert paths(find_masks(str(out))) == paths(find_predictions(str(out), references)) == written
    for name in ("cases.csv", "status.json"):
        (out / name).unlink()
    assert paths(find_predictions(str(out), references)) == written
    if len(cases) > 1:
        Path(written.pop("p1")).unlink()
        assert paths(find_predictions(str(out), references)) == written


def test_other_programs_predictions_may_carry_a_label_word(tmp_path):
    first, second = touch(tmp_path, "{p1,p2-seg}.nii.gz")
    assert paths(find_predictions(str(tmp_path), dict.fromkeys(["p1", "p2"], MaskFile("/truth.nii", None)))) == {
        "p1": first,
        "p2": second,
    }
