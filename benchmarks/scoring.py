"""CPU seconds to score a case, draw it, and report on a thousand: python -m benchmarks.scoring DATA

DATA holds pairs/predicted, pairs/truth and pairs/expected.csv. The exit status is 1 if a target is missed.
"""

import argparse
import dataclasses
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measuring import best_seconds
from omtseg import storage
from omtseg.config.schemes import GLIOMA
from omtseg.data.masks import Mask, find_masks, read_mask
from omtseg.data.phantoms import make_phantom
from omtseg.evaluation.mask_pair import MaskPair
from omtseg.metrics.cases import CaseScores
from omtseg.metrics.rules import RULES, rule_for_case
from omtseg.report import figure_name, write_report
from omtseg.report.figures import case_figure
from omtseg.storage.outputs import OutputFolder
from omtseg.storage.tables import read_csv

TARGET_SECONDS = 0.6
TOLERANCE = 1e-3


def real_pairs(folder: str) -> tuple[bool, CaseScores, Mask]:
    """Time each pair and check it against the organisers' scores. Also returns one case for the other measurements."""
    predictions, references = (find_masks(storage.join(folder, name), "brats2023") for name in ("predicted", "truth"))
    expected = read_csv(storage.join(folder, "expected.csv"))

    def read_and_score(case: str) -> tuple[CaseScores, Mask]:
        predicted, truth = (read_mask(files[case].path, files[case].scheme) for files in (predictions, references))
        return MaskPair.of(predicted, truth).scores(case, rule_for_case(case)), truth

    met = True
    for case in references:
        scores, truth = read_and_score(case)
        rows = [row for row in expected if row["case"] == case]
        error = max(abs(scores.score(row["region"], key) - float(row[key])) for row in rows for key in list(row)[3:])
        seconds = best_seconds(partial(read_and_score, case))
        met &= seconds <= TARGET_SECONDS and error <= TOLERANCE
        print(f"{case:22} {seconds:.3f} s to read and score, largest difference {error:.1e}")
    return met, scores, truth


def noisy_predictions(truth: Mask) -> None:
    """Time the predictions of a bad model: the reference with specks all over the grid."""
    random = np.random.default_rng(0)
    for specks in (5_000, 500_000):
        labels = truth.labels.copy()
        labels.flat[random.integers(labels.size, size=specks)] = 3
        work = partial(MaskPair.of(dataclasses.replace(truth, labels=labels), truth).scores, "noisy", RULES["GLI"])
        print(f"{specks:7,} false specks   {best_seconds(work, 1):.3f} s on {'×'.join(map(str, labels.shape))}")


def pictures_and_report(scores: CaseScores, cases: int = 1000) -> None:
    """Time one phantom's figure, and the page for many copies of it."""
    phantom = make_phantom(0, shape=(144, 176, 144), spacing_mm=(1.0, 1.0, 1.0))
    scan, labels = np.ascontiguousarray(phantom.image[0]), np.ascontiguousarray(phantom.labels)
    middle = np.s_[8:136, 24:152, 8:136]
    draw = partial(
        case_figure, scan, (1, 1, 1), GLIOMA, labels, cube=scan[middle].copy(), cube_labels=labels[middle].copy()
    )
    print(f"one figure             {best_seconds(draw, 9) * 1000:.1f} ms")
    figure = draw()
    with tempfile.TemporaryDirectory() as folder:
        names = [f"case-{index:04}" for index in range(cases)]
        outputs = OutputFolder(folder)
        outputs.write_csv("scores.csv", [row | {"case": name} for name in names for row in scores.rows()])
        for name in names:
            outputs.write(figure_name(name), figure)
        seconds = best_seconds(partial(write_report, folder))
        print(f"report of {cases} cases   {seconds:.2f} s, {Path(folder, 'report.html').stat().st_size / 1e6:.1f} MB")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    met, scores, truth = real_pairs(storage.join(parser.parse_args().data, "pairs"))
    noisy_predictions(truth)
    pictures_and_report(scores)
    print(f"targets of {TARGET_SECONDS} s a case and {TOLERANCE} of difference:", "met" if met else "MISSED")
    return int(not met)


if __name__ == "__main__":
    raise SystemExit(main())
