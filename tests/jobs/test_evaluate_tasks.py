"""Masks of different tasks, scored on the regions that they share."""

import html

import nibabel as nib
import numpy as np
import pytest

from omtseg.config.schemes import GLIOMA, SCHEMES, build_task
from omtseg.data.find.discovery import find_cases
from omtseg.data.images import nifti, read
from omtseg.data.phantoms import write_phantoms
from omtseg.errors import InputError
from tests.jobs.test_evaluate import row_of, run, table, tumour

# The stored values of background, oedema, necrosis, enhancing tumour and the cavity.
VALUES = {
    "brats2023": (0, 2, 1, 3, 0),
    "brats2024": (0, 2, 1, 3, 4),
    "hd-glio": (0, 1, 1, 2, 0),
    "binary": (0, 1, 1, 1, 0),
}
OWN = build_task("own", {"Läsion <b>": 1, "=rim zone": 300})


def tissues(shift=0):
    labels = tumour(shift)
    labels[:4, :4, :4] = 4
    return labels


def save(folder, values, cases="abc", shift=0, note=None):
    folder.mkdir(exist_ok=True)
    voxels = np.array(VALUES.get(values, values), np.uint16)[tissues(shift)]
    for case in cases:
        path = folder / f"{case}.nii.gz"
        nib.save(nib.Nifti1Image(voxels, np.eye(4)), path)
        if note:
            path.write_bytes(nifti.encode(voxels, read(str(path)).header, note))


def dices(rows, column="mean"):
    return {row["region"]: row[column] for row in rows if row["metric"] == "dice"}


def expected_dice(*classes):
    ours, theirs = np.isin(tissues(2), classes), np.isin(tissues(), classes)
    return pytest.approx(2 * np.sum(ours & theirs) / (ours.sum() + theirs.sum()))


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(
    ("other", "shared", "left_out"), [("binary", ["WT"], "TC, ET, RC"), ("hd-glio", ["WT", "ET"], "TC, RC")]
)
def test_two_tasks_are_scored_on_the_regions_of_both(tmp_path, other, shared, left_out, swapped):
    true, predicted = (other, "brats2024") if swapped else ("brats2024", other)
    save(tmp_path / "truth", true)
    save(tmp_path / "predicted", predicted, shift=2)
    result = run(tmp_path, labels=true, prediction_labels=predicted)
    expected = {"WT": expected_dice(1, 2, 3), "ET": expected_dice(3)}
    assert dices(result.summary) == {region: expected[region] for region in shared}
    assert [note for note in result.notes if f": {left_out}, because" in note] == result.notes != []


def test_missing_and_failed_cases_count_on_the_regions_that_all_three_have(tmp_path):
    save(tmp_path / "truth", "brats2024", "abcd")
    save(tmp_path / "predicted", "brats2023", "abd", note={"labels": "brats2023"})
    save(tmp_path / "other", "hd-glio", "acd")
    (tmp_path / "truth/d.nii.gz").write_bytes((tmp_path / "truth/d.nii.gz").read_bytes()[:-200])
    result = run(tmp_path, labels="brats2024", prediction_labels="hd-glio", against=str(tmp_path / "other"))
    assert dices(result.summary) == dices(result.comparison, "against_mean") == {"WT": 0.5, "ET": 0.5}
    assert len(table(tmp_path, "scores.csv")) == len(table(tmp_path, "differences.csv")) == 8


def test_tasks_with_no_region_in_common_are_refused(tmp_path):
    save(tmp_path / "truth", (0, 1, 1, 2, 0))
    save(tmp_path / "predicted", "brats2023")
    sides = build_task("sides", {"left": 1, "right": 2}, {"left": ["left"], "right": ["right"]})
    with pytest.raises(InputError, match=r"left, right .* none can be compared"):
        run(tmp_path, labels=sides, prediction_labels="brats2023")


def test_pooled_references_are_summarised_where_they_have_the_region(tmp_path):
    save(tmp_path / "truth", "brats2023", "ab", note={"labels": "brats2023"})
    save(tmp_path / "truth", "brats2024", "c", note={"labels": "brats2024"})
    save(tmp_path / "predicted", "brats2024")
    result = run(tmp_path, labels=None, prediction_labels="brats2024")
    assert dices(result.summary, "expected") == {"WT": 3, "TC": 3, "ET": 3, "RC": 1}
    assert "RC (in 2 of 3 cases)" in result.notes[-1]


@pytest.mark.parametrize(
    "note",
    [
        {"task": SCHEMES["brats2024"].limited_to(GLIOMA.class_names).model_dump(mode="json")},
        {"row": {"wt_ml": 1, "tc_ml": 1, "et_ml": 1}},  # as the first release wrote it
    ],
)
def test_a_region_that_the_model_lacks_is_not_scored_one(tmp_path, note):
    save(tmp_path / "truth", "brats2023")
    save(tmp_path / "predicted", "brats2023", note={"labels": "brats2024", **note})
    result = run(tmp_path, labels="brats2024")
    assert list(dices(result.summary)) == ["WT", "TC", "ET"]
    assert "RC" in result.notes[0]


@pytest.mark.parametrize("value", [1, 255])
def test_binary_predictions_are_never_necrosis(tmp_path, value):
    save(tmp_path / "truth", "brats2023")
    save(tmp_path / "predicted", (0, value, value, value, 0), "ab")
    save(tmp_path / "predicted", (0,) * 5, "c")
    assert dices(run(tmp_path).summary) == {"WT": pytest.approx(2 / 3)}


def test_a_declared_scheme_that_makes_every_mask_necrosis_needs_trust(tmp_path):
    save(tmp_path / "truth", "binary")
    save(tmp_path / "predicted", "brats2023")
    with pytest.raises(InputError, match=r"non-enhancing core.* --labels binary"):
        run(tmp_path)
    assert row_of(run(tmp_path, trust=True).summary, region="ET")["mean"] == 0


def test_an_empty_reference_has_the_regions_of_the_others(tmp_path):
    save(tmp_path / "truth", "binary", "ab")
    save(tmp_path / "truth", (0,) * 5, "c")
    save(tmp_path / "predicted", "brats2023")
    assert dices(run(tmp_path, labels=None, prediction_labels="brats2023").summary) == {"WT": pytest.approx(2 / 3)}


def test_a_users_task_is_reported_in_its_own_words_and_checked_for_exchanged_labels(tmp_path):
    save(tmp_path / "truth", (0, 1, 300, 300, 0))
    save(tmp_path / "predicted", (0, 1, 300, 300, 0), shift=2)
    result = run(tmp_path, labels=OWN)
    assert dices(result.summary) == {
        "WT": expected_dice(1, 2, 3),
        "Läsion <b>": expected_dice(1),
        "=rim zone": expected_dice(2, 3),
    }
    page = (tmp_path / "out/report.html").read_text()
    assert html.escape("correct Läsion <b> or =rim zone") in page
    assert "<b>" not in page and "oedema" not in page
    assert "'=rim zone" in (tmp_path / "out/scores.csv").read_text()
    save(tmp_path / "predicted", (0, 300, 1, 1, 0))
    with pytest.raises(InputError, match="each other's labels"):
        run(tmp_path, labels=OWN)


def test_undeclared_references_are_read_by_their_anatomy_as_in_check(tmp_path):
    write_phantoms(str(tmp_path / "written"), 1)
    (files,) = find_cases(str(tmp_path / "written")).cases
    for folder in ("truth/a", "predicted"):
        (tmp_path / folder).mkdir(parents=True)
    for sequence, path in files.scans.items():
        nib.save(nib.load(path), tmp_path / f"truth/a/a_{sequence}.nii.gz")
    label = nib.load(files.label)
    values = np.asarray(label.dataobj)
    nib.save(nib.Nifti1Image(np.where(values == 3, 4, values), label.affine), tmp_path / "truth/a/a_seg.nii.gz")
    nib.save(nib.Nifti1Image(np.where(values == 4, 3, values), label.affine), tmp_path / "predicted/a.nii.gz")
    assert dices(run(tmp_path, labels=None, prediction_labels="brats2023").summary) == {"WT": 1, "TC": 1, "ET": 1}
