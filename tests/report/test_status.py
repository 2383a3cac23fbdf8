import json
from pathlib import Path

import numpy as np
import pytest

from omtseg.config.schemes import build_task
from omtseg.errors import InputError
from omtseg.report import recording, write_report
from omtseg.storage.outputs import OutputFolder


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


def test_an_unwritable_report_does_not_hide_the_jobs_error(tmp_path, caplog, monkeypatch):
    def refuse(folder):
        raise OSError("the disk is full")

    monkeypatch.setattr("omtseg.report.status.write_report", refuse)
    with pytest.raises(InputError, match="no scans"), recording(str(tmp_path), "train"):
        raise InputError("no scans")
    assert "could not be written" in caplog.text


def test_a_damaged_file_costs_only_its_section(tmp_path):
    (tmp_path / "status.json").write_text('{"format": 1, "comm')
    OutputFolder(str(tmp_path)).write("history.csv", b"network,epoch,loss,dice\nmain,1,nan,\nmain,2,0.5,\n")
    (tmp_path / "cases.csv").write_text("case,status,review,model\nkept-case,ok,False,m\n")
    page = Path(write_report(str(tmp_path))).read_text()
    assert "status.json is left out" in page
    assert "kept-case" in page


def test_folders_without_results_and_newer_formats_are_refused(tmp_path):
    with pytest.raises(InputError, match="holds no results"):
        write_report(str(tmp_path))
    OutputFolder(str(tmp_path)).write("status.json", b'{"format": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        write_report(str(tmp_path))


def test_a_users_files_are_kept_and_never_shown_as_results(tmp_path):
    names = ("status.json", "report.html", "best.yaml", "cases.csv", "scores.csv", "history.csv", "figures/a.jpg")
    (tmp_path / "figures").mkdir()
    for name in names:
        (tmp_path / name).write_text("case,dice\nprivate,1\n")
    with recording(str(tmp_path), "train") as status:
        status.notes.append("our note")
        OutputFolder(str(tmp_path)).write_csv("validation.csv", [{"case": "a", "split": "test", "dice_WT": 0.5}])
    assert {(tmp_path / name).read_text() for name in names} == {"case,dice\nprivate,1\n"}
    page = (tmp_path / "report.omtseg.html").read_text()
    assert "our note" in page
    assert "private" not in page
    assert "data:image/jpeg" not in page


def test_the_curves_of_a_running_job_follow_its_task(tmp_path):
    with recording(str(tmp_path), "train") as status:
        status.task = build_task("own", {"mean": 1, "rim zone": 7})
        dices = {"dice": 0.5, "dice_WT": 0.9, "dice_mean": 0.4, "dice_rim zone": 0.2}
        OutputFolder(str(tmp_path)).write_csv("history.csv", [{"network": "main", "epoch": 1, **dices}])
        write_report(str(tmp_path))
        page = (tmp_path / "report.html").read_text()
    assert all(f"<title>{name}</title>" in page for name in ("mean of the regions", "WT", "mean", "rim zone"))
