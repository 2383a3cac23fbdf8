"""One fold's stages: for each phase, its shards and then its network.

A stage is named by a hash of all that it depends on, and is skipped if its manifest exists. That gives resuming,
and lets the trials of a sweep share work.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from omtseg import storage
from omtseg.cluster import connection
from omtseg.cluster.launching import Workers
from omtseg.cluster.tracking import Tracker
from omtseg.config.settings import Settings
from omtseg.config.task import Task
from omtseg.errors import InputError, OmtsegError
from omtseg.models import weights
from omtseg.models.phase import Phase, phases_of
from omtseg.models.saved import Member, group_name, ranked
from omtseg.report.progress import say
from omtseg.report.watching import Board, Listener, watching
from omtseg.runs.cases.survey_cache import keep_etag_names, possible_etag_names
from omtseg.runs.keys import network_key
from omtseg.runs.mending import mend_network
from omtseg.runs.network_job import NetworkJob, Start
from omtseg.runs.preparing import ShardSet, check_disk, missing_shards, remove_damaged, resident_bytes
from omtseg.runs.study import Study, listed
from omtseg.storage.keys import key_of
from omtseg.training.checkpoints import Checkpoints
from omtseg.training.feed import Feed
from omtseg.training.shard_cache import cache_folder


@dataclass(frozen=True)
class Stage:
    """One phase's network."""

    key: str
    weights: str | None  # None while the network is unfinished
    history: list[dict[str, Any]]
    notes: list[str]  # for the user: the layers that are new, and what went wrong and was mended


@dataclass(frozen=True)
class Fold:
    number: int | None
    stages: Sequence[Stage]

    def member(self) -> Member:
        return [ranked(weights.read(str(stage.weights))) for stage in self.stages]


@dataclass(frozen=True)
class Pipeline:
    """One fold of one set of settings. `at_once` pipelines share the cluster.

    A method that is given the `earlier` stages, which are finished, acts on the phase that comes next.
    """

    study: Study
    settings: Settings
    fold: int | None = None
    at_once: int = 1
    listener_for: Callable[[str], Listener] | None = None  # by phase, for a caller that shows the progress itself

    @cached_property
    def task(self) -> Task:
        return self.study.task_for(self.settings)

    @cached_property
    def phases(self) -> list[Phase]:
        return phases_of(self.settings, self.task)

    def run(self, until: float = 1.0) -> Fold:
        """Do whatever is unfinished, pausing the last network at the share `until` of its schedule."""
        stages: list[Stage] = []
        for phase in self.phases:
            stages.append(self._advance(stages, until if phase is self.phases[-1] else 1.0))
        return Fold(self.fold, stages)

    def stages(self) -> list[Stage]:
        """The finished stages, and then the first unfinished one, if any."""
        stages: list[Stage] = []
        while len(stages) < len(self.phases) and all(stage.weights for stage in stages):
            stages.append(self._so_far(self._key(stages)))
        return stages

    def finished_stages(self) -> list[Stage]:
        return [stage for stage in self.stages() if stage.weights]

    def finished(self) -> Fold | None:
        """The result, if no stage is left to do."""
        stages = self.finished_stages()
        return Fold(self.fold, stages) if len(stages) == len(self.phases) else None

    def history(self) -> list[dict[str, Any]]:
        """A row for each epoch so far, of finished and unfinished networks."""
        return [
            {"fold": self.fold, "network": phase.name, **row}
            for phase, stage in zip(self.phases, self.stages(), strict=False)
            for row in stage.history
        ]

    def has_last_shards(self) -> bool:
        """Whether the last phase's shards are all written. Those that an earlier Net0 shaped are of no use."""
        earlier = self.finished_stages()[: len(self.phases) - 1]
        if len(earlier) < len(self.phases) - 1:
            return False
        return not missing_shards(self._shards(earlier).paths(self.study.training(self.fold), validation=False))

    def check_disk(self, folds: int) -> None:
        """Refuse unless the missing first shards fit, with the later ones of `folds` folds."""
        cases = [*self.study.training(None), *self.study.validation(None)]
        check_disk(self._shards([]), self.phases[1:], cases, folds)

    def _shards(self, earlier: Sequence[Stage]) -> ShardSet:
        phases = self.phases[: len(earlier) + 1]
        return ShardSet.of(self.study.run, self.settings, phases, earlier[-1].weights if earlier else None)

    def _start(self, earlier: Sequence[Stage]) -> Start | None:
        phase = self.phases[len(earlier)]
        if init := self.study.init:
            model = init.description
            group = group_name((self.fold or 0) % model.members, phase.name, rank=0)
            path = storage.join(init.folder, storage.name(model.weights))
            return Start(path, group, model.phases()[len(earlier)], is_fine_tuning=True)
        if phase.warm_start:
            return Start(str(earlier[-1].weights), "best0", self.phases[len(earlier) - 1], is_fine_tuning=False)
        return None

    def _key(self, earlier: Sequence[Stage]) -> str:
        phase, shards, start = self.phases[len(earlier)], self._shards(earlier), self._start(earlier)
        training, validation = self.study.fitted_on(self.fold, phase.name)
        return network_key(
            self.settings,
            phase,
            shards=[shards.training_key, shards.validation_key],
            training=[case.key for case in training],
            validation=[case.key for case in validation],
            start=(start.path, start.group) if start else None,
        )

    def _so_far(self, key: str) -> Stage:
        run = self.study.run
        if key not in self.study.sound_networks:
            mend_network(run, key)
        if (manifest := run.read("networks", key, "stage.json")) is not None:
            self.study.sound_networks.add(key)
            return Stage(key, run.network(key, manifest["weights"]), manifest["history"], manifest.get("notes", []))
        progress = run.read_rebuildable("networks", key, "progress.json") or {}
        return Stage(key, None, progress.get("history", []), progress.get("notes", []))

    def _exclusive(self, key: str) -> AbstractContextManager[None]:
        return connection.exclusive(key_of(self.study.run.folder, key)) if self.at_once > 1 else nullcontext()

    def _advance(self, earlier: Sequence[Stage], until: float) -> Stage:
        key = self._key(earlier)
        if (stage := self._so_far(key)).weights:
            return stage
        with self._exclusive(key):
            if not self._so_far(key).weights:
                self._prepare_and_train(key, earlier, until)
        if self._key(earlier) != key:  # a stage is named by its cases, and some were left out
            return self._advance(earlier, until)
        if (stage := self._so_far(key)).weights:
            Checkpoints(self.study.run.checkpoint(key)).remove()
        return stage

    def _prepare_and_train(self, key: str, earlier: Sequence[Stage], until: float, *, mended: bool = False) -> None:
        study, phase, shards = self.study, self.phases[len(earlier)], self._shards(earlier)
        training, validation = study.fitted_on(self.fold, phase.name)
        if not training:
            raise InputError("No training case could be prepared. report.html lists the causes.")
        with self._exclusive(shards.training_key), self._exclusive(shards.validation_key):
            failures = shards.write(training, validation)
        if failures:
            study.unprepared.update({(f["case"], self.fold, phase.name): f["message"] for f in failures})
            problem = f"{len(failures)} case(s) could not be prepared:{listed(failures)}"
            if not study.skip_bad:
                raise InputError(f"{problem}\nMend them, or add --skip-bad to go on without them.")
            say(f"Left out, as asked. {problem}")
            return
        training_shards = shards.paths(training, validation=False)
        job = NetworkJob(
            run=study.run,
            key=key,
            feed=Feed(phase, training_shards, cache_folder(key), resident_bytes(phase, training, training_shards)),
            validation=shards.paths(validation, validation=True),
            start=self._start(earlier),
            until=until,
            compiled=self.settings.train.compile,
        )
        try:
            self._train(job)
        except OmtsegError as error:
            # Training removes a shard that it finds damaged. Others may be too, so all are read before it goes on.
            paths = [*job.feed.shards, *job.validation]
            if mended or isinstance(error, storage.OutageError) or not missing_shards(paths):
                raise
            say(f"{remove_damaged(paths)} shard(s) are damaged or gone, and are written again.")
            self._prepare_and_train(key, earlier, until, mended=True)

    @contextmanager
    def _listening(self, phase: Phase, title: str, key: str) -> Iterator[Listener]:
        if self.listener_for:
            yield self.listener_for(phase.name)
            return
        run, name = self.study.run, f"{title.replace(' ', '-')}-{key[:6]}"
        tracker = Tracker(self.settings, run.folder, name)
        with Board(f"Training {title}", run.path("tensorboard", name), tracker) as board:
            yield board.show

    def _train(self, job: NetworkJob) -> None:
        run, phase = job.run, job.feed.phase
        name = phase.title if self.fold is None else f"{phase.title} fold {self.fold}"
        read_progress = partial(run.read_rebuildable, "networks", job.key, "progress.json")
        with self._listening(phase, name, job.key) as listener, watching(read_progress, listener):
            job.launch(Workers.of(self.settings.train, phase.schedule), self.at_once)
        stage = self._so_far(job.key)
        for message in stage.notes:
            say(message)
        if stage.weights and (epochs := stage.history[-1]["epoch"]) < phase.schedule.epochs:
            say(f"{name} had time for {epochs:.4g} of {phase.schedule.epochs} epochs, because of max_minutes.")


def with_etag_names(study: Study, settings: Settings) -> Study:
    """The study under the first release's names for cases on S3, if the run has a network that is named after them.

    This finds them where that release's survey has been removed with the rest of `cache/`.
    """
    if not (names := possible_etag_names(study.run, study.entries.values())):
        return study
    entries = {name: replace(case, key=names.get(case.key, case.key)) for name, case in study.entries.items()}
    renamed = replace(study, entries=entries)
    folds = range(study.splits.folds) or [None]
    if any(Pipeline(renamed, settings, fold).stages()[0].history for fold in folds):
        keep_etag_names(study.run, names)
        return renamed
    return study
