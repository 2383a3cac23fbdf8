"""Visits called T1 and T2, and several acquisitions of one sequence. The files are empty."""

import pytest

from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.find.discovery import find_cases
from omtseg.data.find.masks import find_masks
from tests.data.test_discovery import touch

FOUR = "{flair,t1,t1ce,t2}"


@pytest.mark.parametrize("visits", [("T0", "T1", "T2"), ("t1", "t2")])
@pytest.mark.parametrize(
    "scans, label",
    [
        ("ID/VISIT/FOUR", "ID/VISIT/seg"),
        ("ID/VISIT/ID_FOUR", "ID/VISIT/ID_seg"),
        ("VISIT/ID/FOUR", "VISIT/ID/seg"),
        ("VISIT/FOUR/ID", "VISIT/seg/ID"),
        ("VISIT/ID_FOUR", "labels/VISIT/ID"),
        ("FOUR/VISIT/ID", "seg/VISIT/ID"),
        ("ID_VISIT_FOUR", "ID_VISIT_seg"),
        ("ID_VISIT_FOUR", "ID_VISIT_mask"),
        ("ID_VISIT/FOUR", "ID_VISIT/seg"),
        ("ID_VISIT/ID_VISIT_FOUR", "labels/ID_VISIT"),
        ("ID/VISIT/ID_VISIT_FOUR", "ID/VISIT/ID_VISIT_seg"),
        ("FOUR/ID_VISIT", "seg/ID_VISIT"),
    ],
)
def test_each_visit_is_a_case(tmp_path, visits, scans, label):
    expected = set()
    for patient in ("GBM001", "GBM002"):
        for visit in visits:
            patterns = (text.replace("ID", patient).replace("VISIT", visit) for text in (scans, label))
            expected.add(tuple(touch(tmp_path, *(f"{text.replace('FOUR', FOUR)}.nii" for text in patterns))))
    found = find_cases(str(tmp_path))
    assert found.problems == []
    assert {(*files.scan_paths, files.label) for files in found.cases} == expected
    masks = find_masks(str(tmp_path))
    assert {name: mask.path for name, mask in masks.items()} == {files.name: files.label for files in found.cases}


@pytest.mark.parametrize(
    "pattern", [f"{FOUR}/p7_{FOUR}.nii", f"{{t2,t1,t1,t2}}/p7_{FOUR}.nii", "p7_{T2_flair,T1,T1_ce,T2}.nii"]
)
def test_t1_and_t2_are_otherwise_sequences(tmp_path, pattern):
    scans = touch(tmp_path, pattern)
    (files,) = find_cases(str(tmp_path)).cases
    assert (files.name, files.scans) == ("p7", dict(zip(GLIOMA_SEQUENCES, scans, strict=True)))


def test_the_plain_bids_acquisition_is_read(tmp_path):
    plain = touch(tmp_path, "sub-01/anat/sub-01_{FLAIR,T1w,ce-gad_T1w,T2w}.nii.gz")
    touch(tmp_path, "sub-01/anat/sub-01_acq-{cest_T1w,fast_ce-gad_T1w,cor_T2w}.nii.gz")
    touch(tmp_path, "sub-02/anat/sub-02_{FLAIR,acq-a_T1w,acq-b_T1w,ce-gad_T1w,T2w}.nii.gz")
    found = find_cases(str(tmp_path))
    assert [files.scan_paths for files in found.cases] == [tuple(plain)]
    assert "Several files could be the t1 scan" in found.problems[0].message


def test_a_stray_scan_does_not_make_a_visit_of_a_sequence_folder(tmp_path):
    touch(tmp_path, f"{FOUR}/p7.nii", "t1/p8_flair.nii")
    found = find_cases(str(tmp_path))
    assert ([files.name for files in found.cases], [problem.case for problem in found.problems]) == (["p7"], ["p8"])
