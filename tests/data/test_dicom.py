"""DICOM in: from files of any arrangement to cases and volumes."""

import importlib.util
import shutil
import tempfile
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest

from omtseg import storage
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data import extra
from omtseg.data.clinical.dicom_volume import read_series, series_digest, series_version
from omtseg.data.find.discovery import find_cases
from omtseg.data.find.manifest import manifest_columns
from omtseg.errors import InputError
from omtseg.infer.inputs import named_case
from tests.data import dicom
from tests.data.cases import only_files
from tests.data.dicom import AFFINE, CASE, FOLDER, HEADERS, VOXELS, assert_private, assert_same_volume, write_series
from tests.real_data import DATA, needs_real_data
from tests.s3 import s3_bucket, s3_server  # noqa: F401

NUMBERS = {"flair": "3", "t1": "4", "t1ce": "7", "t2": "2"}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dicom") / FOLDER
    dicom.write_study(folder)
    return folder


@pytest.fixture
def copy(study, tmp_path):
    return Path(shutil.copytree(study, tmp_path / FOLDER))


def find(data, **options):
    found = find_cases(str(data), **options)
    assert_private([found.problems, found.notes, found.series, found.cases])
    return found


def numbers(files):
    return {sequence: path.split()[1] for sequence, path in files.scans.items()}


def assert_reads(series, voxels, affine=AFFINE):
    volume = read_series(series)
    assert_private([volume.path, volume.header.binaryblock, volume.extensions])
    assert_same_volume(volume.scaled(volume.stored[..., 0]), volume.header.get_best_affine(), voxels, affine)


def test_any_arrangement_of_the_files_gives_one_case(study, copy, tmp_path, monkeypatch):
    flat = tmp_path / "flat"
    dicom.write_study(flat, flat=True)
    (flat / "README.TXT").write_text("Viewer CD")
    (flat / "empty").touch()
    shutil.copytree(study / "S0", copy / "again")
    archive = dicom.zipped(study, tmp_path / f"{FOLDER}.zip")
    shutil.copy(archive, copy)
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    digests = set()
    for data in (study, flat, archive, copy):
        found = find(data)
        (files,) = found.cases
        assert (files.name, files.patient, files.visit.name, found.problems) == (CASE, "P0417", "20240131", [])
        assert numbers(files) == NUMBERS and len(found.series) == 4
        assert_reads(files.series[files.scans["flair"]], VOXELS + 1)
        digests.add(tuple(map(series_digest, files.series.values())))
    assert len(digests) == 1 and len(set(digests.pop())) == 4
    assert list(temporary.iterdir()) == []


def test_a_study_on_s3_is_the_same_case(study, tmp_path, s3_bucket):  # noqa: F811
    for file in filter(Path.is_file, study.rglob("*")):
        storage.write_bytes(f"{s3_bucket}/files/{file.relative_to(study.parent)}", file.read_bytes())
    storage.write_bytes(f"{s3_bucket}/a.zip", Path(dicom.zipped(study, tmp_path / "a.zip")).read_bytes())
    local = only_files(study)
    for data in ("files", "a.zip"):
        files = only_files(f"{s3_bucket}/{data}")
        series = files.series[files.scans["t1"]]
        assert files.scans == local.scans and series_digest(series) == series_digest(local.series[series.name])
        assert len(set(map(series_version, files.series.values()))) == 4
        assert_reads(series, VOXELS + 2)


@pytest.mark.parametrize("seed", range(6))
def test_a_series_is_read_in_any_orientation(tmp_path, seed):
    affine = dicom.random_affine(seed)
    write_series(tmp_path, "flair", affine=affine, enhanced=seed % 2 == 1, MRAcquisitionType=("2D", "3D")[seed > 2])
    assert_reads(*only_files(tmp_path, partial=True).series.values(), VOXELS, affine)


def test_patients_and_visits_stay_apart_without_their_names(tmp_path):
    def visit(**tags):
        for sequence in ("flair", "t1"):
            write_series(tmp_path / FOLDER, sequence, VOXELS[..., :3], **tags)

    visit()
    visit(StudyDate="20240601", StudyTime="0900")
    visit(StudyDate="20240601", StudyTime="1530", StudyInstanceUID="1.2.3")
    visit(PatientID="P0418", SeriesDescription="FLAIR Wilhelmina")
    for day in ("20240131", "20240601"):
        visit(PatientID="220763-4410", StudyDate=day)  # a national number that starts with the birth date
    for born in ("19500101", "19510101"):
        visit(PatientID="7", PatientBirthDate=born)
        visit(PatientID="", PatientBirthDate=born)
    for number, name in enumerate(("Ames^Ann", "Boyd^Bo")):
        visit(PatientID="8", PatientName=name, StudyInstanceUID=f"1.3.{number}")
    visit(PatientID="P0418", PatientName="Hansen^Wilhelmina", StudyDate="20250101")
    cases = find(tmp_path, partial=True).cases
    assert len({files.name for files in cases}) == 13 and len({files.patient for files in cases}) == 9
    assert [(files.name, files.visit.name) for files in cases if files.patient == "P0417"] == [
        (CASE, "20240131"),
        ("P0417_20240601", "20240601T0900"),
        ("P0417_20240601_2", "20240601T1530"),
    ]
    assert "220763" not in str(cases)


def test_studies_of_one_day_that_complement_each_other_are_one_case(tmp_path):
    for number, sequence in enumerate(HEADERS):
        write_series(tmp_path, sequence, StudyInstanceUID=f"1.2.{number}")
    assert numbers(only_files(tmp_path)) == NUMBERS


@pytest.mark.parametrize(
    ("shape", "scale", "tags", "chosen", "reason"),
    [
        ((7, 6, 10), (0.9, 0.9, 0.5), {"SeriesNumber": 1}, "1", "has thinner slices"),
        ((7, 6, 5), (0.5, 0.5, 0.2), {}, "3", "covers more of the brain"),
        ((7, 6, 5), (1, 1, 1), {}, "9", "is later"),
        ((7, 6, 5), (1, 1, 1), {"SeriesNumber": 1, "ImageType": ["ORIGINAL", "PRIMARY", "NORM"]}, "1", "shading"),
        ((7, 6, 10), (1, 1, 0.5), {"ImageType": ["DERIVED", "PRIMARY", "MPR"]}, "3", "derived"),
    ],
)
def test_the_better_of_two_is_taken_with_its_reason(tmp_path, shape, scale, tags, chosen, reason):
    write_series(tmp_path, "flair")
    write_series(tmp_path, "flair", np.ones(shape), AFFINE @ np.diag([*scale, 1]), **{"SeriesNumber": 9} | tags)
    found = find(tmp_path, partial=True)
    assert numbers(*found.cases) == {"flair": chosen}
    assert reason in next(use.reason for use in found.series if not use.sequence)


def test_a_protocol_that_names_the_whole_examination_describes_no_series(tmp_path):
    for sequence in HEADERS:
        agent = "Gd" if sequence == "t1ce" else ""
        write_series(tmp_path, sequence, SeriesDescription="", ProtocolName="BRAIN +C DWI", ContrastBolusAgent=agent)
    assert numbers(only_files(tmp_path)) == NUMBERS


def test_two_echoes_in_one_series_are_taken_apart(tmp_path):
    write_series(tmp_path, "t2", VOXELS + 5, EchoTime=12)
    write_series(tmp_path, "t2")
    files = only_files(tmp_path, partial=True)
    assert numbers(files) == {"t2": "2b"}
    assert_reads(*files.series.values(), VOXELS)


def _changed(slices, **tags):
    slices[2].update(tags)
    return slices


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda slices: slices[:2] + slices[3:], "has 1 missing slice(s)"),
        (lambda slices: _changed(slices, ImagePositionPatient=[-60, -70, 29]), "unevenly spaced"),
        (lambda slices: _changed(slices, ImagePositionPatient=[-50, -70, 20]), "shifted sideways"),
        (lambda slices: _changed(slices, ImageOrientationPatient=[0, 1, 0, 0, 0, -1]), "2 mixed orientations"),
        (lambda slices: _changed(slices, PixelSpacing=[1, 1]), "different sizes"),
        (lambda slices: _changed(slices, ImagePositionPatient=None), "does not state the position"),
        (lambda slices: slices + dicom.series_datasets(**HEADERS["flair"] | {"EchoTime": 120.0}), "is 4D"),
    ],
)
def test_a_series_that_is_no_volume_is_refused_and_never_passes_for_missing(tmp_path, change, cause):
    write_series(tmp_path, "t2")
    slices = change(dicom.series_datasets(**HEADERS["flair"]))
    for dataset in slices:
        dataset.EchoTime = 120
    dicom.save(tmp_path / FOLDER, slices)
    (problem,) = find(tmp_path, partial=True).problems
    assert problem.case == CASE and "series 3 (AX FLAIR)" in problem.message and cause in problem.message


@pytest.mark.parametrize("kept_bytes", [0, 400, -20])
def test_a_damaged_last_slice_does_not_shorten_the_scan(tmp_path, kept_bytes):
    *_, last = write_series(tmp_path / FOLDER, "flair", np.ones((30, 30, 4)))
    last.write_bytes(last.read_bytes()[:kept_bytes])
    found = find(tmp_path, partial=True)
    if kept_bytes >= 0:
        assert "1 file(s) in its folder that cannot be read" in found.problems[0].message
    else:
        with pytest.raises(InputError, match=f"series 3 of {CASE} cannot be read: the pixels"):
            read_series(*found.cases[0].series.values())


def test_a_long_header_and_a_file_without_preamble_are_read(tmp_path):
    for at, dataset in enumerate(dicom.series_datasets(**HEADERS["t2"])):
        dataset.private_block(0x0009, "vendor", create=True).add_new(0x10, "OB", bytes(100_000))
        del dataset.file_meta
        pydicom.dcmwrite(tmp_path / f"{at}.img", dataset, implicit_vr=True, little_endian=True)
    assert_reads(*only_files(tmp_path, partial=True).series.values(), VOXELS)


def test_a_damaged_zip_is_a_problem_that_stops_no_other(study, tmp_path):
    content = Path(dicom.zipped(study, tmp_path / "a.zip")).read_bytes()
    (tmp_path / f"{FOLDER}.zip").write_bytes(content[:-100])
    found = find(tmp_path)
    assert [files.name for files in found.cases] == [CASE]
    assert "zip 2 of 2" in found.problems[0].message and "damaged" in found.problems[0].message


def test_no_archive_is_passed_over_in_silence(study, copy, tmp_path):
    inner = Path(dicom.zipped(study, tmp_path / "inner.zip"))
    with zipfile.ZipFile(copy / "a.zip", "w") as archive:
        archive.write(inner, f"{FOLDER}.zip")
    deflated, deflated64 = b"\0\0\x08\0", b"\0\0\x09\0"  # Windows packs large folders by the second method
    with zipfile.ZipFile(copy / "b.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("IM1", next((study / "S0").iterdir()).read_bytes())
    (copy / "b.zip").write_bytes((copy / "b.zip").read_bytes().replace(b"\x14\0" + deflated, b"\x14\0" + deflated64))
    (copy / f"{FOLDER}.tar.gz").write_bytes(b"")
    found = find(copy)
    assert [files.name for files in found.cases] == [CASE] and "1 archive(s) are not opened" in found.left_out[0]
    for problem, cause in zip(found.problems, ("1 further archive", "packed by a method"), strict=True):
        assert cause in problem.message


@pytest.mark.parametrize("form", ["link", "zip"])
def test_dicom_beside_other_scans_is_never_left_out_in_silence(study, tmp_path, form):
    for name in ("p1_flair.nii.gz", "a1", "a2", "a3"):
        (tmp_path / name).touch()
    assert find(tmp_path, partial=True).left_out == []
    if form == "zip":
        dicom.zipped(study, tmp_path / "z.zip")
    else:
        (tmp_path / "z").symlink_to(study)
    assert "DICOM files are not used" in find(tmp_path, partial=True).left_out[0]


def test_an_anonymisers_name_for_everybody_joins_no_patients(tmp_path):
    for number, sequence in enumerate(("flair", "t1ce")):
        tags = {"PatientID": "", "PatientName": "Anonymous^Patient", "StudyInstanceUID": f"1.2.{number}"}
        write_series(tmp_path, sequence, **tags)
    assert len({files.patient for files in find(tmp_path, partial=True).cases}) == 2


def test_small_differences_in_spacing_that_add_up_are_refused(tmp_path):
    slices = dicom.series_datasets(np.ones((4, 4, 21)), **HEADERS["flair"])
    for at, dataset in enumerate(slices):
        dataset.ImagePositionPatient = [0, 0, round(5 * at + 0.4 * max(at - 10, 0), 2)]
    dicom.save(tmp_path, slices)
    assert "slices are 5 mm apart, but 5.4 mm" in find(tmp_path, partial=True).problems[0].message


def test_an_ambiguous_choice_is_refused_until_a_manifest_makes_it(copy, tmp_path):
    shutil.rmtree(copy / "S3")
    write_series(copy, "t1", SeriesNumber=8, SeriesDescription="COR T1")
    write_series(copy, "flair", SeriesInstanceUID="1.2.3")
    (problem,) = find(copy, partial=True).problems
    assert "has contrast: series 4 (AX T1), series 8 (COR T1)" in problem.message
    assert "could be the flair scan: series 3a (AX FLAIR), series 3b (AX FLAIR)" in problem.message

    rows = [",{},3b,4,8.0,", "b,{},3A,none,8,NA", "c,{},3a,4,5,", "d,{},3a,4,4,", ",{}/nothing,,,,"]
    manifest = tmp_path / "m.csv"
    manifest.write_text("\n".join(["case,dicom,flair,t1,t1ce,t2", *(row.format(FOLDER) for row in rows)]))
    found = find(manifest, partial=True)
    assert {files.name: numbers(files) for files in found.cases} == {
        CASE: {"flair": "3b", "t1": "4", "t1ce": "8", "t2": "2"},
        "b": {"flair": "3a", "t1ce": "8", "t2": "2"},
    }
    assert {files.patient for files in found.cases} == {"P0417"}
    for problem, cause in zip(found.problems, ("one of 2, 3a, 3b, 4, 8", "two sequences", "no folder"), strict=True):
        assert cause in problem.message


def test_a_series_may_be_named_by_its_folder_or_by_one_file(study, tmp_path):
    scans = {"flair": study / "S1", "t2": next((study / "S0").iterdir())}
    manifest = tmp_path / "m.csv"
    manifest.write_text("flair,t2,brain mask,visit,site\n{},{},b.nii.gz,week 6,Bern".format(*scans.values()))
    listed = find(manifest, partial=True).cases[0]
    for files in (named_case(scans | {"brain_mask": tmp_path / "b.nii.gz"}, GLIOMA_SEQUENCES, partial=True), listed):
        assert (files.name, files.patient, numbers(files)) == (CASE, "P0417", {"flair": "3", "t2": "2"})
        assert files.brain == str(tmp_path / "b.nii.gz")
        assert_reads(files.series[files.scans["t2"]], VOXELS)
    assert listed.visit.name == "week 6"
    assert manifest_columns(str(manifest)) == {CASE: {"visit": "week 6", "site": "Bern", "patient": "P0417"}}
    with pytest.raises(InputError, match="a folder of 4 series"):
        named_case({"flair": study}, ["flair"])


def test_scans_in_other_formats_come_first_and_need_no_extra(copy, monkeypatch):
    monkeypatch.setattr(extra, "find_spec", lambda name: None if name == "pydicom" else importlib.util.find_spec(name))
    with pytest.raises(InputError, match="pip install dcm2niix"):
        find_cases(str(copy))
    for name in ("p1_flair.nii.gz", "p1_brainmask.nii.gz"):
        (copy / name).touch()
    found = find_cases(str(copy), partial=True)
    assert [(files.name, storage.name(files.brain)) for files in found.cases] == [("p1", "p1_brainmask.nii.gz")]
    assert "DICOM files are not used" in found.left_out[0]


@needs_real_data
def test_a_real_study():
    files = only_files(DATA / "clinical/dicom-study")
    assert (files.name, numbers(files)) == ("TCGA-02-0054_19990516", {"flair": "5", "t1": "6", "t1ce": "9", "t2": "4"})


@needs_real_data
@pytest.mark.parametrize(
    "form", ["plain", "classic-ge", "classic-siemens", "compressed-j2k", "compressed-jpeg", "enhanced-philips"]
)
def test_real_forms_are_read_as_another_converter_reads_them(form):
    expected = nibabel.squeeze_image(nibabel.load(DATA / f"clinical/dicom-forms/{form}.expected.nii.gz"))
    (series,) = only_files(DATA / "clinical/dicom-forms" / form, partial=True).series.values()
    assert_reads(series, expected.get_fdata(), expected.affine)


@needs_real_data
@pytest.mark.parametrize(
    ("form", "cause"),
    [("dwi-4d-ge", "is 4D"), ("missing-slice-ct", "1 missing slice"), ("mixed-orientation", "only 2 slices")],
)
def test_real_forms_that_are_no_volume_are_refused(form, cause):
    found = find(DATA / "clinical/dicom-forms" / form, partial=True)
    assert found.cases == [] and cause in found.problems[0].message
