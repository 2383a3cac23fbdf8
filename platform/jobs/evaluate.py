"""Score a folder of predictions against references, and report on it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg import storage
from omtseg.cluster.fanout import LOST, explain, fan_out
from omtseg.data.case import read_case
from omtseg.data.find.discovery import CaseFiles, find_cases, find_predictions
from omtseg.data.masks import Mask, MaskFile, find_masks, read_mask
from omtseg.errors import InputError, OmtsegError
from omtseg.infer import scoring
from omtseg.infer.case_table import read_rows
from omtseg.infer.scoring import CaseScores, Row
from omtseg.metrics.rules import Rule, rule_for_case, rule_named
from omtseg.report import figure_name, recording
from omtseg.report.figures import case_figure
from omtseg.storage.outputs import OutputFolder, require_folder_name, require_shared

SCORE_TABLES = ("scores.csv", "summary.csv")
_COMPARISON_TABLES = ("comparison.csv", "differences.csv")
_ABOUT_A_MASK = ("labels", "model", "trained_on", "wt_ml", "tc_ml", "et_ml")
_BACKGROUND = ("flair",)


@dataclass(frozen=True)
class Evaluation:
    """The rows of summary.csv and comparison.csv, the cases that need a word, and the notes to show the user.

    `failures` holds {"case", "message"} for both sets of predictions. `unmatched` predictions have no reference.
    """

    summary: list[Row]
    comparison: list[Row]
    failures: list[dict[str, str]]
    missing: list[str]
    trained_on: list[str]
    unmatched: list[str]
    notes: list[str]


@dataclass(frozen=True)
class _Prediction:
    file: MaskFile
    declared: bool  # the user gave the file's scheme
    row: Row | None  # in the cases.csv beside it


@dataclass(frozen=True)
class _Task:
    case: str
    truth: MaskFile
    truth_declared: bool
    # One for each folder of predictions.
    predictions: tuple[_Prediction | None, ...]
    scans: CaseFiles | None
    rule: Rule
    out: str
    trust: bool


def evaluate(
    predictions: str,
    truth: str,
    out: str,
    *,
    labels: str | None = None,
    prediction_labels: str | None = None,
    rule: str | None = None,
    against: str | None = None,
    trust: bool = False,
) -> Evaluation:
    """Write scores.csv, summary.csv, figures and report.html to `out`, with a comparison if `against` is given.

    `labels` is the scheme of the references, and `prediction_labels` that of predictions that do not state their own,
    or that have been changed since they did; it defaults to `labels`.
    `rule` overrides the lesion-wise rule that each case's id implies. `trust` skips the
    check that refuses masks whose labels look permuted.
    """
    out = storage.absolute(out)
    require_folder_name(out)
    outputs = OutputFolder(out)
    outputs.require(SCORE_TABLES + (_COMPARISON_TABLES if against else ()))
    settings = {"predictions": predictions, "truth": truth, "against": against}
    settings |= {"labels": labels, "prediction_labels": prediction_labels, "rule": rule}
    with recording(out, "evaluate", {key: value for key, value in settings.items() if value is not None}) as status:
        chosen_rule = rule_named(rule) if rule else None
        references = find_masks(truth, labels)
        if not references:
            raise InputError(f"{truth} holds no reference masks. Give a labelled data set or a folder of masks.")
        folders = [predictions] if against is None else [predictions, against]
        found = [_find_predictions(folder, references, labels, prediction_labels) for folder in folders]
        scans = _find_scans(truth)
        tasks = [
            _Task(
                case,
                file,
                truth_declared=labels is not None,
                predictions=tuple(masks.get(case) for masks in found),
                scans=scans.get(case),
                rule=chosen_rule or rule_for_case(case),
                out=out,
                trust=trust,
            )
            for case, file in references.items()
        ]
        scored = fan_out(_score, tasks, "Scoring", seconds_each=0.5, lost=_lost)
        results = sorted(scored, key=lambda scores: scores[0].case)
        sets = [list(cases) for cases in zip(*results, strict=True)]
        for folder, masks, cases in zip(folders, found, sets, strict=True):
            prefix = f"{folder}: " if against else ""
            status.failures += [
                {"case": case.case, "message": prefix + case.message} for case in cases if case.status == scoring.FAILED
            ]
            if all(case.status in (scoring.FAILED, scoring.MISSING) for case in cases):
                last = status.failures[-1]
                raise InputError(f"No prediction in {folder} could be scored. {last['case']}: {last['message']}")
            status.notes += _check_schemes(folder, cases, declared=prediction_labels is not None)
            unmatched = sorted(masks.keys() - references.keys())
            table = "summary" if cases is sets[0] else "comparison"
            status.notes += [prefix + note for note in _notes(cases, unmatched, table)]

        ours = sets[0]
        summary = scoring.summary_rows(ours)
        comparison, differences = scoring.compare(*sets) if against else ([], [])
        if against and not comparison:
            status.notes.append("There is no comparison: one of the two models was trained on each of the cases.")
        _write(outputs, "scores.csv", [row for case in ours for row in case.rows()])
        _write(outputs, "summary.csv", summary)
        _write(outputs, "comparison.csv", comparison)
        _write(outputs, "differences.csv", differences)
        return Evaluation(
            summary,
            comparison,
            status.failures,
            missing=_names(ours, scoring.MISSING),
            trained_on=_names(ours, scoring.TRAINED_ON),
            unmatched=sorted(found[0].keys() - references.keys()),
            notes=status.notes,
        )


def _find_predictions(
    folder: str, references: dict[str, MaskFile], labels: str | None, prediction_labels: str | None
) -> dict[str, _Prediction]:
    masks = find_predictions(folder, references, prediction_labels or labels)
    if not masks.keys() & references.keys():
        held = f"holds {_listed(sorted(masks))}" if masks else "holds no masks"
        raise InputError(
            f"No prediction has the name of a reference: {folder} {held}, and the references are "
            f"{_listed(sorted(references))}. Name each prediction <case>.nii.gz."
        )
    rows = _case_rows(storage.absolute(folder))
    return {
        case: _Prediction(file, declared=prediction_labels is not None, row=rows.get(case))
        for case, file in masks.items()
    }


def _find_scans(truth: str) -> dict[str, CaseFiles]:
    """The FLAIR scans that lie beside the references, if any. They are only the pictures' background."""
    try:
        found = find_cases(truth, modalities=_BACKGROUND, trust=True)
    except InputError:
        return {}
    return {files.name: files for files in found.cases}


def _case_rows(folder: str) -> dict[str, Row]:
    """What the cases.csv of `predict` says of each mask in its folder, by the mask's case."""
    try:
        rows = read_rows(folder)
    except storage.OutageError:
        raise
    except InputError:
        return {}
    return {row["case"]: {column: row.get(column) for column in _ABOUT_A_MASK} for row in rows}


def _score(task: _Task) -> list[CaseScores]:
    """The case's scores for each set of predictions. The first set is also drawn."""
    require_shared(task.out)
    results: list[CaseScores] = []
    reference = drawn = None
    for prediction in task.predictions:
        try:
            reference = truth = reference or read_mask(
                task.truth.path, task.truth.scheme, trust=task.trust, declared=task.truth_declared, case=task.case
            )
            predicted = None
            if prediction:
                predicted, truth = scoring.aligned(_read_prediction(prediction, task), truth)
            results.append(scoring.score_case(task.case, predicted, truth, task.rule))
            if len(results) == 1:
                drawn = predicted, truth
        except Exception as error:  # One bad case must not stop the others.
            results.append(scoring.failed_case(task.case, task.rule, explain(error)))
    outputs, figure = OutputFolder(task.out), figure_name(task.case)
    try:
        outputs.remove(figure)  # first, so that no failure leaves an earlier evaluation's picture
        if drawn:
            outputs.write(figure, _picture(*drawn, task.scans))
    except Exception as error:  # The scores stand without their picture.
        results[0] = replace(results[0], message=f"{results[0].message} No picture: {explain(error)}".lstrip())
    return results


def _lost(task: _Task) -> list[CaseScores]:
    OutputFolder(task.out).remove(figure_name(task.case))
    return [scoring.failed_case(task.case, task.rule, LOST) for _ in task.predictions]


def _read_prediction(prediction: _Prediction, task: _Task) -> Mask:
    file = prediction.file
    try:
        return read_mask(
            file.path, file.scheme, trust=task.trust, declared=prediction.declared, case=task.case, row=prediction.row
        )
    except storage.StorageError:
        raise
    except InputError as error:
        raise InputError(str(error).replace("--labels", "--prediction-labels")) from None


def _picture(predicted: Mask | None, truth: Mask, scans: CaseFiles | None) -> bytes:
    depth = predicted.depth if predicted else np.zeros_like(truth.depth)
    background, box = _background(scans, truth) if scans else (None, ())
    return case_figure(background, truth.spacing_mm, depth[box], truth.depth[box])


def _background(scans: CaseFiles, truth: Mask) -> tuple[NDArray[Any] | None, tuple[slice, ...]]:
    """The brain's FLAIR and its box in the reference's grid, or nothing if the scan is unreadable or lies elsewhere."""
    try:
        case = read_case(scans, _BACKGROUND)
    except (OmtsegError, OSError):
        return None, ()
    crop_to_grid = np.linalg.solve(truth.affine, case.frame.affine)
    starts = np.rint(crop_to_grid[:3, 3]).astype(int)
    box = tuple(slice(start, start + length) for start, length in zip(starts, case.brain.shape, strict=True))
    fits = np.allclose(crop_to_grid[:3, :3], np.eye(3), atol=0.01) and truth.depth[box].shape == case.brain.shape
    return (case.image[0], box) if fits else (None, ())


def _check_schemes(folder: str, cases: list[CaseScores], declared: bool) -> list[str]:
    """Refuse labels that look exchanged. Only warn when the user or the masks themselves gave their scheme."""
    finding = f"The tissues in {folder} are those of the references under each other's labels, as if in another scheme."
    if not declared and scoring.labels_look_permuted([case for case in cases if not case.states_scheme]):
        raise InputError(f"{finding} State both schemes with --labels and --prediction-labels.")
    return [f"{finding} Check --labels and --prediction-labels."] if scoring.labels_look_permuted(cases) else []


def _notes(cases: list[CaseScores], unmatched: list[str], table: str) -> list[str]:
    notes = []
    trained_on = _names(cases, scoring.TRAINED_ON)
    if len(trained_on) == len(cases):
        notes.append(
            f"The model was trained on every one of these cases, so there is no {table}: their scores say nothing "
            "about new patients. Evaluate on cases that it has not seen."
        )
    elif trained_on:
        notes.append(
            f"The model was trained on {len(trained_on)} of {len(cases)} cases, which are left out of the {table}: "
            f"{_listed(trained_on)}."
        )
    if missing := _names(cases, scoring.MISSING):
        notes.append(f"No prediction for {len(missing)} of {len(cases)} cases, counted as empty: {_listed(missing)}.")
    if failed := _names(cases, scoring.FAILED):
        notes.append(f"{len(failed)} of {len(cases)} cases could not be scored, and count with the worst scores.")
    if edited := [case.case for case in cases if case.edited]:
        notes.append(
            f"{len(edited)} of {len(cases)} predictions have been changed since omtseg wrote them, and are scored as "
            f"they now are: {_listed(edited)}."
        )
    if unmatched:
        notes.append(f"Predictions with no reference are not scored: {_listed(unmatched)}.")
    return notes


def _names(cases: list[CaseScores], status: str) -> list[str]:
    return [case.case for case in cases if case.status == status]


def _listed(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _write(outputs: OutputFolder, name: str, rows: list[Row]) -> None:
    """Write a table to six decimals. With no rows, remove the one that an earlier evaluation may have left."""
    if rows:
        outputs.write_csv(
            name, [{key: round(v, 6) if isinstance(v, float) else v for key, v in row.items()} for row in rows]
        )
    else:
        outputs.remove(name)
