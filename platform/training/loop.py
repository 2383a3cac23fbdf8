"""The training loop: epochs, validation on the original grid, checkpoints and resuming.

Every worker runs it. It needs only a source of batches, so it runs with or without Ray.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from omtseg.data.labels import REGIONS
from omtseg.data.views import View, build_view
from omtseg.metrics.overlap import Overlap
from omtseg.models.assembly import Network
from omtseg.models.distributed import gathered, rank_and_world
from omtseg.training.checkpoints import Checkpoints
from omtseg.training.feed import Batch
from omtseg.training.optimisers import learning_rate
from omtseg.training.trainer import Progress, Trainer

CHECKPOINT_SECONDS = 60.0
STEPS_BETWEEN_CLOCKS = 10  # workers must agree on the time, which costs a message

LoadSample = Callable[[], Mapping[str, Tensor]]


def nested_depth(probabilities: Tensor, brain: Tensor) -> Tensor:
    """Labels from (R, I, J, K): outside WT is background, else outside TC is oedema, else outside ET is necrosis."""
    inside = brain.clone()
    depth = torch.zeros_like(brain, dtype=torch.uint8)
    for probability in probabilities:
        depth += inside.logical_and_(probability >= 0.5)
    return depth


def region_dice(depth: Tensor, truth: Tensor, truth_voxels: Sequence[int]) -> list[float]:
    """Dice of each region. `truth_voxels` counts the whole label, including any of it outside the crop."""
    scores = []
    for region, voxels in enumerate(truth_voxels):
        scores.append(replace(Overlap.of(depth > region, truth > region), true=voxels).dice)
    return scores


def validate(network: Network, view: View, cases: Sequence[LoadSample], device: torch.device) -> list[float]:
    """Mean Dice of each region. Workers share out the cases, and none is dropped."""
    rank, world = rank_and_world()
    network.eval()
    scores = {}
    for index in range(rank, len(cases), world):
        sample = {name: tensor.to(device) for name, tensor in cases[index]().items()}
        cube = view.infer(network.probabilities, sample["image"].movedim(-1, 0), network.stride)
        depth = nested_depth(view.restore(sample).to_brain(cube), sample["brain"])
        scores[index] = region_dice(depth, sample["truth"], sample["region_voxels"].tolist()[: network.regions])
    everyone = {index: row for share in gathered(scores) for index, row in share.items()}
    return [sum(column) / len(cases) for column in zip(*(everyone[index] for index in sorted(everyone)), strict=True)]


def fit(
    trainer: Trainer,
    batches_from: Callable[[int], Iterator[Batch]],
    steps_per_epoch: int,
    validation: Sequence[LoadSample],
    checkpoint: str,
    *,
    select: bool = True,
    until: float = 1.0,
    on_progress: Callable[[Progress], None] | None = None,
) -> bool:
    """Train from the last checkpoint, and return whether the schedule is finished.

    Args:
        batches_from: gives this worker's batches from a step onward.
        select: keep the weights that validate best. Otherwise, or with no validation cases, keep the last.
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
            _end_epoch(trainer, steps_per_epoch, rate, validation, select, until)
        if progress.seconds - saved_at >= CHECKPOINT_SECONDS or reached(until):
            saved_at = progress.seconds
            state = trainer.checkpoint()  # on every worker, so that all of them stop if it is not finite
            if leader:
                checkpoints.save(state)
        if leader and on_progress is not None:
            on_progress(progress)
    return reached(1.0)


def _end_epoch(
    trainer: Trainer, steps_per_epoch: int, rate: float, validation: Sequence[LoadSample], select: bool, until: float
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

    due = epoch * trainer.settings.train.validations // progress.epochs
    scheduled = due > progress.validations or epoch == progress.epochs
    dice = []
    if validation and (scheduled or epoch >= until * progress.epochs):
        dice = validate(trainer.network, build_view(trainer.settings), validation, trainer.device)
        row |= {f"dice_{region}": score for region, score in zip(REGIONS, dice, strict=False)}
        row["dice"] = sum(dice) / len(dice)
    if scheduled:
        progress.validations = due
        parts = len(trainer.network.parts)
        trainer.offer([epoch] * parts if not (dice and select) else dice if parts > 1 else [row["dice"]])
