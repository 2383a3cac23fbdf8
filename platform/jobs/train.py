"""`prepare` and `train`: every unfinished stage of a run, up to RUN/model."""

from dataclasses import dataclass
from typing import Any

from omtseg.config import layers
from omtseg.config.settings import Settings
from omtseg.data import storage
from omtseg.data.tables import write_csv
from omtseg.data.views import build_view
from omtseg.errors import InputError
from omtseg.jobs import cluster
from omtseg.jobs.check import Entry, Reading
from omtseg.jobs.fitting import capacity
from omtseg.jobs.prepare import Recipe, estimate_bytes, write_shards
from omtseg.jobs.publishing import assemble, mean_scores, publish, score_folds, score_model
from omtseg.jobs.run import PLACEMENT_KEYS, Choices, Run
from omtseg.jobs.segmenting import Row
from omtseg.jobs.stages import Fold, Pipeline
from omtseg.jobs.study import Study, note, open_study, save_splits, usable_cases, with_spacing
from omtseg.models.assembly import check_settings
from omtseg.models.saved import Description, Scores, read_description
from omtseg.report import Status, recording

FINE_TUNING_RATE = 0.3  # of the starting model's learning rates
# What a fine-tuned model takes from its start. The first group cannot change, because the weights depend on it.
FIXED_BY_INIT = ("data.", "network.", "view.name", "view.phases", "view.spacing_mm", "net0.regions")
INHERITED = (*FIXED_BY_INIT, "omt.", "view.window", "net0.gammas")


@dataclass(frozen=True)
class Trained:
    model: str | None  # None until every fold is finished
    scores: dict[str, Scores]  # by split
    skipped: list[dict[str, str]]


def prepare(data: str, folder: str, choices: Choices = Choices(), reading: Reading = Reading()) -> list[dict[str, str]]:
    """Write every usable case's phase I shard, and return the cases that failed."""
    run = Run(folder)
    settings = choices.resolve(run.settings())
    build_view(settings)
    run.begin(settings, training=False)
    with recording(run.folder, "prepare", settings.model_dump(mode="json")) as status:
        if entries := list(usable_cases(data, run, settings, reading, status).values()):
            settings = with_spacing(settings, entries)
            status.failures += write_shards(run, Recipe(settings, for_net0=build_view(settings).phases == 2), entries)
        return status.failures


def train(
    data: str,
    folder: str,
    choices: Choices = Choices(),
    reading: Reading = Reading(),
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
    start = _starting_model(run, init, record.get("init")) if init else None
    settings = _resolve(run, choices, start[1] if start else None)
    trust_code = trust_code or choices.names(settings.network.name)
    check_settings(settings, trust_code=trust_code)
    if not cluster.ray_allowed() and settings.train.workers > 1:
        raise InputError(f"train.workers is {settings.train.workers}, which needs Ray. Unset {cluster.NO_RAY}.")
    facts = {"init": start[1].id if start else None}
    run.begin(settings, training=False, **(facts if record.get("training") else {}))

    with recording(run.folder, "train", settings.model_dump(mode="json")) as status:
        folds = (run.read("splits.json") or {}).get("folds", 0) if folds is None else folds
        options: dict[str, Any] = {"splits_file": splits_file, "skip_bad": skip_bad, "trust_code": trust_code}
        study = open_study(data, run, settings, reading, status, folds=folds, init=start, **options)
        study.splits.train(fold)  # refuses a fold that does not exist
        fitted = with_spacing(settings, study.training(None))
        numbers: list[int | None] = [*range(study.splits.folds)] or [None]
        chosen = numbers if fold is None else [fold]
        unfinished = [number for number in chosen if Pipeline(study, fitted, number).finished() is None]
        at_once = 1
        if unfinished:
            check_disk(study, fitted, len(unfinished), status)
            at_once = min(len(unfinished), capacity(fitted))
        run.begin(settings, training=True, **facts)
        if init:
            storage.write_json(run.path("run.json"), run.record() | {"init_path": init})
        save_splits(study)
        pipelines = [Pipeline(study, fitted, number, at_once) for number in unfinished]
        try:
            if at_once == 1:
                for pipeline in pipelines:
                    pipeline.run()
            else:
                cluster.side_by_side([pipeline.run for pipeline in pipelines], at_once)
        finally:
            history = [row for number in numbers for row in Pipeline(study, fitted, number).history()]
            if history:
                write_csv(run.path("history.csv"), history)
        finished = [done for number in numbers if (done := Pipeline(study, fitted, number).finished())]
        return _conclude(study, fitted, finished, len(numbers), history, status)


def _starting_model(run: Run, init: str, earlier_id: str | None) -> tuple[str, Description]:
    if init.rstrip("/") == run.path("model"):
        raise InputError(f"{init} is this run's own model. Fine-tune it into a new RUN folder.")
    model = read_description(init)
    # If that run has trained again since, the model that we began with is among its earlier ones.
    if (
        earlier_id
        and model.id != earlier_id
        and storage.exists(kept := storage.join(storage.parent(init), "models", earlier_id))
    ):
        return kept, read_description(kept)
    return init, model


def _resolve(run: Run, choices: Choices, model: Description | None) -> Settings:
    if model is None:
        return choices.resolve(run.settings())
    own = model.settings
    gentler = {
        "train.learning_rate": FINE_TUNING_RATE * own.train.learning_rate,
        "net0.learning_rate": FINE_TUNING_RATE * own.net0.learning_rate,
        **{key: value for key, value in layers.flatten(Settings().model_dump()).items() if key in PLACEMENT_KEYS},
    }
    inherited = {key: value for key, value in layers.flatten(own.model_dump()).items() if key.startswith(INHERITED)}
    stored = run.settings() if run.record().get("training") else None
    settings = choices.resolve(
        stored or layers.apply(own, gentler), None if stored and not choices.preset else inherited
    )
    if fixed := [key for key in layers.differences(own, settings) if key.startswith(FIXED_BY_INIT)]:
        raise InputError(f"Fine-tuning keeps the starting model's {', '.join(fixed)}. Leave that out of the settings.")
    return settings


def check_disk(study: Study, settings: Settings, folds: int, status: Status) -> None:
    run = study.run
    needed = estimate_bytes(settings, [*study.training(None), *study.validation(None)], folds)
    free = storage.free_bytes(run.folder)
    note(status, f"Shards will take up to about {needed / 1e9:.2f} GB. `omtseg clean` removes them afterwards.")
    if free is not None and needed - sum(storage.list_files(run.shards()).values()) > free:
        raise InputError(
            f"The disk of {run.folder} has only {free / 1e9:.2f} GB free, and the shards need {needed / 1e9:.2f} GB. "
            "Free some space, lower view.copies or the number of omt.gammas, or put RUN on another disk."
        )


def _conclude(
    study: Study, settings: Settings, folds: list[Fold], expected: int, history: list[Row], status: Status
) -> Trained:
    """Score the finished folds and, if that is all of them, the test split; then save the model."""
    run = study.run

    def scored(split: str, voters: list[Fold], entries: list[Entry], number: int | None) -> list[Row]:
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
    scores = {}
    for split in ("validation", "test"):
        if part := [row for row in rows if row["split"] == split]:
            if study.init:
                scores[f"{split} before fine-tuning"] = mean_scores(part, "before_")
            scores[split] = mean_scores(part)
    if rows:
        write_csv(run.path("validation.csv"), rows)
    last_rows = {(row["fold"], row["network"]): row for row in history}.values()
    waited = sum(row["data_wait_seconds"] for row in last_rows) / sum(row["seconds"] for row in last_rows)
    note(status, f"Training waited for data {waited:.1%} of the time.")
    if len(folds) < expected:
        note(status, f"{len(folds)} of {expected} folds are finished. The model is saved with the last.")
        return Trained(None, scores, status.failures)
    description, data = assemble(study, settings, folds)
    publish(run, description.model_copy(update={"scores": scores, "versions": status.versions}), data)
    return Trained(run.path("model"), scores, status.failures)
