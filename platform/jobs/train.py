"""`train`: every unfinished stage of a run, up to RUN/model."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from omtseg import storage
from omtseg.cluster import connection
from omtseg.config import layers
from omtseg.config.settings import Settings
from omtseg.data.find.options import ReadOptions
from omtseg.errors import InputError
from omtseg.models.assembly import check_settings
from omtseg.models.saved import Scores
from omtseg.report import Status, recording
from omtseg.runs.checking import CheckedCase
from omtseg.runs.configuration import Configuration
from omtseg.runs.fine_tuning import fine_tuning_settings, starting_model
from omtseg.runs.fitting import capacity, check_workers
from omtseg.runs.folder import Run, remembered
from omtseg.runs.preparing import check_disk
from omtseg.runs.publishing import assemble, mean_scores, publish, score_folds, score_model
from omtseg.runs.segmenting import Row
from omtseg.runs.stages import Fold, Pipeline
from omtseg.runs.study import Study, note, open_study, save_splits, with_spacing


@dataclass(frozen=True)
class Trained:
    model: str | None  # None until every fold is finished
    scores: dict[str, Scores]  # by split
    unscored: list[dict[str, str]]  # held-out cases that failed, which count as Dice 0


def train(
    data: str,
    folder: str,
    configuration: Configuration = Configuration(),
    reading: ReadOptions = ReadOptions(),
    *,
    folds: int | None = None,
    fold: int | None = None,
    splits_file: str | None = None,
    init: str | None = None,
    skip_bad: bool = False,
    trust_code: bool = False,
) -> Trained:
    """Check the cases, then do whatever is unfinished. Running it again continues, and repeats nothing.

    Args:
        folds: cross-validate with this many folds, and save one model that averages them.
        fold: train only this one. The model is saved by whichever call finishes the last.
        splits_file: nnU-Net's splits_final.json.
        init: a model to fine-tune.
    """
    run = Run(folder)
    record = run.record()
    init = storage.absolute(init) if init else record.get("init_path")
    start = starting_model(run, init, record.get("init")) if init else None
    settings = fine_tuning_settings(run, configuration, start[1]) if start else configuration.resolve(run.settings())
    reading = remembered(reading, record)
    trust_code = trust_code or configuration.names(settings.network.name)
    check_settings(settings, trust_code=trust_code)
    check_workers(settings)
    init_id = start[1].id if start else None
    if record.get("training") and record.get("init") != init_id:
        run.refuse({"init": (record.get("init"), init_id)}, run.folder)
    # An unfinished run may take new settings, once it is known which of its networks they would change.
    changes = run.changes(settings) if run.is_unfinished() else {}
    run.check_split(settings)
    if not changes:
        run.begin(settings)

    with recording(run.folder, "train", settings.model_dump(mode="json")) as status:
        folds = (run.read("splits.json") or {}).get("folds", 0) if folds is None else folds
        options: dict[str, Any] = {"splits_file": splits_file, "skip_bad": skip_bad, "trust_code": trust_code}
        study = open_study(data, run, settings, reading, status, folds=folds, init=start, **options)
        study.splits.train(fold)  # refuses a fold that does not exist
        fitted = with_spacing(settings, study.training(None))
        numbers: list[int | None] = [*range(study.splits.folds)] or [None]
        if changes:
            _accept_changes(study, fitted, changes, numbers, status)
        chosen = numbers if fold is None else [fold]
        unfinished = [number for number in chosen if Pipeline(study, fitted, number).finished() is None]
        at_once = 1
        if unfinished:
            unmapped = sum(not Pipeline(study, fitted, number).has_phase_two_shards() for number in unfinished)
            check_disk(run, fitted, [*study.training(None), *study.validation(None)], unmapped, status)
            at_once = min(len(unfinished), capacity(fitted))
        run.remember(
            settings=settings.model_dump(mode="json"),
            training=True,
            unfinished=bool(unfinished) or run.is_unfinished(),
            init=init_id,
            init_path=init,
            labels=reading.labels,
            channels=reading.channels,
        )
        save_splits(study)
        pipelines = [Pipeline(study, fitted, number, at_once) for number in unfinished]
        try:
            if at_once == 1:
                for pipeline in pipelines:
                    pipeline.run()
            else:
                connection.side_by_side([pipeline.run for pipeline in pipelines], at_once)
        finally:
            unprepared = {case: message for (case, _, _), message in study.unprepared.items()}
            status.failures += [{"case": case, "message": message} for case, message in unprepared.items()]
            history = [row for number in numbers for row in Pipeline(study, fitted, number).history()]
            if history:
                run.outputs.write_csv("history.csv", history)
        finished = [done for number in numbers if (done := Pipeline(study, fitted, number).finished())]
        status.notes += [text for done in finished for stage in (done.net0, done.main) if stage for text in stage.notes]
        return _conclude(study, fitted, finished, len(numbers), history, status)


def _accept_changes(
    study: Study, settings: Settings, changes: dict[str, tuple[Any, Any]], folds: list[int | None], status: Status
) -> None:
    """Refuse the new settings that would change a phase which every fold has finished."""

    def finished_keys(values: Settings) -> list[list[str]]:
        fitted = with_spacing(values, study.training(None))
        return [Pipeline(study, fitted, fold).finished_keys() for fold in folds]

    before = study.run.settings()
    assert before is not None
    earlier = finished_keys(before)
    phases = min(map(len, earlier))

    def keeps_finished_phases(values: Settings) -> bool:
        return all(now[:phases] == then[:phases] for now, then in zip(finished_keys(values), earlier, strict=True))

    if phases and not keeps_finished_phases(settings):
        culprits = dict(changes)
        for key, (_, new) in changes.items():
            with suppress(InputError):  # some settings are valid only together
                if keeps_finished_phases(layers.apply(before, {key: new})):
                    del culprits[key]
        study.run.refuse(culprits or changes, f"A finished network of {study.run.folder}")
    described = ", ".join(f"{key} is now {new} and was {old}" for key, (old, new) in changes.items())
    note(status, f"The run takes new settings: {described}. A network that they affect starts from its beginning.")


def _conclude(
    study: Study, settings: Settings, folds: list[Fold], expected: int, history: list[Row], status: Status
) -> Trained:
    """Score the finished folds and, if that is all of them, the test split; then save the model."""
    run = study.run

    def scored(split: str, voters: list[Fold], entries: list[CheckedCase], number: int | None) -> list[Row]:
        rows = score_folds(study, settings, voters, entries) if entries else []
        if study.init:
            start = study.init[1].model_copy(
                update={"settings": study.init[1].settings.model_copy(update={"train": settings.train})}
            )
            before = score_model(study, study.init[0], start, entries, figures=False)
            rows = [
                row | {f"before_{key}": value for key, value in old.items() if key.startswith("dice")}
                for row, old in zip(rows, before, strict=True)
            ]
        return [{"case": row["case"], "fold": number, "split": split, **row} for row in rows]

    rows = [row for fold in folds for row in scored("validation", [fold], study.validation(fold.number), fold.number)]
    if len(folds) == expected:
        rows += scored("test", folds, study.test(), None)
    unscored = [{"case": row["case"], "message": row["message"]} for row in rows if "message" in row]
    status.failures += unscored
    scores = {}
    for split in ("validation", "test"):
        if part := [row for row in rows if row["split"] == split]:
            if study.init:
                scores[f"{split} before fine-tuning"] = mean_scores(part, "before_")
            scores[split] = mean_scores(part)
    if rows:
        run.outputs.write_csv("validation.csv", rows)
    last_rows = {(row["fold"], row["network"]): row for row in history}.values()
    waited = sum(row["data_wait_seconds"] for row in last_rows) / sum(row["seconds"] for row in last_rows)
    note(status, f"Training waited for data {waited:.1%} of the time.")
    if len(folds) < expected:
        note(status, f"{len(folds)} of {expected} folds are finished. The model is saved with the last.")
        return Trained(None, scores, unscored)
    description, data = assemble(study, settings, folds)
    publish(run, description.model_copy(update={"scores": scores, "versions": status.versions}), data)
    run.remember(unfinished=False)
    return Trained(run.path("model"), scores, unscored)
