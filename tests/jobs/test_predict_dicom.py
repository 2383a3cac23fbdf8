"""What `predict` writes for DICOM: a DICOM-SEG that follows the mask, and nothing else that names the patient."""

import contextlib
import gzip
from unittest.mock import Mock

import numpy as np
import pydicom
import pytest

from omtseg import storage
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.phantoms import make_phantom
from omtseg.errors import InputError
from omtseg.jobs.predict import predict
from omtseg.storage.tables import read_csv
from tests.data.dicom import CASE, FOLDER, assert_private, write_study
from tests.jobs.test_predict import edit_with_itk, erase_a_little, voxels_of


def write_phantom_study(folder, seed, **tags):
    phantom = make_phantom(seed)
    scans = {name: (scan, phantom.affine) for name, scan in zip(GLIOMA_SEQUENCES, phantom.image, strict=True)}
    return write_study(folder, scans, **tags)


def assert_nothing_names_the_patient(out):
    for path in out.rglob("*"):
        assert_private(path.relative_to(out))
        if path.is_file() and path.suffix not in (".dcm", ".jpg"):
            content = path.read_bytes()
            assert_private(gzip.decompress(content) if path.suffix == ".gz" else content)


def test_the_seg_follows_the_mask_and_no_record_names_the_patient(trained_run, tmp_path):
    model, data = trained_run / "model", tmp_path / FOLDER
    out = data / "results"  # so that its own path holds the name too
    t1ce = pydicom.dcmread(write_phantom_study(data / "first", 50)["t1ce"][0])
    write_phantom_study(data / "second", 51, StudyDate="20240301")
    mask, seg = out / f"{CASE}.nii.gz", out / f"dicom/{CASE}.dcm"

    def segments():
        dataset = pydicom.dcmread(seg)
        assert dataset.ReferencedSeriesSequence[0].SeriesInstanceUID == t1ce.SeriesInstanceUID
        assert np.count_nonzero(dataset.pixel_array) == np.count_nonzero(voxels_of(mask)) > 0
        return dataset.SegmentSequence[0].SegmentAlgorithmType

    predict(model, data, out)
    assert segments() == "AUTOMATIC"
    assert [row["days_since_first"] for row in read_csv(str(out / "cases.csv"))] == ["0", "30"]
    seg.unlink()
    assert [bool(row.get("reused")) for row in predict(model, data, out)] == [False, True]
    predicted = mask.read_bytes()
    edit_with_itk(mask, erase_a_little)
    corrected, refused = predict(model, data, out, overrides={"predict.orientations": 1})
    assert (corrected["status"], segments()) == ("corrected", "SEMIAUTOMATIC")
    assert refused["message"].startswith("OUT/")
    mask.write_bytes(predicted)
    assert (predict(model, data, out)[0]["status"], segments()) == ("ok", "AUTOMATIC")
    assert_nothing_names_the_patient(out)


def test_a_refusal_is_recorded_without_its_path(trained_run, tmp_path, monkeypatch):
    (archive := tmp_path / f"{FOLDER}.zip").write_bytes(b"PK\3\4 cut short")
    for data in (archive, tmp_path / FOLDER):
        with contextlib.suppress(InputError):
            assert predict(trained_run / "model", data, tmp_path / "out")[0]["status"] == "failed"
        assert_nothing_names_the_patient(tmp_path / "out")
    unreadable = storage.StorageError(f"cannot list {tmp_path}/export/{FOLDER}: Permission denied")
    monkeypatch.setattr("omtseg.data.find.options.ReadOptions.find", Mock(side_effect=unreadable))
    with pytest.raises(InputError, match="Permission denied"):
        predict(trained_run / "model", tmp_path / "export", tmp_path / "out")
    assert_nothing_names_the_patient(tmp_path / "out")


def test_another_sites_study_of_the_same_name_does_not_replace_the_mask(trained_run, tmp_path):
    for seed, site in enumerate("ab"):
        write_phantom_study(tmp_path / site, 50 + seed)
    assert predict(trained_run / "model", tmp_path / "a", tmp_path / "mask.nii.gz")[0]["status"] == "ok"
    assert (tmp_path / "mask.dcm").exists()
    assert "another case" in predict(trained_run / "model", tmp_path / "b", tmp_path / "mask.nii.gz")[0]["message"]
