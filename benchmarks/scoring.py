"""CPU seconds to score a case: python -m benchmarks.scoring DATA

DATA holds pairs/predicted, pairs/truth and pairs/expected.csv. The exit status is 1 if a target is missed.
"""

import argparse
import dataclasses
from functools import partial

import numpy as np

from benchmarks.measuring import best_seconds
from omtseg import storage
from omtseg.data.masks import Mask, find_masks, read_mask
from omtseg.evaluation.mask_pair import MaskPair
from omtseg.metrics.cases import CaseScores
from omtseg.metrics.rules import RULES, rule_for_case
from omtseg.storage.tables import read_csv

TARGET_SECONDS = 0.6
TOLERANCE = 1e-3


def real_pairs(folder: str) -> tuple[bool, Mask]:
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
    return met, truth


def noisy_predictions(truth: Mask) -> None:
    """Time the predictions of a bad model: the reference with specks all over the grid."""
    random = np.random.default_rng(0)
    for specks in (5_000, 500_000):
        labels = truth.labels.copy()
        labels.flat[random.integers(labels.size, size=specks)] = 3
        work = partial(MaskPair.of(dataclasses.replace(truth, labels=labels), truth).scores, "noisy", RULES["GLI"])
        print(f"{specks:7,} false specks   {best_seconds(work, 1):.3f} s on {'×'.join(map(str, labels.shape))}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    met, truth = real_pairs(storage.join(parser.parse_args().data, "pairs"))
    noisy_predictions(truth)
    print(f"targets of {TARGET_SECONDS} s a case and {TOLERANCE} of difference:", "met" if met else "MISSED")
    return int(not met)


if __name__ == "__main__":
    raise SystemExit(main())
