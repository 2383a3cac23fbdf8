"""Score folders of predictions against references, compare them, and report on it."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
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
from omtseg.evaluation.cohort import Cohort, held_out_splits, model_names
from omtseg.evaluation.one_case import CaseJob, CaseResult, MaskSource, ScoredPrediction, evaluate_case, lost_case
from omtseg.evaluation.results import scoring_methods, write_methods, write_results, write_table
from omtseg.infer.case_table import rows_by_case
from omtseg.metrics.cases import FAILED, MISSING, NOT_ASSESSED, TEST, TRAINED_ON, VALIDATION, CaseScores
from omtseg.metrics.rules import rule_for_case, rule_named
from omtseg.metrics.summaries import (
    Models,
    ScoreSummary,
    compare_models,
    difference_rows,
    main_split,
    region_names,
    summarise_cases,
    unseen_by_all,
)
from omtseg.report import Status, recording
from omtseg.report.prose import counted
from omtseg.storage.outputs import OutputFolder, require_folder_name

Row = dict[str, Any]

SCORE_TABLES = ("scores.csv", "summary.csv")
_COMPARISON_TABLES = ("comparison.csv", "differences.csv")


@dataclass(frozen=True)
class Evaluation:
    """The rows of summary.csv, comparison.csv and table.csv, the cases that need a word, and notes for the user.

    `failures` holds {"case", "message"} for every set of predictions. `unmatched` predictions have no reference.
    """

    summary: list[Row]
    comparison: list[Row]
    failures: list[Failure]
    missing: list[str]
    trained_on: list[str]
    unmatched: list[str]
    notes: list[str]
    table: list[Row]


def evaluate(
    predictions: str,
    truth: str,
    out: str,
    *,
    labels: str | Task | None = None,
    prediction_labels: str | Task | Sequence[str | Task] | None = None,
    rule: str | None = None,
    against: str | Sequence[str] | None = None,
    by: str | None = None,
    trust: bool = False,
) -> Evaluation:
    """Write the scores, a paper's tables and plots, and report.html to `out`, with a comparison if `against` is given.

    Masks of different tasks are scored on the regions that they all have.

    Args:
        predictions: A folder of `<case>.nii.gz` masks from any tool.
        truth: A labelled data set, a manifest or a folder of masks.
        out: The folder for the results.
        labels: The references' scheme, as a name, a label file or a `Task`.
        prediction_labels: That of predictions that do not state their own, or that have been changed since they did.
            It defaults to `labels`. A list gives one for each folder, starting with `predictions`.
        rule: The lesion-wise rule, in place of the one that each case's id implies.
        against: Another folder of predictions to compare with, or a list of them.
        by: A column of the manifest `truth`, such as the site, whose groups are also summarised apart.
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
    paths = [str(path) for path in (predictions, *_each(against))]
    outputs.require(SCORE_TABLES + (_COMPARISON_TABLES if paths[1:] else ()))
    schemes = _each(prediction_labels)
    settings = {
        "predictions": paths[0],
        "truth": truth,
        "against": ", ".join(paths[1:]),
        "labels": _scheme_names(_each(labels)),
        "prediction_labels": _scheme_names(schemes),
        "rule": rule,
        "by": by,
    }
    with recording(out, "evaluate", {key: value for key, value in settings.items() if value}) as status:
        chosen_rule = rule_named(rule) if rule else None
        true_task = task_named(labels) if labels else None
        predicted_tasks = _predicted_tasks(schemes, true_task, len(paths))
        references = find_masks(truth, true_task)
        if not references:
            raise InputError(f"{truth} holds no reference masks. Give a labelled data set or a folder of masks.")
        truth_folder = MaskFolder(truth, "--labels", declared=labels is not None)
        folders = [MaskFolder(path, "--prediction-labels", declared=bool(schemes)) for path in paths]
        found = [_find_predictions(f, references, task) for f, task in zip(folders, predicted_tasks, strict=True)]
        unmatched = [sorted(masks.keys() - references.keys()) for masks in found]
        if (held_out := held_out_splits(paths)) is not None:
            references = _held_out_only(references, held_out, status)
        scans = _find_scans(truth, references, true_task)
        cohort = Cohort.of(truth, references, scans, held_out or {}, by)
        if cohort.unknown_splits:
            status.notes.append(
                f"The split column of {truth} holds {_listed(cohort.unknown_splits)}, whose cases count as test cases. "
                "If they are not, write train or validation."
            )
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
        _review(results, folders, unmatched, status)

        sets, region_notes = on_shared_regions(results, folders)
        status.notes += region_notes
        drawn_in = (result.predictions[0].compared_in for result in results if result.predictions[0].mask.task)
        status.task = max(filter(None, drawn_in), key=lambda task: len(task.classes), default=results[0].truth.task)
        placed = zip(*map(cohort.placed, zip(*sets, strict=True)), strict=True)
        models = dict(zip(model_names(paths), placed, strict=True))
        summary, comparison, table = _summarise(outputs, models, cohort.by, status)
        return Evaluation(
            summary=summary,
            comparison=comparison,
            failures=status.failures,
            missing=_names(sets[0], MISSING),
            trained_on=_names(sets[0], TRAINED_ON),
            unmatched=unmatched[0],
            notes=status.notes,
            table=table,
        )


def _each(given: str | Task | Sequence[str | Task] | None) -> list[Any]:
    """An argument that takes one value or several, as a list."""
    if isinstance(given, list | tuple):
        return list(given)
    return [given] if given else []


def _scheme_names(schemes: Sequence[str | Task]) -> str:
    return ", ".join(scheme.name if isinstance(scheme, Task) else str(scheme) for scheme in schemes)


def _predicted_tasks(schemes: Sequence[str | Task], true_task: Task | None, folders: int) -> list[Task | None]:
    if len(schemes) not in (0, 1, folders):
        raise InputError(
            f"--prediction-labels is given {len(schemes)} times for {counted(folders, 'folder')} of predictions. Give "
            "it once for all of them, or once for each, starting with PREDICTIONS."
        )
    tasks: list[Task | None] = [task_named(scheme) for scheme in schemes] or [true_task]
    return tasks * (folders // len(tasks))


def _held_out_only(references: dict[str, MaskFile], held_out: Collection[str], status: Status) -> dict[str, MaskFile]:
    """A run keeps no mask of a case that it only trained on, and that must not count as a missing prediction."""
    kept = {case: file for case, file in references.items() if case in held_out}
    if not kept:
        raise InputError("These runs have no held-out case in common. Predict the same new cases with each model.")
    if len(kept) < len(references):
        status.notes.append(f"Only the {len(kept)} of {len(references)} cases that training held out are scored.")
    return kept


def _summarise(
    outputs: OutputFolder, models: Models, by: str, status: Status
) -> tuple[list[Row], list[Row], list[Row]]:
    """Write every table, and return the rows of summary.csv, comparison.csv and table.csv."""
    ours, shared = next(iter(models.values())), unseen_by_all(models)
    comparison = [asdict(row) for row in compare_models(shared)]
    if len(models) > 1 and not comparison:
        status.notes.append("There is no comparison: one of the models was trained on each of the cases.")
        shared = unseen_by_all(dict([*models.items()][:1]))
    table, split = write_results(outputs, shared, comparison, by), main_split(ours)
    if seen := len(ours) - len(next(iter(shared.values()))):
        summarised = [case for case in ours if case.split == split or case.status == TRAINED_ON]
        summary = [asdict(row) for row in summarise_cases(summarised, split)]
    else:  # the table has these very figures, which are slow to compute for a large study
        own = {"model": next(iter(models)), "split": split, "group": ""}.items()
        columns = [column.name for column in fields(ScoreSummary)]
        summary = [{column: row[column] for column in columns} for row in table if own <= row.items()]
    status.notes += _summary_notes(ours, split)
    write_table(outputs, "scores.csv", [row for case in ours for row in case.rows()])
    write_table(outputs, "summary.csv", summary)
    write_table(outputs, "comparison.csv", comparison)
    write_table(outputs, "differences.csv", difference_rows(shared))
    if scoring := scoring_methods(shared, by):
        scoring += f" All scores were computed with omtseg {status.versions.get('omtseg', '')}".rstrip() + "."
        if seen:
            scoring += f" Cases on which a model had been trained ({seen}) were excluded."
    write_methods(outputs, scoring)
    return summary, comparison, table


def _summary_notes(cases: Sequence[CaseScores], split: str) -> list[str]:
    notes = []
    sizes = Counter(case.split for case in cases if case.status != TRAINED_ON)
    if others := [counted(size, f"{name} case") for name, size in sizes.items() if name != split]:
        notes.append(
            f"The summary covers the {counted(sizes[split], f'{split} case')}. table.csv keeps the "
            f"{' and the '.join(others)} apart."
        )
    known = {case.patient for case in cases if case.split != TEST} - {""}
    if returning := [case.case for case in cases if case.split == TEST and case.patient in known]:
        notes.append(
            f"The patients of {counted(len(returning), 'test case')} also have training or validation cases, which "
            f"may flatter the model: {_listed(returning)}."
        )
    if VALIDATION in sizes:
        notes.append("Validation cases helped to choose the model, so their scores may be higher than a new patient's.")
    return notes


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
    rows = rows_by_case(storage.absolute(folder.path))
    return {case: MaskSource(file, declared=folder.declared, row=rows.get(case)) for case, file in masks.items()}


def _find_scans(truth: str, cases: Collection[str], scheme: Task | None) -> dict[str, CaseFiles]:
    """The scans that lie beside the references, if any: those of the data's sequences, or else a FLAIR alone."""
    scans: dict[str, CaseFiles] = {}
    for modalities in (None, ("flair",)):
        with suppress(InputError):
            found = find_cases(truth, labels=scheme, modalities=modalities, trust=True, partial=True)
            scans = {files.name: files for files in found.cases} | scans
        if scans.keys() >= set(cases):
            break
    return scans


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
    for region in region_names(cases):
        if left_out := [case.case for case in cases if case.status_of(region) == NOT_ASSESSED]:
            notes.append(
                f"{region} was not assessed in {len(left_out)} of {len(cases)} cases, for want of a sequence: "
                f"{_listed(left_out)}. Its figures leave them out, and worst_case_mean gives them the worst scores."
            )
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


def _listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
