"""Run a ledger's remaining trials: on Ray Tune, or one after another in this process where Ray is switched off.

Tune's logs are kept in RUN/tune. Its state is pickled, so that goes in a temporary folder and is never read back.
A sweep resumes from its ledger.
"""

import json
import math
import os
import tempfile
import textwrap
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler, TrialScheduler
from ray.tune.search import Searcher

from omtseg import storage
from omtseg.errors import OmtsegError
from omtseg.storage import OutageError
from omtseg.tune.ledger import Ledger
from omtseg.tune.trial import QUARTERS, RUNGS, Advance, Experiment, Trial

DRIVER_DEATHS = 3  # before a trial is given up
LOG_SECONDS = 30.0  # between copies of Tune's logs
# A trial's driver only waits for its stages. It takes no CPU from them, and stays on the head, which is no spot node.
_DRIVER_RESOURCES = {"node:__internal_head__": 0.001}
_TUNE_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output cannot be silenced
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # it would end Ctrl-C with a result, as if the sweep were finished
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
}
_NO_CONTROLLER: Any = None
# The keys of a report that are for the ledger, and not for the logs.
_TRIAL, _ADVANCE, _OUTAGE = "omtseg_trial", "omtseg_advance", "omtseg_outage"


class _Asha(ASHAScheduler):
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

    def judge(self, handle: Any, trial: Trial) -> str:
        """Record a trial's news, at a rung or at its end, and decide whether it goes on."""
        decision = TrialScheduler.CONTINUE
        if trial.status == "running":
            rung = max(trial.rungs)
            decision = super().on_trial_result(_NO_CONTROLLER, handle, {"quarters": rung, "dice": trial.rungs[rung]})
        self.ledger.record(trial, stop=decision == TrialScheduler.STOP)
        return decision

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if _OUTAGE in result:
            raise OutageError(result[_OUTAGE])
        if _TRIAL in result:
            return self.judge(trial, Trial.model_validate_json(result[_TRIAL]))
        self.ledger.show(Advance.model_validate_json(result[_ADVANCE]))
        return TrialScheduler.CONTINUE

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        """Its rungs have been judged."""

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        """A trial reports its own failures, so this is its driver's death or a fault in Ray."""
        cause = textwrap.shorten(str(trial.get_error()), 300)
        # If Tune starts it again, its next report replaces this one.
        failed = {"status": "failed", "message": f"Ray lost its driver on attempt {trial.num_failures}. {cause}"}
        self.ledger.record(self.ledger.trials[trial.config["trial"]].model_copy(update=failed))

    def save(self, checkpoint_path: str) -> None:
        """The ledger is the state."""


class _FromLedger(Searcher):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__("dice", "max")
        self.ledger = ledger

    def suggest(self, trial_id: str) -> Any:
        if not self.ledger.left:
            return Searcher.FINISHED
        trial = self.ledger.start_next()
        return {"trial": trial.number, **trial.cells, "values": json.dumps(trial.values)}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The scheduler has told the ledger."""

    def save(self, checkpoint_path: str) -> None:
        """The ledger is the state."""


class _KeptLogs(tune.Callback):
    """Copies what Tune's loggers write, but for their pickles, into the run. Tune calls it before them."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._changed: set[Any] = set()
        self._copied_at = -math.inf

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        result.pop(_TRIAL, None)
        result.pop(_ADVANCE, None)
        self._changed.add(trial)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._changed.add(trial)

    on_trial_error = on_trial_complete

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        if self._changed and time.monotonic() - self._copied_at > LOG_SECONDS:
            self.copy()

    def copy(self) -> None:
        while self._changed:
            trial = self._changed.pop()
            name = self.ledger.trials[trial.config["trial"]].name(self.ledger.key)
            for file in Path(trial.local_path).iterdir():
                if file.is_file() and file.suffix != ".pkl":
                    storage.write_bytes(
                        self.ledger.run.path("tune", name, trial.trial_id, file.name), file.read_bytes()
                    )
        self._copied_at = time.monotonic()


def run_here(ledger: Ledger, experiment: Experiment) -> None:
    asha = _Asha(ledger)
    while ledger.left:
        trial = ledger.start_next()
        handle = asha.enter(trial)
        for news in experiment.run(trial, ledger.show):
            if asha.judge(handle, news) == TrialScheduler.STOP:
                break


def trial_driver(config: dict[str, Any], experiment: Experiment) -> None:
    # The first report fixes the columns of Tune's progress.csv.
    regions = [f"dice_{region}" for region in experiment.study.task.region_names]
    blanks = dict.fromkeys(["network", "epoch", "step", "loss", "dice", *regions, "quarters", "final_dice"])

    def report_row(advance: Advance) -> None:
        tune.report(blanks | {"network": advance.network, **advance.row, _ADVANCE: advance.model_dump_json()})

    try:
        for news in experiment.run(Trial(number=config["trial"], values=json.loads(config["values"])), report_row):
            scores: dict[str, Any] = {"final_dice": news.dice}
            if news.status == "running":
                scores = {"quarters": max(news.rungs), "dice": news.rungs[max(news.rungs)]}
            tune.report(blanks | scores | {_TRIAL: news.model_dump_json()})
    except OutageError as error:  # Tune would start the trial again, and then every other
        tune.report({_OUTAGE: str(error)})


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
    logs = _KeptLogs(ledger)
    with tempfile.TemporaryDirectory(prefix="omtseg-tune-", ignore_cleanup_errors=True) as scratch:
        failures = tune.FailureConfig(max_failures=DRIVER_DEATHS - 1)
        run_config = tune.RunConfig(
            name="sweep", storage_path=scratch, verbose=0, failure_config=failures, callbacks=[logs]
        )
        try:
            tune.Tuner(trainable, tune_config=config, run_config=run_config).fit()
        except tune.TuneError as error:
            # Tune wraps what the ledger raises, such as a full disk.
            cause: BaseException | None = error
            while cause and not isinstance(cause, OmtsegError):
                cause = cause.__cause__ or cause.__context__
            raise cause or error from None
        except KeyboardInterrupt:
            logs.copy()
            raise
        logs.copy()
