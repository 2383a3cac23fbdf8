"""The whole path: a phantom with a skull, as misaligned and thick-sliced DICOM, to a mask and a DICOM-SEG."""

import gzip
import tempfile

import nibabel
import numpy as np
import pytest
from nibabel.processing import resample_from_to

from omtseg.cli.checked import print_checked
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.find.options import ReadOptions
from omtseg.jobs.check import check
from omtseg.jobs.predict import predict
from omtseg.models.saved import read_description
from tests.data import dicom, heads
from tests.data.cases import save
from tests.data.dicom import CASE, FOLDER, assert_private, assert_same_volume


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / FOLDER
    scans = {name: (heads.series(name).voxels, heads.series(name).affine) for name in GLIOMA_SEQUENCES}
    dicom.write_study(folder / FOLDER, scans)
    dicom.write_series(folder / "other", SeriesNumber=1, SeriesDescription="Localizer")
    dicom.write_series(folder / "other", SeriesNumber=5, SeriesDescription="DWI Wilhelmina")
    return folder


def true_labels(sequence):
    return heads.series(sequence).seen(heads.brain_phantom().labels)


def test_a_study_is_segmented_in_the_patients_space_and_stays_private(study, trained_run, tmp_path, monkeypatch, capfd):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    dicom.write_series(study / "second", "flair", PatientID="P0418", ImageType=["ORIGINAL", "PRIMARY", "MOSAIC"])
    model, out = trained_run / "model", tmp_path / "out"
    row, refused = predict(model, study, out)
    assert (row["case"], row["status"], refused["status"]) == (CASE, "ok", "failed")

    mask, reference = nibabel.load(out / f"{CASE}.nii.gz"), heads.series("t1ce")
    truth = nibabel.Nifti1Image(true_labels("t1ce"), reference.affine)
    found, expected = (nibabel.as_closest_canonical(image) for image in (mask, truth))
    np.testing.assert_allclose(found.affine, expected.affine, atol=0.01)
    found, expected = found.get_fdata() > 0, expected.get_fdata() > 0
    assert 2 * np.sum(found & expected) / (found.sum() + expected.sum()) > 0.7

    segments, _ = dicom.read_with_dcmqi((out / "dicom" / f"{CASE}.dcm").read_bytes(), tmp_path)
    values = np.array(read_description(str(model)).task.written_values)[np.asarray(segments.dataobj)]
    # dcmqi returns only the slices from the first with a segment to the last.
    on_scan = resample_from_to(
        nibabel.Nifti1Image(values.astype(np.uint8), segments.affine), mask, order=0, mode="grid-constant"
    )
    assert_same_volume(on_scan.dataobj, mask.affine, mask.dataobj, mask.affine)
    assert np.count_nonzero(values) == found.sum()

    assert predict(model, study, out)[0]["reused"]
    assert_private([capfd.readouterr(), row, refused])
    for file in out.rglob("*"):
        assert_private(file.relative_to(out))
        if file.is_file() and file.suffix != ".dcm":
            assert_private(gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes())
    assert [file for file in temporary.rglob("*") if file.is_file()] == []


def test_check_accounts_for_every_series_and_reads_a_label_on_any_of_them(study, tmp_path, capsys):
    save(tmp_path / "seg.nii.gz", np.array((0, 2, 1, 4), np.uint8)[true_labels("flair")], heads.series("flair").affine)
    (tmp_path / "cases.csv").write_text(f"case,dicom,label\n{CASE},{study},seg.nii.gz")
    checked = check(str(tmp_path / "cases.csv"), ReadOptions(labels="brats2021"))
    print_checked(checked)
    printed = capsys.readouterr().out
    assert_private(printed)
    assert [use.sequence for use in checked.series] == [None, "t2", "flair", "t1", None, "t1ce"]
    assert all(text in printed for text in ("a localiser", "(withheld)", "TI 2500", f"Prepared {CASE}"))
    true_ml = np.count_nonzero(heads.brain_phantom().labels) * 2.5**3 / 1000
    assert checked.entries[0].summary.region_ml["WT"] == pytest.approx(true_ml, rel=0.1)
