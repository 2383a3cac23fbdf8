"""Which values to try next. That follows from the seed and the earlier trials, so a search has no state to save."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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
        return cls(space, method, int(min(trials, space.size)), seed)

    def propose(self, earlier: Sequence[Trial]) -> Values:
        """The values of the next trial, which repeat none of `earlier`."""
        number = len(earlier)
        rng = random.Random(f"{self.seed} {number}")
        fixed: Values = {}
        if self.method == "grid":
            fixed = next(itertools.islice(self.space.grid(), number % self.space.grid_size, None))
        values = self._modelled(earlier, rng) if self.method == "optuna" else self.space.draw(rng) | fixed
        for _ in range(100 * number):  # bounded, since a narrow range holds few values of four figures
            if all(values != trial.values for trial in earlier):
                break
            values = self.space.draw(rng) | fixed
        return values

    def foreseen(self) -> list[Values]:
        """The values that will be tried, as far as they do not depend on scores."""
        trials: list[Trial] = []
        for number in range(0 if self.method == "optuna" else self.trials):
            trials.append(Trial(number=number, values=self.propose(trials)))
        return [trial.values for trial in trials]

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
