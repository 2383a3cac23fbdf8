"""`tune`: check everything, then run whichever of a sweep's trials are unfinished."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from omtseg.cluster import connection
from omtseg.cluster.launching import Workers
from omtseg.cluster.tracking import check_tracker
from omtseg.config import layers
from omtseg.config.schemes import task_key
from omtseg.config.settings import Settings
from omtseg.config.stored import hashed_values
from omtseg.data.find.options import ReadOptions
from omtseg.errors import Failure, InputError
from omtseg.models.assembly import check_settings
from omtseg.report import recording
from omtseg.report.progress import say
from omtseg.runs.configuration import Configuration
from omtseg.runs.folder import PLACEMENT_KEYS, Run
from omtseg.runs.stages import with_etag_names
from omtseg.runs.study import open_study, save_splits, with_sequences, with_shared_batches, with_spacing
from omtseg.storage.keys import key_of
from omtseg.tune.ledger import Ledger
from omtseg.tune.search import Search
from omtseg.tune.space import read_space
from omtseg.tune.trial import Experiment

FORMAT = 1
MOST_AT_ONCE = 8  # by default, since each trial keeps about 1 GB of processes on the head


@dataclass(frozen=True)
class Tuned:
    rows: list[dict[str, Any]]  # of trials.csv
    swept: list[str]
    best: int | None  # the number of the trial in best.yaml
    failures: list[Failure]  # the trials that failed


@dataclass(frozen=True)
class SearchOptions:
    method: str | None = None  # grid, random or optuna. By default grid, if the space has one
    trials: int | None = None  # by default the whole grid, or else 20
    seed: int = 0
    early_stopping: bool = True
    at_once: int | None = None  # the most trials side by side. By default as many as the cluster can train, up to 8


def tune(
    data: str,
    folder: str,
    space: str,
    configuration: Configuration = Configuration(),
    reading: ReadOptions = ReadOptions(),
    *,
    search: SearchOptions = SearchOptions(),
    skip_bad: bool = False,
) -> Tuned:
    """Write RUN/trials.csv and RUN/best.yaml. Running it again continues, and more trials extend it.

    `space` is a space file, or the name of a shipped one.

    Example:
        tune("data/train", "runs/sweep", "gamma", Configuration("cpu"), search=SearchOptions("random", trials=8)).best
    """
    early_stopping, at_once = search.early_stopping, search.at_once
    run = Run(folder)
    settings = run.with_its_sequences(configuration.resolve(run.settings()))
    reading = run.reading(reading)
    plan = Search.of(read_space(space), search.method, search.trials, search.seed)
    if at_once is not None and at_once < 1:
        raise InputError(f"--at-once must be at least 1, not {at_once}.")
    variants = _checked(settings, plan, configuration)
    if run.record().get("init") or ((splits := run.splits()) and splits.folds):
        raise InputError(f"{run.folder} is fine-tuned or cross-validated, and a sweep is neither. Choose a new RUN.")
    run.check_split(settings)
    connection.want_dashboard()
    check_tracker(settings, run.folder)
    if not run.record().get("training"):  # a trained run keeps its settings, and lends the sweep its stages
        run.begin(settings)

    with recording(run.folder, "tune", settings.model_dump(mode="json")) as status:
        if settings.data.modalities is None:
            settings = with_sequences(settings, reading.find(data, None).sequences)
        chosen = (variant.data.modalities or settings.data.modalities or () for variant in variants)
        widest = with_sequences(settings, list(dict.fromkeys(name for sequences in chosen for name in sequences)))
        study = open_study(data, run, widest, reading, status, skip_bad=skip_bad)
        if not study.validation(None):
            raise InputError("A sweep compares validation scores, and no case is held out. Raise split.validation.")
        study = with_etag_names(study, with_spacing(settings, study.training(None)))
        save_splits(study)
        run.remember(reading)
        # The workers count only where they raise a batch.
        raised = any(with_shared_batches(variant, variant.train.workers) != variant for variant in variants)
        key = key_of(
            FORMAT,
            {key: value for key, value in layers.flatten(hashed_values(settings)).items() if key not in PLACEMENT_KEYS},
            [
                [(key, asdict(domain)) for key, domain in plan.space.domains.items()],
                plan.method,
                plan.seed,
                early_stopping,
            ],
            [[entry.key for entry in part(None)] for part in (study.training, study.validation)],
            *([task] if (task := task_key(study.task)) else []),
            *([settings.train.workers] if raised else []),
        )
        ledger = Ledger(run, key, plan, settings, study.task.region_names)
        try:
            if ledger.left:
                _run(ledger, Experiment(study, settings, early_stopping), variants, at_once)
        finally:
            ledger.boards.close()
            if ledger.trials:
                ledger.write_tables()
                ledger.write_history()
        failed = [trial for trial in ledger.trials if trial.status == "failed"]
        failures = [Failure(case=f"trial {trial.number}", message=trial.message) for trial in failed]
        status.failures += failures
        best = ledger.best()
        return Tuned(ledger.rows(), ledger.swept_keys(), best.number if best else None, failures)


def _checked(settings: Settings, plan: Search, configuration: Configuration) -> list[Settings]:
    """The settings of the trials that can be foreseen, and of the space's extremes. Any that cannot run is refused."""
    variants = []
    for values in {key_of(values): values for values in [*plan.foreseen(), *plan.space.extremes()]}.values():
        try:
            variant = layers.apply(settings, values)
            configuration.require_trusted(variant)
            check_settings(variant)
        except InputError as error:
            point = ", ".join(f"{key}={value}" for key, value in values.items())
            raise InputError(f"The space holds a trial that cannot run ({point}). {error}") from None
        if variant.split != settings.split:
            raise InputError("A space cannot vary `split.` settings: trials must be scored on the same cases.")
        Workers.of(variant.train, variant.train).require_ray()
        variants.append(variant)
    return variants


def _run(ledger: Ledger, experiment: Experiment, variants: list[Settings], most: int | None) -> None:
    first = experiment.pipeline(ledger.search.propose([]))
    first.check_disk(int(not first.has_last_shards()))
    room = min(workers.capacity() for workers in {Workers.of(variant.train, variant.train) for variant in variants})
    at_once = min(room, ledger.left, most or MOST_AT_ONCE)
    say(f"{ledger.left} trial(s) to run by {ledger.search.method} search, {at_once} at a time.")
    say(f"Curves for TensorBoard: {ledger.run.path('tensorboard')}")
    from omtseg.tune import runner  # it imports Ray, which must come after a private cluster's settings

    if not connection.ray_allowed():
        runner.run_here(ledger, experiment)
        return
    if address := connection.connect():
        say(f"Ray dashboard: http://{address} (if it asks for a token, `ray get-auth-token` prints it)")
    runner.run_on_tune(ledger, replace(experiment, at_once=at_once))
