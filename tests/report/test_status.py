import json
from pathlib import Path

import numpy as np
import pytest

from omtseg.errors import InputError
from omtseg.report import recording, write_report


def status_of(folder):
    return json.loads((folder / "status.json").read_text())


def test_a_finished_job_is_recorded(tmp_path):
    with recording(str(tmp_path), "predict", {"model": Path("m"), "omt": {"size": 64}}) as status:
        assert status_of(tmp_path)["outcome"] == "running"
        status.notes.append("a note")
        status.failures.append({"case": "c", "message": "cut short"})
    saved = status_of(tmp_path)
    assert (saved["format"], saved["command"], saved["outcome"]) == (1, "predict", "finished")
    assert (saved["settings"], saved["notes"]) == ({"model": "m", "omt": {"size": 64}}, ["a note"])
    assert saved["versions"]["numpy"] == np.__version__
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("a note", "cut short", "omt.size", "finished with 1 failure"))


@pytest.mark.parametrize(
    ("error", "outcome", "has_traceback"),
    [
        (InputError("no scans"), "failed", False),
        (KeyError("k"), "failed", True),
        (KeyboardInterrupt(), "interrupted", False),
    ],
)
def test_a_job_that_raises_still_gets_its_report(tmp_path, error, outcome, has_traceback):
    with pytest.raises(type(error)), recording(str(tmp_path), "train"):
        raise error
    saved = status_of(tmp_path)
    assert (saved["outcome"], "Traceback" in saved["error"]) == (outcome, has_traceback)
    assert str(error) in saved["error"]
    assert "did not finish" in (tmp_path / "report.html").read_text()


def test_an_unwritable_report_does_not_hide_the_jobs_error(tmp_path, caplog):
    (tmp_path / "report.html").mkdir()
    with pytest.raises(InputError, match="no scans"), recording(str(tmp_path), "train"):
        raise InputError("no scans")
    assert "could not be written" in caplog.text


def test_a_damaged_file_costs_only_its_section(tmp_path):
    (tmp_path / "status.json").write_text('{"format": 1, "comm')
    (tmp_path / "history.csv").write_text("network,epoch,loss,dice\nmain,1,nan,\nmain,2,0.5,\n")
    (tmp_path / "cases.csv").write_text("case,status\nkept-case,ok\n")
    page = Path(write_report(str(tmp_path))).read_text()
    assert "status.json could not be read" in page
    assert "kept-case" in page


def test_folders_without_results_and_newer_formats_are_refused(tmp_path):
    with pytest.raises(InputError, match="holds no results"):
        write_report(str(tmp_path))
    (tmp_path / "status.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        write_report(str(tmp_path))
