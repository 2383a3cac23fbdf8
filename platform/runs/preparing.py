"""Write each case's samples to shards. A case is read once for all of its variants."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import torch

from omtseg import storage
from omtseg.cluster.fanout import LOST, explain, fan_out
from omtseg.config.settings import Settings
from omtseg.config.stored import hashed_values
from omtseg.data.case import read_case
from omtseg.data.views import build_view
from omtseg.errors import InputError
from omtseg.infer.inference import Inference, working_mm
from omtseg.infer.segmenter import locate
from omtseg.models import weights
from omtseg.models.assembly import Network, loaded
from omtseg.models.devices import one_thread
from omtseg.report import Status
from omtseg.runs.checking import CheckedCase, version_of
from omtseg.runs.folder import Run
from omtseg.runs.study import note
from omtseg.storage.keys import key_of
from omtseg.storage.outputs import require_shared
from omtseg.training import shards
from omtseg.training.samples import training_samples, validation_sample, variants

SAMPLES_VERSION = 1  # raise it only when samples that exist must not be used: that trains every run again


@dataclass(frozen=True)
class Recipe:
    """How the samples for one network are made."""

    settings: Settings
    for_net0: bool
    net0: str | None = None  # in phase II, the path of Net0's weights
    trust_code: bool = False

    @property
    def gammas(self) -> tuple[float, ...]:
        return self.settings.net0.gammas if self.for_net0 else self.settings.omt.gammas

    @property
    def predict_gamma(self) -> float:
        return self.settings.net0.gammas[0] if self.for_net0 else self.settings.omt.predict_gamma

    def key(self, *, validation: bool) -> str:
        """Everything that the samples depend on, and nothing else, so that sweeps share all that they can."""
        settings, view = self.settings, build_view(self.settings)
        focused = self.net0 is not None
        common = [SAMPLES_VERSION, hashed_values(settings)["data"], settings.view.name, view.identity(focused)]
        if self.net0 is not None:
            common += [storage.name(self.net0), settings.net0.threshold, settings.net0.gammas[0]]
        if validation:
            return key_of(*common, "validation", self.predict_gamma)
        varied = (settings.view.rotation_degrees, settings.train.fresh_views)
        return key_of(*common, variants(view, self.gammas, focused=focused), varied)


@dataclass(frozen=True)
class _Task:
    entry: CheckedCase
    path: str
    validation: bool


def shard_paths(run: Run, recipe: Recipe, entries: Sequence[CheckedCase], *, validation: bool) -> tuple[str, ...]:
    folder = run.shards(recipe.key(validation=validation))
    return tuple(storage.join(folder, f"{entry.key}.parquet") for entry in entries)


def missing_shards(paths: Sequence[str]) -> set[str]:
    folders = {storage.parent(path) for path in paths}
    return set(paths) - {path for folder in folders for path in storage.list_files(folder)}


def remove_damaged(paths: Sequence[str]) -> int:
    """Read each of these shards that exists, remove those that are damaged, and return how many are now missing."""
    there = sorted(set(paths) - missing_shards(paths))
    return len(set(paths)) - sum(fan_out(_keep_if_whole, there, "Verifying shards", seconds_each=0.05))


def _keep_if_whole(path: str) -> bool:
    if not (whole := shards.is_whole(path)):
        storage.remove(path)
    return whole


def write_shards(
    run: Run, recipe: Recipe, training: Sequence[CheckedCase], validation: Sequence[CheckedCase] = ()
) -> list[dict[str, str]]:
    """Write the shards that are missing, and return the cases that failed."""
    tasks = {}
    for entries, validating in ((training, False), (validation, True)):
        present = storage.list_files(run.shards(recipe.key(validation=validating)))
        for entry, path in zip(entries, shard_paths(run, recipe, entries, validation=validating), strict=True):
            if path not in present:
                tasks[path] = _Task(entry, path, validating)
    view = build_view(recipe.settings)
    maps = len(variants(view, recipe.gammas, focused=recipe.net0 is not None)) + (recipe.net0 is not None)
    seconds_a_map = 2.0 if recipe.settings.omt.solver == "homotopy" else 0.02 + 0.4 * (view.side / 128) ** 3
    results = fan_out(
        partial(_write_shard, run, recipe),
        list(tasks.values()),
        f"Phase {'II' if recipe.net0 else 'I'} shards",
        seconds_each=maps * seconds_a_map,
        lost=lambda task: {"case": task.entry.files.name, "message": LOST},
    )
    return sorted(filter(None, results), key=lambda failure: failure["case"])


def _write_shard(run: Run, recipe: Recipe, task: _Task) -> dict[str, str] | None:
    require_shared(run.folder)
    settings, files = recipe.settings, task.entry.files
    try:
        with one_thread():
            case = read_case(files, settings.data.modalities, with_labels=True, working_mm=working_mm(settings))
            if version_of(files) != task.entry.version:
                raise InputError("its files changed while the run was reading them. Run the command again.")
            work = Inference.start(case, settings, members=1)
            located = None
            if recipe.net0 is not None:
                located = locate(_net0(recipe.net0, settings.model_dump_json(), recipe.trust_code), work)
            view = build_view(settings)
            if task.validation:
                gamma = recipe.predict_gamma
                shards.write_shard(task.path, [(gamma, validation_sample(view, work.scan, case, located, gamma))])
            else:
                seed = int(task.entry.summary.fingerprint or "0", 16)  # of the scan, so no label can shape a cube
                shards.write_shard(task.path, training_samples(view, work.scan, case, located, recipe.gammas, seed))
    except storage.StorageError:
        raise  # a full disk or a lost store is no fault of this case, and would fail all the others too
    except Exception as error:
        return {"case": files.name, "message": explain(error)}
    return None


@lru_cache(maxsize=2)
def _net0(path: str, settings_json: str, trust_code: bool) -> Network:
    settings = Settings.model_validate_json(settings_json)
    return loaded(settings, weights.read(path)["best0"], net0=True, trust_code=trust_code, device=torch.device("cpu"))


def first_recipe(settings: Settings) -> Recipe:
    return Recipe(settings, for_net0=build_view(settings).phases == 2)


def estimate_bytes(settings: Settings, entry: CheckedCase, *, focused: bool) -> int:
    """One shard's size, a little over. Cubes are all brain and hardly compress; a box is mostly background."""
    view = build_view(settings)
    point_bytes = 2 * len(settings.data.modalities)
    brain_mm3 = 1000 * (entry.summary.brain_ml or 0)
    points = view.side**3 if view.magnifies else brain_mm3 / (settings.view.spacing_mm or 1) ** 3
    gammas = settings.omt.gammas if focused else first_recipe(settings).gammas
    stored = point_bytes * points * len(variants(view, gammas, focused=focused))
    if settings.train.fresh_views:
        stored = (point_bytes + 6) * brain_mm3 / math.prod(entry.summary.spacing_mm or ())
    return int(max(stored, (point_bytes + 12) * points))  # a validation shard also holds its map


def check_disk(run: Run, settings: Settings, entries: Sequence[CheckedCase], folds: int, status: Status) -> None:
    """Refuse unless the missing phase I shards fit, with the phase II shards of `folds` folds."""
    recipe = first_recipe(settings)
    written = {
        storage.name(path)
        for validation in (False, True)
        for path in storage.list_files(run.shards(recipe.key(validation=validation)))
    }
    needed = sum(estimate_bytes(settings, e, focused=False) for e in entries if f"{e.key}.parquet" not in written)
    if recipe.for_net0:
        needed += folds * sum(estimate_bytes(settings, entry, focused=True) for entry in entries)
    note(status, f"New shards will take up to about {needed / 1e9:.2f} GB. `omtseg clean` removes them afterwards.")
    if (free := storage.free_bytes(run.folder)) is not None and needed > free:
        raise InputError(
            f"The disk of {run.folder} has only {free / 1e9:.2f} GB free, and the shards need {needed / 1e9:.2f} GB. "
            "Free some space (`omtseg clean RUN`), lower view.copies or the number of omt.gammas, or use another disk."
        )
