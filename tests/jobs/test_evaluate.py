import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from omtseg.data.case import read_case
from omtseg.data.find.discovery import find_cases
from omtseg.data.phantoms import write_phantoms
from omtseg.errors import InputError
from omtseg.jobs.evaluate import evaluate
from omtseg.report import figure_name
from omtseg.storage.tables import read_csv, write_csv
from tests.real_data import DATA, needs_real_data

# The label of background, oedema, necrosis and enhancing tumour.
VALUES = {"brats2021": (0, 2, 1, 4), "brats2023": (0, 2, 1, 3), "msd": (0, 1, 2, 3)}


def tumour(shift=0, enhancing=True):
    radius = np.linalg.norm(np.indices((36, 40, 32)).T - (17 + shift, 20, 15), axis=-1).T
    return np.select([radius < 4, radius < 7, radius < 12], [2, 3 if enhancing else 2, 1]).astype(np.uint8)


def save(folder, case, depth, scheme="brats2023", affine=None, orientation=None):
    image = nib.Nifti1Image(np.array(VALUES[scheme], np.uint8)[depth], np.eye(4) if affine is None else affine)
    folder.mkdir(exist_ok=True)
    nib.save(image.as_reoriented(orientation) if orientation else image, folder / f"{case}.nii.gz")


@pytest.fixture
def study(tmp_path):
    for case in "abc":
        save(tmp_path / "truth", case, tumour())
        save(tmp_path / "predicted", case, tumour())
    return tmp_path


def run(study, **options):
    options.setdefault("labels", "brats2023")
    return evaluate(*(str(study / name) for name in ("predicted", "truth", "out")), **options)


def table(study, name):
    return read_csv(str(study / "out" / name))


def row_of(rows, metric="dice", region="WT"):
    return next(row for row in rows if (row["metric"], row["region"]) == (metric, region))


@needs_real_data
def test_the_organisers_scores_are_matched(tmp_path):
    pairs = DATA / "pairs"
    result = evaluate(str(pairs / "predicted"), str(pairs / "truth"), str(tmp_path), labels="brats2023")
    assert result.failures == result.missing == result.notes == []
    scores = {(row["case"], row["region"]): row for row in read_csv(str(tmp_path / "scores.csv"))}
    expected = read_csv(str(pairs / "expected.csv"))
    assert len(scores) == len(expected)
    for row in expected:
        ours = scores[row["case"], row["region"]]
        assert list(ours)[: len(row)] == list(row)
        assert ours["rule"] == row["rule"]
        for column in list(row)[3:]:
            assert float(ours[column]) == pytest.approx(float(row[column]), abs=1e-3), (row["case"], column)


def test_scores_summary_figures_and_report_are_written(study):
    save(study / "predicted", "b", tumour(shift=3))
    result = run(study, rule="met")
    shifted = 2 * np.sum((tumour() > 0) & (tumour(3) > 0)) / (np.sum(tumour() > 0) + np.sum(tumour(3) > 0))
    scores = table(study, "scores.csv")
    assert [(row["case"], row["region"]) for row in scores] == [(c, r) for c in "abc" for r in ("WT", "TC", "ET")]
    assert float(scores[3]["dice"]) == pytest.approx(shifted, abs=1e-6)
    assert float(scores[3]["true_ml"]) == np.sum(tumour() > 0) / 1000
    assert {row["rule"] for row in scores} == {"BraTS-MET"}
    summary = row_of(result.summary)
    assert (summary["mean"], summary["median"]) == pytest.approx(((2 + shifted) / 3, 1))
    assert (summary["q1"], summary["low"], summary["high"]) == (pytest.approx((1 + shifted) / 2), None, None)
    assert row_of(table(study, "summary.csv"))["scored"] == "3"
    assert (study / "out/report.html").read_text().count('<figure class="case"') == 3


def test_schemes_and_orientations_are_converted(study):
    for case in "abc":
        save(study / "predicted", case, tumour(), "msd", orientation=[[2, -1], [0, 1], [1, -1]])
        save(study / "truth", case, tumour(), "brats2021")
    result = run(study, labels="brats2021", prediction_labels="msd")
    assert [row["mean"] for row in result.summary if row["metric"] == "dice"] == [1, 1, 1]


def test_predictions_in_an_undeclared_scheme_are_never_scored_as_they_are(study):
    for case in "abc":
        save(study / "predicted", case, tumour(), "msd")
    with pytest.raises(InputError, match="--prediction-labels"):
        run(study)
    assert not (study / "out/scores.csv").exists()


def test_a_model_that_merges_tissues_is_not_taken_for_another_scheme(study):
    for case in "abc":
        save(study / "predicted", case, (tumour() > 0).view(np.uint8))
    result = run(study)
    assert result.notes == []
    assert [row["mean"] for row in result.summary if row["metric"] == "dice"] == [1, 0, 0]


def test_a_missing_prediction_counts_as_an_empty_one(study):
    save(study / "predicted", "b", tumour() * 0)
    blank = run(study)
    (study / "predicted/b.nii.gz").rename(study / "predicted/stranger.nii.gz")
    result = run(study)
    assert [row["mean"] for row in result.summary] == [row["mean"] for row in blank.summary]
    hd95 = row_of(result.summary, "hd95")
    assert (hd95["mean"], hd95["expected"], hd95["scored"], hd95["missing"]) == (pytest.approx(374 / 3), 3, 2, 1)
    assert (result.missing, result.unmatched, result.failures) == (["b"], ["stranger"], [])
    assert "counted as empty: b." in (study / "out/report.html").read_text()


@pytest.mark.parametrize("fault", ["shape", "shift", "cut prediction", "cut truth"])
def test_a_bad_case_is_named_and_gets_the_worst_scores(study, fault):
    # With no enhancing tumour in the reference, an empty prediction would score 1.
    save(study / "truth", "b", tumour(enhancing=False))
    run(study)
    if fault == "shape":
        save(study / "predicted", "b", tumour()[:-1])
    elif fault == "shift":
        save(study / "predicted", "b", tumour(), affine=nib.affines.from_matvec(np.eye(3), (5, 0, 0)))
    else:
        path = study / ("truth" if fault == "cut truth" else "predicted") / "b.nii.gz"
        path.write_bytes(path.read_bytes()[:-200])
    result = run(study)
    assert [failure["case"] for failure in result.failures] == ["b"]
    assert {"shape": "35×40×32", "shift": "5.0 mm"}.get(fault, "b.nii.gz") in result.failures[0]["message"]
    summary = row_of(result.summary, region="ET")
    assert (summary["mean"], summary["scored"], summary["failed"]) == (pytest.approx(2 / 3), 2, 1)
    assert sorted(path.stem for path in (study / "out/figures").iterdir()) == ["a", "c"]


def test_rounding_in_a_header_is_the_same_grid(study):
    save(study / "predicted", "b", tumour(), affine=np.eye(4) + np.triu(np.full((4, 4), 1e-4), 1))
    assert run(study).failures == []


def test_folders_with_no_case_in_common_are_refused_and_reported(study):
    for case in "abc":
        (study / f"predicted/{case}.nii.gz").rename(study / f"predicted/other-{case}.nii.gz")
    with pytest.raises(InputError, match="other-a"):
        run(study)
    assert json.loads((study / "out/status.json").read_text())["outcome"] == "failed"
    assert "other-a" in (study / "out/report.html").read_text()


def test_two_sets_are_compared_case_by_case(study):
    for shift, case in enumerate("ab", 2):
        save(study / "other", case, tumour(shift))
    result = run(study, against=str(study / "other"))
    theirs = [float(row["against_dice"]) for row in table(study, "differences.csv") if row["region"] == "WT"]
    assert 1 > theirs[0] > theirs[1] > theirs[2] == 0
    dice, hd95 = row_of(result.comparison), row_of(result.comparison, "hd95")
    assert dice["difference"] == pytest.approx(1 - np.mean(theirs), abs=1e-5)
    assert dice["difference"] > 0 > hd95["difference"]
    assert (dice["better"], hd95["better"], hd95["worse"]) == (3, 3, 0)
    assert result.missing == []
    run(study)
    assert not (study / "out/comparison.csv").exists()


@pytest.mark.parametrize("seen", [1, 3])
def test_training_cases_are_marked_and_left_out(tmp_path, seen):
    write_phantoms(str(tmp_path / "truth"), 3)
    (tmp_path / "predicted").mkdir()
    cases = [read_case(files, with_labels=True) for files in find_cases(str(tmp_path / "truth")).cases]
    for index, case in enumerate(cases):
        # Perfect on training cases and blank on others, in a scheme that only the note states.
        mask = np.array(VALUES["msd"], np.uint8)[case.labels * (index < seen)]
        note = {"labels": "msd", "model": "m", "row": {"trained_on": index < seen}}
        (tmp_path / "predicted" / f"{case.name}.nii.gz").write_bytes(case.frame.encode(mask, note))
    result = run(tmp_path)
    assert result.trained_on == [case.name for case in cases[:seen]]
    marked = [row for row in table(tmp_path, "scores.csv") if row["trained_on"] == "True"]
    assert [float(row["dice"]) for row in marked] == [1] * 3 * seen
    assert row_of(result.summary)["mean"] == (None if seen == 3 else 0)
    assert ("trained on every one" in (tmp_path / "out/report.html").read_text()) == (seen == 3)


def test_a_study_in_which_nothing_can_be_scored_is_refused(study):
    with pytest.raises(InputError, match=r"No prediction .* could be scored.* --labels"):
        run(study, labels=None)
    with pytest.raises(InputError, match="--prediction-labels"):
        run(study, prediction_labels="brats2021")


def test_pictures_have_the_scan_behind_them_when_the_references_lie_beside_it(tmp_path):
    write_phantoms(str(tmp_path / "scans"), 1)
    (files,) = find_cases(str(tmp_path / "scans")).cases
    (tmp_path / "masks").mkdir()
    shutil.copy(files.label, tmp_path / "masks" / f"{files.name}.nii.gz")
    lit = {}
    for truth in ("scans", "masks"):
        evaluate(str(tmp_path / "masks"), str(tmp_path / truth), str(tmp_path / "out"), labels="brats2023")
        pixels = np.asarray(Image.open(tmp_path / "out" / figure_name(files.name)), int)
        lit[truth] = np.mean((np.ptp(pixels, axis=2) < 8) & (pixels[..., 0] > 20))
    assert lit["scans"] > 0.2 > 0.02 > lit["masks"]


@pytest.mark.parametrize("name", ["scores.csv", "summary.csv", "comparison.csv", "differences.csv"])
@pytest.mark.parametrize("edited", [False, True])
def test_a_users_table_is_never_replaced_or_deleted(study, name, edited):
    path, against = study / "out" / name, str(study / "predicted")
    path.parent.mkdir()
    if edited:
        run(study, against=against)
    with path.open("ab") as file:
        file.write(b"private\r\n")
    before = {path: path.read_bytes() for path in (study / "out").glob("*.*") if path.is_file()}
    with pytest.raises(InputError, match=name):
        run(study, against=against)
    assert before == {path: path.read_bytes() for path in (study / "out").glob("*.*") if path.is_file()}
    if name in ("comparison.csv", "differences.csv"):
        run(study)
        assert path.read_bytes() == before[path]
        assert "private" not in (study / "out/report.html").read_text()


def test_the_first_releases_tables_have_no_receipts_and_are_known_by_their_content(study):
    run(study, against=str(study / "predicted"))
    last_columns = {"scores": "message", "summary": "rule", "comparison": "rule", "differences": "against_status"}
    tables = {stem: table(study, f"{stem}.csv") for stem in last_columns}
    shutil.rmtree(study / "out")
    for stem, rows in tables.items():
        columns = list(rows[0])
        write_csv(str(study / f"out/{stem}.csv"), rows, columns[: columns.index(last_columns[stem]) + 1])
    run(study)
    assert {path.stem for path in (study / "out").glob("*.csv")} == {"scores", "summary", "table"}


def test_a_case_that_kills_its_worker_fails_alone(study, monkeypatch):
    def fan_out(function, tasks, *_, lost, **__):
        return [(lost if task.case == "b" else function)(task) for task in tasks]

    monkeypatch.setattr("omtseg.jobs.evaluate.fan_out", fan_out)
    result = run(study)
    assert [(failure["case"], "worker died" in failure["message"]) for failure in result.failures] == [("b", True)]
    assert row_of(result.summary)["mean"] == pytest.approx(2 / 3)


def test_a_prediction_cropped_to_its_extent_scores_as_the_whole(study):
    affine = nib.affines.from_matvec(np.eye(3), (-20, 7, 3))
    for case in "abc":
        save(study / "truth", case, tumour(), affine=affine)
        save(study / "predicted", case, tumour()[4:31, 6:, 2:], affine=nib.affines.from_matvec(np.eye(3), (-16, 13, 5)))
    assert [row["mean"] for row in run(study).summary if row["metric"] == "dice"] == [1, 1, 1]
