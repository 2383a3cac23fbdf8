"""Run a ledger's remaining trials: on Ray Tune, or one after another in this process where Ray is switched off.

Tune's own state is pickled, so it goes in a temporary folder and is never read back. A sweep resumes from its ledger.
"""

import os
import tempfile
import textwrap
from types import SimpleNamespace
from typing import Any

from ray import tune
from ray.tune.schedulers.async_hyperband import AsyncHyperBandScheduler
from ray.tune.schedulers.trial_scheduler import TrialScheduler
from ray.tune.search.searcher import Searcher

from omtseg.errors import OmtsegError
from omtseg.storage import OutageError
from omtseg.tune.ledger import Ledger
from omtseg.tune.trial import QUARTERS, RUNGS, Experiment, Trial

DRIVER_DEATHS = 3  # before a trial is given up
# A trial's driver only waits for its stages. It takes no CPU from them, and stays on the head, which is no spot node.
_DRIVER_RESOURCES = {"node:__internal_head__": 0.001}
_TUNE_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output cannot be silenced
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # it would end Ctrl-C with a result, as if the sweep were finished
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
}
_NO_CONTROLLER: Any = None


class _Asha(AsyncHyperBandScheduler):
    """Stops a trial that is below the median of those that reached its rung, and tells the ledger of every report."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__("quarters", "dice", "max", max_t=QUARTERS, grace_period=RUNGS[0], reduction_factor=2)
        self.ledger = ledger
        for trial in ledger.trials:
            if trial.status in ("finished", "stopped"):
                handle = self.enter(trial)
                for rung, dice in trial.rungs.items():
                    super().on_trial_result(_NO_CONTROLLER, handle, {"quarters": rung, "dice": dice})

    def enter(self, trial: Trial) -> Any:
        """Add a trial that Tune does not run."""
        handle: Any = SimpleNamespace(trial_id=f"omtseg-{trial.number}")
        self.on_trial_add(_NO_CONTROLLER, handle)
        return handle

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if "outage" in result:
            raise OutageError(result["outage"])
        decision = super().on_trial_result(tune_controller, trial, result)
        self.ledger.record(Trial.model_validate_json(result["trial"]), stop=decision == TrialScheduler.STOP)
        return decision

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        """A trial reports its own failures, so this is its driver's death or a fault in Ray."""
        number = Trial.model_validate_json(trial.config["trial"]).number
        cause = textwrap.shorten(str(trial.get_error()), 300)
        # If Tune starts it again, its next report replaces this one.
        failed = {"status": "failed", "message": f"Ray lost its driver on attempt {trial.num_failures}. {cause}"}
        self.ledger.record(self.ledger.trials[number].model_copy(update=failed))

    def save(self, checkpoint_path: str) -> None:
        """The ledger is the state."""


class _FromLedger(Searcher):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__("dice", "max")
        self.ledger = ledger

    def suggest(self, trial_id: str) -> Any:
        return {"trial": self.ledger.start_next().model_dump_json()} if self.ledger.left else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The scheduler has told the ledger."""

    def save(self, checkpoint_path: str) -> None:
        """The ledger is the state."""


def _report(trial: Trial) -> dict[str, Any]:
    """ASHA judges only a report that names a rung."""
    rung = {"quarters": max(trial.rungs), "dice": trial.rungs[max(trial.rungs)]} if trial.status == "running" else {}
    return {"trial": trial.model_dump_json(), **rung}


def run_here(ledger: Ledger, experiment: Experiment) -> None:
    asha = _Asha(ledger)
    while ledger.left:
        trial = ledger.start_next()
        handle = asha.enter(trial)
        for news in experiment.run(trial):
            if asha.on_trial_result(_NO_CONTROLLER, handle, _report(news)) == TrialScheduler.STOP:
                break


def trial_driver(config: dict[str, str], experiment: Experiment) -> None:
    try:
        for news in experiment.run(Trial.model_validate_json(config["trial"])):
            tune.report(_report(news))
    except OutageError as error:  # Tune would start the trial again, and then every other
        tune.report({"outage": str(error)})


def run_on_tune(ledger: Ledger, experiment: Experiment) -> None:
    os.environ.update(_TUNE_SETTINGS)
    trainable = tune.with_resources(
        tune.with_parameters(trial_driver, experiment=experiment), tune.PlacementGroupFactory([_DRIVER_RESOURCES])
    )
    config = tune.TuneConfig(
        search_alg=_FromLedger(ledger),
        scheduler=_Asha(ledger),
        num_samples=ledger.left,
        max_concurrent_trials=experiment.at_once,
        reuse_actors=True,
        trial_dirname_creator=lambda trial: str(trial.trial_id),
    )
    with tempfile.TemporaryDirectory(prefix="omtseg-tune-", ignore_cleanup_errors=True) as scratch:
        failures = tune.FailureConfig(max_failures=DRIVER_DEATHS - 1)
        run_config = tune.RunConfig(name="sweep", storage_path=scratch, verbose=0, failure_config=failures)
        try:
            tune.Tuner(trainable, tune_config=config, run_config=run_config).fit()
        except tune.TuneError as error:
            # Tune wraps what the ledger raises, such as a full disk.
            cause: BaseException | None = error
            while cause and not isinstance(cause, OmtsegError):
                cause = cause.__cause__ or cause.__context__
            raise cause or error from None
