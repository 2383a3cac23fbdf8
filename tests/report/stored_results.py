"""Folders of each kind of result, made from tables, so that their pages need no model."""

import functools
from unittest.mock import Mock

import numpy as np

from benchmarks.many_cases import scored_case
from omtseg.config.schemes import GLIOMA
from omtseg.infer.case_table import COLUMNS
from omtseg.infer.lesions import measure_lesions
from omtseg.jobs.evaluate import _summarise
from omtseg.report import figure_name, recording
from omtseg.report.figures import case_figure
from omtseg.report.registration import Registration
from omtseg.storage.outputs import OutputFolder
from omtseg.storage.tables import write_csv

CASES = [f"Brats18_TCIA{number:02}_a_rather_long_name" for number in range(14)]
REASON = "lesion 2 (0.8 mL, left inferior) may be false; the networks are unsure of WT and ET"
SPACING_MM = (4.0, 4.0, 4.0)


def two_pieces():
    labels = np.zeros((30, 36, 10), np.uint8)
    labels[5:15, 10:20, 4:8], labels[8:11, 13:16, 5:7], labels[22:24, 5:8, 1:3] = 1, 3, 2
    return labels


@functools.cache
def picture(kind="predict"):
    labels, random = two_pieces(), np.random.default_rng(0)
    scans = {name: random.random(labels.shape) for name in ("flair", "t1", "t1ce", "t2")}
    options = {
        "predict": {"cube": scans["flair"][:10, :10], "registration": Registration(scans["t1"] >= 0, "t1ce")},
        "measure": {},
        "evaluate": {"truth": np.roll(labels, 2, axis=0)},
        "train": {"truth": labels, "cube": scans["flair"][:10, :10], "cube_labels": labels[:10, 8:18]},
    }
    return case_figure({} if kind == "measure" else scans, SPACING_MM, GLIOMA, labels, **options[kind])


def save(folder, command, tables, *, pictures=None, settings=None, note=None):
    """Write the tables, by their files' stems, and the page. Returns its path."""
    outputs = OutputFolder(str(folder))
    with recording(str(folder), command, settings) as status:
        if note:
            status.notes.append(note)
            status.failures.append({"case": note, "message": note})
        for stem, rows in tables.items():
            if stem == "cases":
                rows = [row | {key: row.get(key) for key in ("status", "review", "model")} for row in rows]
            if stem in ("cases", "lesions"):
                write_csv(outputs.path(f"{stem}.csv"), rows)
            else:
                outputs.write_csv(f"{stem}.csv", rows)
        for case, content in (pictures or {}).items():
            outputs.write(figure_name(case), content)
    return folder / "report.html"


def predict(folder):
    cases = [
        dict.fromkeys(COLUMNS, 1.2345)
        | {"case": case, "status": "ok", "message": "", "review": index == 5, "review_reason": REASON * (index == 5)}
        | {"doubt": index / 100, "patient": case, "time_point": "", "preparation": "", "not_assessed": ""}
        for index, case in enumerate(CASES)
    ]
    cases[0] |= {"status": "failed", "message": f"/data/{'deep/' * 12}flair.nii.gz is truncated. Copy it again."}
    pieces = measure_lesions(two_pieces(), np.diag([*SPACING_MM, 1]), GLIOMA, brain_centre_mm=(60, 70, 20)).rows
    lesions = [{"case": case, **piece, "confidence": 0.9} for case in CASES[1:] for piece in pieces]
    pictures = dict.fromkeys([CASES[0], CASES[5], CASES[12], CASES[13]], picture())
    return save(folder, "predict", {"cases": cases, "lesions": lesions}, pictures=pictures)


def measure(folder):
    """One patient's visits have days and the other's have only an order. Neither is in the order of the names."""
    visits = [("a", "week 12", 2, 84, 20.0), ("a", "week 48", 3, 336, 40.0), ("a", "baseline", 1, 0, 10.0)]
    visits += [("b", "postop", 2, None, 5.0), ("b", "preop", 1, None, 50.0), ("c", "", None, None, 7.0)]
    cases = [
        {"case": f"{patient} {name}", "status": "ok", "review": False, "patient": patient, "time_point": name}
        | {"wt_ml": ml, "et_ml": None if name == "week 12" else ml / 2, "wt_ml_change": 1.5, "wt_percent_change": -3.25}
        | {"visit_number": visit, "days_since_first": days}
        for patient, name, visit, days, ml in visits
    ]
    return save(folder, "measure", {"cases": cases}, pictures={row["case"]: picture("measure") for row in cases[:2]})


def evaluate(folder):
    random = np.random.default_rng(0)
    models = {name: [scored_case(case, random) for case in CASES] for name in ("ours", "theirs")}
    _summarise(OutputFolder(str(folder)), models, "", Mock(notes=[], settings={}, versions={}, task=GLIOMA))
    return save(folder, "evaluate", {}, pictures=dict.fromkeys(CASES[:2], picture("evaluate")))


def train(folder):
    history = [
        {"fold": fold, "network": network, "epoch": epoch, "step": 10 * epoch, "seconds": 30.0 * epoch}
        | {"loss": 1 / epoch, "dice": "" if epoch % 2 else epoch / 10}
        | {"kept": epoch == 6 or (network, epoch) == ("main", 2)}
        for fold in (0, 1)
        for network in ("net0", "main")
        for epoch in range(1, 7)
    ]
    validation = [
        {"case": case, "fold": 0, "split": "validation", "dice_WT": dice, "before_dice_WT": dice - 0.25}
        for case, dice in (("good", 0.9), ("poor", 0.5))
    ]
    settings = {"net0": {"epochs": 6}, "train": {"epochs": 300, "max_minutes": 3}}
    pictures = dict.fromkeys(("good", "poor"), picture("train"))
    return save(folder, "train", {"history": history, "validation": validation}, pictures=pictures, settings=settings)


def tune(folder):
    trials = [
        {"trial": index, "status": "finished", "dice": index / 20, "epochs": 2, "train.rate": 10.0 ** -(index % 6)}
        | {"loss": '{"dice": 1, "cross_entropy": 0.25}' if index % 2 else '{"focal": 1}', "message": ""}
        for index in range(12)
    ]
    trials[0] |= {"status": "failed", "dice": "", "message": "The loss was no longer finite at step 3 of this trial."}
    trials[1] |= {"status": "stopped", "dice": "", "message": "validation Dice 0.01 after 25% of its training"}
    history = [{"trial": row["trial"], "network": "main", "epoch": 1, "loss": 0.5} for row in trials]
    settings = {"train": {"rate": 0.003, "epochs": 2}, "loss": {"tversky": 1}, "loss_options": {"gamma": 2}}
    return save(folder, "tune", {"trials": trials, "history": history}, settings=settings)
