import json
import re
import shlex
import shutil
import signal
import sys
from importlib.metadata import version
from pathlib import Path

import nibabel
import pytest
import typer

from omtseg.cli import main
from omtseg.cli.commands import app
from omtseg.data.phantoms import write_phantoms
from omtseg.storage.tables import read_csv
from tests.tiny import tiny_arguments

ROOT = Path(__file__).parents[2]


@pytest.fixture
def omtseg(monkeypatch, capsys):
    """Runs a command, and returns its exit status (or error message) and all that it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["omtseg", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def test_the_commands_are_those_of_the_manual():
    listed = re.findall(r"^\| `omtseg (\w+)", (ROOT / "docs/commands.md").read_text(), re.MULTILINE)
    assert set(listed) == set(typer.main.get_command(app).commands)


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_each_commands_help_has_examples_that_parse(omtseg, name):
    command = typer.main.get_command(app).commands[name]
    examples = re.findall(rf"^ +omtseg {name}(.*)", omtseg(name, "--help")[1], re.MULTILINE)
    assert examples
    for example in examples:
        command.make_context(name, shlex.split(example))


def test_the_demo_learns_and_says_where_its_results_are(omtseg, tmp_path):
    status, printed = omtseg("demo", tmp_path)
    assert status == 0
    assert f"Results are in {tmp_path}" in printed
    summary = {(row["region"], row["metric"]): row for row in read_csv(str(tmp_path / "scores/summary.csv"))}
    assert float(summary["WT", "dice"]["mean"]) > 0.8
    assert summary["WT", "dice"]["scored"] == "6"
    assert all((tmp_path / name).exists() for name in ("scores/report.html", "run/report.html", "cube/cube.png"))


def test_the_study_page_runs(omtseg, phantoms, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(phantoms, "public")
    write_phantoms("in-house", 4, seed=3)
    commands = re.findall(r"^omtseg (.*)", (ROOT / "docs/study.md").read_text(), re.MULTILINE)
    for command in commands:
        status, printed = omtseg(*shlex.split(command), *(tiny_arguments() if "--folds" in command else ()))
        assert status == 0, printed
    assert {row["split"] for row in read_csv("runs/public/validation.csv")} == {"validation", "test"}
    assert len(read_csv("scores/differences.csv")) >= 3
    assert not list(Path("runs/tuned").rglob("*.parquet"))


def test_check_lists_every_problem_and_the_same_scan_twice(omtseg, phantoms, tmp_path):
    assert omtseg("check", phantoms)[0] == 0
    data = shutil.copytree(phantoms, tmp_path / "data")
    first, second, third, *_ = sorted(path for path in data.iterdir() if path.is_dir())
    next(first.glob("*_t2.*")).unlink()
    next(second.glob("*flair*")).write_bytes(b"x")
    assert [omtseg("check", first, *option)[0] for option in ([], ["--allow-missing"])] == [1, 0]
    shutil.copytree(third, data / "[red]copy" / third.name)
    status, printed = omtseg("check", data)
    assert status == 1
    assert all(text in printed for text in ("no t2", f"{second.name}_flair.nii.gz", "same scan", "3 problem(s)"))


@pytest.mark.parametrize(
    "solver", [[], ["--set", "omt.solver=homotopy", "--set", "omt.partitions=3", "--set", "omt.mesh_mm=12"]]
)
def test_cube(omtseg, phantoms, tmp_path, solver):
    assert omtseg("cube", phantoms / "phantom-0-000", tmp_path, "--set", "omt.size=48", *solver)[0] == 0
    assert nibabel.load(tmp_path / "cube.nii.gz").shape == (48, 48, 48, 4)
    figures = json.loads((tmp_path / "quality.json").read_text())
    assert figures["round_trip_WT"] > 0.97
    assert ("residual" in figures) == (not solver)


def test_a_mistake_is_one_line_and_writes_nothing(omtseg, phantoms, tmp_path):
    message, _ = omtseg("train", phantoms, tmp_path / "run", "--set", "omt.partitions=11")
    assert message.startswith("Error: omt.partitions")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        "evaluate p t OUT --rule GLI --rule MET",
        "evaluate p t OUT --by=a --labels msd --by b",
        "train data OUT --fold 0 --fold 1",
        "tune data OUT --space s --early-stopping --no-early-stopping",
    ],
)
def test_an_option_given_twice_is_refused(omtseg, tmp_path, arguments):
    message, _ = omtseg(*(tmp_path / "out" if word == "OUT" else word for word in arguments.split()))
    assert "given twice" in message
    assert not (tmp_path / "out").exists()


def test_the_same_value_twice_is_no_mistake(omtseg, phantoms):
    assert omtseg("check", phantoms / "phantom-0-000", "--labels=brats2023", "--labels", "brats2023")[0] == 0


def test_sigterm_ends_a_command_as_ctrl_c_does(omtseg, phantoms, tmp_path, monkeypatch):
    before = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr("omtseg.evaluation.one_case.read_mask", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    try:
        assert omtseg("evaluate", phantoms, phantoms, tmp_path)[0] == 143
    finally:
        signal.signal(signal.SIGTERM, before)
    assert json.loads((tmp_path / "status.json").read_text())["outcome"] == "interrupted"


@pytest.mark.parametrize(
    "command, name",
    [("cube", "cube.png"), ("cube", "cube_labels.nii.gz"), ("demo", "phantoms/test/phantom-1000-000/dataset.json")],
)
def test_a_users_file_is_refused_before_any_is_written(omtseg, phantoms, tmp_path, command, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    message, _ = omtseg(command, *([phantoms / "phantom-0-000"] if command == "cube" else []), tmp_path)
    assert name in message
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def test_failures_can_be_allowed_unless_every_case_fails(omtseg, phantoms, trained_run, tmp_path):
    for name in ("phantom-0-000", "phantom-0-001"):
        shutil.copytree(phantoms / name, tmp_path / "data" / name)
    next((tmp_path / "data/phantom-0-001").glob("*flair*")).write_bytes(b"x")
    model, out = trained_run / "model", tmp_path / "out"
    status, printed = omtseg("predict", model, tmp_path / "data", out, "--allow-failures")
    assert (status, "1 problem(s)" in printed) == (0, True)
    assert omtseg("predict", model, tmp_path / "data", out)[0] == 1
    assert omtseg("predict", model, tmp_path / "data/phantom-0-001", out, "--allow-failures")[0] == 1


def test_the_version_is_the_installed_packages(omtseg):
    assert omtseg("--version") == (0, f"omtseg {version('omtseg')}\n")


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("MODEL OUT", "give MODEL DATA OUT"),
        ("MODEL data OUT --flair a", "give MODEL DATA OUT"),
        ("MODEL --flair a", "is a model, so a path is missing"),
        ("data", "too few"),
        ("--flair a --t1ce b", "Missing argument"),
        ("data MODEL OUT", "which must come first"),
        ("SCAN SCAN OUT", "--flair FILE --t1ce FILE"),
        ("CASE OUT --flair a", "is not a model"),
        ("data OUT --model MODEL", "no option --model"),
        ("-i data -o OUT", "no option -i"),
        ("data OUT --overwite", "no option --overwite"),
        ("MODEL data OUT --overwite", "no option --overwite"),
        ("MODEL OUT --flair a --adc b", "no option --adc"),
        ("MODEL OUT --t1ce a --T1c=b", "two files are given for t1ce"),
        ("MODEL OUT --flair a --t1c", "needs its file"),
    ],
)
def test_a_malformed_predict_is_a_usage_error(omtseg, phantoms, trained_run, tmp_path, arguments, cause):
    case = phantoms / "phantom-0-000"
    paths = {"MODEL": trained_run / "model", "OUT": tmp_path / "out", "CASE": case, "SCAN": next(case.glob("*flair*"))}
    status, printed = omtseg("predict", *(paths.get(word, word) for word in arguments.split()))
    assert (status, cause in printed) == (2, True), printed
    assert not (tmp_path / "out").exists()


def test_predict_takes_named_files_under_any_spelling(omtseg, phantoms, trained_run, tmp_path):
    case, model = phantoms / "phantom-0-000", trained_run / "model"
    spellings = {"FLAIR": "flair", "t1": "t1", "t1c": "t1ce", "t2": "t2"}
    named = [f"--{option}={case / case.name}_{sequence}.nii.gz" for option, sequence in spellings.items()]
    assert "was given no t2" in omtseg("predict", model, *named[:3], tmp_path / "named.nii.gz")[0]
    assert omtseg("predict", model, *named, tmp_path / "named.nii.gz")[0] == 0
    assert omtseg("predict", model, case, tmp_path / "found.nii.gz")[0] == 0
    by_name, by_folder = (nibabel.load(tmp_path / f"{name}.nii.gz").get_fdata() for name in ("named", "found"))
    assert by_name.any() and (by_name == by_folder).all()


def test_predict_needs_no_model_and_prints_one_case(omtseg, phantoms, trained_run, tmp_path, monkeypatch):
    monkeypatch.setattr("omtseg.models.included.FOLDER", str(trained_run / "model"))
    case = phantoms / "phantom-0-000"
    status, printed = omtseg("predict", case, tmp_path / "out")
    (row,) = read_csv(str(tmp_path / "out/cases.csv"))
    assert status == 0
    assert f"{float(row['wt_ml']):.4g}" in printed and row["review_reason"] in printed
    assert f"The mask is {tmp_path}/out/{case.name}.nii.gz" in printed and "rano_long_mm" in printed
    named = [f"--{name}={case / case.name}_{name}.nii.gz" for name in ("flair", "t1", "t1ce", "t2")]
    for model in ([], ["included"]):
        status, printed = omtseg("predict", *model, *named, tmp_path / "mask.nii.gz")
        assert (status, f"{float(row['wt_ml']):.4g}" in printed) == (0, True)
    assert omtseg("cube", case, tmp_path / "cube", "--model", "included")[0] == 0
