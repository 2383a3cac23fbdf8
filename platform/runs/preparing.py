"""Write each case's scan and maps to a shard. A case is read once for all of its maps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import torch

from omtseg import storage
from omtseg.cluster.fanout import LOST, explain, fan_out
from omtseg.config.settings import Settings
from omtseg.data.case import read_case, relabelled
from omtseg.data.views.lattice import MAX_KNOTS
from omtseg.errors import Failure, InputError
from omtseg.infer.inference import Inference
from omtseg.models import weights
from omtseg.models.assembly import Network, loaded
from omtseg.models.devices import one_thread
from omtseg.models.phase import Phase
from omtseg.report.progress import say
from omtseg.runs.cases.checking import CheckedCase, downloading_once, version_of
from omtseg.runs.folder import Run
from omtseg.runs.keys import shards_key
from omtseg.storage.outputs import require_shared
from omtseg.training import shards
from omtseg.training.samples import training_rows, validation_rows, variants

_networks: dict[str, Network] = {}  # by their weights' path, so that a worker loads each once


@dataclass(frozen=True)
class ShardSet:
    """The shards of the last of `phases`. The phase before, if any, shapes them through `earlier_weights`."""

    run: Run
    phases: Sequence[Phase]
    earlier_weights: str | None
    training_key: str
    validation_key: str

    @classmethod
    def of(
        cls, run: Run, settings: Settings, phases: Sequence[Phase], earlier_weights: str | None = None
    ) -> "ShardSet":
        key = partial(shards_key, settings, phases, earlier_weights)
        return cls(
            run, phases, earlier_weights, training_key=key(validation=False), validation_key=key(validation=True)
        )

    def paths(self, cases: Sequence[CheckedCase], *, validation: bool) -> tuple[str, ...]:
        folder = self.run.shards(self.validation_key if validation else self.training_key)
        return tuple(storage.join(folder, f"{case.key}.parquet") for case in cases)

    def write(self, training: Sequence[CheckedCase], validation: Sequence[CheckedCase] = ()) -> list[Failure]:
        """Write the shards that are missing, and return the cases that failed."""
        wanted = {
            path: _Shard(case, path, validates)
            for cases, validates in ((training, False), (validation, True))
            for case, path in zip(cases, self.paths(cases, validation=validates), strict=True)
        }
        missing, phase = missing_shards(list(wanted)), self.phases[-1]
        maps = len(variants(phase)) + 4 * (len(self.phases) - 1)  # Net0 takes as long as some maps
        results = fan_out(
            partial(_write_shard, self),
            [shard for path, shard in wanted.items() if path in missing],
            f"Phase {'I' * len(self.phases)} shards",
            seconds_each=maps * phase.view.placing_seconds,
            lost=lambda shard: Failure(case=shard.case.files.name, message=LOST),
        )
        return sorted(filter(None, results), key=lambda failure: failure["case"])


@dataclass(frozen=True)
class _Shard:
    case: CheckedCase
    path: str
    validates: bool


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


def _write_shard(shard_set: ShardSet, shard: _Shard) -> Failure | None:
    require_shared(shard_set.run.folder)
    phase, files = shard_set.phases[-1], shard.case.files
    try:
        with one_thread(), downloading_once(files):
            case = read_case(
                files,
                phase.sequences_of(files),
                with_labels=True,
                working_mm=phase.view.working_mm,
                surveyed=True,
            )
            if version_of(files) != shard.case.version:
                raise InputError("its files changed while the run was reading them. Run the command again.")
            case = relabelled(case, phase.task)
            inference = Inference.start(case, shard_set.phases, members=1, fine=True)
            located, alone = None, {}
            if shard_set.earlier_weights is not None:
                net0 = _network(shard_set.phases[0], shard_set.earlier_weights)
                located = inference.locate(net0)
                alone = {} if shard.validates else inference.locate_by_each(net0)
            if shard.validates:
                shards.write_shard(shard.path, validation_rows(phase, inference.scan, case, located))
            else:
                seed = int(shard.case.summary.fingerprint or "0", 16)  # of the scan, so no label can shape a cube
                shards.write_shard(shard.path, training_rows(phase, inference.scan, case, located, seed, alone))
    except storage.StorageError:
        raise  # a full disk or a lost store is no fault of this case, and would fail all the others too
    except Exception as error:
        return Failure(case=files.name, message=explain(error))
    return None


def _network(phase: Phase, path: str) -> Network:
    if (network := _networks.get(path)) is None:
        if len(_networks) > 1:
            _networks.clear()
        network = _networks[path] = loaded(phase, weights.read(path)["best0"], torch.device("cpu"))
    return network


def estimate_bytes(phase: Phase, case: CheckedCase) -> int:
    """One shard's size, a little over. A stored intensity packs to about nine bits, and the background to nothing."""
    voxel_bytes = 1.2 * len(phase.task.sequences) + (6 if phase.sampling.fresh_views else 0)
    maps = 0 if phase.sampling.fresh_views else len(variants(phase))
    return int(voxel_bytes * _brain_voxels(phase, case) + maps * _map_bytes(phase))


def resident_bytes(phase: Phase, cases: Sequence[CheckedCase], paths: Sequence[str]) -> float:
    """About how much memory one of these cases takes while it is trained on. A brain fills 40% of its box."""
    voxels = fmean(_brain_voxels(phase, case) for case in cases)
    copies = 2 if phase.view.magnifies and voxels > phase.view.side**3 else 1  # the scan, and its smoothed form
    voxel_bytes = 2 * copies * len(phase.task.sequences) + 1 + (7 if phase.sampling.fresh_views else 0)
    sizes = storage.list_files(storage.parent(paths[0]))
    on_disk = fmean(sizes.get(path, 0) for path in paths)  # format 1 holds whole cubes, which take far more
    return max(2.5 * voxels * voxel_bytes + len(variants(phase)) * _map_bytes(phase), 1.5 * on_disk)


def _brain_voxels(phase: Phase, case: CheckedCase) -> float:
    voxel_mm3 = max(math.prod(case.summary.spacing_mm or ()), (0.8 * phase.view.working_mm) ** 3)
    return 1000 * (case.summary.brain_ml or 0) / voxel_mm3


def _map_bytes(phase: Phase) -> int:
    return 7 * min(phase.view.side, MAX_KNOTS) ** 3 if phase.view.uses_gamma else 0


def check_disk(first: ShardSet, later: Sequence[Phase], cases: Sequence[CheckedCase], folds: int) -> None:
    """Refuse unless the missing shards of the `first` phase fit, with those of the `later` ones for `folds` folds."""
    run = first.run
    keys = (first.training_key, first.validation_key)
    written = {storage.name(path) for key in keys for path in storage.list_files(run.shards(key))}
    needed = sum(estimate_bytes(first.phases[0], case) for case in cases if f"{case.key}.parquet" not in written)
    needed += folds * sum(estimate_bytes(phase, case) for phase in later for case in cases)
    say(f"New shards will take up to about {needed / 1e9:.2f} GB. `omtseg clean` removes them afterwards.")
    if (free := storage.free_bytes(run.folder)) is not None and needed > free:
        raise InputError(
            f"The disk of {run.folder} has only {free / 1e9:.2f} GB free, and the shards need {needed / 1e9:.2f} GB. "
            "Free some space (`omtseg clean RUN`), lower view.copies or the number of omt.gammas, or use another disk."
        )
