"""Discovery reads no voxels, so these layouts are made of empty files."""

import json
import pickle
import re
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omtseg import storage
from omtseg.config.schemes import SCHEMES
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.find.discovery import find_cases
from omtseg.data.find.masks import find_masks
from omtseg.data.find.names import parse_stem
from omtseg.errors import InputError
from tests.data.cases import only_files

OLD = "{flair,t1,t1ce,t2,seg}"
NEW = "{t2f,t1n,t1c,t2w,seg}"
DECATHLON = {
    "modality": {"0": "FLAIR", "1": "T1w", "2": "t1gd", "3": "T2w"},
    "labels": {"0": "background", "1": "edema", "2": "non-enhancing tumor", "3": "enhancing tumour"},
}
DATASET137 = {
    "channel_names": {"0": "T1", "1": "T1ce", "2": "T2", "3": "Flair"},
    "labels": {"background": 0, "whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": [3]},
}


def touch(root, *patterns):
    """Make files. The braces of one pattern advance together."""
    paths = []
    for pattern in patterns:
        choices = [group.split(",") for group in re.findall(r"\{(.*?)\}", pattern)]
        for words in zip(*choices, strict=True) if choices else [()]:
            path = root / re.sub(r"\{.*?\}", "{}", pattern).format(*words)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            paths.append(str(path))
    return paths


@pytest.mark.parametrize(
    "pattern, name, scheme, patient",
    [
        (f"HGG/Brats18_2013_2_1/Brats18_2013_2_1_{OLD}.nii.gz", "Brats18_2013_2_1", "brats2021", "BRATS_2013_2"),
        (f"a/b/BraTS19_2013_2_1/BraTS19_2013_2_1_{OLD}.nii", "BraTS19_2013_2_1", "brats2021", "BRATS_2013_2"),
        (f"BraTS20_Training_001_{OLD.upper()}.NII.GZ", "BraTS20_Training_001", "brats2021", "BRATS20_TRAINING_001"),
        (f"x/BraTS-GLI-00002-001-{NEW}.nii.gz", "BraTS-GLI-00002-001", "brats2023", "BRATS-GLI-00002"),
        (f"BraTS-GLI-02063-105-{NEW}.nii.gz", "BraTS-GLI-02063-105", "brats2024", "BRATS-GLI-02063"),
        (f"BraTS-PED-00002-000-{NEW}.nii.gz", "BraTS-PED-00002-000", None, "BRATS-PED-00002"),
        (f"BraTS-PEDs2024/BraTS-PED-00002-000-{NEW}.nii", "BraTS-PED-00002-000", "brats2024-ped", "BRATS-PED-00002"),
        (f"MICCAI-BraTS2023-PED/BraTS-PED-00002-000-{NEW}.nii", "BraTS-PED-00002-000", "brats2023", "BRATS-PED-00002"),
        ("BraTS2021_00003/{FLAIR,T1,T1ce,T2,gt}.nii.gz", "BraTS2021_00003", "brats2021", "BRATS2021_00003"),
        (f"{OLD}/病人 [7].nii.gz", "病人 [7]", None, "病人 [7]"),
        (f"{OLD}/p7_{OLD}.nii.gz", "p7", None, "p7"),
        (f"{OLD}_007.nii.gz", "007", None, "007"),
        ("p7_{fla_bet,t1_bet,t1c_bet,t2_bet,seg}.nii.gz", "p7", None, "p7"),
        ("p7 {T2 FLAIR,T1 pre,T1 post,T2,tumor mask}.nii", "p7", None, "p7"),
        (f"p7/baseline/{OLD}.nii", "p7_baseline", None, "p7"),
        ("p7/{ax_5_fla,se_10_t1,T1_POST_13_t1c,tse_2_t2,seg}.nii", "p7", None, "p7"),
        (
            f"c/BraTS2021_00000_{OLD}.nii/{{1_brain,2_brain,3_brain,4_brain,final}}.nii",
            "BraTS2021_00000",
            "brats2021",
            "BRATS2021_00000",
        ),
        (
            "c/{BraTS20_Training_355_flair,BraTS20_Training_355_t1,BraTS20_Training_355_t1ce,BraTS20_Training_355_t2,"
            "W39_1998.09.19_Segm}.nii",
            "BraTS20_Training_355",
            "brats2021",
            "BRATS20_TRAINING_355",
        ),
        (
            "{,,,,derivatives/manual/}sub-01/ses-2/anat/sub-01_ses-2_{FLAIR,T1w,ce-gad_T1w,T2w,desc-tumor_dseg}.nii.gz",
            "sub-01_ses-2",
            None,
            "sub-01",
        ),
    ],
)
def test_layouts(tmp_path, pattern, name, scheme, patient):
    *scans, label = touch(tmp_path, pattern)
    touch(tmp_path, "survival.csv", "__MACOSX/x_t1.nii.gz", str(Path(label).with_name("._" + Path(label).name)))
    files = pickle.loads(pickle.dumps(only_files(tmp_path)))
    assert (files.name, files.scheme, files.patient) == (name, SCHEMES.get(scheme), patient)
    assert (files.scans, files.label) == (dict(zip(GLIOMA_SEQUENCES, scans, strict=True)), label)
    assert {case: (mask.path, mask.scheme) for case, mask in find_masks(str(tmp_path)).items()} == {
        name: (label, SCHEMES.get(scheme))
    }


def test_decathlon(tmp_path):
    image, label, unlabelled = touch(tmp_path, "{imagesTr,labelsTr}/BRATS_001.nii.gz", "imagesTs/BRATS_485.nii.gz")
    (tmp_path / "dataset.json").write_text(json.dumps(DECATHLON))
    first, second = find_cases(str(tmp_path)).cases
    assert (first.scan_paths, first.channels, first.label, first.scheme) == (
        (image,),
        GLIOMA_SEQUENCES,
        label,
        SCHEMES["msd"],
    )
    assert (second.scan_paths, second.label) == ((unlabelled,), None)
    assert only_files(tmp_path / "imagesTs") == only_files(unlabelled) == second
    assert find_masks(str(tmp_path / "labelsTr"))["BRATS_001"].scheme == SCHEMES["msd"]


def test_nnunet_is_refused_until_something_gives_the_order(tmp_path):
    *scans, _ = touch(tmp_path, "imagesTr/BraTS2021_00000_000{0,1,2,3}.nii.gz", "labelsTr/BraTS2021_00000.nii.gz")
    (problem,) = find_cases(str(tmp_path)).problems
    assert problem.case == "BraTS2021_00000" and "--channels" in problem.message and "--labels" in problem.message
    stated = only_files(tmp_path, channels="flair,t1,t1ce,t2")
    assert (stated.scans["flair"], stated.scheme) == (scans[0], None)
    (tmp_path / "dataset.json").write_text(json.dumps(DATASET137))
    described = only_files(tmp_path)
    assert (described.scans["flair"], described.scans["t1"], described.scheme) == (scans[3], scans[0], SCHEMES["msd"])


def test_numbers_that_count_cases_are_not_channels(tmp_path):
    touch(tmp_path, "{imagesTr,labelsTr}/case_0000.nii.gz", "{imagesTr,labelsTr}/case_0001.nii.gz")
    assert [files.name for files in find_cases(str(tmp_path), channels=GLIOMA_SEQUENCES).cases] == [
        "case_0000",
        "case_0001",
    ]


def test_one_bad_case_leaves_the_others(tmp_path):
    touch(
        tmp_path, f"good_{OLD}.nii", "short_{flair,t1,t2}.nii", f"twice_{OLD}.nii", "twice_t1_bet.nii", "lost_seg.nii"
    )
    found = find_cases(str(tmp_path))
    assert [files.name for files in found.cases] == ["good"]
    messages = {problem.case: problem.message for problem in found.problems}
    assert messages.keys() == {"lost", "short", "twice"}
    assert "no t1ce" in messages["short"] and "twice_t1_bet.nii" in messages["twice"] and "no scans" in messages["lost"]


@pytest.mark.parametrize(
    "patterns", [("p1_{flair,t1}.nii", "p2_{t1ce,t2}.nii"), ("BraTS2021_0000{1_flair,2_t1,3_t1ce,4_t2}.nii",)]
)
def test_parts_of_different_patients_are_not_joined(tmp_path, patterns):
    touch(tmp_path, *patterns)
    assert find_cases(str(tmp_path)).cases == []


def test_series_that_bear_their_patients_id_are_joined(tmp_path):
    touch(tmp_path, "p7/TCGA-FG-6692_{ir_5_fla,se_10_t1,se_13_t1c,tse_2_t2}.nii")
    assert only_files(tmp_path).name == "p7"


def test_another_patients_label_is_not_adopted(tmp_path):
    touch(tmp_path, "p1_{flair,t1,t1ce,t2}.nii", "p12_seg.nii")
    assert find_cases(str(tmp_path)).cases[0].label is None


def test_brain_masks_and_predictions_among_the_scans_are_ignored(tmp_path):
    touch(
        tmp_path,
        "p1/p1_{flair,t1,t1ce,t2}.nii",
        "p1/p1_{t1_bet_mask,brain_mask,adc}.nii",
        "out/p1{,_probabilities}.nii.gz",
    )
    assert only_files(tmp_path).label is None


@pytest.mark.parametrize("suffix", ["nrrd", "nhdr", "mha", "MHD"])
def test_other_formats(tmp_path, suffix):
    *scans, label = touch(tmp_path, f"p1/p1_{OLD}.{suffix}")
    touch(tmp_path, "p1/p1_seg.raw", "p1/p1_t1.raw.gz")
    files = only_files(tmp_path)
    assert (files.name, [*files.scan_paths], files.label) == ("p1", scans, label)
    nifti = touch(tmp_path, "p1/p1_{flair,t1,t1ce,t2}.nii.gz")
    assert [*only_files(tmp_path).scan_paths] == nifti


@pytest.mark.parametrize(
    "label",
    [
        *("p1/Segmentation.seg.nrrd", "p1/Segmentation_1.seg.nrrd", "p1/p1_flair.seg.nrrd", "p1/drawn by Ann.seg.nrrd"),
        *("p1.seg.nrrd", "labels/p1.nii.gz", "masks/p1.nii", "labels/p1_final_seg.nii", "p1/Segmentation-label.nrrd"),
    ],
)
def test_labels_that_are_certain(tmp_path, label):
    *_, path = touch(tmp_path, "p1/p1_{flair,t1,t1ce,t2}.nii", "p2/p2_{flair,t1,t1ce,t2}.nii", label)
    found = find_cases(str(tmp_path))
    assert [(files.label, files.label_problem) for files in found.cases] == [(path, None), (None, None)]
    assert (found.problems, found.notes) == ([], [])


@pytest.mark.parametrize(
    "doubtful",
    [
        *("p1/p1_roi.nii", "p1/PTV.nii.gz", "p1/ManualSegmentation.nii", "p1/p1_flair_mask.nii", "p1/p1_seg.mgz"),
        *("annotations/p1.nii.gz", "other_tool/p1_seg.nii.gz", "p1/tumour.nrrd"),
    ],
)
def test_no_label_is_ignored_without_a_word(tmp_path, doubtful):
    *_, path = touch(tmp_path, "p1/p1_{flair,t1,t1ce,t2}.nii", "p2/p2_{flair,t1,t1ce,t2}.nii", doubtful)
    found = find_cases(str(tmp_path))
    assert path in found.cases[0].label_problem and found.cases[1].label is None
    assert "p1" not in find_masks(str(tmp_path))
    (label,) = touch(tmp_path, "p1/p1_seg.nii")
    found = find_cases(str(tmp_path))
    assert (found.cases[0].label, found.cases[0].label_problem) == (label, None)
    assert path in found.notes[0]


def test_the_tissue_maps_of_fsl_are_neither_scans_nor_labels(tmp_path):
    touch(tmp_path, "p1/{flair,t1,t1ce,t2,t1_pveseg,t1_pve_0,t1_mixeltype}.nii")
    found = find_cases(str(tmp_path))
    assert ([files.label for files in found.cases], found.problems, found.notes) == ([None], [], [])


def test_words_in_ids_and_folders_of_scans_make_no_label(tmp_path):
    touch(tmp_path, "tumour_study/lesion7/lesion7_{flair,t1,t1ce,t2,adc}.nii", "images/b/b_{flair,t1,t1ce,t2,swi}.nii")
    found = find_cases(str(tmp_path))
    assert ([files.label for files in found.cases], found.problems, found.notes) == ([None, None], [], [])


@pytest.mark.parametrize(
    "entity, sequence",
    [
        *((f"acq-{word}", "t1") for word in ("cest", "CEST", "cerebellum", "posterior", "gdc")),
        *((f"acq-{word}", "t1ce") for word in ("ce", "gad", "postcontrast", "ceMPRAGE", "gadolinium")),
        ("ce-none", "t1"),
    ],
)
def test_contrast_in_bids_names(entity, sequence):
    assert parse_stem(f"sub-01_{entity}_T1w").role == sequence


def test_names_never_collide_and_ignore_unrelated_cases(tmp_path):
    touch(tmp_path, f"a/p1/{OLD}.nii", f"b/P1/{OLD}.nii", f"a/p2/{OLD}.nii")
    before = {files.label: files.name for files in find_cases(str(tmp_path)).cases}
    assert sorted(before.values()) == ["a_p1", "b_P1", "p2"]
    touch(tmp_path, f"c/p3/{OLD}.nii", f"c/p1/{OLD}.nii")
    assert before.items() <= {files.label: files.name for files in find_cases(str(tmp_path)).cases}.items()
    assert only_files(tmp_path / "a/p2").name == "p2"


def test_folders_of_masks(tmp_path):
    touch(tmp_path, "truth/{BraTS-MET-00630-001-seg,case_0000,case_0001,t1_study,p7/gt}.nii.gz")
    assert list(find_masks(str(tmp_path / "truth"))) == [
        "BraTS-MET-00630-001",
        "case_0000",
        "case_0001",
        "p7",
        "t1_study",
    ]
    touch(tmp_path, "out/{seg_study_7.nii.gz,cases.csv,probabilities/seg_study_7.nii.gz}")
    (tmp_path / "out/cases.csv").write_text("case,status,review,model\nseg_study_7,ok,False,0123abcd\n")
    assert {name: mask.scheme for name, mask in find_masks(str(tmp_path / "out"), "msd").items()} == {
        "seg_study_7": SCHEMES["msd"]
    }


@pytest.mark.parametrize(
    "folder, options, message",
    [
        ("absent", {}, "does not exist"),
        ("", {}, "holds no scans"),
        ("", {"labels": "x"}, "brats2023"),
        ("", {"channels": "t1,t1"}, "at most once"),
    ],
)
def test_bad_arguments(tmp_path, folder, options, message):
    with pytest.raises(InputError, match=message):
        find_cases(str(tmp_path / folder), **options)


WORDS = [
    *GLIOMA_SEQUENCES,
    "seg",
    "mask",
    "0000",
    "0001",
    "p1",
    "P1",
    "sub-1",
    "imagesTr",
    "labelsTr",
    "derivatives",
    "ses-1",
]
WORDS += ["BraTS-GLI-00001-000", "x.nii", "é" * 100, "\udcff", "\n", "*", ".", ""]
PART = st.lists(st.sampled_from(WORDS), min_size=1, max_size=3).map("_".join).filter(bool)
ENDINGS = st.sampled_from(
    [
        [".nii"],
        [".nii", ".nii.gz"],
        [f"_{role}.nii" for role in (*GLIOMA_SEQUENCES, "seg")],
        [f"_000{n}.nii" for n in range(4)],
    ]
)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(st.tuples(st.lists(PART, min_size=1, max_size=3), ENDINGS), min_size=1, max_size=6), st.booleans())
def test_any_tree_gives_safe_unique_names_and_uses_no_file_twice(stems, stated):
    listing = {f"/data/{'/'.join(parts)}{ending}": 1 for parts, endings in stems for ending in endings}
    with mock.patch.object(storage, "list_files", return_value=dict(sorted(listing.items()))):
        try:
            found = find_cases("/data", channels=GLIOMA_SEQUENCES if stated else None)
            masks = find_masks("/data")
        except InputError:
            return
    names = [files.name for files in found.cases] + [problem.case for problem in found.problems]
    assert len({name.casefold() for name in names}) == len(names)
    assert all(re.fullmatch(r"[^./\n*][^/\n*]*", name) and len(name.encode()) <= 200 for name in names)
    used = [path for files in found.cases for path in (*files.scan_paths, files.label) if path]
    assert len(set(used)) == len(used) and set(used) <= listing.keys()
    assert all(masks[files.name].path == files.label for files in found.cases if files.label)
