"""`train`: every unfinished stage of a run, up to RUN/model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from omtseg import storage
from omtseg.cluster import threads
from omtseg.cluster.launching import Workers
from omtseg.cluster.tracking import check_tracker
from omtseg.config import layers
from omtseg.config.settings import Settings
from omtseg.data.find.options import ReadOptions
from omtseg.errors import Failure, InputError
from omtseg.models import included
from omtseg.models.assembly import check_settings
from omtseg.models.saved import Scores
from omtseg.report import Status, recording
from omtseg.runs.calibrating import fitted_settings, subset_scores
from omtseg.runs.configuration import Configuration
from omtseg.runs.fine_tuning import fine_tuning_sequences, fine_tuning_settings, starting_model
from omtseg.runs.folder import Run
from omtseg.runs.held_out import score_held_out
from omtseg.runs.publishing import assemble, publish
from omtseg.runs.stages import Fold, Pipeline, with_etag_names
from omtseg.runs.study import (
    Folds,
    Study,
    note,
    open_study,
    save_splits,
    with_sequences,
    with_shared_batches,
    with_spacing,
)

__all__ = ["Configuration", "Folds", "ReadOptions", "Trained", "train"]


@dataclass(frozen=True)
class Trained:
    model: str | None  # None until every fold is finished
    scores: dict[str, Scores]  # by split
    unscored: list[Failure]  # held-out cases that failed, which count as Dice 0


def train(
    data: str,
    folder: str,
    configuration: Configuration = Configuration(),
    reading: ReadOptions = ReadOptions(),
    *,
    folds: Folds = Folds(),
    init: str | None = None,
    skip_bad: bool = False,
) -> Trained:
    """Check the cases, then do whatever is unfinished. Running it again continues, and repeats nothing.

    Args:
        data: a labelled data set, or a CSV manifest.
        folder: the run's folder, whose `model` is the result.
        folds: how to cross-validate. By default, as the run did before, or else not at all.
        init: a model to fine-tune, which may be of another task, or `included`.
        skip_bad: leave out the cases that have a problem, and go on.

    Example:
        train("data/train", "runs/first", Configuration("cpu"), ReadOptions(labels="binary"), folds=Folds(5)).model
    """
    run = Run(folder)
    record, reading = run.record(), run.reading(reading)
    init = record.get("init_path") if not init else init if init == included.NAME else storage.absolute(init)
    start = starting_model(run, included.model_folder(init), record.get("init")) if init else None
    if start:
        settings = fine_tuning_settings(run, configuration, start.description)
    else:
        settings = configuration.resolve(run.settings())
    settings = run.with_its_sequences(settings)
    configuration.require_trusted(settings)
    check_settings(settings)
    Workers.of(settings.train, settings.train).require_ray()
    init_id = start.description.id if start else None
    if record.get("training") and record.get("init") != init_id:
        run.refuse({"init": (record.get("init"), init_id)}, run.folder)
    # An unfinished run may take new settings, once it is known which of its networks they would change.
    changes = run.changes(settings) if run.is_unfinished() else {}
    run.check_split(settings)
    check_tracker(settings, run.folder)
    if not changes:
        run.begin(settings)

    with recording(run.folder, "train", settings.model_dump(mode="json")) as status:
        if start and settings.data.modalities is None:
            settings = with_sequences(settings, fine_tuning_sequences(data, reading, start.description.task))
        study = open_study(data, run, settings, reading, status, folds=folds, skip_bad=skip_bad, init=start)
        study.splits.train(folds.only)  # refuses a fold that does not exist
        settings = with_sequences(settings, study.task.sequences)
        check_settings(settings, study.task)
        # Later commands may bring other workers, which must not change a network unless its batch is set anew.
        workers_before = record.get("batch_workers", {"net0": 1, "train": 1})
        workers = {
            section: count if record.get("training") and f"{section}.batch" not in changes else settings.train.workers
            for section, count in workers_before.items()
        }
        fitted = _fitted(settings, study, workers)
        if (fitted.train.batch, fitted.net0.batch) != (settings.train.batch, settings.net0.batch):
            schedule = f"a batch of {fitted.train.batch} at a rate of {fitted.train.learning_rate:g}"
            note(status, f"So that the workers can share each batch, the main network trains with {schedule}.")
        study = with_etag_names(study, fitted)
        pipelines = [Pipeline(study, fitted, number) for number in range(study.splits.folds) or [None]]
        if changes:
            _accept_changes(pipelines, changes, workers_before, status)
        chosen = [pipeline for pipeline in pipelines if folds.only in (None, pipeline.fold)]
        unfinished = [pipeline for pipeline in chosen if pipeline.finished() is None]
        at_once = 1
        if unfinished:
            unfinished[0].check_disk(sum(not pipeline.has_last_shards() for pipeline in unfinished))
            at_once = min(len(unfinished), Workers.of(fitted.train, fitted.train).capacity())
        run.remember(
            reading,
            settings=settings.model_dump(mode="json"),
            training=True,
            unfinished=bool(unfinished) or run.is_unfinished(),
            batch_workers=workers,
            init=init_id,
            init_path=init,
        )
        save_splits(study)
        try:
            _run_all([Pipeline(study, fitted, pipeline.fold, at_once) for pipeline in unfinished], at_once)
        finally:
            unprepared = {case: message for (case, _, _), message in study.unprepared.items()}
            status.failures += [{"case": case, "message": message} for case, message in unprepared.items()]
            history = [row for pipeline in pipelines for row in pipeline.history()]
            if history:
                run.outputs.write_csv("history.csv", history)
        last_rows = {(row["fold"], row["network"]): row for row in history}.values()
        waited = sum(row["data_wait_seconds"] for row in last_rows) / sum(row["seconds"] for row in last_rows)
        note(status, f"Training waited for data {waited:.1%} of the time.")
        finished = [fold for pipeline in pipelines if (fold := pipeline.finished())]
        return _conclude(study, fitted, finished, len(pipelines), status)


def _fitted(settings: Settings, study: Study, workers: dict[str, int]) -> Settings:
    """The settings with what follows from the cases, and from the number of workers of each section's network."""
    for section, count in workers.items():
        settings = with_shared_batches(settings, count, [section])
    return with_spacing(settings, study.training(None))


def _run_all(pipelines: Sequence[Pipeline], at_once: int) -> None:
    if at_once == 1:
        for pipeline in pipelines:
            pipeline.run()
    else:
        threads.side_by_side([pipeline.run for pipeline in pipelines], at_once)


def _accept_changes(
    pipelines: Sequence[Pipeline], changes: dict[str, tuple[Any, Any]], workers: dict[str, int], status: Status
) -> None:
    """Refuse the new settings that would change a finished network."""
    study = pipelines[0].study

    def finished_keys(settings: Settings) -> set[str]:
        fitted = _fitted(settings, study, workers)
        return {stage.key for each in pipelines for stage in Pipeline(study, fitted, each.fold).finished_stages()}

    before = study.run.settings()
    assert before is not None
    finished = finished_keys(before)
    if not finished <= finished_keys(pipelines[0].settings):
        culprits = dict(changes)
        for key, (_, new) in changes.items():
            with suppress(InputError):  # some settings are valid only together
                if finished <= finished_keys(layers.apply(before, {key: new})):
                    del culprits[key]
        study.run.refuse(culprits or changes, f"A finished network of {study.run.folder}")
    described = ", ".join(f"{key} is now {new} and was {old}" for key, (old, new) in changes.items())
    note(status, f"The run takes new settings: {described}. A network that they affect starts from its beginning.")


def _conclude(study: Study, settings: Settings, folds: list[Fold], expected: int, status: Status) -> Trained:
    """Score the finished folds and, if that is all of them, the test split; then save the model."""
    status.notes += dict.fromkeys(text for fold in folds for stage in fold.stages for text in stage.notes)
    settings = fitted_settings(study, settings, folds)
    scores, unscored = score_held_out(study, settings, folds, with_test=len(folds) == expected)
    status.failures += unscored
    if len(folds) < expected:
        note(status, f"{len(folds)} of {expected} folds are finished. The model is saved with the last.")
        return Trained(None, scores, unscored)
    description, data = assemble(study, settings, folds)
    measured = {"scores": scores, "subsets": subset_scores(study, settings, folds), "versions": status.versions}
    publish(study.run, description.model_copy(update=measured), data)
    study.run.remember(unfinished=False)
    return Trained(study.run.path("model"), scores, unscored)
