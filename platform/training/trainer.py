"""The training step, and the state that a checkpoint holds."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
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
    epochs: int  # planned; a time limit may lower it
    step: int = 0
    seconds: float = 0.0
    data_wait_seconds: float = 0.0
    loss_sum: float = 0.0  # in this epoch
    validations: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    best_scores: list[list[float]] = field(default_factory=list)  # for each part, best first
    skipped_steps: int = 0  # because their gradient was not finite
    skipped_in_a_row: int = 0
    notes: list[str] = field(default_factory=list)  # for the user


class Trainer:
    """One network, its optimiser and its best weights so far."""

    def __init__(self, phase: Phase, device: torch.device) -> None:
        torch.manual_seed(phase.seed)
        self.phase = phase
        self.device = device
        self.schedule = phase.schedule
        self.network = Network(phase).to(device)
        self.replica = replicated(self.network, device)
        self.loss = phase.loss()
        self.channels_by_part = phase.channels_by_part
        self.optimiser = Optimiser(self.network, self.schedule)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.network.half_type(device) == torch.float16)
        self.progress = Progress(self.schedule.epochs, best_scores=[[] for _ in self.network.parts])
        self.best: list[list[Weights]] = [[] for _ in self.network.parts]

    def step(self, batch: Batch, rate: float) -> float:
        """Augment this worker's share of a batch, and take one step. Returns the whole batch's loss."""
        samples = zip(batch.images.to(self.device), batch.labels.to(self.device), batch.seeds, strict=True)
        images, label_maps = zip(*(augment(*sample, self.phase.augment) for sample in samples), strict=True)
        self._seed_dropout()
        self.network.train()
        # A small batch's statistics are not those that prediction uses, so the last epochs train with the latter.
        if len(self.progress.history) >= (1 - self.schedule.frozen_norm) * self.progress.epochs:
            for module in self.network.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        logits = self.replica(torch.stack(images).movedim(-1, 1))
        labels = torch.stack(label_maps)
        # Each part has a loss of its own, as if it were trained alone.
        logits_by_part = logits.split(1, 1) if len(self.network.parts) > 1 else [logits]
        by_part = zip(logits_by_part, self.channels_by_part, strict=True)
        loss = torch.stack([self.loss(own, labels, channels) for own, channels in by_part]).sum()
        self.network.zero_grad()
        self.scaler.scale(loss).backward()
        value = float(loss.detach())
        if not math.isfinite(value):
            raise self._diverged(f"The loss became {value}")
        parts = list(self.optimiser.ready(rate))
        for part in parts:
            self.scaler.unscale_(part)
        norms = [clip_grad_norm_(part.parameters(), MAX_GRADIENT_NORM, foreach=True) for part in self.network.parts]
        # Workers hold the same averaged gradients, so they skip the same steps.
        if torch.stack(norms).isfinite().all():
            for part in parts:
                self.scaler.step(part)
            self.progress.skipped_in_a_row = 0
        else:
            self._skip()
        self.scaler.update()
        self.progress.step += 1
        self.progress.loss_sum += value
        return value

    def _seed_dropout(self) -> None:
        """Random layers follow the step and the worker, so a resumed run draws what an unbroken one would."""
        entropy = [self.phase.seed, self.progress.step, rank_and_world()[0]]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _skip(self) -> None:
        progress = self.progress
        progress.skipped_steps += 1
        progress.skipped_in_a_row += 1
        if progress.skipped_in_a_row >= (MOST_SKIPPED_WHILE_SCALING if self.scaler.is_enabled() else MOST_SKIPPED):
            raise self._diverged(f"The gradient was not finite {progress.skipped_in_a_row} times in a row")

    def _diverged(self, finding: str) -> DivergedError:
        return DivergedError(
            f"{finding} at step {self.progress.step}. Run the command again with a lower rate, such as "
            f"--set {self.phase.section}.learning_rate={self.schedule.learning_rate / 3:.2g}. The shards are kept."
        )

    def _require_finite_weights(self) -> None:
        """An optimiser's step or a batch norm's statistics can overflow even when the loss and gradient do not."""
        if not weights.are_finite(self.network.state_dict()):
            raise self._diverged("The weights were no longer finite")

    def offer(self, scores: Sequence[float]) -> None:
        """Keep each part's present weights if its score is among its best. A tie goes to the later."""
        self._require_finite_weights()
        for number, (part, score) in enumerate(zip(self.network.parts, scores, strict=True)):
            ranking, kept = self.progress.best_scores[number], self.best[number]
            place = sum(earlier > score for earlier in ranking)
            state = part.state_dict(prefix=f"parts.{number}.")
            ranking.insert(place, score)
            kept.insert(place, {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items()})
            del ranking[self.phase.keep_best :], kept[self.phase.keep_best :]

    def notes(self) -> list[str]:
        """What the user should know about this training. A float16 loss scale skips steps as a matter of course."""
        notes = list(self.progress.notes)
        if self.progress.skipped_steps and not self.scaler.is_enabled():
            notes.append(f"{self.progress.skipped_steps} step(s) were skipped, because their gradient was not finite.")
        return notes

    def best_weights(self) -> dict[str, Weights]:
        """Whole networks named best0, best1, …"""
        ranks = enumerate(zip(*self.best, strict=True))
        return {f"best{rank}": {name: t for part in parts for name, t in part.items()} for rank, parts in ranks}

    def checkpoint(self) -> Checkpoint:
        self._require_finite_weights()
        groups = {"network": self.network.state_dict(), "optimiser": self.optimiser.state(), **self.best_weights()}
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
