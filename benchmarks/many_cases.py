"""CPU seconds of what one process does for all cases of a large data set: python -m benchmarks.many_cases [CASES]

The rows are made up, so no scan is read. Finding the cases and scheduling their tasks are not included.
"""

import argparse
import functools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np

from benchmarks.measuring import best_seconds, show
from omtseg.config.schemes import GLIOMA
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.find.files import CaseFiles, Found
from omtseg.data.phantoms import make_phantom
from omtseg.infer.case_table import COLUMNS, CaseTable
from omtseg.infer.lesion_table import LESION_ROWS
from omtseg.jobs.evaluate import _summarise
from omtseg.jobs.predict import _predict_folder
from omtseg.jobs.predict_case import Predicting
from omtseg.metrics.cases import OK, CaseScores, MeasuredRegion
from omtseg.metrics.rules import RULES
from omtseg.report import figure_name, write_report
from omtseg.report.figures import case_figure
from omtseg.report.page import MAX_FIGURES
from omtseg.storage.outputs import OutputFolder

LESIONS_A_CASE = 3
LESION_FIGURES = ("wt_ml", "tc_ml", "et_ml", "longest_mm", "rano_long_mm", "rano_short_mm", "x_mm", "y_mm", "z_mm")


def scored_case(name: str, random: np.random.Generator) -> CaseScores:
    regions: dict[str, MeasuredRegion | None] = {}
    for region in GLIOMA.region_names:
        dice, hd95_mm = round(random.beta(8, 2), 6), round(min(random.lognormal(1, 1.5), 374), 6)
        shares = dict.fromkeys(("dice", "sensitivity", "specificity", "precision", "lesion_dice"), dice)
        lesions = {"lesions_found": 1, "lesions_missed": 0, "lesions_false": 0}
        sizes = dict.fromkeys(("hd95", "lesion_hd95", "predicted_ml", "true_ml"), hd95_mm)
        regions[region] = MeasuredRegion(**shares, **lesions, **sizes)
    return CaseScores(name, RULES["GLI"], OK, regions)


@functools.cache
def picture() -> bytes:
    """That of a 1 mm phantom."""
    phantom = make_phantom(0, shape=(144, 176, 144), spacing_mm=(1.0, 1.0, 1.0))
    scans = dict(zip(GLIOMA_SEQUENCES, np.ascontiguousarray(phantom.image), strict=True))
    draw = functools.partial(case_figure, scans, (1, 1, 1), GLIOMA, np.ascontiguousarray(phantom.labels))
    show("one case's picture, ms", 1000 * best_seconds(draw))
    show("  its file, kB", len(content := draw()) / 1e3)
    return content


def report(command: str, folder: str, names: Sequence[str], earlier_seconds: float = 0.0) -> None:
    for name in names[:MAX_FIGURES]:
        OutputFolder(folder).write(figure_name(name), picture())
    seconds = best_seconds(lambda: write_report(folder), 1)
    page = Path(folder, "report.html").read_bytes()
    show(f"{command}, s", earlier_seconds + seconds, most=20)
    show("  the report alone, s", seconds)
    show("  its report.html, MB", len(page) / 1e6, most=10)
    show("  cases with pictures", page.count(b'<figure class="case"'))
    show("  cases with slices", page.count(b'<input type="range"'))


def evaluation(folder: str, names: Sequence[str]) -> None:
    random, outputs = np.random.default_rng(0), OutputFolder(folder)
    cases = [scored_case(name, random) for name in names]
    status = Mock(notes=[], settings={}, versions={}, task=GLIOMA)
    seconds = best_seconds(lambda: _summarise(outputs, {"ours": cases}, "", status), 1)
    report("evaluate: tables, plots and report", folder, names, seconds)


def prediction(folder: str, names: Sequence[str]) -> None:
    """The table is saved as often as it ever can be."""

    def rows(_job: Predicting, cases: Sequence[CaseFiles], _description: str) -> Iterator[dict[str, object]]:
        for number, files in enumerate(cases):
            about = {"case": files.name, "status": "ok", "message": "", "review": False, "review_reason": ""}
            about[LESION_ROWS] = [
                {"lesion": lesion + 1} | dict.fromkeys(LESION_FIGURES, number / 7) for lesion in range(LESIONS_A_CASE)
            ]
            yield dict.fromkeys(COLUMNS, number / 8) | about | {"input": f"{number:020}", "mask_digest": "0" * 64}

    sequences = ("flair", "t1", "t1ce", "t2")
    scans = {name: {sequence: f"{folder}/data/{name}/{sequence}.nii.gz" for sequence in sequences} for name in names}
    found = Found([CaseFiles(name, scans[name]) for name in names], [])
    job = Predicting("", Mock(), "cpu", GLIOMA, out=folder, probabilities=False, overwrite=False, only_mask=None)
    with (
        patch.object(Predicting, "rows", rows),
        patch.multiple("omtseg.infer.case_table", SAVE_SECONDS=-1, _SMALL_TABLE_ROWS=0),
    ):
        for run in ("first run", "rerun"):
            seconds = best_seconds(lambda: _predict_folder(job, found, "", CaseTable(folder), Mock(failures=[])), 1)
            show(f"predict: checks and cases.csv, {run}, ms a case", 1000 * seconds / len(names), most=1)
    report("predict: report", folder, names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=int, nargs="?", default=100_000)
    names = [f"case-{number:06}" for number in range(parser.parse_args().cases)]
    for measure in (evaluation, prediction):
        with tempfile.TemporaryDirectory() as folder:
            measure(folder, names)


if __name__ == "__main__":
    main()
