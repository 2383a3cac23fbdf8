"""DICOM-SEG out, read back by dcmqi, which shares no code with the writer."""

import io

import nibabel
import numpy as np
import pydicom
import pytest

from omtseg.config.schemes import SCHEMES
from omtseg.data.clinical.dicom_seg import encode_dicom_seg
from omtseg.data.clinical.dicom_volume import read_series
from omtseg.errors import InputError
from tests.data import dicom
from tests.data.cases import only_files
from tests.data.dicom import AFFINE, PATIENT, VOXELS, assert_same_volume, read_with_dcmqi, write_series
from tests.real_data import DATA, needs_real_data

TASK = SCHEMES["brats2021"]
LABELS = (VOXELS % 4).astype(np.uint8)


def series_in(folder):
    return next(iter(only_files(folder, partial=True).series.values()))


@pytest.mark.parametrize(
    ("seed", "tags"),
    [
        (0, {}),
        (1, {"enhanced": True}),
        (2, dict.fromkeys(["FrameOfReferenceUID", "PatientSex", "AccessionNumber", "PatientName"])),
        (3, {"enhanced": True, "FrameOfReferenceUID": None}),
    ],
)
def test_dcmqi_reads_every_voxel_back(tmp_path, seed, tags):
    affine = dicom.random_affine(seed)
    write_series(tmp_path / "in", "t1ce", affine=affine, **tags)
    turned = nibabel.as_closest_canonical(nibabel.Nifti1Image(LABELS, affine))
    content = encode_dicom_seg(series_in(tmp_path / "in"), TASK, np.asarray(turned.dataobj), turned.affine)
    read, _ = read_with_dcmqi(content, tmp_path)
    assert_same_volume(read.dataobj, read.affine, LABELS, affine)


def test_segments_are_coded_named_and_coloured_and_refer_to_their_images(tmp_path):
    paths = write_series(tmp_path / "in", "t1ce")
    task = TASK.limited_to([TASK.class_names[0], TASK.class_names[2]])
    labels = np.where(LABELS == 2, 0, LABELS)
    content = encode_dicom_seg(series_in(tmp_path / "in"), task, labels, AFFINE, model="a=b, c")
    read, segments = read_with_dcmqi(content, tmp_path)
    assert_same_volume(read.dataobj, read.affine, np.minimum(labels, 2), AFFINE)
    for segment, kind, code in zip(segments, task.classes[::2], ("Edema", "Enhancing Lesion"), strict=True):
        assert (segment["SegmentLabel"], segment["SegmentAlgorithmType"]) == (kind.name, "AUTOMATIC")
        assert segment["SegmentedPropertyTypeCodeSequence"]["CodeMeaning"] == code
        assert segment["recommendedDisplayRGBValue"] == pytest.approx(kind.colour, abs=20)  # stored as CIELab
    written, sources = pydicom.dcmread(io.BytesIO(content)), list(map(pydicom.dcmread, paths))
    assert (written.SegmentationType, written.ContentQualification) == ("BINARY", "RESEARCH")
    assert {keyword: str(written.get(keyword)) for keyword in PATIENT} == PATIENT
    assert (written.StudyInstanceUID, written.FrameOfReferenceUID) == (
        sources[0].StudyInstanceUID,
        sources[0].FrameOfReferenceUID,
    )
    position_of = {source.SOPInstanceUID: source.ImagePositionPatient for source in sources}
    for frame in written.PerFrameFunctionalGroupsSequence:
        source = frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        assert frame.PlanePositionSequence[0].ImagePositionPatient == position_of[source]


def test_a_class_that_only_a_person_has_drawn_is_kept(tmp_path):
    write_series(tmp_path / "in", "t1ce")
    task = TASK.limited_to(TASK.class_names[:1])
    content = encode_dicom_seg(series_in(tmp_path / "in"), task, LABELS, AFFINE, corrected=True)
    read, _ = read_with_dcmqi(content, tmp_path)
    assert_same_volume(read.dataobj, read.affine, LABELS, AFFINE)


def test_an_empty_mask_is_written_and_one_on_another_grid_is_not(tmp_path):
    write_series(tmp_path / "in", "t1ce")
    series = series_in(tmp_path / "in")
    read, _ = read_with_dcmqi(encode_dicom_seg(series, TASK, 0 * LABELS, AFFINE), tmp_path)
    assert_same_volume(read.dataobj, read.affine, 0 * LABELS, AFFINE)
    shifted = AFFINE @ nibabel.affines.from_matvec(np.eye(3), [0, 1, 0])
    for labels, affine in ((LABELS, shifted), (LABELS[..., 1:], AFFINE), (LABELS, AFFINE @ np.diag([1.2, 1, 1, 1]))):
        with pytest.raises(InputError, match="does not lie on its grid"):
            encode_dicom_seg(series, TASK, labels, affine)


def test_a_corrected_mask_says_so_and_only_the_same_mask_has_the_same_uid(tmp_path):
    write_series(tmp_path, "t1ce")
    first, again, other, corrected = (
        pydicom.dcmread(io.BytesIO(encode_dicom_seg(series_in(tmp_path), TASK, labels, AFFINE, corrected=by_hand)))
        for labels, by_hand in ((LABELS, False), (LABELS, False), (LABELS // 2, False), (LABELS, True))
    )
    assert first.SOPInstanceUID == again.SOPInstanceUID
    assert len({one.SOPInstanceUID for one in (first, other, corrected)}) == 3
    assert corrected.SegmentSequence[0].SegmentAlgorithmType == "SEMIAUTOMATIC"
    assert "corrected" in corrected.SeriesDescription


@needs_real_data
@pytest.mark.parametrize(
    "folder", ["dicom-study", "dicom-forms/enhanced-philips", "dicom-forms/compressed-j2k", "dicom-forms/classic-ge"]
)
def test_real_series(tmp_path, folder):
    series = series_in(DATA / "clinical" / folder)
    volume = read_series(series)
    labels, affine = (volume.stored[..., 0] % 4).astype(np.uint8), volume.header.get_best_affine()
    read, _ = read_with_dcmqi(encode_dicom_seg(series, TASK, labels, affine), tmp_path)
    assert_same_volume(read.dataobj, read.affine, labels, affine)
