"""The training loop: epochs, validation on the original grid, checkpoints and resuming.

Every worker runs it. It needs only a source of batches, so it runs with or without Ray.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from omtseg.data.labels import by_region, in_region
from omtseg.metrics.overlap import Overlap
from omtseg.models.assembly import Network
from omtseg.models.distributed import gathered, rank_and_world
from omtseg.models.phase import Phase
from omtseg.training.checkpoints import Checkpoints
from omtseg.training.feed import Batch
from omtseg.training.optimisers import learning_rate
from omtseg.training.trainer import Progress, Trainer

CHECKPOINT_SECONDS = 60.0
STEPS_BETWEEN_CLOCKS = 10  # workers must agree on the time, which costs a message

LoadSample = Callable[[], Mapping[str, Tensor]]


def validate(network: Network, phase: Phase, cases: Sequence[LoadSample], device: torch.device) -> list[float]:
    """Mean Dice of each of the phase's regions. Workers share out the cases, and none is dropped."""
    rank, world = rank_and_world()
    view = phase.view
    network.eval()
    scores: dict[int, list[float]] = {}
    for index in range(rank, len(cases), world):
        sample = {name: tensor.to(device) for name, tensor in cases[index]().items()}
        cube = view.infer(network.probabilities, sample["image"].movedim(-1, 0), network.stride)
        masks = phase.region_masks(view.restore(sample).to_brain(cube), sample["brain"])
        true_voxels = by_region(sample["class_voxels"].tolist(), phase.task)  # with any that lie outside the crop
        scores[index] = [
            replace(Overlap.of(mask, in_region(sample["truth"], indices)), true=true_voxels[region]).dice
            for mask, region, indices in zip(masks, phase.regions, phase.region_classes, strict=True)
        ]
    everyone = {index: row for share in gathered(scores) for index, row in share.items()}
    return [sum(column) / len(cases) for column in zip(*(everyone[index] for index in sorted(everyone)), strict=True)]


def train_network(
    trainer: Trainer,
    batches_from: Callable[[int], Iterator[Batch]],
    steps_per_epoch: int,
    validation: Sequence[LoadSample],
    checkpoint: str,
    *,
    until: float = 1.0,
    on_progress: Callable[[Progress], None] | None = None,
) -> bool:
    """Train from the last checkpoint, and return whether the schedule is finished.

    Args:
        batches_from: gives this worker's batches from a step onward.
        until: pause after this share of the schedule.
    """
    leader = rank_and_world()[0] == 0
    checkpoints = Checkpoints(checkpoint)
    # One reader, so that workers cannot resume from different checkpoints.
    if (saved := gathered(checkpoints.latest() if leader else None)[0]) is not None:
        trainer.resume(saved)
    del saved
    trainer.progress.notes += [
        f"{path} was damaged, so training went on from step {trainer.progress.step}." for path in checkpoints.damaged
    ]
    progress, schedule = trainer.progress, trainer.schedule

    def reached(share: float) -> bool:
        return progress.step % steps_per_epoch == 0 and len(progress.history) >= share * progress.epochs

    if reached(until):
        return reached(1.0)
    batches = batches_from(progress.step)
    started = time.monotonic() - progress.seconds
    saved_at = progress.seconds
    while not reached(until):
        waiting_since = time.monotonic()
        batch = next(batches)
        progress.data_wait_seconds += time.monotonic() - waiting_since
        rate = learning_rate(schedule, progress.step / steps_per_epoch, progress.epochs)
        trainer.step(batch, rate)
        epoch_ended = progress.step % steps_per_epoch == 0
        if not epoch_ended and progress.step % STEPS_BETWEEN_CLOCKS:
            continue
        progress.seconds = gathered(time.monotonic() - started)[0]
        if epoch_ended:
            _end_epoch(trainer, steps_per_epoch, rate, validation, until)
        if progress.seconds - saved_at >= CHECKPOINT_SECONDS or reached(until):
            saved_at = progress.seconds
            state = trainer.checkpoint()  # on every worker, so that all of them stop if it is not finite
            if leader:
                checkpoints.save(state)
        if leader and on_progress is not None:
            on_progress(progress)
    return reached(1.0)


def _end_epoch(
    trainer: Trainer, steps_per_epoch: int, rate: float, validation: Sequence[LoadSample], until: float
) -> None:
    progress, schedule = trainer.progress, trainer.schedule
    epoch = progress.step // steps_per_epoch
    if schedule.max_minutes is not None:
        affordable = int(60 * schedule.max_minutes * epoch / progress.seconds)
        progress.epochs = max(epoch, min(schedule.epochs, affordable))
    row: dict[str, Any] = {"epoch": epoch, "step": progress.step, "loss": progress.loss_sum / steps_per_epoch}
    row |= {"learning_rate": rate, "seconds": progress.seconds, "data_wait_seconds": progress.data_wait_seconds}
    row["planned_epochs"] = progress.epochs
    progress.history.append(row)
    progress.loss_sum = 0.0

    due = epoch * trainer.phase.validations // progress.epochs
    scheduled = due > progress.validations or epoch == progress.epochs
    dice = []
    if validation and (scheduled or epoch >= until * progress.epochs):
        dice = validate(trainer.network, trainer.phase, validation, trainer.device)
        row |= {f"dice_{region}": score for region, score in zip(trainer.phase.regions, dice, strict=True)}
        row["dice"] = sum(dice) / len(dice)
    if scheduled:
        progress.validations = due
        parts = len(trainer.network.parts)
        if not (dice and trainer.phase.selects_by_validation):
            trainer.offer([epoch] * parts)  # the latest weights rank first
        elif parts > 1:
            trainer.offer(dice)  # each part is judged by its own region
        else:
            trainer.offer([row["dice"]])
