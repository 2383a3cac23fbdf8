"""The checked cases of a run and their split: what all of its folds and trials share."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from omtseg import storage
from omtseg.config import layers
from omtseg.config.schemes import GLIOMA, SCHEMES, first_release_task, is_glioma, pooled
from omtseg.config.settings import Settings
from omtseg.config.task import Task
from omtseg.data.find.options import ReadOptions
from omtseg.data.splits import Splits, make_splits
from omtseg.data.survey import identities
from omtseg.data.views import build_view
from omtseg.errors import Failure, InputError
from omtseg.report import Status
from omtseg.report.progress import say
from omtseg.runs.cases.checking import CheckedCase, check_cases
from omtseg.runs.cases.survey_cache import SurveyCache, etag_names
from omtseg.runs.fine_tuning import StartingModel
from omtseg.runs.folder import Run

MOST_LISTED = 20


@dataclass(frozen=True)
class Folds:
    """How to cross-validate. The model averages all the folds, and is saved by whichever call finishes the last."""

    count: int | None = None  # None keeps the run's own
    only: int | None = None  # the one fold to train now, counted from 0
    splits_file: str | None = None  # nnU-Net's splits_final.json, which sets the count


@dataclass(frozen=True)
class Study:
    run: Run
    entries: dict[str, CheckedCase]
    splits: Splits
    task: Task
    init: StartingModel | None = None
    skip_bad: bool = False
    # Why a case gave no shard, by (case, fold, phase). It grows as the stages run.
    unprepared: dict[tuple[str, int | None, str], str] = field(default_factory=dict)
    sound_networks: set[str] = field(default_factory=set)  # the keys of those whose files this command has verified

    def task_for(self, settings: Settings) -> Task:
        """A trial of a sweep may use only some of the study's sequences."""
        return self.task.with_sequences(settings.data.modalities or self.task.sequences)

    def training(self, fold: int | None) -> list[CheckedCase]:
        return self._ordered(self.splits.train(fold))

    def validation(self, fold: int | None) -> list[CheckedCase]:
        return self._unseen(self.splits.validation(fold))

    def test(self) -> list[CheckedCase]:
        return self._unseen(self.splits.test)

    def fitted_on(self, fold: int | None, phase: str) -> tuple[list[CheckedCase], list[CheckedCase]]:
        """One network's training and validation cases."""
        training, validation = (
            [entry for entry in part if (entry.files.name, fold, phase) not in self.unprepared]
            for part in (self.training(fold), self.validation(fold))
        )
        return training, validation

    def _unseen(self, names: Sequence[str]) -> list[CheckedCase]:
        """A case on which the starting model was trained cannot score its successor."""
        seen = set(self.init.description.training.fingerprints if self.init else ())
        return [entry for entry in self._ordered(names) if seen.isdisjoint(entry.summary.fingerprints)]

    def _ordered(self, names: Sequence[str]) -> list[CheckedCase]:
        """By content, so that renaming a case changes nothing."""
        return sorted((self.entries[name] for name in names), key=lambda entry: (entry.summary.fingerprint, entry.key))


def note(status: Status, message: str) -> None:
    status.notes.append(message)
    say(message)


def listed(failures: Sequence[Mapping[str, Any]]) -> str:
    """One line for each failure, for an error message."""
    lines = [f["message"] if f["case"] in f["message"] else f"{f['case']}: {f['message']}" for f in failures]
    more = [f"and {len(lines) - MOST_LISTED} more, which report.html lists."] if len(lines) > MOST_LISTED else []
    return "".join(f"\n  {line}" for line in lines[:MOST_LISTED] + more)


def usable_cases(
    data: str, run: Run, settings: Settings, reading: ReadOptions, status: Status
) -> tuple[dict[str, CheckedCase], tuple[str, ...]]:
    """The cases that can be trained on, and their sequences. Every other case is added to `status.failures`."""
    found = reading.find(data, settings.data.modalities, partial=settings.augment.missing > 0)
    cache = SurveyCache(run, found.sequences, reading.trust)
    try:
        checked = check_cases(found, cache)
    finally:
        cache.save()
    status.failures += checked.problems
    for message in checked.notes:
        note(status, message)
    usable = {}
    for entry in checked.entries:
        files = entry.files
        if entry.summary.problems:
            continue
        if files.label is None:
            where = storage.parent(files.scan_paths[0])
            message = files.label_problem or f"there is no label file in {where}. Add {files.name}_seg.nii.gz."
            status.failures.append({"case": files.name, "message": message})
        else:
            usable[files.name] = entry
    earlier_keys = etag_names(run, list(usable.values()))
    usable = {name: replace(entry, key=earlier_keys.get(entry.key, entry.key)) for name, entry in usable.items()}
    doubts: list[Failure] = [
        {"case": name, "message": text} for name, entry in usable.items() for text in entry.summary.review_reasons
    ]
    if doubts:
        note(status, f"These cases are used, but deserve a look:{listed(doubts)}")
    for names in checked.duplicates:
        note(status, f"{' and '.join(names)} are the same scan. They stay on one side of the split.")
    return usable, checked.sequences


def open_study(
    data: str,
    run: Run,
    settings: Settings,
    reading: ReadOptions,
    status: Status,
    *,
    folds: Folds = Folds(),
    skip_bad: bool = False,
    init: StartingModel | None = None,
) -> Study:
    """Check the cases, and split them as the run did before."""
    entries, sequences = usable_cases(data, run, settings, reading, status)
    if not entries or (status.failures and not skip_bad):
        remedy = "Mend them, or add --skip-bad to train on the rest." if entries else "Nothing is left to train on."
        raise InputError(f"{len(status.failures)} problem(s) in {data}:{listed(status.failures)}\n{remedy}")
    if status.failures:
        note(status, f"Left out, as asked:{listed(status.failures)}")
    earlier = run.splits()
    count = earlier.folds if earlier else 0
    splits = make_splits(
        [entry.files for entry in entries.values()],
        identities(entry.summary for entry in entries.values()),
        validation_fraction=settings.split.validation,
        test_fraction=settings.split.test,
        folds=count if folds.count is None else folds.count,
        seed=settings.split.seed,
        earlier=earlier,
        imported=storage.absolute(folds.splits_file) if folds.splits_file else None,
    )
    sequences = _sequences_to_learn([entries[name] for name in splits.train()], sequences, status)
    task = task_of(run, list(entries.values()), sequences)
    if run.is_of_first_release():
        _note_unlearned_classes(task, list(entries.values()), status)
    else:
        task = _limited_to_training(task, [entries[name] for name in splits.train()], status)
    status.task = task
    study = Study(run, entries, splits, task, init=init, skip_bad=skip_bad)
    held = f"{splits.folds} folds" if splits.folds else f"{len(splits.validation())} to validate"
    note(
        status,
        f"{len(entries)} cases: {len(splits.train())} to train, {held}, {len(splits.test)} locked away for testing. "
        f"Patients are told apart by: {splits.patient_source}.",
    )
    parts = [None, *range(splits.folds)]
    held_out = len(splits.test) + sum(len(splits.validation(fold)) for fold in parts)
    if seen := held_out - len(study.test()) - sum(len(study.validation(fold)) for fold in parts):
        note(status, f"The starting model was trained on {seen} of the held-out cases, so they are not scored.")
    return study


def _sequences_to_learn(training: Sequence[CheckedCase], sequences: Sequence[str], status: Status) -> tuple[str, ...]:
    """Those that some training case has. A network would make nonsense of one that it has never seen."""
    lacking = {name: [case.files.name for case in training if name not in case.files.scans] for name in sequences}
    for name, cases in lacking.items():
        if len(cases) == len(training):
            note(status, f"No training case has {name}, so the model will not use it.")
        elif cases:
            note(status, f"{len(cases)} training case(s), such as {cases[0]}, have no {name}, and are used without it.")
    return tuple(name for name, cases in lacking.items() if len(cases) < len(training))


def task_of(run: Run, cases: Sequence[CheckedCase], sequences: Sequence[str]) -> Task:
    """The task that holds the classes of every case's scheme."""
    schemes = {task for case in cases if (task := case.summary.task)}
    if not schemes:
        raise InputError("Every label is empty, so there is nothing to learn. Check the label files.")
    task = pooled(schemes)
    if run.is_of_first_release() and all(scheme.name in SCHEMES and is_glioma(scheme) for scheme in schemes):
        return first_release_task(task.name if len(schemes) == 1 else GLIOMA.name, sequences)
    return task.with_sequences(sequences)


def _drawn_classes(task: Task, cases: Sequence[CheckedCase]) -> set[str]:
    """The names of the task's classes that some case has."""
    drawn = {(case.summary.task, tissue) for case in cases for tissue, ml in case.summary.class_ml.items() if ml}
    indices = {scheme.indices_in(task)[scheme.index_of_tissue(tissue) or 0] for scheme, tissue in drawn if scheme}
    return {task.class_names[index - 1] for index in indices if index}


def _limited_to_training(task: Task, training: Sequence[CheckedCase], status: Status) -> Task:
    """A region that no training case has can be neither learned nor fairly scored."""
    limited = task.limited_to(_drawn_classes(task, training))
    if left_out := [name for name in task.region_names if name not in limited.region_names]:
        note(status, f"No training case has {' or '.join(left_out)}, so the model and its scores leave that out.")
    return limited


def _note_unlearned_classes(task: Task, cases: Sequence[CheckedCase], status: Status) -> None:
    drawn = {tissue for case in cases for tissue, ml in case.summary.class_ml.items() if ml}
    if unlearned := sorted(tissue for tissue in drawn if task.index_of_tissue(tissue) is None):
        note(status, f"This run is from release 0.1, and has no class for {' or '.join(unlearned)}. A new run would.")


def with_sequences(settings: Settings, sequences: Sequence[str]) -> Settings:
    return layers.apply(settings, {"data.modalities": list(sequences)})


def save_splits(study: Study) -> None:
    storage.write_json(study.run.path("splits.json"), study.splits.model_dump(mode="json"))


def with_spacing(settings: Settings, entries: Sequence[CheckedCase]) -> Settings:
    """Fix the spacing of a view that has one: the median of the cases' finest sides."""
    if settings.view.spacing_mm or build_view(settings).magnifies:
        return settings
    spacing_mm = statistics.median(min(entry.summary.spacing_mm or (1.0,)) for entry in entries)
    return layers.apply(settings, {"view.spacing_mm": round(spacing_mm, 3)})


def with_shared_batches(settings: Settings, workers: int, sections: Sequence[str] = ("net0", "train")) -> Settings:
    """Raise each batch that `workers` cannot share to the next that they can, and its rate by the root of that factor.

    The epochs stay, so a network sees as many samples, in fewer and larger steps.
    """
    changes: dict[str, float] = {}
    for section in sections:
        schedule = getattr(settings, section)
        if (batch := math.ceil(schedule.batch / workers) * workers) != schedule.batch:
            rate = float(f"{schedule.learning_rate * math.sqrt(batch / schedule.batch):.4g}")
            changes |= {f"{section}.batch": batch, f"{section}.learning_rate": rate}
    return layers.apply(settings, changes) if changes else settings
