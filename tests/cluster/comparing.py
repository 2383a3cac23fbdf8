"""Whether a run on a cluster trained what one process does."""

from functools import partial
from statistics import fmean

import pytest

from omtseg import storage
from omtseg.data.find.discovery import find_cases
from omtseg.data.splits import make_splits
from omtseg.data.survey import survey_case
from omtseg.storage.tables import read_csv

# Prediction is reduced to what validation does.
_EXACT = {
    "train.precision": "float32",
    "train.samples_per_case": 8,
    "predict.checkpoints": 1,
    "predict.orientations": 1,
    "predict.min_et_mm3": 0,
    "predict.min_component_mm3": 0,
}


def exact(data):
    """Settings under which three cases validate, which two workers cannot share evenly."""
    cases = find_cases(data).cases
    fingerprints = {files.name: survey_case(files).fingerprint for files in cases}
    split = partial(make_splits, cases, fingerprints, validation_fraction=0.5)
    seed = next(seed for seed in range(100) if len(split(seed=seed).validation()) == 3)
    return {**_EXACT, "split.validation": 0.5, "split.test": 0, "split.seed": seed}


def upload(folder, target):
    for path in storage.list_files(str(folder)):
        storage.write_bytes(target + path.removeprefix(str(folder)), storage.read_bytes(path))
    return target


def assert_same_training(run, reference):
    history, expected = (read_csv(f"{folder}/history.csv") for folder in (run, reference))
    assert [(row["network"], row["step"]) for row in history] == [(row["network"], row["step"]) for row in expected]
    for row, other in zip(history, expected, strict=True):
        # Sums are taken in another order, and training magnifies the difference.
        assert float(row["loss"]) == pytest.approx(float(other["loss"]), rel=0.003)
        assert float(row["dice"]) == pytest.approx(float(other["dice"]), abs=0.01)

    # The workers' validation score is the mean over every case, as scoring the saved model finds it.
    cases = [fmean(float(row[f"dice_{r}"]) for r in ("WT", "TC", "ET")) for row in read_csv(f"{run}/validation.csv")]
    best = max(float(row["dice"]) for row in history if row["network"] == "main")
    assert len(cases) % 2 == 1 and len(cases) > 1 and best > 0.05
    assert best == pytest.approx(fmean(cases), abs=5e-3)  # its scans are rounded, and smoothed alike everywhere
