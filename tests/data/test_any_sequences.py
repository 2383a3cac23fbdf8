"""Sequences of any name, and the choice of sequences when none are asked for. The files are empty."""

import json

import pytest

from omtseg.config.schemes import SCHEMES, build_task
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.find.discovery import find_cases
from omtseg.data.find.masks import find_masks
from omtseg.data.find.options import ReadOptions
from omtseg.errors import InputError
from tests.data.test_discovery import OLD, touch

LESION = build_task("mine", {"lesion": 1})


def masks_of(data):
    return {name: mask.path for name, mask in find_masks(str(data)).items()}


@pytest.mark.parametrize(
    "scans, label, name",
    [
        ("p7_{ADC,t2star}.nii.gz", "p7_seg.nii.gz", "p7"),
        ("p7_{adc,T2_star}_bet.nii.gz", "p7_adc_seg.nii.gz", "p7"),
        ("p7/{adc,t2-star}.nii.gz", "p7/gt.nii.gz", "p7"),
        ("{adc,t2star}/p7.nii.gz", "seg/p7.nii.gz", "p7"),
        ("sub-07/anat/sub-07_{ADC,T2star}.nii.gz", "sub-07/anat/sub-07_dseg.nii.gz", "sub-07"),
    ],
)
def test_sequences_that_are_asked_for(tmp_path, scans, label, name):
    adc, star, label = touch(tmp_path, scans, label)
    by_task = find_cases(str(tmp_path), labels=LESION.with_sequences(["t2_star", "adc"]), modalities=None)
    for found in (by_task, find_cases(str(tmp_path), modalities=["t2_star", "ADC"])):
        (files,) = found.cases
        assert (found.sequences, found.problems) == (("t2_star", "adc"), [])
        assert (files.name, files.scan_paths, files.label) == (name, (star, adc), label)
    assert masks_of(tmp_path) == {name: label}


def test_a_sequence_that_nobody_asks_for_changes_nothing(tmp_path):
    touch(tmp_path, f"BraTS2021_00001/BraTS2021_00001_{OLD}.nii.gz")
    before = find_cases(str(tmp_path), modalities=None)
    touch(tmp_path, "BraTS2021_00001/BraTS2021_00001_adc.nii.gz")
    assert find_cases(str(tmp_path), modalities=None) == before
    assert (before.sequences, before.notes, len(before.cases)) == (GLIOMA_SEQUENCES, [], 1)


def test_brats_men_rt_needs_no_option(tmp_path):
    scan, label = touch(tmp_path, "BraTS-MEN-RT-0001-1/BraTS-MEN-RT-0001-1_{t1c,gtv}.nii.gz")
    touch(tmp_path, "BraTS-MEN-RT-0001-2/BraTS-MEN-RT-0001-2_t1c.nii.gz")
    found = ReadOptions().find(str(tmp_path), None)
    first, second = found.cases
    assert (found.sequences, found.problems, first.scans, first.label) == (("t1ce",), [], {"t1ce": scan}, label)
    assert (first.scheme, first.patient, second.patient) == (SCHEMES["binary"], "BRATS-MEN-RT-0001", first.patient)
    assert masks_of(tmp_path) == {"BraTS-MEN-RT-0001-1": label}


def test_a_segmentation_outranks_a_gtv(tmp_path):
    *_, label, _ = touch(tmp_path, f"p7_{OLD}.nii.gz", "p7_gtv.nii.gz")
    assert masks_of(tmp_path) == {"p7": label}


def test_another_task_takes_the_usual_sequences_that_the_data_set_has(tmp_path):
    touch(tmp_path, "a/{flair,t1ce,seg}.nii.gz", "b/{t1ce,seg}.nii.gz")
    found = find_cases(str(tmp_path), labels=LESION, modalities=None)
    assert (found.sequences, [files.name for files in found.cases]) == (("flair", "t1ce"), ["a"])
    assert "no flair" in found.problems[0].message and "data.modalities" not in found.problems[0].message
    assert "flair, t1ce" in found.notes[0]
    for labels in (None, "brats2023"):
        found = find_cases(str(tmp_path), labels=labels, modalities=None)
        assert (found.sequences, found.cases) == (GLIOMA_SEQUENCES, [])
        assert all(text in found.problems[0].message for text in ("data.modalities=[flair,t1ce]", "--labels"))


@pytest.mark.parametrize("channels", [["ADC", "T2", "T1c", "T1", "FLAIR"], ["CT"], [f"echo{at}" for at in range(10)]])
def test_nnunet_with_any_channels(tmp_path, channels):
    scans = touch(tmp_path, *(f"imagesTr/ct_001_{at:04d}.nii.gz" for at in range(len(channels))))
    (label,) = touch(tmp_path, "labelsTr/ct_001.nii.gz")
    description = {"channel_names": dict(enumerate(channels)), "labels": {"background": 0, "a": 1, "b": 7}}
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    expected = dict(zip((name.lower().replace("t1c", "t1ce") for name in channels), scans, strict=True))
    found = find_cases(str(tmp_path), modalities=None)
    (files,) = found.cases
    assert found.sequences == ((*GLIOMA_SEQUENCES, "adc") if "ADC" in channels else tuple(expected))
    assert (files.name, files.scans, files.scheme.written_values) == ("ct_001", expected, (0, 1, 7))
    assert find_cases(str(tmp_path), modalities=channels[:1]).cases[0].scan_paths == (scans[0],)
    assert masks_of(tmp_path) == {"ct_001": label}


def test_channels_of_a_4d_file(tmp_path):
    (scan,) = touch(tmp_path, "p7.nii.gz")
    found = ReadOptions(channels="swi, -, T2w").find(scan, None)
    assert (found.sequences, found.cases[0].channels) == (("t2", "swi"), ("swi", "-", "t2"))


def test_a_manifest_with_another_sequence_and_a_label_file(tmp_path):
    (tmp_path / "Mine.yaml").write_text("name: mine\nclasses: {lesion: 1}")
    manifest = tmp_path / "cases.csv"
    manifest.write_text("case,T1c,ADC path,label,GTV,scheme\na,1.nii,2.nii,3.nii,4.5,Mine.yaml\n")
    assert find_cases(str(manifest), modalities=None).sequences == ("t1ce",)
    (files,) = find_cases(str(manifest), modalities=["adc"]).cases
    assert (files.scans, files.label) == ({"adc": str(tmp_path / "2.nii")}, str(tmp_path / "3.nii"))
    assert files.scheme == find_masks(str(manifest))["a"].scheme == LESION


@pytest.mark.parametrize(
    "listed, sequences", [({"0": "MRI"}, GLIOMA_SEQUENCES), ({"0": "ADC", "1": "T2", "note": "x"}, ("t2", "adc"))]
)
def test_a_description_beside_named_files(tmp_path, listed, sequences):
    touch(tmp_path, f"p7_{OLD}.nii.gz", "p7_adc.nii.gz")
    (tmp_path / "dataset.json").write_text(json.dumps({"modality": listed}))
    found = find_cases(str(tmp_path), modalities=None)
    assert (found.sequences, found.problems, len(found.cases)) == (sequences, [], 1)


@pytest.mark.parametrize("label", ["p7_seg.nii.gz", "p7_adc_seg.nii.gz"])
def test_masks_of_a_manifest_with_one_further_sequence(tmp_path, label):
    manifest = tmp_path / "cases.csv"
    manifest.write_text(f"adc,label\np7_adc.nii.gz,{label}\n")
    (files,) = find_cases(str(manifest), modalities=["adc"]).cases
    assert masks_of(manifest) == {files.name: files.label} == {"p7": str(tmp_path / label)}


@pytest.mark.parametrize(
    "typed, meant", [("t22", "t2"), ("flari", "flair"), ("flar", "flair"), ("t1ve", "t1ce"), ("1t", "t1")]
)
def test_a_misspelt_channel_is_refused_unless_it_is_declared(tmp_path, typed, meant):
    touch(tmp_path, "imagesTr/p7.nii.gz")
    channels = [typed if name == meant else name for name in GLIOMA_SEQUENCES]
    with pytest.raises(InputError, match=f"names {typed}, .*Did you mean {meant}\\?"):
        find_cases(str(tmp_path), channels=channels, modalities=None)
    for found in (
        find_cases(str(tmp_path), channels=channels, modalities=None, labels=LESION.with_sequences(channels)),
        find_cases(str(tmp_path), channels=channels, modalities=channels),  # as a model asks for its own
        find_cases(str(tmp_path), channels=[*channels, meant], modalities=None),
    ):
        assert typed in found.cases[0].scans


def test_channels_that_are_no_slips(tmp_path):
    touch(tmp_path, "imagesTr/p7.nii.gz")
    assert find_cases(str(tmp_path), channels="t1,-,t2s,ct", modalities=None).sequences == ("t1", "ct", "t2s")
