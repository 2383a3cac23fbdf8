"""The training step, and the state that a checkpoint holds."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import clip_grad_norm_

from omtseg.errors import OmtsegError
from omtseg.models import weights
from omtseg.models.assembly import Network, Weights
from omtseg.models.distributed import rank_and_world, replicated
from omtseg.models.phase import Phase
from omtseg.training.augment import augment
from omtseg.training.checkpoints import Checkpoint
from omtseg.training.feed import Batch
from omtseg.training.optimisers import Optimiser

MAX_GRADIENT_NORM = 5.0
# Steps in a row whose gradient is not finite, before training is given up. A float16 loss scale halves at each of
# them, and may need twenty to find its level.
MOST_SKIPPED, MOST_SKIPPED_WHILE_SCALING = 5, 30


class DivergedError(OmtsegError):
    """The loss, the gradients or the weights stopped being finite. Starting again would only repeat it."""


@dataclass
class Progress:
    epochs: float  # planned; a time limit may lower it
    step: int = 0
    seconds: float = 0.0
    data_wait_seconds: float = 0.0
    loss_sum: float = 0.0  # since the last row of `history`
    validations: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    best_scores: list[list[float]] = field(default_factory=list)  # for each part, best first
    best_steps: list[list[int]] = field(default_factory=list)  # at which those scores were reached
    skipped_steps: int = 0  # because their gradient was not finite
    skipped_in_a_row: int = 0
    notes: list[str] = field(default_factory=list)  # for the user


class Trainer:
    """One network, its optimiser and its best weights so far."""

    def __init__(self, phase: Phase, device: torch.device, *, compiled: bool = False) -> None:
        torch.manual_seed(phase.seed)
        self.phase = phase
        self.device = device
        self.schedule = phase.schedule
        self.network = Network(phase).to(device)
        self.replica = replicated(self.network, device)
        self._forward: Any = torch.compile(self.replica, dynamic=False) if compiled else self.replica
        self._loss_sum = torch.zeros((), dtype=torch.float64, device=device)
        self._dropped: list[Tensor] = []  # for each step since the last `synchronise`
        self.loss = phase.loss()
        self.channels_by_part = phase.channels_by_part
        self.optimiser = Optimiser(self.network, self.schedule)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.network.half_type(device) == torch.float16)
        self.progress = Progress(self.schedule.epochs, best_scores=[[] for _ in self.network.parts])
        self.best: list[list[Weights]] = [[] for _ in self.network.parts]

    def step(self, batch: Batch, rate: float, share_done: float = 0.0) -> None:
        """Augment this worker's share of a batch, and take one step. Nothing here waits for the device."""
        samples = zip(batch.images, batch.seeds, strict=True)
        augmented = partial(augment, settings=self.phase.augment, mirrored=self.phase.network.mirrored)
        images = torch.stack([augmented(image, seed) for image, seed in samples]).movedim(-1, 1)
        self._seed_dropout()
        self.network.train()
        # A small batch's statistics are not those that prediction uses, so the last steps train with the latter.
        if share_done >= 1 - self.schedule.frozen_norm:
            for module in self.network.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        self._loss_sum += self._find_gradients(images, batch.labels)
        parts = list(self.optimiser.ready(rate))
        for part in parts:
            self.scaler.unscale_(part)
        norms = [clip_grad_norm_(part.parameters(), MAX_GRADIENT_NORM, foreach=True) for part in self.network.parts]
        # Clipping turns a gradient that is not finite into NaNs and zeros, so this drops it without asking the device.
        for parameter in self.network.parameters():
            if parameter.grad is not None:
                parameter.grad.nan_to_num_(0, 0, 0)
        self._dropped.append(~torch.stack(norms).isfinite().all())
        for part in parts:
            part.step()
        self.scaler.update()
        self.progress.step += 1

    def synchronise(self) -> None:
        """Read the losses since the last call into `progress`, and stop a training that has diverged.

        Workers hold the same losses and averaged gradients, so they stop together.
        """
        progress, loss_sum = self.progress, float(self._loss_sum)
        if not math.isfinite(loss_sum):
            raise self._diverged(f"The loss became {loss_sum}")
        progress.loss_sum += loss_sum
        most = MOST_SKIPPED_WHILE_SCALING if self.scaler.is_enabled() else MOST_SKIPPED
        for dropped in torch.stack(self._dropped).tolist() if self._dropped else ():
            progress.skipped_steps += dropped
            progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if dropped else 0
            if progress.skipped_in_a_row >= most:
                raise self._diverged(f"The gradient was not finite {most} times in a row")
        self._loss_sum.zero_()
        self._dropped.clear()

    def _find_gradients(self, images: Tensor, labels: Tensor) -> Tensor:
        """Fill in the gradients, and return the whole batch's loss."""
        try:
            logits = self._forward(images)
            # Each part has a loss of its own, as if it were trained alone.
            logits_by_part = logits.split(1, 1) if len(self.network.parts) > 1 else [logits]
            by_part = zip(logits_by_part, self.channels_by_part, strict=True)
            loss = torch.stack([self.loss(own, labels, channels) for own, channels in by_part]).sum()
            self.network.zero_grad()
            self.scaler.scale(loss).backward()
        except RuntimeError as error:
            if self._forward is self.replica or not isinstance(error, torch._dynamo.exc.TorchDynamoException):
                raise
            self._forward = self.replica  # compiling needs Triton and a C compiler, which many images lack
            self.progress.notes.append(f"torch.compile failed ({type(error).__name__}), so training ran without it.")
            return self._find_gradients(images, labels)
        return loss.detach()

    def _seed_dropout(self) -> None:
        """Random layers follow the step and the worker, so a resumed run draws what an unbroken one would."""
        entropy = [self.phase.seed, self.progress.step, rank_and_world()[0]]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _diverged(self, finding: str) -> DivergedError:
        return DivergedError(
            f"{finding} by step {self.progress.step}. Run the command again with a lower rate, such as "
            f"--set {self.phase.section}.learning_rate={self.schedule.learning_rate / 3:.2g}. The shards are kept."
        )

    def _require_finite_weights(self) -> None:
        """An optimiser's step or a batch norm's statistics can overflow even when the loss and gradient do not."""
        if not weights.are_finite(self.network.state_dict()):
            raise self._diverged("The weights were no longer finite")

    def offer(self, scores: Sequence[float]) -> None:
        """Keep each part's present weights if its score is among its best. A tie goes to the later."""
        self._require_finite_weights()
        progress = self.progress
        progress.best_steps = progress.best_steps or [[0] * len(ranking) for ranking in progress.best_scores]
        for number, (part, score) in enumerate(zip(self.network.parts, scores, strict=True)):
            ranking, steps, kept = progress.best_scores[number], progress.best_steps[number], self.best[number]
            place = sum(earlier > score for earlier in ranking)
            state = part.state_dict(prefix=f"parts.{number}.")
            ranking.insert(place, score)
            steps.insert(place, progress.step)
            kept.insert(place, {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items()})
            del ranking[self.phase.keep_best :], steps[self.phase.keep_best :], kept[self.phase.keep_best :]
        for row in progress.history:
            row["kept"] = any(row["step"] in steps for steps in progress.best_steps)

    def notes(self) -> list[str]:
        """What the user should know about this training. A float16 loss scale skips steps as a matter of course."""
        notes = list(self.progress.notes)
        if self.progress.skipped_steps and not self.scaler.is_enabled():
            notes.append(f"{self.progress.skipped_steps} gradient(s) were not finite, and were dropped.")
        return notes

    def best_weights(self) -> dict[str, Weights]:
        """Whole networks named best0, best1, …"""
        ranks = enumerate(zip(*self.best, strict=True))
        return {f"best{rank}": {name: t for part in parts for name, t in part.items()} for rank, parts in ranks}

    def checkpoint(self) -> Checkpoint:
        """A copy on the host, so that it can be written while training goes on."""
        self._require_finite_weights()
        changing = {"network": self.network.state_dict(), "optimiser": self.optimiser.state()}
        groups: dict[str, Weights] = {
            group: {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
            for group, tensors in changing.items()
        }
        groups |= self.best_weights()
        values = {"progress": asdict(self.progress), "scaler": self.scaler.state_dict()}
        return Checkpoint(self.progress.step, groups, values)

    def resume(self, checkpoint: Checkpoint) -> None:
        groups, note = checkpoint.tensors, checkpoint.values
        self.network.load_state_dict(groups["network"])
        self.optimiser.restore(dict(groups.get("optimiser", {})))
        if note["scaler"]:
            self.scaler.load_state_dict(note["scaler"])
        self.progress = Progress(**note["progress"])
        self.best = [
            [
                {name: t for name, t in groups[f"best{rank}"].items() if name.startswith(f"parts.{number}.")}
                for rank in range(len(ranking))
            ]
            for number, ranking in enumerate(self.progress.best_scores)
        ]
