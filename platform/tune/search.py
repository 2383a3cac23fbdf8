"""Which values to try next. That follows from the seed and the earlier trials, so a search has no state to save."""

import json
import random
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

from omtseg.config.limits import MAX_TRIALS
from omtseg.errors import InputError
from omtseg.tune.space import LISTS, Space, Values
from omtseg.tune.trial import Trial

METHODS = ("grid", "random", "optuna")
USUAL_TRIALS = 20
RANDOM_STARTS = 5  # trials that Optuna draws at random before it models the scores


@dataclass(frozen=True)
class Search:
    space: Space
    method: str
    trials: int
    seed: int

    @classmethod
    def of(cls, space: Space, method: str | None = None, trials: int | None = None, seed: int = 0) -> "Search":
        """By default a space with a grid is searched by it, once through, and any other at random."""
        method = method or ("grid" if space.grid_size else "random")
        if method not in METHODS:
            raise InputError(f"Unknown search {method!r}. Choose from {', '.join(METHODS)}.")
        if method == "grid" and not space.grid_size:
            raise InputError("A grid search needs a key with `grid: [...]`. Add one, or use --search random or optuna.")
        if trials is None:
            trials = space.grid_size if method == "grid" else USUAL_TRIALS
        if trials < 1:
            raise InputError(f"--trials must be at least 1, not {trials}.")
        trials = int(min(trials, space.size))
        if trials > MAX_TRIALS:
            raise InputError(
                f"This sweep has {trials:,} trials, and the limit is {MAX_TRIALS:,}. "
                "List fewer values, or sample the space with --search random --trials N."
            )
        return cls(space, method, trials, seed)

    def propose(self, earlier: Sequence[Trial]) -> Values:
        """The values of the next trial, which repeat none of `earlier`."""
        return self._untried(earlier, {_identity(trial.values) for trial in earlier})

    def foreseen(self) -> list[Values]:
        """The values that will be tried, as far as they do not depend on scores."""
        trials: list[Trial] = []
        tried: set[str] = set()
        for number in range(0 if self.method == "optuna" else self.trials):
            trials.append(Trial(number=number, values=self._untried(trials, tried)))
            tried.add(_identity(trials[-1].values))
        return [trial.values for trial in trials]

    def _untried(self, earlier: Sequence[Trial], tried: Set[str]) -> Values:
        number = len(earlier)
        rng = random.Random(f"{self.seed} {number}")
        fixed = self.space.grid_point(number) if self.method == "grid" else {}
        values = self._modelled(earlier, rng) if self.method == "optuna" else self.space.draw(rng) | fixed
        for _ in range(100 * number):  # bounded, since a range's last untried value may be very unlikely
            if _identity(values) not in tried:
                break
            values = self.space.draw(rng) | fixed
        return values

    def _modelled(self, earlier: Sequence[Trial], rng: random.Random) -> Values:
        """Optuna's TPE, told of every earlier trial. Running ones count as poor, which spreads the trials out."""
        import optuna
        from optuna import distributions
        from optuna.trial import TrialState, create_trial

        domains = self.space.domains
        shapes: dict[str, distributions.BaseDistribution] = {}
        for key, domain in domains.items():
            if domain.kind in LISTS:  # by their places, because Optuna takes only scalars
                shapes[key] = distributions.CategoricalDistribution(range(len(domain.values)))
            elif domain.kind == "integer":
                shapes[key] = distributions.IntDistribution(*domain.values)
            else:
                low, high = domain.values
                shapes[key] = distributions.FloatDistribution(low, high, log=domain.kind == "loguniform")

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(
            seed=rng.getrandbits(32), n_startup_trials=RANDOM_STARTS, constant_liar=True
        )
        study = optuna.create_study(direction="maximize", sampler=sampler)
        # Stopped and failed trials count as pruned, so the search also leaves settings that diverge.
        states = {"finished": TrialState.COMPLETE, "running": TrialState.RUNNING}
        for trial in earlier:
            params: dict[str, Any] = {
                key: domains[key].values.index(value) if domains[key].kind in LISTS else value
                for key, value in trial.values.items()
            }
            told = create_trial(
                state=states.get(trial.status, TrialState.PRUNED),
                value=trial.dice,
                params=params,
                distributions=shapes,
                intermediate_values=trial.rungs,
            )
            study.add_trial(told)
        values = study.ask(shapes).params
        for key, domain in domains.items():
            if domain.kind in LISTS:
                values[key] = domain.values[values[key]]
            elif domain.kind != "integer":
                values[key] = domain.rounded(values[key])
        return values


def _identity(values: Values) -> str:
    return json.dumps(values, sort_keys=True)
