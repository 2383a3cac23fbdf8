"""Score a folder of predictions against references, and report on it."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from omtseg import storage
from omtseg.cluster.fanout import fan_out
from omtseg.config.task import Task
from omtseg.data.find.descriptions.task_file import task_named
from omtseg.data.find.discovery import find_cases
from omtseg.data.find.files import CaseFiles
from omtseg.data.find.masks import MaskFile, find_masks, find_predictions
from omtseg.errors import Failure, InputError
from omtseg.evaluation.all_cases import MaskFolder, check_permutation, jobs_to_repeat, on_shared_regions
from omtseg.evaluation.one_case import CaseJob, CaseResult, MaskSource, ScoredPrediction, evaluate_case, lost_case
from omtseg.infer.case_table import read_rows
from omtseg.metrics.cases import FAILED, MISSING, TRAINED_ON, CaseScores
from omtseg.metrics.rules import rule_for_case, rule_named
from omtseg.metrics.summaries import compare_cases, difference_rows, summarise_cases, unseen_pairs
from omtseg.report import Status, recording
from omtseg.storage.outputs import OutputFolder, require_folder_name

Row = dict[str, Any]

SCORE_TABLES = ("scores.csv", "summary.csv")
_COMPARISON_TABLES = ("comparison.csv", "differences.csv")


@dataclass(frozen=True)
class Evaluation:
    """The rows of summary.csv and comparison.csv, the cases that need a word, and the notes to show the user.

    `failures` holds {"case", "message"} for both sets of predictions. `unmatched` predictions have no reference.
    """

    summary: list[Row]
    comparison: list[Row]
    failures: list[Failure]
    missing: list[str]
    trained_on: list[str]
    unmatched: list[str]
    notes: list[str]


def evaluate(
    predictions: str,
    truth: str,
    out: str,
    *,
    labels: str | Task | None = None,
    prediction_labels: str | Task | None = None,
    rule: str | None = None,
    against: str | None = None,
    trust: bool = False,
) -> Evaluation:
    """Write scores.csv, summary.csv, figures and report.html to `out`, with a comparison if `against` is given.

    Masks of different tasks are scored on the regions that they all have.

    Args:
        predictions: A folder of `<case>.nii.gz` masks from any tool.
        truth: A labelled data set, a manifest or a folder of masks.
        out: The folder for the results.
        labels: The references' scheme, as a name, a label file or a `Task`.
        prediction_labels: That of predictions that do not state their own, or that have been changed since they did.
            It defaults to `labels`.
        rule: The lesion-wise rule, in place of the one that each case's id implies.
        against: A second folder of predictions, to compare with.
        trust: Skip the checks that refuse a mask whose labels do not look like its scheme's, and a data set's
            reference that omtseg predicted.

    Example:
        Compare a model with HD-GLIO, on the two regions that both have::

            result = evaluate("ours", "data/test", "scores", against="hd-glio-masks", prediction_labels="hd-glio")
            gains = {row["region"]: row["difference"] for row in result.comparison if row["metric"] == "dice"}
    """
    out = storage.absolute(out)
    require_folder_name(out)
    outputs = OutputFolder(out)
    outputs.require(SCORE_TABLES + (_COMPARISON_TABLES if against else ()))
    settings = {"predictions": predictions, "truth": truth, "against": against}
    for key, scheme in (("labels", labels), ("prediction_labels", prediction_labels)):
        settings[key] = scheme.name if isinstance(scheme, Task) else scheme
    settings["rule"] = rule
    with recording(out, "evaluate", {key: value for key, value in settings.items() if value is not None}) as status:
        chosen_rule = rule_named(rule) if rule else None
        true_task = task_named(labels) if labels else None
        predicted_task = task_named(prediction_labels) if prediction_labels else true_task
        references = find_masks(truth, true_task)
        if not references:
            raise InputError(f"{truth} holds no reference masks. Give a labelled data set or a folder of masks.")
        truth_folder = MaskFolder(truth, "--labels", declared=labels is not None)
        folders = [
            MaskFolder(path, "--prediction-labels", declared=prediction_labels is not None)
            for path in ([predictions] if against is None else [predictions, against])
        ]
        found = [_find_predictions(folder, references, predicted_task) for folder in folders]
        scans = _find_scans(truth, references, true_task)
        jobs = [
            CaseJob(
                case=case,
                truth=MaskSource(file, declared=truth_folder.declared),
                predictions=tuple(masks.get(case) for masks in found),
                scans=scans.get(case),
                rule=chosen_rule or rule_for_case(case),
                out=out,
                trust=trust,
                truth_may_be_predicted=trust or not scans,
            )
            for case, file in references.items()
        ]
        by_case = _score(jobs)
        repeats, scheme_notes = jobs_to_repeat(list(by_case.values()), [truth_folder, *folders], trust=trust)
        if repeats:
            by_case |= _score(repeats)
        results = [by_case[case] for case in sorted(by_case)]
        status.notes += scheme_notes
        if predicted := [result.job.case for result in results if result.truth.is_prediction]:
            status.notes.append(
                f"{len(predicted)} of {len(results)} references are masks that omtseg predicted, so their scores show "
                f"agreement and not accuracy: {_listed(predicted)}."
            )
        unmatched = [sorted(masks.keys() - references.keys()) for masks in found]
        _review(results, folders, unmatched, status)

        sets, region_notes = on_shared_regions(results, folders)
        status.notes += region_notes
        drawn_in = (result.predictions[0].compared_in for result in results if result.predictions[0].mask.task)
        status.task = max(filter(None, drawn_in), key=lambda task: len(task.classes), default=results[0].truth.task)
        ours, pairs = sets[0], unseen_pairs(*sets) if against else []
        summary = [asdict(row) for row in summarise_cases(ours)]
        comparison = [asdict(row) for row in compare_cases(pairs)]
        if against and not comparison:
            status.notes.append("There is no comparison: one of the two models was trained on each of the cases.")
        _write(outputs, "scores.csv", [row for case in ours for row in case.rows()])
        _write(outputs, "summary.csv", summary)
        _write(outputs, "comparison.csv", comparison)
        _write(outputs, "differences.csv", difference_rows(pairs))
        return Evaluation(
            summary=summary,
            comparison=comparison,
            failures=status.failures,
            missing=_names(ours, MISSING),
            trained_on=_names(ours, TRAINED_ON),
            unmatched=unmatched[0],
            notes=status.notes,
        )


def _find_predictions(
    folder: MaskFolder, references: dict[str, MaskFile], scheme: Task | None
) -> dict[str, MaskSource]:
    masks = find_predictions(folder.path, references, scheme)
    if not masks.keys() & references.keys():
        held = f"holds {_listed(sorted(masks))}" if masks else "holds no masks"
        raise InputError(
            f"No prediction has the name of a reference: {folder.path} {held}, and the references are "
            f"{_listed(sorted(references))}. Name each prediction <case>.nii.gz."
        )
    rows = _case_rows(storage.absolute(folder.path))
    return {case: MaskSource(file, declared=folder.declared, row=rows.get(case)) for case, file in masks.items()}


def _find_scans(truth: str, cases: Collection[str], scheme: Task | None) -> dict[str, CaseFiles]:
    """The scans that lie beside the references, if any: all of the data's sequences, or else a FLAIR alone."""
    scans: dict[str, CaseFiles] = {}
    for modalities in (None, ("flair",)):
        with suppress(InputError):
            found = find_cases(truth, labels=scheme, modalities=modalities, trust=True)
            scans = {files.name: files for files in found.cases} | scans
        if scans.keys() >= set(cases):
            break
    return scans


def _case_rows(folder: str) -> dict[str, Row]:
    """What the cases.csv of `predict` says of each mask in its folder, by the mask's case."""
    try:
        return {row["case"]: row for row in read_rows(folder)}
    except storage.OutageError:
        raise
    except InputError:
        return {}


def _score(jobs: list[CaseJob]) -> dict[str, CaseResult]:
    results = fan_out(evaluate_case, jobs, "Scoring", seconds_each=0.5, lost=lost_case)
    return {result.job.case: result for result in results}


def _review(
    results: Sequence[CaseResult], folders: Sequence[MaskFolder], unmatched: Sequence[list[str]], status: Status
) -> None:
    """Add each folder's failures and notes to `status`, and refuse a folder whose scores would mean nothing."""
    for place, folder in enumerate(folders):
        scored = [result.predictions[place] for result in results]
        cases = [prediction.scores for prediction in scored]
        prefix = f"{folder.path}: " if len(folders) > 1 else ""
        status.failures += [
            {"case": case.case, "message": prefix + case.message} for case in cases if case.status == FAILED
        ]
        if all(case.status in (FAILED, MISSING) for case in cases):
            last = status.failures[-1]
            raise InputError(f"No prediction in {folder.path} could be scored. {last['case']}: {last['message']}")
        status.notes += check_permutation(folder, scored)
        table = "comparison" if place else "summary"
        status.notes += [prefix + note for note in _notes(scored, unmatched[place], table)]


def _notes(scored: list[ScoredPrediction], unmatched: list[str], table: str) -> list[str]:
    cases, notes = [prediction.scores for prediction in scored], []
    trained_on = _names(cases, TRAINED_ON)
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
    if missing := _names(cases, MISSING):
        notes.append(f"No prediction for {len(missing)} of {len(cases)} cases, counted as empty: {_listed(missing)}.")
    if failed := _names(cases, FAILED):
        notes.append(f"{len(failed)} of {len(cases)} cases could not be scored, and count with the worst scores.")
    if edited := [prediction.scores.case for prediction in scored if prediction.mask.edited]:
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
