"""The training loop: its schedule in steps, validation on the original grid, checkpoints and resuming.

Every worker runs it. It needs only a source of batches, so it runs with or without Ray. The host reads from the device,
and workers agree on the time, only at a *pause*: the end of an epoch, or every few dozen steps of a long one.
"""

import math
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from omtseg.data.labels import by_region, in_region
from omtseg.metrics.overlap import Overlap
from omtseg.models.assembly import Network
from omtseg.models.distributed import gathered, rank_and_world
from omtseg.models.phase import Phase
from omtseg.training.checkpoints import Checkpoints
from omtseg.training.feed import Batch
from omtseg.training.optimisers import learning_rate
from omtseg.training.samples import validation_input
from omtseg.training.shards import Row
from omtseg.training.trainer import Progress, Trainer

CHECKPOINT_SECONDS = 60.0
STEPS_BETWEEN_PAUSES = 48

ReadShard = Callable[[], Sequence[Row]]


def validate(network: Network, phase: Phase, cases: Sequence[ReadShard], device: torch.device) -> list[float]:
    """Mean Dice of each of the phase's regions. Workers share out the cases, and none is dropped."""
    rank, world = rank_and_world()
    network.eval()
    scores: dict[int, list[float]] = {}
    for index in range(rank, len(cases), world):
        case = validation_input(phase, cases[index](), device)
        cube = phase.view.infer(network.probabilities, case.image, network.stride)
        masks = phase.region_masks(case.placement.to_brain(cube), case.brain)
        true_voxels = by_region(case.class_voxels, phase.task)  # with any that lie outside the crop
        scores[index] = [
            replace(Overlap.of(mask, in_region(case.truth, indices)), true=true_voxels[region]).dice
            for mask, region, indices in zip(masks, phase.regions, phase.region_classes, strict=True)
        ]
    everyone = {index: row for share in gathered(scores) for index, row in share.items()}
    return [sum(column) / len(cases) for column in zip(*(everyone[index] for index in sorted(everyone)), strict=True)]


def train_network(
    trainer: Trainer,
    batches_from: Callable[[int], Generator[Batch, None, None]],
    steps_per_epoch: int,
    validation: Sequence[ReadShard],
    checkpoint: str,
    *,
    until: float = 1.0,
    on_pause: Callable[[Progress], None] | None = None,
) -> bool:
    """Train from the last checkpoint, and return whether the schedule is finished.

    Args:
        batches_from: gives this worker's batches from a step onward.
        until: stop after this share of the schedule.
        on_pause: is called on every worker, at every pause.
    """
    leader = rank_and_world()[0] == 0
    checkpoints = Checkpoints(checkpoint)
    # One reader, so that workers cannot resume from different checkpoints.
    if (saved := gathered(checkpoints.latest() if leader else None)[0]) is not None:
        trainer.resume(saved)
    del saved
    progress = trainer.progress
    progress.notes += [
        f"{path} was damaged, so training went on from step {progress.step}." for path in checkpoints.damaged
    ]

    def reached(share: float) -> bool:
        return progress.step >= share * round(progress.epochs * steps_per_epoch)

    if reached(until):
        return reached(1.0)
    started, saved_at = time.monotonic() - progress.seconds, progress.seconds
    writing: Future[None] | None = None
    with closing(batches_from(progress.step)) as batches, ThreadPoolExecutor(1, "omtseg-checkpoint") as writer:
        while not reached(until):
            for _ in range(min(STEPS_BETWEEN_PAUSES, steps_per_epoch - progress.step % steps_per_epoch)):
                batch, epochs_done = next(batches), progress.step / steps_per_epoch
                progress.data_wait_seconds += batch.waited_seconds
                rate = learning_rate(trainer.schedule, epochs_done, progress.epochs)
                trainer.step(batch, rate, share_done=epochs_done / progress.epochs)
            trainer.synchronise()
            progress.seconds = gathered(time.monotonic() - started)[0]
            _fit_to_time_limit(trainer, steps_per_epoch)
            _record(trainer, steps_per_epoch, rate, validation, is_last=reached(until))
            if writing and writing.done():
                writing.result()  # raises what went wrong
            if progress.seconds - saved_at >= CHECKPOINT_SECONDS or reached(until):
                saved_at = progress.seconds
                state = trainer.checkpoint()  # on every worker, so that all of them stop if it is not finite
                if writing:
                    writing.result()
                if leader:
                    writing = writer.submit(checkpoints.save, state)
            if on_pause is not None:
                on_pause(progress)
        if writing:
            writing.result()
    return reached(1.0)


def _fit_to_time_limit(trainer: Trainer, steps_per_epoch: int) -> None:
    """Plan as many steps as the time allows at the pace so far, up to a pause."""
    progress, schedule = trainer.progress, trainer.schedule
    if schedule.max_minutes is not None:
        epochs, steps = divmod(
            math.floor(60 * schedule.max_minutes * progress.step / progress.seconds), steps_per_epoch
        )
        affordable = epochs * steps_per_epoch + steps - steps % STEPS_BETWEEN_PAUSES
        planned = max(progress.step, min(schedule.epochs * steps_per_epoch, affordable))
        progress.epochs = _in_epochs(planned, steps_per_epoch)


def _record(
    trainer: Trainer, steps_per_epoch: int, rate: float, validation: Sequence[ReadShard], *, is_last: bool
) -> None:
    """Validate if that is due, and add a row to the history then and at the end of each epoch."""
    progress, phase = trainer.progress, trainer.phase
    planned_steps = round(progress.epochs * steps_per_epoch)
    due = progress.step * phase.validations // planned_steps
    scheduled = due > progress.validations or progress.step == planned_steps
    if progress.step % steps_per_epoch and not (scheduled or is_last):
        return
    steps = progress.step - (progress.history[-1]["step"] if progress.history else 0)
    row: dict[str, Any] = {
        "epoch": _in_epochs(progress.step, steps_per_epoch),
        "step": progress.step,
        "loss": progress.loss_sum / steps,
        "learning_rate": rate,
        "seconds": progress.seconds,
        "data_wait_seconds": progress.data_wait_seconds,
        "planned_epochs": progress.epochs,
    }
    progress.history.append(row)
    progress.loss_sum = 0.0

    dice = []
    if validation and (scheduled or is_last):
        dice = validate(trainer.network, phase, validation, trainer.device)
        row |= {f"dice_{region}": score for region, score in zip(phase.regions, dice, strict=True)}
        row["dice"] = sum(dice) / len(dice)
    if scheduled:
        progress.validations = due
        parts = len(trainer.network.parts)
        if not (dice and phase.selects_by_validation):
            trainer.offer([progress.step] * parts)  # the latest weights rank first
        elif parts > 1:
            trainer.offer(dice)  # each part is judged by its own region
        else:
            trainer.offer([row["dice"]])


def _in_epochs(steps: int, steps_per_epoch: int) -> float:
    """A whole number where it is one, so that tables show it so."""
    return steps / steps_per_epoch if steps % steps_per_epoch else steps // steps_per_epoch
