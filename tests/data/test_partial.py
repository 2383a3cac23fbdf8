"""Cases with any subset of the sequences."""

import pytest

from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.content import content_key
from omtseg.data.find.discovery import find_cases
from omtseg.errors import InputError
from omtseg.infer.inputs import named_case
from omtseg.jobs.check import check
from tests.data.cases import only_files, write_case


def found_in(folder, paths, **options):
    for path in paths.split():
        file = folder / (path if "." in path else f"{path}.nii.gz")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    return find_cases(str(folder), partial=True, **options)


def held(found):
    return {files.name: " ".join(files.scans) for files in found.cases}


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("p1/flair p1/t1ce p2/t2 p2/seg", {"p1": "flair t1ce", "p2": "t2"}),
        ("p1_flair p1_t1 p2_t2 p3_t2", {"p1": "flair t1", "p2": "t2", "p3": "t2"}),
        ("flair/a flair/b t1/a", {"a": "flair t1", "b": "flair"}),
        ("p1_flair p2_flair", {"p1": "flair", "p2": "flair"}),
        ("p1/flair p1/adc p1/brain_mask p1/t1.json p1/notes.docx", {"p1": "flair"}),
        ("p1_pre_flair p1_pre_t1 p1_post_t2", {"p1_pre": "flair t1", "p1_post": "t2"}),
        ("sub-1/anat/sub-1_FLAIR sub-1/anat/sub-1_angio sub-2/anat/sub-2_T1w", {"sub-1": "flair", "sub-2": "t1"}),
        ("p1/flair p1/t1 p1/t1ce p1/t2 p1/anything", {"p1": "flair t1 t1ce t2"}),
    ],
)
def test_a_case_holds_the_sequences_that_it_has(tmp_path, paths, expected):
    found = found_in(tmp_path, paths)
    assert (held(found), found.problems) == (expected, [])


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        ("p1/p1_t1 p1/p1_flar", "p1_flar.nii.gz has no sequence in its name"),
        ("p1/flair p1/mprage", "mprage.nii.gz has no sequence in its name"),
        ("sub-1/anat/sub-1_T1w sub-1/anat/sub-1_FLAR", "FLAR.nii.gz has no sequence in its name"),
        ("p1/flair p1/t1.mgz", "t1.mgz seems to be the t1 scan"),
        ("p1_flair p1_t2.nii.gz.part", "part seems to be the t2 scan"),
        ("p1/p1_flair p1/p1_t1 p1/p1_t1_other", "Several files could be the t1"),
        ("p1/s3_flair p1/s5_t1", "one case's scans"),
        ("p1_ax_flair p1_sag_t1 p1_sag_t2 p2_ax_flair p2_sag_t1 p2_sag_t2", "one case's scans"),
        ("p1/ax_flair/s3_flair p1/sag_t1/s4_t1", "one case's scans"),
        ("flair/1001 flair/1002 t1/2001 t1/2002", "one case's scans"),
        ("p1/seg", "label file with no scans"),
    ],
)
def test_a_file_that_is_there_never_passes_for_missing(tmp_path, paths, cause):
    found = found_in(tmp_path, paths)
    assert found.cases == []
    assert found.problems and all(cause in problem.message for problem in found.problems)


def test_a_case_needs_one_of_the_sequences(tmp_path):
    found = found_in(tmp_path, "p1/flair p1/t1 p2/t2", modalities=["flair", "t1ce"])
    assert held(found) == {"p1": "flair"}
    assert "no flair or t1ce scan" in found.problems[0].message


def test_channels_may_be_a_subset(tmp_path):
    assert held(found_in(tmp_path / "a", "imagesTs/p1", channels="t2,flair")) == {"p1": "flair t2"}
    assert held(found_in(tmp_path / "b", "p1_0000 p1_0002", channels="flair,t1,t1ce")) == {"p1": "flair t1ce"}


def test_a_manifest_may_have_empty_cells_but_no_unexplained_image(tmp_path):
    rows = ["case,flair,t1,tw2,adc", "a,a.nii,,,d.nii", "b,b.nii,#REF!", "c,c.nii,,t.nii", "d,,,"]
    (tmp_path / "m.csv").write_text("\n".join(rows))
    found = find_cases(str(tmp_path / "m.csv"), partial=True)
    assert held(found) == {"a": "flair"}
    for problem, cause in zip(found.problems, ("#REF!", "'tw2' lists an image", "no flair or t1 or"), strict=True):
        assert cause in problem.message


def test_named_scans_may_be_a_subset_but_not_misspelt():
    assert named_case({"T2": "a.nii", "adc": "b.nii"}, GLIOMA_SEQUENCES, partial=True).among(GLIOMA_SEQUENCES) == (
        "t2",
    )
    for scans, cause in (({"t2": "a.nii", "flar": "b.nii"}, "'flar' names none"), ({"adc": "a.nii"}, "needs one of")):
        with pytest.raises(InputError, match=cause):
            named_case(scans, GLIOMA_SEQUENCES, partial=True)


def test_check_reads_what_each_case_has_and_a_complete_case_keeps_its_key(tmp_path):
    write_case(tmp_path)
    whole = only_files(tmp_path)
    write_case(tmp_path, "BraTS2021_00002", seed=1, flair=None, t2=None)
    checked = check(str(tmp_path), partial=True)
    assert checked.problems == []
    assert [tuple(entry.files.scans) for entry in checked.entries] == [GLIOMA_SEQUENCES, ("t1", "t1ce")]
    assert checked.entries[1].summary.region_ml["WT"] > 0
    assert content_key(checked.entries[0].files, with_label=True) == content_key(whole, with_label=True)
