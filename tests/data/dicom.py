"""Volumes written as DICOM with plain pydicom, under the name of a patient who must not be shown."""

import json
import subprocess
import sysconfig
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pydicom
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import EnhancedMRImageStorage, ExplicitVRLittleEndian, MRImageStorage, generate_uid
from pydicom.valuerep import format_number_as_ds
from scipy.spatial.transform import Rotation

PATIENT = {
    "PatientName": "Østergård^Wilhelmina",
    "PatientID": "P0417",
    "PatientBirthDate": "19630722",
    "PatientSex": "F",
    "AccessionNumber": "ACC5508812",
}
SECRETS = ("sterg", "wilhelmina", "19630722", "1963-07-22", "acc5508812")  # in lower case
FOLDER = "Østergård_Wilhelmina_19630722"  # as many archives name an export
CASE = "P0417_20240131"
HEADERS = {
    "t2": {"SeriesNumber": 2, "SeriesDescription": "AX T2", "RepetitionTime": 4000, "EchoTime": 100},
    "flair": {
        "SeriesNumber": 3,
        "SeriesDescription": "AX FLAIR",
        "RepetitionTime": 9000,
        "EchoTime": 120,
        "InversionTime": 2500,
    },
    "t1": {"SeriesNumber": 4, "SeriesDescription": "AX T1", "RepetitionTime": 500, "EchoTime": 10},
    "t1ce": {"SeriesNumber": 7, "SeriesDescription": "AX T1 POST", "RepetitionTime": 500, "EchoTime": 10},
}
AFFINE = np.array([[-20.0, 0, 0, 60], [0, -25, 0, 70], [0, 0, 30, -40], [0, 0, 0, 1]])
VOXELS = np.random.default_rng(0).integers(0, 4000, (7, 6, 5))


def series_datasets(voxels=VOXELS, affine=AFFINE, *, enhanced=False, **tags):
    """A dataset for each slice of (columns, rows, slices) `voxels`, or one for all. A tag that is None is left out."""
    tags = {"StudyDate": "20240131", "SeriesNumber": 1, **PATIENT, **tags}
    study = tags.get("StudyInstanceUID") or _uid(tags["PatientID"], tags["PatientBirthDate"], tags["StudyDate"])
    defaults = {
        "SpecificCharacterSet": "ISO_IR 100",
        "SOPClassUID": EnhancedMRImageStorage if enhanced else MRImageStorage,
        "Modality": "MR",
        "ImageType": ["ORIGINAL", "PRIMARY", "M"],
        "ScanningSequence": "SE",
        "AcquisitionTime": "{:02}{:02}00".format(*divmod(480 + 5 * (tags["SeriesNumber"] % 100), 60)),
        "StudyInstanceUID": study,
        "SeriesInstanceUID": _uid(study, tags["SeriesNumber"]),
        "FrameOfReferenceUID": _uid(study),
        "Columns": voxels.shape[0],
        "Rows": voxels.shape[1],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": 0,
    }
    to_lps = np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(to_lps[:3, :3], axis=0)
    orientation = dataset_of(ImageOrientationPatient=_decimals((to_lps[:3, :2] / spacing[:2]).T.ravel()))
    measures = dataset_of(PixelSpacing=_decimals(spacing[1::-1]), SliceThickness=_decimals(spacing)[2])
    positions = [dataset_of(ImagePositionPatient=_decimals(to_lps[:3] @ [0, 0, k, 1])) for k in range(voxels.shape[2])]
    frames = np.clip(np.round(voxels), 0, 65535).astype("<u2").T
    datasets = []
    for index in range(1 if enhanced else len(frames)):
        dataset = dataset_of(**defaults | tags, InstanceNumber=index + 1)
        dataset.SOPInstanceUID = _uid(dataset.SeriesInstanceUID, tags.get("EchoTime"), index)
        if enhanced:
            dataset.NumberOfFrames = len(frames)
            shared = dataset_of(PlaneOrientationSequence=[orientation], PixelMeasuresSequence=[measures])
            dataset.SharedFunctionalGroupsSequence = [shared]
            dataset.PerFrameFunctionalGroupsSequence = [dataset_of(PlanePositionSequence=[at]) for at in positions]
        else:
            for part in (orientation, measures, positions[index]):
                for element in part:
                    dataset.add_new(element.tag, element.VR, element.value)
        dataset.add_new("PixelData", "OW", (frames if enhanced else frames[index]).tobytes())
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        datasets.append(dataset)
    return datasets


def random_affine(seed):
    """Any orientation, with the slices in either order."""
    random = np.random.default_rng(seed)
    spacing_mm = random.uniform(0.5, 6, 3) * [1, 1, random.choice([-1, 1])]
    axes = Rotation.random(random_state=seed).as_matrix() * spacing_mm
    return nibabel.affines.from_matvec(axes, random.uniform(-100, 100, 3))


def save(folder, datasets):
    """Under names that have no suffix, and that are not in the order of the slices."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = [Path(folder, dataset.SOPInstanceUID[-12:]) for dataset in datasets]
    for dataset, path in zip(datasets, paths, strict=True):
        pydicom.dcmwrite(path, dataset, enforce_file_format=True)
    return paths


def write_series(folder, sequence=None, voxels=VOXELS, affine=AFFINE, **tags):
    return save(folder, series_datasets(voxels, affine, **HEADERS.get(sequence, {}) | tags))


def write_study(folder, scans=None, *, flat=False, **tags):
    """`scans` gives each sequence's voxels and affine. By default they are four tiny volumes of noise."""
    scans = scans or {sequence: (VOXELS + shift, AFFINE) for shift, sequence in enumerate(HEADERS)}
    return {
        sequence: write_series(Path(folder, "" if flat else f"S{number}"), sequence, *scan, **tags)
        for number, (sequence, scan) in enumerate(scans.items())
    }


def zipped(folder, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(Path(folder).rglob("*")):
            archive.write(file, file.relative_to(Path(folder).parent))
    return str(path)


def read_with_dcmqi(content, folder):
    """A DICOM-SEG as one image of segment numbers, and its segments' attributes."""
    (folder / "seg.dcm").write_bytes(content)
    program = Path(sysconfig.get_path("scripts"), "segimage2itkimage")
    options = ["--inputDICOM", folder / "seg.dcm", "--outputDirectory", folder, "-t", "nii", "--mergeSegments"]
    subprocess.run([program, *options], check=True, capture_output=True)
    (segments,) = json.loads((folder / "meta.json").read_text())["segmentAttributes"]
    return nibabel.load(folder / "1.nii.gz"), segments


def assert_private(text):
    assert [secret for secret in SECRETS if secret in str(text).lower()] == []


def assert_same_volume(voxels, affine, expected, expected_affine):
    """In any order and direction of the axes."""
    one, other = (
        nibabel.as_closest_canonical(nibabel.Nifti1Image(np.asarray(values, np.float32), matrix))
        for values, matrix in ((voxels, affine), (expected, expected_affine))
    )
    np.testing.assert_allclose(one.affine, other.affine, atol=0.01)
    np.testing.assert_allclose(one.get_fdata(), other.get_fdata(), rtol=1e-6)


def dataset_of(**tags):
    dataset = Dataset()
    dataset.update({keyword: value for keyword, value in tags.items() if value is not None})
    return dataset


def _decimals(values):
    return [format_number_as_ds(round(float(value), 6)) for value in values]


def _uid(*parts):
    return generate_uid(entropy_srcs=[repr(parts)])
