"""Evaluating a whole study: splits, sites, several models, and what a paper takes from it."""

import re
from xml.etree import ElementTree

import nibabel as nib
import numpy as np
import pytest
from scipy import stats

from omtseg.data.images import nifti
from omtseg.errors import InputError
from omtseg.evaluation.cohort import model_names
from omtseg.jobs.evaluate import evaluate
from omtseg.storage.markup import latex_text, markdown_table
from omtseg.storage.tables import read_csv

ODD_SITE = "R&D_50% <b>|"
CASES = [f"c{at:02}" for at in range(14)]
SITES = dict.fromkeys(CASES[:10], "Oslo") | dict.fromkeys(CASES[10:], ODD_SITE)
VALIDATED = CASES[-2:]


def bar(length, enhancing=True):
    """Oedema of `length` voxels along one axis, with a core inside."""
    labels = np.zeros((40, 8, 8), np.uint8)
    labels[1 : 1 + length, 1:7, 1:7] = 2
    labels[2:9, 2:6, 2:6] = 3 if enhancing else 1
    return labels


def save(path, labels, **row):
    path.parent.mkdir(exist_ok=True)
    image = nib.Nifti1Image(labels, np.diag([2.0, 2, 2, 1]))
    if row:
        path.write_bytes(nifti.encode(labels, image.header, {"labels": "brats2023", "model": "m", "row": row}))
    else:
        nib.save(image, path)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """References of 20 voxels' length. `ours` is the closest, and declines ET in the first two cases."""
    folder, random = tmp_path_factory.mktemp("study"), np.random.default_rng(0)
    lengths = {"ours": random.integers(17, 24, 14), "long": 25 + np.arange(14), "alike": random.integers(16, 25, 14)}
    for at, case in enumerate(CASES):
        save(folder / f"truth/{case}.nii.gz", bar(20, enhancing=at > 0))
        row = {"validated_on": case in VALIDATED, "not_assessed": "ET" * (at < 2)}
        save(folder / f"ours/{case}.nii.gz", bar(lengths["ours"][at], enhancing=at > 1), **row)
        for model in ("long", "alike"):
            save(folder / f"{model}/{case}.nii.gz", bar(lengths[model][at]))
    lines = ["case,label,Site", *(f"{case},truth/{case}.nii.gz,{SITES[case]}" for case in CASES)]
    (folder / "cases.csv").write_text("\n".join(lines))
    against = [str(folder / "long"), str(folder / "alike")]
    arguments = (str(folder / name) for name in ("ours", "cases.csv", "out"))
    result = evaluate(*arguments, labels="brats2023", against=against, by="site")
    dice = {model: 2 * np.minimum(length, 20) / (length + 20) for model, length in lengths.items()}
    return folder, result, dice, lengths


def pick(rows, **cells):
    (row,) = (row for row in rows if ({"metric": "dice", "region": "WT"} | cells).items() <= row.items())
    return row


def test_validation_cases_and_sites_are_summarised_apart(study):
    _, result, dice, _ = study
    summary = pick(result.summary)
    assert (summary["split"], summary["cases"]) == ("test", 12)
    assert (summary["mean"], summary["sd"]) == pytest.approx((dice["ours"][:12].mean(), stats.tstd(dice["ours"][:12])))
    parts = {("test", "Oslo"): np.s_[:10], ("test", ODD_SITE): np.s_[10:12], ("validation", ""): np.s_[12:]}
    for model in dice:
        for (split, group), cases in parts.items():
            row = pick(result.table, model=model, split=split, group=group)
            assert row["mean"] == pytest.approx(dice[model][cases].mean())
            assert (row["low"] is not None) == (group == "Oslo")
    assert any("2 validation cases apart" in note for note in result.notes)


def test_each_model_is_compared_and_the_tests_are_corrected_together(study):
    folder, result, dice, _ = study
    for model in ("long", "alike"):
        row, gains = pick(result.comparison, against=model, group=""), (dice["ours"] - dice[model])[:12].round(12)
        assert (row["difference"], row["p"]) == pytest.approx((gains.mean(), stats.wilcoxon(gains[gains != 0]).pvalue))
    overall = [row for row in result.comparison if not row["group"]]
    smallest = min(overall, key=lambda row: row["p"])
    assert (len(overall), smallest["p_holm"]) == (24, pytest.approx(24 * smallest["p"]))
    assert pick(result.comparison, against="long", group=ODD_SITE)["p"] is None
    assert len(read_csv(str(folder / "out/differences.csv"))) == 2 * 14 * 3


def test_a_region_that_was_not_assessed_is_left_out_in_plain_sight(study):
    """Scored as they are, the first case would have Dice 1 and the second 0."""
    folder, result, *_ = study
    row = pick(result.summary, region="ET")
    assert (row["mean"], row["cases"], row["not_assessed"], row["worst_case_mean"]) == (
        1,
        10,
        2,
        pytest.approx(10 / 12),
    )
    assert pick(result.summary, region="TC")["cases"] == 12
    compared = pick(result.comparison, region="ET", against="long", group="")
    assert (compared["cases"], compared["not_assessed"], compared["difference"]) == (10, 2, 0)
    first = [row for row in read_csv(str(folder / "out/scores.csv")) if row["case"] == "c00"]
    assert [(row["status"], bool(row["dice"])) for row in first] == [("ok", True)] * 2 + [("not assessed", False)]
    assert "| ET | 10 of 12 |" in (folder / "out/table.md").read_text()
    for name in ("methods.txt", "report.html"):
        assert "ET was not assessed in 2 " in (folder / "out" / name).read_text()


def test_the_papers_tables_hold_the_figures_and_keep_names_as_text(study):
    folder, _, dice, _ = study
    mean, sd = dice["long"][10:12].mean(), stats.tstd(dice["long"][10:12])
    markdown, latex = ((folder / "out" / name).read_text() for name in ("table.md", "table.tex"))
    assert rf"| test | R\&D\_50% \<b\>\| | long | WT | 2 | {mean:.3f} ± {sd:.3f} | – |" in markdown
    assert rf"test & R\&D\_50\% \textless{{}}b\textgreater{{}}\textbar{{}} & long & WT & 2 & {mean:.3f} $\pm$" in latex
    for columns, body in re.findall(r"\\begin\{tabular\}\{(\w+)\}(.*?)\\end", latex, re.DOTALL):
        assert {len(row.split(" & ")) for row in body.splitlines() if row.endswith(r"\\")} == {len(columns)}
    assert "<b>" not in (folder / "out/report.html").read_text()


def test_the_plots_show_each_case_and_the_limits_of_agreement(study):
    folder, _, _, lengths = study
    plots = {path.stem: ElementTree.parse(path).getroot() for path in (folder / "out/plots").iterdir()}
    assert plots.keys() == {"dice", "hd95", "lesion_dice", "lesion_hd95", "volume-WT", "volume-TC", "volume-ET"}
    assert [len(plots[name].findall(".//{*}circle")) for name in ("volume-WT", "volume-ET")] == [42, 40]
    errors_ml = (lengths["long"][:12] - 20) * 36 * 0.008
    bias, reach = errors_ml.mean(), 1.96 * stats.tstd(errors_ml)
    words = "".join(plots["volume-WT"].itertext())
    assert f"test, long (12): bias {bias:.1f}, limits {bias - reach:.1f} to {bias + reach:.1f}" in words
    assert re.search(r"validation, long \(2\): bias [\d.]+\n", words)


def test_a_manifests_splits_and_patients_count(study, tmp_path):
    folder = study[0]
    lines = [f"{c},{folder}/truth/{c}.nii.gz,p{at // 2},{'val' if at < 3 else 'test'}" for at, c in enumerate(CASES)]
    lines[-1] = lines[-1].replace(",test", ",valdation")
    (tmp_path / "m.csv").write_text("\n".join(["case,label,patient,split", *lines]))
    result = evaluate(str(folder / "long"), str(tmp_path / "m.csv"), str(tmp_path / "out"), labels="brats2023")
    row = pick(result.summary)
    assert (row["cases"], row["patients"], row["low"]) == (11, 6, None)
    assert any("holds valdation, whose cases count as test cases" in note for note in result.notes)
    assert any(note.endswith("may flatter the model: c03.") for note in result.notes)
    assert "11 test cases of 6 patients and 3 validation cases of 2" in (tmp_path / "out/methods.txt").read_text()


@pytest.mark.parametrize(
    "truth, options, message",
    [
        ("truth", {"by": "site"}, "column of a manifest"),
        ("cases.csv", {"by": "scanner"}, "no column scanner.*Site"),
        ("truth", {"prediction_labels": ["msd", "msd"]}, "2 times for 1 folder"),
    ],
)
def test_impossible_requests_are_refused(study, tmp_path, truth, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(str(study[0] / "ours"), str(study[0] / truth), str(tmp_path), labels="brats2023", **options)


def test_each_folder_may_have_its_own_scheme(tmp_path):
    for folder, values in (("truth", (0, 1, 2, 3)), ("new", (0, 1, 2, 3)), ("old", (0, 1, 2, 4))):
        save(tmp_path / folder / "a.nii.gz", np.array(values, np.uint8)[bar(20)])
    new, truth, out, old = (str(tmp_path / name) for name in ("new", "truth", "out", "old"))
    result = evaluate(new, truth, out, labels="brats2023", against=old, prediction_labels=["brats2023", "brats2021"])
    assert pick(result.comparison, region="ET")["against_mean"] == 1


def test_models_are_named_by_what_tells_their_folders_apart():
    folders = ["/a/x/masks", "/a/y/masks/", "/runs/cv/held_out", "s3://bucket/other", "s3://bucket/other"]
    assert model_names(folders) == ["x/masks", "y/masks", "cv", "other", "other (5)"]


def test_markup_in_a_name_cannot_act():
    assert (
        latex_text("[1] \\input{x}\n#^~") == r"{[}1{]} \textbackslash{}input\{x\} \#\textasciicircum{}\textasciitilde{}"
    )
    assert markdown_table(["a"], [["x\n| ![y](z) $1$"]]).splitlines()[2:] == [r"| x \| \!\[y\](z) \$1\$ |"]
