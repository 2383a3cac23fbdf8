"""One fold's stages: phase I shards, Net0, phase II shards, the main network.

A stage is named by a hash of all that it depends on, and is skipped if its manifest exists. That gives resuming,
and lets the trials of a sweep share work.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from omtseg import storage
from omtseg.cluster import connection
from omtseg.config.settings import Settings
from omtseg.config.stored import hashed_values
from omtseg.data.views import build_view
from omtseg.errors import InputError, OmtsegError
from omtseg.models import weights
from omtseg.models.saved import Member, ranked
from omtseg.report.progress import say
from omtseg.report.watching import watching
from omtseg.runs.fitting import STAGE_FORMAT, FitJob, fit_network
from omtseg.runs.folder import PLACEMENT_KEYS
from omtseg.runs.mending import mend_network
from omtseg.runs.preparing import Recipe, missing_shards, remove_damaged, shard_paths, write_shards
from omtseg.runs.study import Study, listed
from omtseg.storage.keys import key_of
from omtseg.training.checkpoints import Checkpoints
from omtseg.training.feed import Feed
from omtseg.training.shard_cache import cache_folder


@dataclass(frozen=True)
class Stage:
    key: str
    weights: str | None  # None while the network is unfinished
    history: list[dict[str, Any]]
    notes: list[str]  # what went wrong in training, and was mended


@dataclass(frozen=True)
class Fold:
    number: int | None
    net0: Stage | None
    main: Stage

    def member(self) -> Member:
        assert self.main.weights is not None
        net0 = weights.read(self.net0.weights)["best0"] if self.net0 and self.net0.weights else None
        return Member(net0, ranked(weights.read(self.main.weights)))


@dataclass(frozen=True)
class Pipeline:
    """One fold of one set of settings. `at_once` pipelines share the cluster."""

    study: Study
    settings: Settings
    fold: int | None = None
    at_once: int = 1

    def run(self, until: float = 1.0) -> Fold:
        """Do whatever is unfinished, pausing the main network at the share `until` of its schedule."""
        net0 = self._stage(True, None, 1.0) if build_view(self.settings).phases == 2 else None
        return Fold(self.fold, net0, self._stage(False, net0, until))

    def finished(self) -> Fold | None:
        """The result, if no stage is left to do."""
        net0 = None
        if build_view(self.settings).phases == 2 and not (net0 := self._saved(self._key(True, None))):
            return None
        main = self._saved(self._key(False, net0))
        return Fold(self.fold, net0, main) if main else None

    def history(self) -> list[dict[str, Any]]:
        """A row for each epoch so far, of finished and unfinished networks."""
        stages: dict[str, Stage] = {}
        if build_view(self.settings).phases == 2:
            stages["net0"] = self._so_far(self._key(True, None))
        if not stages or stages["net0"].weights:
            stages["main"] = self._so_far(self._key(False, stages.get("net0")))
        return [{"fold": self.fold, "network": name, **row} for name, stage in stages.items() for row in stage.history]

    def has_phase_two_shards(self) -> bool:
        """Whether the shards of the present Net0 are all written. Those of an earlier Net0 are of no use."""
        net0 = self._saved(self._key(True, None))
        if net0 is None:
            return False
        paths = shard_paths(self.study.run, self._recipe(False, net0), self.study.training(self.fold), validation=False)
        return not missing_shards(paths)

    def finished_keys(self) -> list[str]:
        """The keys of the finished networks, in order."""
        keys: list[str] = []
        net0 = None
        for for_net0 in (True, False)[-build_view(self.settings).phases :]:
            if (net0 := self._saved(self._key(for_net0, net0))) is None:
                break
            keys.append(net0.key)
        return keys

    def _so_far(self, key: str) -> Stage:
        if saved := self._saved(key):
            return saved
        progress = self.study.run.read_rebuildable("networks", key, "progress.json") or {}
        return Stage(key, None, progress.get("history", []), progress.get("notes", []))

    def _exclusive(self, key: str) -> AbstractContextManager[None]:
        return connection.exclusive(key_of(self.study.run.folder, key)) if self.at_once > 1 else nullcontext()

    def _recipe(self, for_net0: bool, net0: Stage | None) -> Recipe:
        return Recipe(self.settings, for_net0, net0.weights if net0 else None, self.study.trust_code)

    def _start(self, for_net0: bool, net0: Stage | None) -> tuple[str, str] | None:
        if self.study.init:
            folder, model = self.study.init
            member = (self.fold or 0) % model.members
            return storage.join(folder, storage.name(model.weights)), f"{member}.{'net0' if for_net0 else 'best0'}"
        return (net0.weights, "best0") if net0 and net0.weights and self.settings.train.warm_start else None

    def _key(self, for_net0: bool, net0: Stage | None) -> str:
        values, recipe = hashed_values(self.settings), self._recipe(for_net0, net0)
        if for_net0:
            own = [_without(values["net0"], ["threshold"]), values["train"]["seed"], values["train"]["precision"]]
        else:
            placement = [key.removeprefix("train.") for key in PLACEMENT_KEYS]
            own = [_without(values["train"], placement), values["loss"], values["loss_options"]]
        start = self._start(for_net0, net0)
        training, validation = self.study.fitted_on(self.fold, for_net0)
        return key_of(
            STAGE_FORMAT,
            for_net0,
            own,
            [recipe.key(validation=False), recipe.key(validation=True), values["network"], values["augment"]],
            [values["view"]["foreground"], values["view"]["overlap"]],
            [entry.key for entry in training],
            [] if for_net0 else [entry.key for entry in validation],  # they choose its checkpoints
            start and (storage.name(start[0]), start[1]),
        )

    def _saved(self, key: str) -> Stage | None:
        run = self.study.run
        if key not in self.study.sound_networks:
            mend_network(run, key)
        if (manifest := run.read("networks", key, "stage.json")) is None:
            return None
        self.study.sound_networks.add(key)
        return Stage(key, run.network(key, manifest["weights"]), manifest["history"], manifest.get("notes", []))

    def _stage(self, for_net0: bool, net0: Stage | None, until: float) -> Stage:
        key = self._key(for_net0, net0)
        if saved := self._saved(key):
            return saved
        with self._exclusive(key):
            if not self._saved(key):
                self._fit(key, for_net0, net0, until)
        if self._key(for_net0, net0) != key:  # a stage is named by its cases, and some were left out
            return self._stage(for_net0, net0, until)
        if (stage := self._so_far(key)).weights:
            Checkpoints(self.study.run.checkpoint(key)).remove()
        return stage

    def _fit(self, key: str, for_net0: bool, net0: Stage | None, until: float, *, mended: bool = False) -> None:
        study, run, recipe = self.study, self.study.run, self._recipe(for_net0, net0)
        training, validation = study.fitted_on(self.fold, for_net0)
        if not training:
            raise InputError("No training case could be prepared. report.html lists the causes.")
        with self._exclusive(recipe.key(validation=False)), self._exclusive(recipe.key(validation=True)):
            failures = write_shards(run, recipe, training, validation)
        if failures:
            study.unprepared.update({(f["case"], self.fold, for_net0): f["message"] for f in failures})
            problem = f"{len(failures)} case(s) could not be prepared:{listed(failures)}"
            if not study.skip_bad:
                raise InputError(f"{problem}\nMend them, or add --skip-bad to go on without them.")
            say(f"Left out, as asked. {problem}")
            return
        schedule = self.settings.net0 if for_net0 else self.settings.train
        shards = shard_paths(run, recipe, training, validation=False)
        feed = Feed(self.settings, schedule, recipe.gammas, shards, cache_folder(key))
        held_out = shard_paths(run, recipe, validation, validation=True)
        job = FitJob(run, key, feed, held_out, for_net0, self._start(for_net0, net0), study.trust_code, until)
        name = ("Net0" if for_net0 else "main") + ("" if self.fold is None else f" fold {self.fold}")
        read_progress = partial(run.read_rebuildable, "networks", key, "progress.json")
        curves = run.path("tensorboard", f"{name.replace(' ', '-')}-{key[:6]}")
        try:
            with watching(read_progress, curves, name, schedule.epochs * feed.steps_per_epoch):
                fit_network(job, self.at_once)
        except OmtsegError as error:
            # Training removes a shard that it finds damaged. Others may be too, so all are read before it goes on.
            if mended or isinstance(error, storage.OutageError) or not missing_shards([*shards, *held_out]):
                raise
            say(f"{remove_damaged([*shards, *held_out])} shard(s) are damaged or gone, and are written again.")
            self._fit(key, for_net0, net0, until, mended=True)
            return
        stage = self._so_far(key)
        for message in stage.notes:
            say(message)
        if stage.weights and len(stage.history) < schedule.epochs:
            say(f"{name} had time for {len(stage.history)} of {schedule.epochs} epochs, because of max_minutes.")


def _without(values: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}
