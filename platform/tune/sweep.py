"""`tune`: check everything, then run whichever of a sweep's trials are unfinished."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from omtseg.cluster import connection
from omtseg.config import layers
from omtseg.config.settings import Settings
from omtseg.config.stored import hashed_values
from omtseg.data.find.options import ReadOptions
from omtseg.errors import InputError
from omtseg.models.assembly import check_settings
from omtseg.report import Status, recording
from omtseg.report.progress import say
from omtseg.runs.configuration import Configuration
from omtseg.runs.fitting import capacity, check_workers
from omtseg.runs.folder import PLACEMENT_KEYS, Run, remembered
from omtseg.runs.preparing import check_disk
from omtseg.runs.study import note, open_study, save_splits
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
    failures: list[dict[str, str]]  # the trials that failed


def tune(
    data: str,
    folder: str,
    space: str,
    configuration: Configuration = Configuration(),
    reading: ReadOptions = ReadOptions(),
    *,
    search: str | None = None,
    trials: int | None = None,
    seed: int = 0,
    early_stopping: bool = True,
    at_once: int | None = None,
    skip_bad: bool = False,
    trust_code: bool = False,
) -> Tuned:
    """Write RUN/trials.csv and RUN/best.yaml. Running it again continues, and more `trials` extend it.

    Args:
        space: a space file, or the name of a shipped one.
        search: grid, random or optuna.
        at_once: the most trials that run side by side. By default, as many as the cluster can train, up to 8.
    """
    run = Run(folder)
    settings = configuration.resolve(run.settings())
    reading = remembered(reading, run.record())
    plan = Search.of(read_space(space), search, trials, seed)
    if at_once is not None and at_once < 1:
        raise InputError(f"--at-once must be at least 1, not {at_once}.")
    trust_code = trust_code or configuration.names(settings.network.name)
    variants = _checked(settings, plan, trust_code)
    if run.record().get("init") or (run.read("splits.json") or {}).get("folds"):
        raise InputError(f"{run.folder} is fine-tuned or cross-validated, and a sweep is neither. Choose a new RUN.")
    run.check_split(settings)
    if not run.record().get("training"):  # a trained run keeps its settings, and lends the sweep its stages
        run.begin(settings)
    connection.want_dashboard()

    with recording(run.folder, "tune", settings.model_dump(mode="json")) as status:
        modalities = list(dict.fromkeys(name for variant in variants for name in variant.data.modalities))
        widest = layers.apply(settings, {"data.modalities": modalities})
        study = open_study(data, run, widest, reading, status, skip_bad=skip_bad, trust_code=trust_code)
        if not study.validation(None):
            raise InputError("A sweep compares validation scores, and no case is held out. Raise split.validation.")
        save_splits(study)
        run.remember(labels=reading.labels, channels=reading.channels)
        key = key_of(
            FORMAT,
            {key: value for key, value in layers.flatten(hashed_values(settings)).items() if key not in PLACEMENT_KEYS},
            [[(key, asdict(domain)) for key, domain in plan.space.domains.items()], plan.method, seed, early_stopping],
            [[entry.key for entry in part(None)] for part in (study.training, study.validation)],
        )
        ledger = Ledger(run, key, plan, settings)
        try:
            if ledger.left:
                _run(ledger, Experiment(study, settings, early_stopping), variants, at_once, status)
        finally:
            if ledger.trials:
                ledger.write_tables()
                ledger.write_history()
        failed = [trial for trial in ledger.trials if trial.status == "failed"]
        failures = [{"case": f"trial {trial.number}", "message": trial.message} for trial in failed]
        status.failures += failures
        best = ledger.best()
        return Tuned(ledger.rows(), ledger.swept_keys(), best.number if best else None, failures)


def _checked(settings: Settings, plan: Search, trust_code: bool) -> list[Settings]:
    """The settings of the trials that can be foreseen, and of the space's extremes. Any that cannot run is refused."""
    variants = []
    for values in {key_of(values): values for values in [*plan.foreseen(), *plan.space.extremes()]}.values():
        try:
            variant = layers.apply(settings, values)
            check_settings(variant, trust_code=trust_code)
        except InputError as error:
            point = ", ".join(f"{key}={value}" for key, value in values.items())
            raise InputError(f"The space holds a trial that cannot run ({point}). {error}") from None
        if variant.split != settings.split:
            raise InputError("A space cannot vary `split.` settings: trials must be scored on the same cases.")
        check_workers(variant)
        variants.append(variant)
    return variants


def _run(ledger: Ledger, experiment: Experiment, variants: list[Settings], most: int | None, status: Status) -> None:
    study, first = experiment.study, experiment.pipeline(ledger.search.propose([]))
    cases = [*study.training(None), *study.validation(None)]
    check_disk(study.run, first.settings, cases, int(not first.has_phase_two_shards()), status)
    placements = {
        (variant.train.workers, variant.train.cpus, variant.train.device, variant.train.max_minutes): variant
        for variant in variants
    }
    room = min(map(capacity, placements.values()))
    at_once = min(room, ledger.left, most or MOST_AT_ONCE)
    note(status, f"{ledger.left} trial(s) to run by {ledger.search.method} search, {at_once} at a time.")
    say(f"Curves for TensorBoard: {ledger.run.path('tensorboard')}")
    from omtseg.tune import runner  # it imports Ray, which must come after a private cluster's settings

    if not connection.ray_allowed():
        runner.run_here(ledger, experiment)
        return
    if address := connection.connect():
        say(f"Ray dashboard: http://{address} (if it asks for a token, `ray get-auth-token` prints it)")
    runner.run_on_tune(ledger, replace(experiment, at_once=at_once))
